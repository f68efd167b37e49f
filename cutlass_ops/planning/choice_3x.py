"""Chooses a Hopper kernel: its tile, which operand goes first, and whether its blocks share tiles along K."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from cutlass_ops.arguments.sm90 import EVICT_FIRST, EVICT_NORMAL
from cutlass_ops.arguments.symbolic import ceil_div, heuristic
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.emitter.gemm_3x import HopperElastic, HopperGemm
from cutlass_ops.planning import elastic
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.menu_3x import MIN_ROWS, options
from cutlass_ops.planning.problem import ANY_WIDTH, Config, GemmProblem
from cutlass_ops.planning.rules_3x import form_of, kernel_for, objection
from cutlass_ops.planning.stream_k import counting_objection, workspace_bytes
from cutlass_ops.planning.stripes import Columns, box_settings, stripe_settings
from cutlass_ops.planning.timing_3x import Entrant, Estimate, Sizes, blocks_of, fastest, sharing_of
from cutlass_ops.planning.tma import tma_visitor

_MAX_BATCHES = 2**20
"""In one launch."""


def _widths(kernel: HopperGemm, n: int, config: Config) -> list[int]:
    if not isinstance(kernel, HopperElastic):
        return [kernel.tile.n]
    return [config.width] if config.width > 0 else elastic.useful_widths(kernel, n)


def _objection(kernel: HopperGemm, problem: GemmProblem, config: Config) -> str | None:
    if reason := objection(kernel):
        return reason
    if isinstance(kernel, HopperElastic):
        return elastic.objection(kernel, config.width)
    if kernel.shares_tiles:
        return counting_objection(blocks_of(kernel.tile, problem), ceil_div(problem.k, kernel.tile.k))
    return None


@heuristic()
def _cache_hint(width: int, problem: GemmProblem) -> int:
    """In decoding the weights are the first operand and are read once, so they should not push others out of L2."""
    is_read_once = problem.n <= min(width, MIN_ROWS) < problem.m and math.prod(problem.batch) == 1
    return EVICT_FIRST if is_read_once else EVICT_NORMAL


def _schedule_settings(
    kernel: HopperGemm, columns: Columns, best: Estimate, config: Config, gpu: Gpu, problem: GemmProblem
) -> dict[str, int]:
    settings = stripe_settings(kernel, (*problem.batch, *problem.outputs), columns, best.order, gpu)
    if kernel.shares_tiles:
        division = sharing_of(kernel, problem, config, gpu).division(best.splits)
        settings |= {
            "splits": division.splits,
            "shared_tiles": division.shared // kernel.cluster_size,
            BLOCKS: division.blocks,
        }
    return settings


def _candidate(
    kernel: HopperGemm,
    swaps: bool,
    best: Estimate,
    problem: GemmProblem,
    legal: list[HopperGemm],
    config: Config,
    gpu: Gpu,
) -> Candidate:
    width, (m, n) = best.width, problem.outputs
    columns = Columns.even(width * kernel.output_n // kernel.tile.n, n)
    if isinstance(kernel, HopperElastic) and best.has_tail and elastic.may_have_tail(kernel, math.prod(problem.batch)):
        columns = elastic.with_tail(kernel, width, problem.m, n, gpu.sm_count)
    shared = sharing_of(kernel, problem, config, gpu).max_shared if kernel.shares_tiles else 0
    return Candidate(
        kernel,
        problem,
        tuple(legal),
        _MAX_BATCHES,
        {**box_settings(kernel, m, n, columns), "hint_A": _cache_hint(width, problem)},
        workspace=workspace_bytes(kernel, shared),
        time=best.time,
        pinned=replace(
            config, tile=kernel.tile, swaps=swaps, width=ANY_WIDTH if isinstance(kernel, HopperElastic) else 0
        ),
        launch_settings=functools.partial(_schedule_settings, kernel, columns, best, config, gpu),
        counters=shared * kernel.team_threads // 32,
        tiles_n=columns.wide + columns.tail,
    )


def candidate(problem: GemmProblem, config: Config, gpu: Gpu) -> Candidate | str:
    """The kernel to use, or why there is none."""
    straight = form_of(problem, gpu)
    if isinstance(straight, str):
        return straight
    menu = list(options(problem, straight, config))
    forms = {swaps: straight.transposed() if swaps else straight for swaps in {option.swaps for option in menu}}
    visitors = {swaps: tma_visitor(form.problem.fusion) for swaps, form in forms.items()}
    sizes = {swaps: Sizes.of(form.problem, gpu) for swaps, form in forms.items()}
    reasons, entrants, orientations = [], [], []
    with heuristic():
        for tile, kind, swaps in menu:
            kernel = kernel_for(kind, forms[swaps], visitors[swaps], tile, config)
            if reason := _objection(kernel, forms[swaps].problem, config):
                reasons.append(reason)
            else:
                entrants.append(Entrant(kernel, _widths(kernel, sizes[swaps].n, config), sizes[swaps]))
                orientations.append(swaps)
    if not entrants:
        return reasons[0]
    index, best = fastest(entrants, config)
    kernel, swaps, legal = entrants[index].kernel, orientations[index], [entrant.kernel for entrant in entrants]
    _objection(kernel, forms[swaps].problem, config)  # An export has to require this of the winner, and of no other.
    return _candidate(kernel, swaps, best, forms[swaps].problem, legal, config, gpu)
