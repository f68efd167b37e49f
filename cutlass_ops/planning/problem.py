"""A matrix product with its epilogue, and the user's wishes about how to compute it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.fusion import Fusion

ANY_WIDTH = -1


@dataclass(frozen=True)
class Config:
    api: int | None = None
    tile: Tile | None = None
    fast_accum: bool = False
    scheduler: str = "auto"
    splits: int = 1
    """Of serial split-K."""
    slices: int = 1
    """Of parallel split-K."""
    is_deterministic: bool = True
    swaps: bool | None = None
    """With a 3.x tile: whether it computes the transpose. No keyword sets this or the next two."""
    order: tuple[int, int] | None = None
    """The swizzle and the raster order of whole 3.x tiles."""
    width: int = 0
    """Unless it is 0, a whole 3.x tile is elastic, and is narrowed to this or, with `ANY_WIDTH`, as suits it."""
    is_stock: bool = False
    """Whether the 3.x kernel is to be CUTLASS's own."""

    @property
    def splits_k(self) -> bool:
        """Whether only a stream-K kernel will do."""
        return self.scheduler == "stream_k" or self.splits > 1

    def for_slices(self) -> Config:
        """For the products of parallel split-K, which are not split again unless that was asked for."""
        return replace(self, slices=1, scheduler="data_parallel" if self.scheduler == "auto" else self.scheduler)


@dataclass(frozen=True)
class GemmProblem:
    """All views have the same batch axes, with stride 0 where they are broadcast."""

    a: View
    """(..., M, K)"""
    b: View
    """(..., N, K). With a gated epilogue it has both branches of each pair, unless there is a `second_b`."""
    accumulator: DType
    fusion: Fusion
    second_a: View | None = None
    second_b: View | None = None
    """The second branches of a gated epilogue's pairs, as a matrix of their own. M and N count both branches."""

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def m(self) -> int:
        return 2 * self.a.shape[-2] if self.second_a else self.a.shape[-2]

    @property
    def n(self) -> int:
        return 2 * self.b.shape[-2] if self.second_b else self.b.shape[-2]

    @property
    def outputs(self) -> tuple[int, int]:
        """The rows and the columns that the epilogue sees."""
        is_folded = self.fusion.pairing and not (self.second_a or self.second_b)
        return self.a.shape[-2], self.b.shape[-2] // (2 if is_folded else 1)

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def is_mixed(self) -> bool:
        """int8 against a 16-bit float."""
        return self.a.dtype.bytes != self.b.dtype.bytes

    @property
    def views(self) -> list[View]:
        return [self.a, self.b, *filter(None, (self.second_a, self.second_b)), *self.fusion.views]

    def with_views(self, change: Callable[[View], View]) -> GemmProblem:
        seconds = (view and change(view) for view in (self.second_a, self.second_b))
        return GemmProblem(change(self.a), change(self.b), self.accumulator, self.fusion.with_views(change), *seconds)

    def transposed(self) -> GemmProblem:
        """The same results, computed as the transpose."""
        return GemmProblem(self.b, self.a, self.accumulator, self.fusion.transposed(), self.second_b, self.second_a)
