"""Reduces any number of broadcast batch axes to the one that a kernel has."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from cutlass_ops.arguments.limits import MAX_LAUNCHES, check_limit
from cutlass_ops.arguments.symbolic import ceil_div, example, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.problem import GemmProblem

Held = TypeVar("Held", GemmProblem, Fusion)

MAX_GRID_BATCHES = 65535
"""The limit of a grid's y and z."""


def can_merge(view: View, dim: int) -> bool:
    return view.shape[dim + 1] == 1 or view.strides[dim] == view.strides[dim + 1] * view.shape[dim + 1]


def merged_with_next(view: View, dim: int) -> View:
    stride = view.strides[dim + (view.shape[dim + 1] > 1)]
    shape = (*view.shape[:dim], view.shape[dim] * view.shape[dim + 1], *view.shape[dim + 2 :])
    return replace(view, shape=shape, strides=(*view.strides[:dim], stride, *view.strides[dim + 2 :]))


def _batch_into_rows(problem: GemmProblem, max_rows: int) -> GemmProblem:
    """`(batch, tokens, K) @ weight` is one tall product, whose tiles are full even if `tokens` is small."""
    dim, fusion = len(problem.batch) - 1, problem.fusion
    if (
        any(view.strides[dim] != 0 for view in (problem.b, problem.second_b) if view)
        or problem.batch[dim] * problem.m > max_rows
        or not all(can_merge(view, dim) for view in (problem.a, *fusion.views))
        or (problem.m > 1 and any(output.reduced[0] != output.reduced[1] for output in fusion.outputs))
    ):
        return problem
    fusion = fusion.with_views(lambda view: merged_with_next(view, dim))
    outputs = tuple(s._replace(reduced=(s.reduced[0], s.reduced[0], s.reduced[2])) for s in fusion.outputs)
    kept = [*range(dim), -2, -1]
    b, second = problem.b.arranged(kept), problem.second_b and problem.second_b.arranged(kept)
    return replace(
        problem, a=merged_with_next(problem.a, dim), b=b, second_b=second, fusion=replace(fusion, outputs=outputs)
    )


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


def slices(batch: tuple[int, ...], most: int) -> Iterator[tuple[int, Callable[[View], View]]]:
    """For each launch: the number of its first batch, and what cuts its (batch, rows, columns) out of a view."""
    launches = example(math.prod(batch[:-1]) * ceil_div(batch[-1], most))
    check_limit(launches, MAX_LAUNCHES, "launches, as its batch axes do not merge", "Make the operands contiguous.")
    for count, outer in enumerate(itertools.product(*map(range, batch[:-1]))):
        for start in (index * most for index in range(ceil_div(batch[-1], most))):

            def cut(view: View, outer: tuple[int, ...] = outer, start: int = start) -> View:
                for dim, index in enumerate(outer):
                    view = view.narrowed(dim, index, 1)
                return view.narrowed(-3, start, smallest(most, batch[-1] - start)).arranged([-3, -2, -1])

            yield count * batch[-1] + start, cut
