"""Reduces any number of broadcast batch axes to the one that a kernel has."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from cutlass_ops.arguments.views import View
from cutlass_ops.planning.problem import GemmProblem

MOST_GRID_BATCHES = 65535
"""The limit of a grid's y and z."""


def can_merge(view: View, dim: int) -> bool:
    return view.shape[dim + 1] == 1 or view.strides[dim] == view.strides[dim + 1] * view.shape[dim + 1]


def merged_with_next(view: View, dim: int) -> View:
    stride = view.strides[dim + (view.shape[dim + 1] > 1)]
    shape = (*view.shape[:dim], view.shape[dim] * view.shape[dim + 1], *view.shape[dim + 2 :])
    return replace(view, shape=shape, strides=(*view.strides[:dim], stride, *view.strides[dim + 2 :]))


def _batch_into_rows(problem: GemmProblem, most_rows: int) -> GemmProblem:
    """`(batch, tokens, K) @ weight` is one tall product, whose tiles are full even if `tokens` is small."""
    dim, fusion = len(problem.batch) - 1, problem.fusion
    if (
        problem.b.strides[dim] != 0
        or problem.batch[dim] * problem.m > most_rows
        or not all(can_merge(view, dim) for view in (problem.a, *fusion.views))
        or (problem.m > 1 and any(sink.reduced[0] != sink.reduced[1] for sink in fusion.sinks))
    ):
        return problem
    fusion = fusion.with_views(lambda view: merged_with_next(view, dim))
    sinks = tuple(replace(s, reduced=(s.reduced[0], s.reduced[0], s.reduced[2])) for s in fusion.sinks)
    b = problem.b.arranged([*range(dim), -2, -1])
    return replace(problem, a=merged_with_next(problem.a, dim), b=b, fusion=replace(fusion, sinks=sinks))


def collapse(problem: GemmProblem, most_rows: int) -> GemmProblem:
    """As few batch axes as the strides allow, but at least one, with the longest last."""
    kept = [dim for dim, extent in enumerate(problem.batch) if extent > 1]
    problem = problem.with_views(lambda view: view.arranged([*kept, -2, -1]))
    for dim in reversed(range(len(kept) - 1)):
        if all(can_merge(view, dim) for view in (problem.a, problem.b, *problem.fusion.views)):
            problem = problem.with_views(lambda view, dim=dim: merged_with_next(view, dim))  # type: ignore[misc]
    if problem.batch:
        problem = _batch_into_rows(problem, most_rows)
    order: list[int | None] = [*sorted(range(len(problem.batch)), key=problem.batch.__getitem__)] or [None]
    return problem.with_views(lambda view: view.arranged([*order, -2, -1]))


def slices(batch: tuple[int, ...], most: int) -> Iterator[tuple[int, Callable[[View], View]]]:
    """For each launch: the number of its first batch, and what cuts its (batch, rows, columns) out of a view."""
    for count, outer in enumerate(itertools.product(*map(range, batch[:-1]))):
        for start in range(0, batch[-1], most):

            def cut(view: View, outer: tuple[int, ...] = outer, start: int = start) -> View:
                for dim, index in enumerate(outer):
                    view = view.narrowed(dim, index, 1)
                return view.narrowed(-3, start, min(most, batch[-1] - start)).arranged([-3, -2, -1])

            yield count * batch[-1] + start, cut
