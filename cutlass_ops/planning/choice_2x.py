"""Chooses a 2.x kernel: its tile, and whether its blocks share tiles along K."""

from __future__ import annotations

import math
from dataclasses import replace

from cutlass_ops.arguments.gemm import MODE_BATCHED, MODE_GEMM
from cutlass_ops.arguments.symbolic import ceil_div, example, heuristic, parts_within, select
from cutlass_ops.emitter.gemm_2x import Gemm2x
from cutlass_ops.emitter.stream_k import StreamK2x
from cutlass_ops.planning.batching import MAX_GRID_BATCHES
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.repacking import layout_of
from cutlass_ops.planning.routing import direct_visitor, main_output
from cutlass_ops.planning.rules_2x import legal_kernels, resident_blocks
from cutlass_ops.planning.stream_k import counting_objection, workspace_bytes

_MAX_SPLIT_BATCHES = 32
"""The stream-K kernel splits only single products. A larger batch runs unsplit in one launch."""
_MIN_STEPS = 64
"""Along K, below which stream-K saves less than clearing its barriers and adding its sums costs."""
_MAX_WAVES = 4
"""Past them, even an empty last wave is a small part of the time."""


def _tiles(kernel: Gemm2x, problem: GemmProblem) -> int:
    """Of one batch."""
    return ceil_div(problem.m, kernel.tile.m) * ceil_div(problem.n, kernel.tile.n)


@heuristic()
def _gains_from_stream_k(kernel: Gemm2x, problem: GemmProblem, gpu: Gpu) -> bool:
    """Whether the last wave would leave most SMs without a tile."""
    waves, last = divmod(_tiles(kernel, problem), gpu.sm_count)
    is_long = problem.k >= _MIN_STEPS * kernel.tile.k
    return all((math.prod(problem.batch) == 1, is_long, waves < _MAX_WAVES, 0 < 2 * last <= gpu.sm_count))


def _streaming(whole: Candidate, kernel: StreamK2x, config: Config, gpu: Gpu) -> Candidate | str:
    problem, blocks = whole.problem, resident_blocks(kernel, gpu)
    tiles, depth = _tiles(kernel, problem), ceil_div(problem.k, kernel.tile.k)
    if reason := counting_objection(tiles, depth):
        return reason
    if example(math.prod(problem.batch)) > _MAX_SPLIT_BATCHES:
        return replace(whole, kernel=kernel, settings={"mode": MODE_BATCHED, "blocks": blocks})
    splits = parts_within(config.splits, depth)
    settings = {"mode": MODE_GEMM, "batches": splits, "blocks": blocks}
    workspace = workspace_bytes(kernel, select(splits > 1, tiles * splits, blocks))
    return replace(whole, kernel=kernel, max_batches=1, settings=settings, workspace=workspace)


def candidate(problem: GemmProblem, config: Config, gpu: Gpu) -> Candidate | str:
    """The kernel to use, or why there is none."""
    main = main_output(problem.fusion)
    if not problem.fusion.pairing and main and layout_of(main.view) == "column" and main.view.shape[-1] > 1:
        problem = problem.transposed()  # The epilogue's threads run along rows.
    legal = legal_kernels(Gemm2x, problem, direct_visitor(problem.fusion), config, gpu)
    if isinstance(legal, str):
        return legal
    streaming = tuple(StreamK2x(**vars(kernel)) for kernel in legal)
    offered = (() if config.splits_k else legal) + (streaming if config.splits_k or config.scheduler == "auto" else ())

    with heuristic():
        is_full = math.prod(problem.batch) * _tiles(legal[-1], problem) >= gpu.sm_count
        index = -1 if is_full and min(problem.m, problem.n) > 64 else 0
    whole = Candidate(legal[index], problem, offered, MAX_GRID_BATCHES)
    if config.splits_k:
        return _streaming(whole, streaming[index], config, gpu)
    if config.scheduler == "auto" and _gains_from_stream_k(legal[index], problem, gpu):
        found = _streaming(whole, streaming[index], config, gpu)
        return found if isinstance(found, Candidate) else whole
    return whole
