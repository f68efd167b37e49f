"""Chooses a 3.x tile and the order of its blocks, from a model of waves and of the epilogue's weight.

The constants come from timing each tile on an H200. They only have to rank the tiles.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from cutlass_ops.arguments.gemm import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.stream_k import StreamK3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices, GemmProblem
from cutlass_ops.planning.rounding import ceil_div, round_up
from cutlass_ops.planning.stream_k import divisions_3x

_BYTES_PER_CYCLE = 8192
"""Multiply-adds that an SM's tensor cores do in a cycle, times the width of an element."""
_SMALL_TILE_SLOWDOWN = 1.25
"""A 64-row tile waits for L2 rather than for the tensor cores."""
_EXTRA_COLUMNS = 10
"""What it costs to read A once for each tile, in columns of that tile. It favours wide ones."""
_RESIDENT_BYTES = 24 * 2**20
"""What stays in L2 while the other operand streams past."""
_NARROW_SWIZZLE_SLOWDOWN = {4: 1.0, 2: 1.005, 1: 1.015}


class Estimate(NamedTuple):
    cycles: float
    settings: Mapping[str, int]
    workspace: int = 0


def _blocks(tile: Tile, problem: GemmProblem, swizzle: int) -> int:
    """CUTLASS rounds both sides of the grid up to whole swizzles of clusters, and computes the padding too."""
    count = math.prod(problem.batch)
    for extent, side, cluster in zip((problem.m, problem.n), (tile.m, tile.n), tile.cluster, strict=True):
        count *= round_up(ceil_div(extent, side), cluster * swizzle)
    return count


def _tile_cycles(kernel: Gemm3x, k: int) -> tuple[float, float]:
    """Of one tile's mainloop and of its epilogue."""
    tile, width = kernel.tile, max(kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    mainloop = tile.m * (tile.n + _EXTRA_COLUMNS) * round_up(k, tile.k) * width / _BYTES_PER_CYCLE
    instructions = kernel.visitor.formula.cost + len(kernel.visitor.ports)
    epilogue = 400 + 60 * instructions + tile.m * kernel.output_n / 128 * (instructions + 2)
    return mainloop * (_SMALL_TILE_SLOWDOWN if tile.m == 64 else 1), epilogue


def wave_cycles(kernel: Gemm3x, k: int) -> float:
    """From one tile's start to the next one's."""
    mainloop, epilogue = _tile_cycles(kernel, k)
    # Even a hidden epilogue takes issue slots from the mainloop.
    hidden = max(mainloop, epilogue) + 0.15 * min(mainloop, epilogue)
    return hidden if kernel.tile.schedule == "pingpong" else mainloop + epilogue


def estimate(kernel: Gemm3x, problem: GemmProblem, choices: Choices, gpu: Gpu) -> Estimate:
    """The kernel's time under the best order of its blocks."""
    # Consecutive blocks walk along one operand, which is read again for each stripe of the other.
    is_along_m = problem.n > 2 * problem.m
    raster = RASTER_ALONG_M if is_along_m else RASTER_ALONG_N
    estimates, fewest = [], _blocks(kernel.tile, problem, 1)
    if isinstance(kernel, StreamK3x):
        division = list(divisions_3x(kernel, fewest, ceil_div(problem.k, kernel.tile.k), choices, gpu))[:3][-1]
        return Estimate(0, {"raster": raster, **division.settings}, division.workspace)
    walked = (problem.a if is_along_m else problem.b).shape[-2] * problem.k * kernel.b.dtype.bytes
    for swizzle, slowdown in _NARROW_SWIZZLE_SLOWDOWN.items():
        blocks = _blocks(kernel.tile, problem, swizzle)
        waves = ceil_div(blocks, gpu.sm_count)
        cycles = (waves - 1) * wave_cycles(kernel, problem.k) + sum(_tile_cycles(kernel, problem.k))
        # Padding that adds no wave still draws power, and large products run at the power limit.
        cycles *= (blocks / fewest) ** 0.5
        cycles *= slowdown if walked > _RESIDENT_BYTES else 1
        estimates.append(Estimate(cycles, {"swizzle": swizzle, "raster": raster}))
    return min(estimates, key=lambda option: option.cycles)
