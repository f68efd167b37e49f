"""Rearranges a problem's views until a kernel can read them: merges batch axes, and copies if nothing else helps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from cutlass_ops.arguments.dtypes import F16, FP8, I8, DType
from cutlass_ops.arguments.operands import ENCODED
from cutlass_ops.arguments.symbolic import example, round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View, layout_of
from cutlass_ops.families.choosing import chosen
from cutlass_ops.families.copy import CopyProblem
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.families.problem import Config, Gathering, GemmProblem, Gpu
from cutlass_ops.families.schedule import SCRATCH, ZEROED, Schedule

Held = TypeVar("Held", GemmProblem, Fusion)


def can_merge(view: View, dim: int) -> bool:
    return view.shape[dim + 1] == 1 or view.strides[dim] == view.strides[dim + 1] * view.shape[dim + 1]


def merged_with_next(view: View, dim: int) -> View:
    stride = view.strides[dim + (view.shape[dim + 1] > 1)]
    shape = (*view.shape[:dim], view.shape[dim] * view.shape[dim + 1], *view.shape[dim + 2 :])
    return replace(view, shape=shape, strides=(*view.strides[:dim], stride, *view.strides[dim + 2 :]))


def _batch_into_rows(problem: GemmProblem, max_rows: int) -> GemmProblem:
    """`(batch, tokens, K) @ weight` is one tall product, whose tiles are full even if `tokens` is small."""
    dim, fusion = len(problem.batch) - 1, problem.fusion
    a_scales, b_scales = ([view for each in side for view in each.views] for side in problem.scales)
    if (
        any(view.strides[dim] != 0 for view in (problem.b, problem.second_b, *problem.addend[1:], *b_scales) if view)
        or problem.gatherings[0]
        or problem.slice
        or any(each.block[0] > 1 for each in problem.scales[0])
        or problem.batch[dim] * problem.m > max_rows
        or not all(can_merge(view, dim) for view in (problem.a, *problem.addend[:1], *a_scales, *fusion.views))
        or any(output.reduction in ENCODED and output.reduced[1] for output in fusion.outputs)
        or (problem.m > 1 and any(output.reduced[0] != output.reduced[1] for output in fusion.outputs))
    ):
        return problem
    fusion = fusion.with_views(lambda view: merged_with_next(view, dim))
    outputs = tuple(s._replace(reduced=(s.reduced[0], s.reduced[0], s.reduced[2])) for s in fusion.outputs)
    kept = [*range(dim), -2, -1]
    b, second = problem.b.arranged(kept), problem.second_b and problem.second_b.arranged(kept)
    addend = problem.addend and (merged_with_next(problem.addend[0], dim), problem.addend[1].arranged(kept))
    fusion = replace(fusion, outputs=outputs)
    a, (left, right) = merged_with_next(problem.a, dim), problem.scales
    left = tuple(each.with_views(lambda view: merged_with_next(view, dim)) for each in left)
    right = tuple(each.with_views(lambda view: view.arranged(kept)) for each in right)
    return replace(problem, a=a, b=b, second_b=second, addend=addend, fusion=fusion, scales=(left, right))


def by_extent(extents: Sequence[int]) -> list[int]:
    """The axes, with the longest last."""
    return sorted(range(len(extents)), key=lambda dim: example(extents[dim]))


def merged_where_possible(holder: Held, axes: int) -> Held:
    """Merges adjacent ones of the first `axes` axes, in all the views of a problem or a fusion."""
    for dim in reversed(range(axes - 1)):
        if all(can_merge(view, dim) for view in holder.views):
            holder = holder.with_views(functools.partial(merged_with_next, dim=dim))
    return holder


def collapse(problem: GemmProblem, max_rows: int) -> GemmProblem:
    """As few batch axes as the strides allow, but at least one, with the longest last."""
    kept = [dim for dim, extent in enumerate(problem.batch) if extent > 1]
    problem = problem.with_views(lambda view: view.arranged([*kept, -2, -1]))
    problem = merged_where_possible(problem, len(kept))
    if problem.batch:
        problem = _batch_into_rows(problem, max_rows)
    order: list[int | None] = [*by_extent(problem.batch)] or [None]
    return problem.with_views(lambda view: view.arranged([*order, -2, -1]))


def add_copy(schedule: Schedule, source: View, target: View, gpu: Gpu, gathering: Gathering | None = None) -> None:
    """Where `target` is larger than `source` it gets zeros."""
    chosen(CopyProblem(source, target, gathering), Config(), gpu).add_to(schedule)


def add_zeroing(schedule: Schedule, view: View, gpu: Gpu) -> None:
    if view.size:
        target = view.arranged([*[None] * (3 - view.rank), *range(view.rank)])
        add_copy(schedule, target.narrowed(-1, 0, 0), target, gpu)


def zero_empty_sums(schedule: Schedule, fusion: Fusion, gpu: Gpu) -> None:
    """All that an empty product has to write."""
    for output in (each for each in fusion.outputs if each.reduction):
        reduced = (output.reduced[0],) * (output.view.rank - 2) + output.reduced[1:]
        shape = tuple(1 if gone else extent for gone, extent in zip(reduced, output.view.shape, strict=True))
        add_zeroing(schedule, replace(output.view, shape=shape), gpu)


def k_major_copy(
    schedule: Schedule,
    view: View,
    gpu: Gpu,
    dtype: DType | None = None,
    k: int | None = None,
    gathering: Gathering | None = None,
) -> View:
    """A packed copy, of type `dtype` and padded to `k`. A broadcast batch is copied once."""
    batch = view.shape[:-2]
    distinct = tuple(1 if stride == 0 else extent for extent, stride in zip(batch, view.strides, strict=False))
    matrix = (view.shape[-2], k or view.shape[-1])
    target = schedule.reserve(SCRATCH, dtype or view.dtype, (*distinct, *matrix))
    add_copy(schedule, replace(view, shape=(*distinct, *view.shape[-2:])), target, gpu, gathering)
    return target.broadcast((*batch, *matrix))


def with_gathered_copies(schedule: Schedule, problem: GemmProblem, gpu: Gpu) -> GemmProblem:
    """For a kernel that cannot gather."""

    def copied(view: View, gathering: Gathering | None) -> View:
        if gathering is None or not view.size:
            return view
        if gathering.axis == -2:
            return k_major_copy(schedule, view, gpu, gathering=gathering)
        return k_major_copy(schedule, view.transposed(), gpu, gathering=gathering._replace(axis=-2)).transposed()

    a, b = map(copied, (problem.a, problem.b), problem.gatherings)
    return replace(problem, a=a, b=b, gatherings=(None, None))


def with_batch_in_k(schedule: Schedule, view: View, gpu: Gpu) -> View:
    """A batch of (K, N) as one tall matrix. It is copied if its strides do not allow that."""
    tall = view.arranged([*(dim for dim in range(view.rank - 1) if view.shape[dim] != 1), -1])
    if not all(can_merge(tall, dim) for dim in range(tall.rank - 2)):
        copy = schedule.reserve_matrices(view.dtype, tall.shape)
        if copy.size:
            add_copy(schedule, tall, copy, gpu)
        tall = copy
    while tall.rank > 2:
        tall = merged_with_next(tall, 0)
    return tall if tall.rank == 2 else tall.arranged([None, 0])


def with_zero_operands(schedule: Schedule, problem: GemmProblem) -> GemmProblem:
    """CUTLASS cannot take K = 0, so that product is made from a few columns of zeros."""

    def zeros(view: View) -> View:
        matrix = (view.shape[-2], MAX_ALIGNMENT)
        return schedule.reserve(ZEROED, view.dtype, matrix).broadcast((*problem.batch, *matrix))

    return replace(problem, a=zeros(problem.a), b=zeros(problem.b))


def with_readable_operands(schedule: Schedule, problem: GemmProblem, gpu: Gpu) -> GemmProblem:
    """Leaves A and B as they are wherever a kernel exists for them."""
    operands = [problem.a, problem.b]
    if problem.a.dtype in FP8 and gpu.capability < 89:  # No fp8 tensor cores; f16 holds every fp8 value.
        a, b = (k_major_copy(schedule, view, gpu, F16) for view in operands)
        return replace(problem, a=a, b=b)

    # With an 8-bit operand the tensor cores take both only K-major. Only int8 on its own has a kernel that
    # reads single bytes; the others use cp.async, which moves at least four.
    has_bytes = any(view.dtype.bytes == 1 for view in operands)
    least = 4 if has_bytes and not all(view.dtype is I8 for view in operands) else 1
    k = problem.k if problem.k % least == 0 else round_up(problem.k, MAX_ALIGNMENT)
    for index, view in enumerate(operands):
        layout = layout_of(view)
        if layout is None or k != problem.k or (has_bytes and (layout != "row" or view.alignment(layout) < least)):
            operands[index] = k_major_copy(schedule, view, gpu, k=k)
    return replace(problem, a=operands[0], b=operands[1])
