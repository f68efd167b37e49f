"""What a kernel is chosen by: a matrix product with its epilogue, the GPU, and the config that the user asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import U4, DType
from cutlass_ops.arguments.symbolic import ceil_div, example, is_dynamic, largest, round_up
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.kernels import Tile, capability_of
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.families.fusion import Branch, Fusion, storing_accumulator

_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_USUAL_SM_COUNT = {80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 120: 170}

ANY = -1
"""As a config's width, splits or slices: the cost model chooses."""

MIN_GROUP = 32
"""The shortest stretch of K that can have a scale of its own."""


@dataclass(frozen=True)
class Gpu:
    arch: str
    sm_count: int
    index: int = 0
    model: str = ""
    """As the driver names it, if there is a device."""
    runs_on: str | None = None
    """The device's own architecture, if `arch` may be an earlier one."""

    @staticmethod
    def typical(arch: str) -> Gpu:
        """Stands in where there is no device to ask."""
        return Gpu(arch, _USUAL_SM_COUNT.get(capability_of(arch), 100))

    def example(self) -> Gpu:
        return self if type(self.sm_count) is int else replace(self, sm_count=example(self.sm_count), index=0)

    @property
    def capability(self) -> int:
        return capability_of(self.arch)

    def resident_blocks(self, cluster: int) -> int:
        """Of a Hopper kernel, which takes a whole SM.

        A larger cluster lies within one GPC. This is what fits into GPCs of 16 SMs that leave out every eleventh SM,
        which is no more than an H100 holds: 39, 30, 22, 17, 15 and 15 clusters of three to eight.
        """
        sms = self.sm_count * 10 // 11
        count = self.sm_count // cluster if cluster <= 2 else sms // 16 * (16 // cluster) + sms % 16 // cluster
        return largest(count, 1) * cluster

    @property
    def shared_bytes(self) -> int:
        """For one block. A later GPU may have less."""
        return min(_SHARED_KIB.get(capability_of(arch), 99) for arch in (self.arch, self.runs_on or self.arch)) * 1024


@dataclass(frozen=True)
class Config:
    """How to compute a problem. The user's leaves most of it open, and a family's `configs` fill that in."""

    api: int | None = None
    tile: Tile | None = None
    fast_accum: bool = False
    scheduler: str = "auto"
    splits: int = 1
    """Of serial split-K. An elastic or a scaled tile is split among the blocks of a cluster instead."""
    slices: int = 1
    """Of parallel split-K."""
    is_deterministic: bool = True
    swaps: bool | None = None
    """With a 3.x tile: whether it computes the transpose. No keyword sets this or the next two."""
    order: tuple[int, int] | None = None
    """The swizzle and the raster order of whole 3.x tiles."""
    width: int = 0
    """Unless it is 0, a whole 3.x tile is elastic, and is narrowed to this or, with `ANY`, as suits it."""
    has_tail: bool | None = None
    """Whether an elastic launch ends in narrower tiles. No tuning record keeps this or the next."""
    parts: int = 1
    """That a stream-K kernel should cut each tile into, where it has the blocks."""
    is_stock: bool = False
    """Whether the 3.x kernel is to be CUTLASS's own."""

    @property
    def splits_k(self) -> bool:
        """Whether only a stream-K kernel will do."""
        return self.scheduler == "stream_k" or (self.splits > 1 and not self.width)

    def for_slices(self) -> Config:
        """For the products of parallel split-K, which are not split again unless that was asked for."""
        return replace(self, slices=1, scheduler="data_parallel" if self.scheduler == "auto" else self.scheduler)


class Scales(NamedTuple):
    """Of a quantised operand, or of one branch of it."""

    scale: View
    """(..., blocks of rows, blocks of K)"""
    block: tuple[int, int]
    zero: View | None = None
    order: View | None = None
    """(K,): the other operand's column for each of this one's."""
    first: int = 0
    step: int = 1
    """The operand's row i is `first + i * step` among those that the blocks count."""

    @property
    def views(self) -> list[View]:
        return [self.scale, self.zero] if self.zero else [self.scale]

    def with_views(self, change: Callable[[View], View]) -> Scales:
        return self._replace(scale=change(self.scale), zero=self.zero and change(self.zero))


