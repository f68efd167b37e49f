"""Chooses one of CUTLASS's own 3.x kernels, for a plan that asks for them."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from cutlass_ops.arguments.gemm import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.arguments.stock import DATA_PARALLEL, IN_ANY_ORDER, IN_ORDER, SPLIT_K, STREAM_K
from cutlass_ops.arguments.symbolic import ceil_div, example, select
from cutlass_ops.emitter.stock import Stock3x, StockStreamK3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.menu_3x import k_step
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.rules_3x import form_of, kernel_for, objection
from cutlass_ops.planning.stream_k import counting_objection, workspace_bytes
from cutlass_ops.planning.timing_3x import blocks_of, sharing_of
from cutlass_ops.planning.tma import slot_visitor

_MAX_BATCHES = 2**20
"""CUTLASS counts a launch's tiles in an int."""


def _division_settings(kernel: Stock3x, config: Config, gpu: Gpu, problem: GemmProblem) -> dict[str, int]:
    sharing = sharing_of(kernel, problem, config, gpu)
    splits, shared, blocks = sharing.division(sharing.splits_to_try()[-1])
    return {
        "decomposition": select(splits > 1, SPLIT_K, select(shared == 0, DATA_PARALLEL, STREAM_K)),
        "splits": splits,
        "sm_count": select(splits > 1, blocks, gpu.sm_count),
        "clusters": blocks // math.prod(kernel.tile.cluster),
        "reduction": IN_ORDER if config.is_deterministic else IN_ANY_ORDER,
        **{"swizzle": 1, "raster": RASTER_ALONG_M},
    }


def candidate(problem: GemmProblem, config: Config, gpu: Gpu) -> Candidate | str:
    """The kernel to use, or why there is none."""
    if problem.fusion.pairing:
        return "a stock kernel cannot pair columns"
    if isinstance(form := form_of(problem, gpu), str):
        return form
    problem, kind = form.problem, StockStreamK3x if config.splits_k else Stock3x
    tile = config.tile or Tile(
        128, 128, k_step(problem), cluster=(2, 1), schedule="cooperative" if form.uses_registers else None
    )
    kernel = kernel_for(kind, form, slot_visitor(problem.fusion), tile, config)
    if reason := objection(kernel):
        return reason
    swizzle, raster = config.order or (
        1,
        RASTER_ALONG_M if example(problem.n) > example(problem.m) else RASTER_ALONG_N,
    )
    # Without a count of clusters, CUTLASS estimates one.
    settings = {"device": gpu.index, "sm_count": gpu.sm_count, "clusters": 0, "swizzle": swizzle, "raster": raster}
    whole = Candidate(kernel, problem, (kernel,), _MAX_BATCHES, settings)
    if not kernel.shares_tiles:
        return whole
    tiles, depth = blocks_of(kernel.tile, problem), ceil_div(problem.k, kernel.tile.k)
    workspace = workspace_bytes(kernel, sharing_of(kernel, problem, config, gpu).max_shared)
    dividing = functools.partial(_division_settings, kernel, config, gpu)
    return counting_objection(tiles, depth) or replace(whole, workspace=workspace, launch_settings=dividing)
