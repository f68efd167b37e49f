"""Chooses a 3.x kernel: its tile, which operand goes first, and whether its blocks share tiles along K."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.stream_k import StreamK3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices, GemmProblem
from cutlass_ops.planning.rules_3x import Form, form_of, hardware, kernel_for, objection
from cutlass_ops.planning.timing_3x import estimate
from cutlass_ops.planning.tma import tma_visitor

_MOST_BATCHES = 2**20
"""CUTLASS counts a launch's tiles in an int."""
_LEAST_ROWS = 64
"""Of a WGMMA instruction. Its columns go down to 8, so a short M belongs there."""


def _default_tiles(form: Form, k: int) -> list[Tile]:
    """Few, since each takes most of a minute to compile. Ping-pong hides an epilogue behind the next tile."""
    small = Tile(64, 128, k, schedule="pingpong")
    if form.uses_registers:
        return [small, Tile(128, 128, k, cluster=(2, 1), schedule="cooperative")]
    wide = (192,) if form.pairing else (160, 192)
    # The square tile turns cooperative where ping-pong has too few registers.
    return [small, Tile(128, 128, k, cluster=(2, 1)), *(Tile(128, n, k, None, (2, 1), "pingpong") for n in wide)]


def _options(form: Form, choices: Choices) -> Iterator[tuple[type[Gemm3x], Tile, bool]]:
    """Each kind of kernel and tile that may be used, and whether it swaps the operands."""
    problem = form.whole
    k = 128 // max(problem.a.dtype.bytes, problem.b.dtype.bytes)
    if tile := choices.tile:
        swaps = form.can_transpose and tile.n < _LEAST_ROWS and problem.m < problem.n
        yield StreamK3x if choices.splits_k else Gemm3x, tile, swaps
        return
    if not choices.splits_k:
        yield from ((Gemm3x, tile, False) for tile in _default_tiles(form, k))
    if choices.splits_k:
        yield StreamK3x, Tile(128, 128, k, cluster=(2, 1)), False


def candidate(problem: GemmProblem, choices: Choices, gpu: Gpu) -> Candidate | str:
    """The kernel to use, or why there is none."""
    straight = form_of(problem, gpu)
    if isinstance(straight, str):
        return straight

    @functools.cache
    def seen(swaps: bool):  # type: ignore[no-untyped-def]
        form = straight.transposed() if swaps else straight
        return form, tma_visitor(form.problem)

    forms = {
        kernel_for(kind, *seen(swaps), tile, choices, gpu): seen(swaps)[0]
        for kind, tile, swaps in _options(straight, choices)
    }
    legal = tuple(kernel for kernel in forms if objection(kernel, gpu) is None)
    if not legal:
        return objection(next(iter(forms)), gpu) or ""
    best, kernel = min(((estimate(k, forms[k].whole, choices, gpu), k) for k in legal), key=lambda pair: pair[0].cycles)
    settings = {**forms[kernel].settings, **hardware(gpu), **best.settings}
    return Candidate(kernel, forms[kernel].problem, legal, _MOST_BATCHES, settings, best.workspace)
