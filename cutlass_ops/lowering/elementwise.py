"""From a formula without a product to its launches: over tensors, or over the sum of partial products."""

from __future__ import annotations

import math

from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT
from cutlass_ops.arguments.symbolic import example
from cutlass_ops.arguments.views import View
from cutlass_ops.families.choosing import Choice, choose, chosen
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.families.problem import Config, GemmProblem, Gpu
from cutlass_ops.families.reduce import ReduceProblem
from cutlass_ops.families.schedule import SCRATCH, Schedule
from cutlass_ops.lowering.layouts import collapse, merged_where_possible, zero_empty_sums


def _in_memory_order(fusion: Fusion) -> Fusion:
    """The first output's order, with as few axes as the strides allow, but at least two."""
    main = fusion.outputs[0].view
    kept = (dim for dim in range(main.rank) if main.shape[dim] > 1)
    order = sorted(kept, key=lambda dim: -abs(example(main.strides[dim])))
    fusion = fusion.with_views(lambda view: view.arranged(order))
    fusion = merged_where_possible(fusion, len(order))
    return fusion.with_views(lambda view: view.arranged([*[None] * (2 - view.rank), *range(view.rank)]))


def schedule_elementwise(fusion: Fusion, config: Config, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    if fusion.outputs[0].view.size:
        if not isinstance(found := choose(_in_memory_order(fusion), config, gpu), Choice):
            raise UnsupportedError(f"{found[0]} Cut the function or the tensors in parts.")
        found.add_to(schedule)
    return schedule


def schedule_reductions(fusion: Fusion, config: Config, gpu: Gpu) -> Schedule:
    """For a formula that reduces. It runs as the epilogue of a sum of no partial products."""
    schedule, (*batch, m, n) = Schedule(), fusion.outputs[0].view.shape
    if 0 in (*batch, m, n):
        zero_empty_sums(schedule, fusion, gpu)
        return schedule
    unread = schedule.reserve(SCRATCH, F32, (1, 1))
    a, b = (unread.broadcast((*batch, extent, 1)) for extent in (m, n))
    fusion = collapse(GemmProblem(a, b, F32, fusion), MAX_EXTENT).fusion
    shape = fusion.outputs[0].view.shape
    add_reduce(schedule, View(SCRATCH, F32, (0, *shape), (*[0] * len(shape), 1)), fusion, gpu)
    return schedule


def add_reduce(schedule: Schedule, partials: View, fusion: Fusion, gpu: Gpu) -> None:
    """`partials` is (parts, ..., M, N), with at least one batch axis, which are those of the epilogue's views."""
    if math.prod(partials.shape[1:]) == 0:
        zero_empty_sums(schedule, fusion, gpu)
    else:
        chosen(ReduceProblem(partials, fusion), Config(), gpu).add_to(schedule)