class Gathering(NamedTuple):
    """Along one axis, an operand's view has the number of these positions in place of its own extent."""

    positions: View
    axis: int
    """-2 or -1"""
    extent: int

    def whole(self, view: View) -> View:
        return view.narrowed(self.axis, 0, self.extent)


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
    addend: tuple[View, ...] = ()
    """The A and the B of a second product, which is added to the first. They have a K of their own."""
    scales: tuple[tuple[Scales, ...], tuple[Scales, ...]] = ((), ())
    """Of A and of B, if it is quantised: one for each of its views. A 4-bit view counts bytes along K."""
    gatherings: tuple[Gathering | None, Gathering | None] = (None, None)
    slice: int = 0
    """If it is not 0, the batches are all of one product, and each takes the next so many of K."""
    dynamic: str = ""
    """In an `example`: which of "m", "n" and "k" are dynamic, and so may have any value."""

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
        return 2 * self.a.shape[-1] if self.a.dtype is U4 else self.a.shape[-1]

    @property
    def is_mixed(self) -> bool:
        """8 or 4 bits against a 16-bit float."""
        return self.a.dtype.bytes != self.b.dtype.bytes

    @property
    def is_quantized(self) -> bool:
        return any(self.scales)

    @property
    def positions(self) -> tuple[DType | None, ...]:
        """The type of those that gather A, and B."""
        return tuple([each and each.positions.dtype for each in self.gatherings])

    @property
    def views(self) -> list[View]:
        """Those that have the batch axes."""
        seconds = filter(None, (self.second_a, self.second_b))
        scales = [view for side in self.scales for each in side for view in each.views]
        return [self.a, self.b, *seconds, *self.addend, *scales, *self.fusion.views]

    def with_views(self, change: Callable[[View], View]) -> GemmProblem:
        second_a, second_b = (view and change(view) for view in (self.second_a, self.second_b))
        fusion, addend = self.fusion.with_views(change), tuple(map(change, self.addend))
        left, right = (tuple([each.with_views(change) for each in side]) for side in self.scales)
        rest = second_a, second_b, addend, (left, right), self.gatherings, self.slice
        return GemmProblem(change(self.a), change(self.b), self.accumulator, fusion, *rest)

    def example(self) -> GemmProblem:
        """With plain numbers for its sizes."""
        if all(view.example() is view for view in self.views):
            return self
        dynamic = "".join(name for name in "mnk" if is_dynamic(getattr(self, name)))
        return replace(self.with_views(View.example), slice=example(self.slice), dynamic=dynamic)

    def may_be(self, size: str, least: float = 0, most: float = math.inf) -> bool:
        """Whether an example's "m", "n" or "k" lies in this range, or is dynamic."""
        return size in self.dynamic or least <= getattr(self, size) <= most

    def blocks(self, tile: Tile) -> int:
        """One for each tile, with both sides of the grid rounded up to whole clusters."""
        down, across = tile.cluster
        return (
            math.prod(self.batch)
            * round_up(ceil_div(self.m, tile.m), down)
            * round_up(ceil_div(self.n, tile.n), across)
        )

    def transposed(self) -> GemmProblem:
        """The same results, computed as the transpose."""
        fusion, addend = self.fusion.transposed(), self.addend[::-1]
        rest = self.second_b, self.second_a, addend, self.scales[::-1], self.gatherings[::-1], self.slice
        return GemmProblem(self.b, self.a, self.accumulator, fusion, *rest)


def branch(problem: GemmProblem, index: int) -> View:
    """The rows of B that make one branch of each pair."""
    assert problem.fusion.pairing is not None
    if problem.second_b:
        return (problem.b, problem.second_b)[index]
    return problem.b.part(-2, PARTS[problem.fusion.pairing][index])


def _branch_scales(problem: GemmProblem, index: int) -> tuple[Scales, ...]:
    scales = problem.scales[1]
    if problem.second_b or not scales:
        return scales[index : index + 1]
    first, step = (index, 2) if problem.fusion.pairing == "interleaved" else (index * problem.b.shape[-2] // 2, 1)
    return (scales[0]._replace(first=first, step=step),)


def in_halves(problem: GemmProblem) -> GemmProblem:
    """With each branch as a matrix of its own."""
    scales = problem.scales[0], _branch_scales(problem, 0) + _branch_scales(problem, 1)
    return replace(problem, b=branch(problem, 0), second_b=branch(problem, 1), scales=scales)


def of_branch(problem: GemmProblem, index: int, fusion: Fusion) -> GemmProblem:
    """The product with one branch of each pair, and another epilogue."""
    scales = problem.scales[0], _branch_scales(problem, index)
    return replace(problem, b=branch(problem, index), second_b=None, scales=scales, fusion=fusion)


def unpaired(problem: GemmProblem, left: View | Branch, right: View) -> GemmProblem:
    """The product with B's first branches, whose epilogue finds the pairs where it is told to."""
    origins: dict[object, View | Branch] = {"left": left, "right": right}
    inputs = (s._replace(origin=origins[s.origin]) if isinstance(s.origin, str) else s for s in problem.fusion.inputs)
    return of_branch(problem, 0, replace(problem.fusion, inputs=tuple(inputs), pairing=None))


def in_two(problem: GemmProblem, seconds: View) -> tuple[GemmProblem, GemmProblem]:
    """The first product leaves the second branches in `seconds`, and the other reads them as an operand."""
    return of_branch(problem, 1, storing_accumulator(seconds)), unpaired(problem, "accumulator", seconds)
