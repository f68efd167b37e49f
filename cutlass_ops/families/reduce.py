"""The split-K reduction: partial products are summed, and the epilogue sees the sums."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_ops.arguments.cutlass_structs import reduce_split_k
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.arguments.views import View, layout_of
from cutlass_ops.emitter.cpp import boolean, template
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.emitter.visitor import Placement, Team, Visitor, alias_of, members_of, running
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.families import timing
from cutlass_ops.families.family import Estimate, Family
from cutlass_ops.families.fusion import Fusion, direct_visitor
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import (
    MAX_GRID_BATCHES,
    Launch,
    Schedule,
    batch_parts,
    launch_arguments,
    reduction_workspace,
)

REDUCE_TILE = (8, 128)
"""`cutlass_ops::reduce::TileMap`"""


@dataclass(frozen=True)
class ReduceSplitK(DirectKernel):
    partials: DType
    visitor: Visitor

    api = 2
    namespace = "reduce"
    threads = 32 * REDUCE_TILE[0]
    waits_for_predecessor = True
    private_members = ("idx", "ptr_", "layout_")

    @property
    def _placement(self) -> Placement:
        return Placement(self.visitor, Team(*REDUCE_TILE, self.threads // 32), {})

    @property
    def shared_bytes(self) -> int:
        return self._placement.bytes

    @property
    def name(self) -> str:
        return f"cutlass_ops_reduce_{self.partials.short}"

    def mirror(self) -> Struct:
        return reduce_split_k(self.visitor.operands)

    def types(self) -> str:
        element, is_gated = self.partials.cpp, boolean(self.visitor.find("right") is not None)
        return f"""\
static_assert(TileMap::kTileM == {REDUCE_TILE[0]} && TileMap::kTileN == {REDUCE_TILE[1]});

{self._placement.aliases(0)}

{self.visitor.functor()}

using Kernel = {template("Reduction", [f"{element}, {is_gated}, Formula", *map(alias_of, self.visitor.operands)])};

struct Arguments {{
  Partials<{element}> partials;
{members_of(self.visitor)}}};"""

    def body(self) -> str:
        return running(self.visitor, "partials")

    def device_code(self) -> str:
        return self.visitor.definition()


class ReduceProblem(NamedTuple):
    partials: View
    """(parts, ..., M, N), with at least one batch axis. The batch axes are those of the epilogue's views."""
    fusion: Fusion

    def example(self) -> ReduceProblem:
        return ReduceProblem(self.partials.example(), self.fusion.example())


class ReduceFamily(Family[ReduceProblem]):
    def __init__(self, problem: ReduceProblem, asked: Config, gpu: Gpu) -> None:
        super().__init__(problem, asked, gpu)
        first, fusion, distance = problem.partials.arranged(range(1, problem.partials.rank)), problem.fusion, 0
        if fusion.pairing is not None:
            first, second = (first.part(-1, part) for part in PARTS[fusion.pairing])
            distance = second.offset - first.offset
        elif layout_of(first) == "column" and first.shape[-1] > 1 and not fusion.quantizes:
            # A warp runs along a row.
            first, fusion = first.transposed(), fusion.transposed()
        self._first, self._fusion, self._pair_distance = first, fusion, distance

    def kernel(self, config: Config) -> ReduceSplitK:
        return ReduceSplitK(self.gpu.arch, self._first.dtype.storage, direct_visitor(self._fusion))

    def cost(self, config: Config, limit: float) -> Estimate:
        partials = self.problem.partials
        return Estimate(timing.reduce_time(partials.size * partials.dtype.bytes, partials.shape[0]), config)

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, partials, first, fusion = self.kernel(config), self.problem.partials, self._first, self._fusion
        shared = reduction_workspace(schedule, fusion, kernel.visitor, REDUCE_TILE)
        settings = {
            "parts": partials.shape[0],
            "part_bytes": partials.strides[0] * partials.dtype.bytes % 2**64,  # CUTLASS keeps it unsigned.
            "pair_distance": self._pair_distance,
        }
        for start, cut in batch_parts(first.shape[:-2], MAX_GRID_BATCHES):
            extents = dict(zip(("batches", "m", "n"), cut(first).shape, strict=True))
            extents[BLOCKS] = math.prod(map(ceil_div, cut(first).shape, (1, *REDUCE_TILE)))
            views = {"partials": cut(first)}
            arguments = launch_arguments(
                fusion.with_views(cut), shared, views, first_batch=start, **extents, **settings
            )
            schedule.launches.append(Launch(kernel, arguments))
