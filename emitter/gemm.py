"""What the GEMM kernels of both generations are described by."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

from cutlass_ops.arguments.dtypes import FP8, DType
from cutlass_ops.arguments.views import Layout
from cutlass_ops.emitter.family import Kernel
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.emitter.visitor import Visitor

Pairs = Literal["rows", "columns", "interleaved"]
"""Where a gated tile has the branches of a pair: in the two halves of its rows or columns, or in adjacent columns."""

_LIGHT_KINDS = ("accumulator", "number", "scalar", "row", "column")

_USUAL_WIDTHS = frozenset({16, 32, 64, 96, 128, 192, 256})


def macros_for(widths: Iterable[int]) -> tuple[str, ...]:
    """CuTe has the WGMMA instructions of unusual widths in a further header, which takes a third of a second."""
    return () if _USUAL_WIDTHS.issuperset(widths) else ("CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",)


@dataclass(frozen=True)
class Matrix:
    """What a GEMM kernel requires of A, an (M, K) matrix, or of B, which it sees as (N, K)."""

    dtype: DType
    layout: Layout
    """So "row" means K-major for both."""
    alignment: int
    """In bytes, of the address, the contiguous extent and every other stride."""

    @property
    def vector(self) -> int:
        return self.alignment // self.dtype.bytes


@dataclass(frozen=True)
class GemmKernel(Kernel):
    a: Matrix
    b: Matrix
    accumulator: DType
    fast_accum: bool
    tile: Tile
    visitor: Visitor

    @property
    def output_m(self) -> int:
        """The height of the tile that the epilogue sees."""
        return self.tile.m

    @property
    def output_n(self) -> int:
        return self.tile.n

    def device_code(self) -> str:
        return self.visitor.definition()


@dataclass(frozen=True)
class WgmmaKernel(GemmKernel):
    """What our Hopper kernel and CUTLASS's have in common."""

    pairs: Pairs | None
    """The tile's sides count both branches."""

    api = 3
    variant: ClassVar[str] = ""
    """What its name ends in."""
    shares_tiles: ClassVar[bool] = False
    """Whether several blocks may each take a stretch of one tile's K."""

    @property
    def name(self) -> str:
        return f"cutlass_ops_gemm_3x_{self.a.dtype.short}_{self.tile.label}_{self.tile.schedule}{self.variant}"

    @property
    def team_threads(self) -> int:
        """That share one tile."""
        return 256 if self.tile.schedule == "cooperative" else 128

    @property
    def output_m(self) -> int:
        return self.tile.m // 2 if self.pairs == "rows" else self.tile.m

    @property
    def output_n(self) -> int:
        return self.tile.n if self.pairs in (None, "rows") else self.tile.n // 2

    @property
    def subtile_n(self) -> int:
        """The epilogue stores a tile in pieces this wide, with a barrier for each."""
        main = self.visitor.find("tma_store")
        if main and self.output_n % 64 == 0 and self.team_threads == 128 and not self.pairs:
            # Wide pieces need more registers and shared memory, which further matrices and reductions would lack.
            is_light = self.tile.m > 64 and all(p is main or p.kind in _LIGHT_KINDS for p in self.visitor.operands)
            if main.dtype.bytes == 1 or (main.dtype.bytes == 2 and is_light):
                return 64
        return 32 if self.output_n % 32 == 0 else 16

    @property
    def promotes(self) -> bool:
        """Whether the tensor cores' sums are added to a second set, as exact fp8 needs."""
        return self.a.dtype in FP8 and not self.fast_accum

    @property
    def stage_bytes(self) -> int:
        return self.tile.k * (self.tile.m * self.a.dtype.bytes + self.tile.n * self.b.dtype.bytes)

    @property
    @abstractmethod
    def epilogue_bytes(self) -> int:
        """An upper bound on the shared memory that is not the stages'."""
