"""From a list of products to grouped launches. The host knows every size, and uploads the kernel's tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cutlass_ops.arguments.symbolic import example, largest, round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, Layout, View, packed
from cutlass_ops.emitter.copy import Copy
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.planning.candidate import Candidate, refusal
from cutlass_ops.planning.choice_grouped import Sizes, grouped_candidate
from cutlass_ops.planning.gating import branch, in_halves, in_two
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.repacking import (
    k_major_copy,
    layouts_of,
    with_readable_operands,
    with_zero_operands,
    zero_empty_sums,
)
from cutlass_ops.planning.routing import gemm_arguments, reduction_workspace
from cutlass_ops.planning.schedule import Launch, Schedule
from cutlass_ops.planning.tables import Tables
from cutlass_ops.planning.tma import tma_objection


def schedule_listed(problems: Sequence[GemmProblem], config: Config, gpu: Gpu) -> Schedule:
    """Each problem has one batch axis, of extent 1."""
    schedule = Schedule()
    alike: dict[object, list[GemmProblem]] = {}
    for problem in problems:
        if problem.m and problem.n:
            alike.setdefault(_kind(problem), []).append(problem)
        else:
            zero_empty_sums(schedule, problem.fusion, gpu)
    for groups in alike.values():
        _add_groups(schedule, groups, config, gpu)
    has_sums = any(output.reduction for problem in problems for output in problem.fusion.outputs)
    schedule.takes_empty_groups = not (has_sums or any(isinstance(launch.kernel, Copy) for launch in schedule.launches))
    return schedule


def _kind(problem: GemmProblem) -> object:
    """What products must share to be in one kernel: their types and their formula."""
    fusion = problem.fusion
    inputs = tuple((s.name, s.dtype, s.is_read, isinstance(s.origin, View)) for s in fusion.inputs)
    outputs = tuple((s.name, s.view.dtype, s.reduction, s.reduced) for s in fusion.outputs)
    return problem.a.dtype, problem.b.dtype, fusion.formula, fusion.pairing, inputs, outputs


def _shared_layouts(views: Sequence[View]) -> list[Layout]:
    return [layout for layout in ("row", "column") if all(layout in layouts_of(view) for view in views)]


def _readable(schedule: Schedule, groups: list[GemmProblem], gpu: Gpu) -> list[GemmProblem]:
    """With one layout for every A and one for every B. A product with K = 0 reads neither."""
    if not any(group.k for group in groups):
        groups = [with_zero_operands(schedule, groups[0]), *groups[1:]]
    groups = [with_readable_operands(schedule, group, gpu) if group.k else group for group in groups]
    like = next(group for group in groups if group.k)

    def unified(views: list[View], like: View) -> list[View]:
        views = [view if view.size else View(view.buffer, like.dtype, view.shape, (0, 0, 0)) for view in views]
        if _shared_layouts(views):
            return views
        return [view if "row" in layouts_of(view) else k_major_copy(schedule, view, gpu) for view in views]

    pairs = zip(unified([g.a for g in groups], like.a), unified([g.b for g in groups], like.b), strict=True)
    return [replace(group, a=a, b=b) for group, (a, b) in zip(groups, pairs, strict=True)]


def _standing_for(views: Sequence[View], shape: tuple[int, int]) -> View:
    """An epilogue's view that has only what all of these have: broadcast axes, a layout, an alignment."""
    first = views[0]
    name = first.buffer if first.buffer == INDEX_BUFFER else first.buffer.partition("[")[0]
    varies = [
        all(view.strides[dim] for view in views) or any(view.strides[dim] and view.shape[dim] > 1 for view in views)
        for dim in (-2, -1)
    ]
    if not all(varies):
        return View(name, first.dtype, (1, *shape), (0, *map(int, varies)))
    if not _shared_layouts(views):
        return View(name, first.dtype, (1, *shape), (0, 2 * shape[1], 2))
    return replace(_common_matrix(views, shape), buffer=name)


def _common_matrix(views: Sequence[View], shape: tuple[int, int], parts: Sequence[View] = ()) -> View:
    """In a layout that all of these have, and aligned no better than any of them or of their `parts`."""
    layout = max(_shared_layouts(views), key=lambda layout: min(view.alignment(layout) for view in views))
    alignment = min(view.alignment(layout) for view in (*views, *parts) if view.has_layout(layout))
    if any(map(tma_objection, views)):
        alignment = min(alignment, MAX_ALIGNMENT // 2)
    return replace(packed(views[0].buffer, views[0].dtype, (1, *shape), layout), base_alignment=alignment)


def _typical(groups: list[GemmProblem]) -> GemmProblem:
    """One product that a kernel can do only if it can do them all."""
    first, reading = groups[0], [group for group in groups if group.k]
    m, n, k = (round_up(largest(*extents), 2 * MAX_ALIGNMENT) for extents in zip(*map(_sizes, groups), strict=True))
    halves = [branch(group, index) for group in reading for index in (0, 1)] if first.fusion.pairing else []
    shape = (m, n // 2 if first.fusion.pairing else n)
    operands = (_standing_for(views, shape) for views in zip(*(group.fusion.views for group in groups), strict=True))
    a = _common_matrix([group.a for group in reading], (m, k))
    b = _common_matrix([group.b for group in reading], (n, k), halves)
    return replace(first, a=a, b=b, fusion=first.fusion.with_views(lambda _: next(operands)))


def _sizes(group: GemmProblem) -> tuple[int, int, int]:
    return group.m, group.n, group.k


def _add_groups(schedule: Schedule, groups: list[GemmProblem], config: Config, gpu: Gpu) -> None:
    groups = _readable(schedule, groups, gpu)
    sizes: list[Sizes] = [(example(group.m), example(group.n), example(group.k)) for group in groups]
    found = grouped_candidate(_typical(groups), sizes, None, config, gpu)
    if isinstance(found, Candidate):
        _add_launch(schedule, groups, found, gpu)
    elif groups[0].fusion.pairing is not None:
        halves = [in_two(g, schedule.reserve_matrices(g.accumulator, (1, g.m, g.n // 2))) for g in groups]
        for products in zip(*halves, strict=True):
            _add_groups(schedule, list(products), config, gpu)
    else:
        raise refusal(found, config)


def _add_launch(schedule: Schedule, groups: list[GemmProblem], candidate: Candidate, gpu: Gpu) -> None:
    schedule.time += candidate.time
    kernel, each = candidate.kernel, []
    for group in groups:
        shared = reduction_workspace(schedule, group.fusion, kernel.visitor, (kernel.tile.m, kernel.output_n))
        each.append(gemm_arguments(in_halves(group) if candidate.problem.second_b else group, shared, first_batch=0))
    tables = Tables(schedule, kernel, len(groups))
    tables.upload(schedule, each, gpu)
    arguments = replace(each[0], settings={**candidate.settings, "groups": len(groups)}, views=tables.views)
    schedule.launches.append(Launch(kernel, arguments, candidate.alternatives))
