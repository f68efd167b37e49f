"""From groups of products to their launches: either one product that `offsets` cut on the device, or a list of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cutlass_ops.arguments.dtypes import F16, FP8, I8
from cutlass_ops.arguments.symbolic import ceil_div, common_divisor, example, largest, round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, Layout, View, layout_of, layouts_of, packed
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.families.choosing import Choice, choose, choose_on_hopper, refusal
from cutlass_ops.families.copy import Copy
from cutlass_ops.families.fusion import storing_accumulator
from cutlass_ops.families.groups import GroupedProblem, GroupSizes, Offsets
from cutlass_ops.families.problem import Config, GemmProblem, Gpu, branch, in_two
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.families.sm90.rules import tma_objection
from cutlass_ops.lowering.elementwise import add_after_product
from cutlass_ops.lowering.gemm import add_product
from cutlass_ops.lowering.layouts import (
    add_zeroing,
    k_major_copy,
    with_gathered_copies,
    with_readable_operands,
    with_zero_operands,
    zero_empty_sums,
)
from cutlass_ops.lowering.quantized import check_target, with_readable_codes


def schedule_with_offsets(problem: GemmProblem, offsets: Offsets, config: Config, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    is_empty, fusion = 0 in (*problem.batch, problem.m, problem.n), problem.fusion
    if offsets.has_rest and (is_empty or fusion.moves_columns or any(output.reduced[1] for output in fusion.outputs)):
        _add_with_rest_apart(schedule, problem, offsets, config, gpu)
    elif not is_empty:
        _add_with_offsets(schedule, problem, offsets, config, gpu)
    elif offsets.axis == "k":
        zero_empty_sums(schedule, problem.fusion, gpu)
    else:  # No group has a row, or every row sum is over nothing.
        for view, _ in offsets.allocated:
            add_zeroing(schedule, view, gpu)
        if problem.batch[0]:
            zero_empty_sums(schedule, problem.fusion.with_views(lambda view: view.narrowed(0, 0, 1)), gpu)
    return schedule


def _readable_with_offsets(schedule: Schedule, problem: GemmProblem, offsets: Offsets, gpu: Gpu) -> GemmProblem:
    """A group can start anywhere, so an operand that is contiguous along the cut would have no alignment."""
    if problem.k == 0:
        problem = with_zero_operands(schedule, problem)
    if offsets.axis == "m":
        if "row" not in layouts_of(problem.a):
            problem = replace(problem, a=k_major_copy(schedule, problem.a, gpu))
        return with_readable_operands(schedule, problem, gpu)
    # Tensor cores take 8-bit operands only K-major, and only int8 on its own has a kernel that reads single bytes.
    if problem.a.dtype is problem.b.dtype is I8:
        return with_readable_operands(schedule, problem, gpu)
    dtype = F16 if problem.a.dtype in FP8 else max(problem.a.dtype, problem.b.dtype, key=lambda dtype: dtype.bytes)

    def across(view: View) -> View:
        if view.dtype is dtype and "column" in layouts_of(view):
            return view
        return k_major_copy(schedule, view.transposed(), gpu, dtype).transposed()

    return replace(problem, a=across(problem.a), b=across(problem.b))


def _with_alignment_of_groups(problem: GemmProblem, offsets: Offsets) -> GemmProblem:
    """With the alignment that every group keeps."""

    def lessened(operand: str, view: View) -> View:
        return replace(view, base_alignment=common_divisor(view.base_alignment, offsets.stride(operand, view)))

    fusion = problem.fusion.with_views(lambda view: lessened("", view))
    return replace(problem, a=lessened("A", problem.a), b=lessened("B", problem.b), fusion=fusion)


def _lies_across_cut(problem: GemmProblem, offsets: Offsets) -> bool:
    views, layout = ((problem.a,), "row") if offsets.axis == "m" else ((problem.a, problem.b), "column")
    return all(layout_of(view) == layout for view in views)


def _mean_sizes(problem: GemmProblem, offsets: Offsets) -> list[GroupSizes]:
    groups, m, n, k = map(example, (*problem.batch, problem.m, problem.n, problem.k))
    return [(m / groups, n, k) if offsets.axis == "m" else (m, n, ceil_div(k, groups))] * groups


def _add_with_offsets(schedule: Schedule, problem: GemmProblem, offsets: Offsets, config: Config, gpu: Gpu) -> None:
    def chosen(product: GemmProblem) -> Choice | list[str]:
        is_own = product.is_quantized or any(product.gatherings) or product.fusion.quantizes or offsets.has_rest
        grouped = GroupedProblem(_with_alignment_of_groups(product, offsets), _mean_sizes(product, offsets), offsets)
        return (choose_on_hopper if is_own else choose)(grouped, config, gpu)

    if problem.is_quantized:
        check_target(config, gpu)
        problem = with_readable_codes(schedule, problem, gpu)
    if any(problem.gatherings):
        if problem.k and _lies_across_cut(problem, offsets) and isinstance(found := chosen(problem), Choice):
            found.add_to(schedule)
            return
        problem = with_gathered_copies(schedule, problem, gpu)
    if not problem.is_quantized:
        problem = _readable_with_offsets(schedule, problem, offsets, gpu)
    (groups,), m, n, found = problem.batch, problem.m, problem.n, chosen(problem)
    if isinstance(found, Choice):
        found.add_to(schedule)
    elif offsets.has_rest:
        _add_with_rest_apart(schedule, problem, offsets, config, gpu)
    elif problem.fusion.pairing is not None:
        seconds = schedule.reserve_matrices(problem.accumulator, (1 if offsets.axis == "m" else groups, m, n // 2))
        first, second = in_two(problem, seconds.broadcast((groups, m, n // 2)))
        _add_with_offsets(schedule, first, replace(offsets, allocated=()), config, gpu)
        _add_with_offsets(schedule, second, offsets, config, gpu)
    else:
        raise refusal(found, config)


def _add_with_rest_apart(schedule: Schedule, problem: GemmProblem, offsets: Offsets, config: Config, gpu: Gpu) -> None:
    """The product goes to memory, with zeros past the last group. Then any epilogue can run on all of its rows."""
    sums = schedule.reserve_matrices(problem.accumulator, (1, problem.m, problem.n))
    if 0 in (*problem.batch, problem.m, problem.n):
        add_zeroing(schedule, sums, gpu)
    else:
        bare = replace(problem, fusion=storing_accumulator(sums.broadcast((*problem.batch, problem.m, problem.n))))
        whole = sums.narrowed(-1, 0, sums.strides[-2])
        _add_with_offsets(schedule, bare, Offsets("m", offsets.ends, [(whole, 1)]), config, gpu)
    add_after_product(schedule, problem.fusion.with_views(lambda view: view.narrowed(0, 0, 1)), sums, gpu)


def schedule_listed(problems: Sequence[GemmProblem], config: Config, gpu: Gpu) -> Schedule:
    """Each problem has one batch axis, of extent 1."""
    schedule = Schedule()
    alike, has_others = dict[object, list[GemmProblem]](), False
    for problem in problems:
        if (
            problem.is_quantized or any(problem.gatherings) or problem.fusion.quantizes
        ):  # A table has no room for these.
            add_product(schedule, problem, config, gpu)
            has_others = True
        elif problem.m and problem.n:
            alike.setdefault(_kind(problem), []).append(problem)
        else:
            zero_empty_sums(schedule, problem.fusion, gpu)
    for groups in alike.values():
        _add_groups(schedule, groups, config, gpu)
    has_sums = any(output.reduction for problem in problems for output in problem.fusion.outputs)
    schedule.takes_empty_groups = not (has_sums or has_others or any(type(each) is Copy for each in schedule.kernels))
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
    sizes: list[GroupSizes] = [(example(group.m), example(group.n), example(group.k)) for group in groups]
    found = choose(GroupedProblem(_typical(groups), sizes, groups=groups), config, gpu)
    if isinstance(found, Choice):
        found.add_to(schedule)
    elif groups[0].fusion.pairing is not None:
        halves = [in_two(g, schedule.reserve_matrices(g.accumulator, (1, g.m, g.n // 2))) for g in groups]
        for products in zip(*halves, strict=True):
            _add_groups(schedule, list(products), config, gpu)
    else:
        raise refusal(found, config)
