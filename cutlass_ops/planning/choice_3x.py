"""Chooses a 3.x kernel: its tile, which operand goes first, and whether its blocks share tiles along K."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.gemm import EVICT_FIRST, EVICT_NORMAL
from cutlass_ops.arguments.symbolic import example, heuristic
from cutlass_ops.emitter.elastic import Elastic3x
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.stream_k import StreamK3x
from cutlass_ops.planning import elastic
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.menu_3x import LEAST_ROWS, options
from cutlass_ops.planning.problem import ANY_WIDTH, Choices, GemmProblem
from cutlass_ops.planning.rounding import ceil_div
from cutlass_ops.planning.rules_3x import form_of, hardware, kernel_for, objection
from cutlass_ops.planning.stream_k import counting_objection
from cutlass_ops.planning.timing_3x import Estimate, blocks_of, estimate
from cutlass_ops.planning.tma import tma_visitor

_MOST_BATCHES = 2**20
"""CUTLASS counts a launch's tiles in an int."""


class _Entry(NamedTuple):
    kernel: Gemm3x
    width: int
    swaps: bool


def _widths(kernel: Gemm3x, problem: GemmProblem, choices: Choices) -> list[int]:
    if not isinstance(kernel, Elastic3x):
        return [kernel.tile.n]
    return [choices.width] if choices.width > 0 else elastic.useful_widths(kernel, example(problem.n))


def _size_objection(kernel: Gemm3x, width: int, problem: GemmProblem) -> str | None:
    if isinstance(kernel, StreamK3x):
        return counting_objection(blocks_of(kernel.tile, problem), ceil_div(problem.k, kernel.tile.k))
    return elastic.width_objection(kernel, width, problem.n) if isinstance(kernel, Elastic3x) else None


@heuristic()
def _cache_hints(width: int, problem: GemmProblem) -> dict[str, int]:
    """In decoding the weights are the first operand and are read once, so they should not push others out of L2."""
    is_read_once = problem.n <= min(width, LEAST_ROWS) < problem.m and math.prod(problem.batch) == 1
    return {"hint_A": EVICT_FIRST if is_read_once else EVICT_NORMAL, "hint_B": EVICT_NORMAL}


def candidate(problem: GemmProblem, choices: Choices, gpu: Gpu) -> Candidate | str:
    """The kernel to use, or why there is none."""
    straight = form_of(problem, gpu)
    if isinstance(straight, str):
        return straight
    menu = list(options(problem, straight, choices))
    forms = {swaps: straight.transposed() if swaps else straight for swaps in {option.swaps for option in menu}}
    visitors = {swaps: tma_visitor(form.problem.fusion) for swaps, form in forms.items()}
    reasons: list[str] = []
    estimates: list[tuple[Estimate, _Entry]] = []
    for tile, kind, swaps in menu:
        kernel, whole = kernel_for(kind, forms[swaps], visitors[swaps], tile, choices, gpu), forms[swaps].whole
        if reason := objection(kernel, gpu) or (isinstance(kernel, Elastic3x) and elastic.objection(kernel)):
            reasons.append(reason)
            continue
        with heuristic():
            for width in _widths(kernel, whole, choices):
                if reason := _size_objection(kernel, width, whole):
                    reasons.append(reason)
                else:
                    estimates.append((estimate(kernel, width, whole, choices, gpu), _Entry(kernel, width, swaps)))
    if not estimates:
        return reasons[0]

    best, (kernel, width, swaps) = min(estimates, key=lambda pair: pair[0].time)
    form = forms[swaps]
    _size_objection(kernel, width, form.whole)  # An export has to require this of the winner, and of no other.
    settings = {**form.settings, **hardware(gpu), **_cache_hints(width, form.whole), **best.settings}
    if isinstance(kernel, Elastic3x):
        settings |= elastic.settings(kernel, width, form.problem, gpu, best.has_tail)
    legal = tuple(dict.fromkeys(entry.kernel for _, entry in estimates))
    pinned = replace(choices, tile=kernel.tile, swaps=swaps, width=ANY_WIDTH if isinstance(kernel, Elastic3x) else 0)
    return Candidate(kernel, form.problem, legal, _MOST_BATCHES, settings, best.workspace, best.time, pinned)
