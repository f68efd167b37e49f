"""A model of a 3.x kernel's time, from its waves, its epilogue's weight and its memory traffic.

Times are in nanoseconds. The constants were fitted to timings on an H200, and only have to rank the kernels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cutlass_ops.arguments.gemm import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.stream_k import StreamK3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices, GemmProblem
from cutlass_ops.planning.rounding import ceil_div, round_up
from cutlass_ops.planning.stream_k import divisions_3x

_TENSOR_RATE = 8192
"""Multiply-adds of one SM, times the width of an element."""
_EXTRA_COLUMNS = 10
"""What it costs to read A once for each tile, in columns of that tile. It favours wide ones."""
_LEAST_AREA = 64 * 63
"""A smaller tile is no faster, as each WGMMA waits for the one before."""
_DRAM_RATE, _L2_RATE, _FILL_RATE = 4400, 12250, 2500
"""In bytes. The last is for the rows past a matrix's end, which TMA fills with zeros."""
_TIME_TO_THROTTLE, _THROTTLED_L2_SHARE = 500_000, 0.8
"""A long product runs at the power limit, where the SMs slow down and L2 keeps up with them more easily."""
_CLUSTER_START = 280
_STREAM_K_START, _HANDOVER_RATE = 4600, 48
"""Clearing and waiting for barriers, and the bytes of sums that one block hands to the next."""
_REDUCE_START, _REDUCE_RATE = 2300, 4500
_RESIDENT_BYTES = 24 * 2**20
"""What stays in L2 while the other operand streams past."""
_NARROW_SWIZZLE_SLOWDOWN = {4: 1.0, 2: 1.005, 1: 1.015}


class Estimate(NamedTuple):
    time: float
    settings: Mapping[str, int]
    workspace: int = 0


def blocks_of(tile: Tile, problem: GemmProblem, swizzle: int = 1) -> int:
    """CUTLASS rounds both sides of the grid up to whole swizzles of clusters, and computes the padding too."""
    count = math.prod(problem.batch)
    for extent, side, cluster in zip((problem.m, problem.n), (tile.m, tile.n), tile.cluster, strict=True):
        count *= round_up(ceil_div(extent, side), cluster * swizzle)
    return count


def _tile_times(kernel: Gemm3x, k: int) -> tuple[float, float]:
    """Of one tile's mainloop and of its epilogue."""
    tile, width = kernel.tile, max(kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    mainloop = max(tile.m * (tile.n + _EXTRA_COLUMNS), _LEAST_AREA) * round_up(k, tile.k) * width / _TENSOR_RATE
    instructions = kernel.visitor.formula.cost + len(kernel.visitor.ports)
    return mainloop, 400 + 60 * instructions + tile.m * kernel.output_n / 128 * (instructions + 2)


def wave_time(kernel: Gemm3x, k: int) -> float:
    """From one tile's start to the next one's."""
    mainloop, epilogue = _tile_times(kernel, k)
    # Even a hidden epilogue takes issue slots from the mainloop.
    hidden = max(mainloop, epilogue) + 0.15 * min(mainloop, epilogue)
    return hidden if kernel.tile.schedule == "pingpong" else mainloop + epilogue


def _with_memory(busy: float, kernel: Gemm3x, problem: GemmProblem) -> float:
    """The whole kernel, if the busiest SM computes for this long before its last epilogue."""
    tile, dram, l2 = kernel.tile, 0.0, 0.0
    sides = list(zip((problem.a, problem.b), (tile.m, tile.n), tile.cluster, strict=True))
    for (view, side, cluster), (other, other_side, sharing) in zip(sides, reversed(sides), strict=True):
        rows, line = view.shape[-2], math.prod(problem.batch) * problem.k * view.dtype.bytes
        # The launcher shortens a box that is taller than its matrix, unless blocks share it.
        filled = 0 if rows < side and sharing == 1 else round_up(rows, side * cluster) - rows
        dram += rows * line / _DRAM_RATE
        l2 += (rows / _L2_RATE + filled / _FILL_RATE) * line * ceil_div(other.shape[-2], other_side * sharing)
    l2 *= _THROTTLED_L2_SHARE if busy > _TIME_TO_THROTTLE else 1
    start = _CLUSTER_START if tile.cluster != (1, 1) else 0
    # Limits that are close to each other slow each other down.
    return start + (busy**6 + dram**6 + l2**6) ** (1 / 6) + _tile_times(kernel, problem.k)[1]


def _whole_tiles(kernel: Gemm3x, problem: GemmProblem, gpu: Gpu) -> Iterator[Estimate]:
    # Consecutive blocks walk along one operand, which is read again for each stripe of the other.
    is_along_m = problem.n > 2 * problem.m
    walked = (problem.a if is_along_m else problem.b).shape[-2] * problem.k * kernel.b.dtype.bytes
    fewest = blocks_of(kernel.tile, problem)
    for swizzle, slowdown in _NARROW_SWIZZLE_SLOWDOWN.items():
        blocks = blocks_of(kernel.tile, problem, swizzle)
        busy = (ceil_div(blocks, gpu.sm_count) - 1) * wave_time(kernel, problem.k) + _tile_times(kernel, problem.k)[0]
        # Padding that adds no wave still draws power, and large products run at the power limit.
        time = _with_memory(busy, kernel, problem) * (blocks / fewest) ** 0.5
        time *= slowdown if walked > _RESIDENT_BYTES else 1
        yield Estimate(time, {"swizzle": swizzle, "raster": RASTER_ALONG_M if is_along_m else RASTER_ALONG_N})


def _shared_tiles(kernel: Gemm3x, problem: GemmProblem, choices: Choices, gpu: Gpu) -> Iterator[Estimate]:
    tile, (step, epilogue) = kernel.tile, _tile_times(kernel, 1)
    tiles = blocks_of(tile, problem)
    handover = tile.m * tile.n * kernel.accumulator.bytes / _HANDOVER_RATE
    for division in divisions_3x(kernel, tiles, ceil_div(problem.k, tile.k), choices, gpu):
        busy = division.steps * step + (ceil_div(tiles, gpu.sm_count) - 1) * epilogue
        time = _with_memory(busy, kernel, problem) + _STREAM_K_START + (division.parts - 1) * handover
        # Blocks at different K share less in L2, and none of these kernels is swizzled.
        yield Estimate(time * 1.03, division.settings, division.workspace)


def estimate(kernel: Gemm3x, problem: GemmProblem, choices: Choices, gpu: Gpu) -> Estimate:
    """The kernel's time under the best order or division of its tiles."""
    is_shared = isinstance(kernel, StreamK3x)
    options = _shared_tiles(kernel, problem, choices, gpu) if is_shared else _whole_tiles(kernel, problem, gpu)
    best = min(options, key=lambda option: option.time)
    if choices.order and not is_shared:
        return best._replace(settings=dict(zip(("swizzle", "raster"), choices.order, strict=True)))
    return best


def reduce_time(size: int) -> float:
    """What parallel split-K's second kernel adds, for so many bytes of partial products."""
    return _REDUCE_START + size / _REDUCE_RATE
