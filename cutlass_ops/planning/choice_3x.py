"""Chooses a 3.x kernel: its tile, which operand goes first, and whether its blocks share tiles along K."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from cutlass_ops.arguments.gemm import EVICT_FIRST, EVICT_NORMAL
from cutlass_ops.arguments.symbolic import example, heuristic
from cutlass_ops.arguments.views import Dynamic
from cutlass_ops.emitter.elastic import Elastic3x
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.stream_k import StreamK3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning import elastic
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices, GemmProblem
from cutlass_ops.planning.rounding import ceil_div
from cutlass_ops.planning.rules_3x import Form, form_of, hardware, kernel_for, objection
from cutlass_ops.planning.stream_k import counting_objection
from cutlass_ops.planning.timing_3x import Estimate, blocks_of, estimate
from cutlass_ops.planning.tma import tma_visitor

_MOST_BATCHES = 2**20
"""CUTLASS counts a launch's tiles in an int."""
_LEAST_ROWS = 64
"""Of a WGMMA instruction. Its columns go down to 8, so a short M belongs there."""
_STEPS_TO_SWAP, _STEPS_TO_PAIR, _STEPS_TO_SPLIT = 8, 32, 96
"""Along K. In a shorter product these gain too little to be worth another compile."""


class _Option(NamedTuple):
    tile: Tile
    kind: type[Gemm3x] = Gemm3x
    swaps: bool = False


def step_of(problem: GemmProblem) -> int:
    """The usual tile.k: one line of shared memory."""
    return 128 // max(problem.a.dtype.bytes, problem.b.dtype.bytes)


def _has_steps(problem: GemmProblem, steps: int) -> bool:
    return isinstance(problem.k, Dynamic) or example(problem.k) >= steps * step_of(problem)


def is_worth_splitting(problem: GemmProblem, choices: Choices) -> bool:
    return choices.scheduler == "auto" and _has_steps(problem, _STEPS_TO_SPLIT)


def _whole_tiles(form: Form) -> Iterator[_Option]:
    """Few, since each takes seconds to compile. Ping-pong hides an epilogue behind the next tile."""
    problem, k = form.whole, step_of(form.whole)
    yield _Option(Tile(64, 128, k, schedule="pingpong"))
    if form.pairing is None and _has_steps(problem, _STEPS_TO_SWAP):
        # Exact fp8 cannot take longer steps. Narrow weights go first in any case.
        depth = k if problem.a.dtype.bytes == problem.b.dtype.bytes == 1 else 2 * k
        yield _Option(Tile(64, 32, depth, schedule="pingpong"), swaps=form.can_transpose)
    if form.uses_registers:
        yield _Option(Tile(128, 128, k, cluster=(2, 1), schedule="cooperative"))
        return
    if _has_steps(problem, _STEPS_TO_PAIR):
        yield _Option(Tile(64, 128, k, cluster=(2, 1), schedule="pingpong"))
    yield _Option(Tile(128, 128, k, cluster=(2, 1)))  # Cooperative where ping-pong has too few registers.
    yield from (_Option(Tile(128, n, k, None, (2, 1), "pingpong")) for n in ((192,) if form.pairing else (160, 192)))


def _options(form: Form, choices: Choices) -> Iterator[_Option]:
    problem, tile = form.whole, choices.tile
    swaps = tile is not None and form.can_transpose and tile.n < _LEAST_ROWS and example(problem.m) < example(problem.n)
    swaps = swaps if choices.swaps is None else choices.swaps and form.can_transpose
    if not choices.splits_k:
        yield from [_Option(tile, Elastic3x if choices.width else Gemm3x, swaps)] if tile else _whole_tiles(form)
    if choices.splits_k or is_worth_splitting(problem, choices):
        yield _Option(tile or Tile(128, 128, step_of(problem), cluster=(1, 2)), StreamK3x, swaps)


def _objection(kernel: Gemm3x, problem: GemmProblem, choices: Choices, gpu: Gpu) -> str | None:
    if reason := objection(kernel, gpu):
        return reason
    if isinstance(kernel, StreamK3x):
        return counting_objection(blocks_of(kernel.tile, problem), ceil_div(problem.k, kernel.tile.k))
    return elastic.objection(kernel, choices.width, problem.n) if isinstance(kernel, Elastic3x) else None


@heuristic()
def _estimate(kernel: Gemm3x, problem: GemmProblem, choices: Choices, gpu: Gpu) -> Estimate:
    timed = elastic.narrowed(kernel, choices.width) if isinstance(kernel, Elastic3x) else kernel
    return estimate(timed, problem, choices, gpu)


@heuristic()
def _cache_hints(tile: Tile, problem: GemmProblem) -> dict[str, int]:
    """In decoding the weights are the first operand and are read once, so they should not push others out of L2."""
    is_read_once = problem.n <= min(tile.n, _LEAST_ROWS) < problem.m and math.prod(problem.batch) == 1
    return {"hint_A": EVICT_FIRST if is_read_once else EVICT_NORMAL, "hint_B": EVICT_NORMAL}


def candidate(problem: GemmProblem, choices: Choices, gpu: Gpu) -> Candidate | str:
    """The kernel to use, or why there is none."""
    straight = form_of(problem, gpu)
    if isinstance(straight, str):
        return straight
    options = list(_options(straight, choices))
    forms = {swaps: straight.transposed() if swaps else straight for swaps in {option.swaps for option in options}}
    visitors = {swaps: tma_visitor(form.problem.fusion) for swaps, form in forms.items()}
    kernels = {
        kernel_for(o.kind, forms[o.swaps], visitors[o.swaps], o.tile, choices, gpu): forms[o.swaps] for o in options
    }
    reasons = {kernel: _objection(kernel, form.whole, choices, gpu) for kernel, form in kernels.items()}
    legal = tuple(kernel for kernel, reason in reasons.items() if reason is None)
    if not legal:
        return next(filter(None, reasons.values()))
    estimates = {kernel: _estimate(kernel, kernels[kernel].whole, choices, gpu) for kernel in legal}
    kernel, best = min(estimates.items(), key=lambda pair: pair[1].time)
    form = kernels[kernel]
    settings = {**form.settings, **hardware(gpu), **_cache_hints(kernel.tile, form.whole), **best.settings}
    if isinstance(kernel, Elastic3x):
        settings |= elastic.settings(kernel, choices.width, form.problem.n)
    return Candidate(kernel, form.problem, legal, _MOST_BATCHES, settings, best.workspace, best.time)
