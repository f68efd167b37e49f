"""A model of a 3.x kernel's time, from its waves, its epilogue's weight and its memory traffic.

Times are in nanoseconds, and only have to rank the kernels. docs/performance.md says how the constants were fitted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cutlass_ops.arguments.gemm import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.arguments.ports import TMA_ROUTES
from cutlass_ops.arguments.symbolic import example
from cutlass_ops.emitter.elastic import Elastic3x
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.stream_k import StreamK3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning import elastic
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
_SUSTAINED = 1.09
"""How much longer a GEMM's mainloop takes than its instructions."""
_LATENCY, _CLUSTER_LATENCY = 1060, 1320
"""Of a stage's load. The stages hide it between them."""
_LINE_TIME, _STRADDLING, _FILLING = 0.6, 1.8, 0.4
"""For TMA to load 128 bytes, and the shares of it that a line adds if it starts unaligned or ends past the matrix."""
_READ_RATE, _WRITE_RATE, _L2_RATE = 4480, 2300, 15400
"""In bytes."""
_REREADING = 1.12
"""Blocks that stream the same rows of the first operand do not always find them in L2."""
_START, _CLUSTER_START, _ELASTIC_START = 1550, 60, 150
_STREAM_K_START, _HANDOVER_RATE = 4600, 48
"""Clearing and waiting for barriers, and the bytes of sums that one block hands to the next."""
_REDUCE_START, _REDUCE_RATE = 1520, 3200
_RESIDENT_BYTES = 24 * 2**20
"""What stays in L2 while the other operand streams past."""
_STRIPE = 8
"""Clusters across. A wave is then nearly square, which reads the least from device memory."""
_TAIL_MARGIN = 1.01
"""A tail upsets the order of the tiles, so it has to gain at least this."""


class Estimate(NamedTuple):
    time: float
    settings: Mapping[str, int]
    workspace: int = 0
    has_tail: bool = False


def _padded_blocks(tile: Tile, width: int, m: int, n: int) -> int:
    """Both sides of the grid are rounded up to whole clusters."""
    down, across = tile.cluster
    return round_up(ceil_div(m, tile.m), down) * round_up(ceil_div(n, width), across)


def blocks_of(tile: Tile, problem: GemmProblem) -> int:
    return math.prod(problem.batch) * _padded_blocks(tile, tile.n, problem.m, problem.n)


def _tile_times(kernel: Gemm3x, width: int, k: int) -> tuple[float, float]:
    """Of the instructions of one tile's mainloop and of its epilogue."""
    tile, size = kernel.tile, max(kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    mainloop = max(tile.m * (width + _EXTRA_COLUMNS), _LEAST_AREA) * round_up(k, tile.k) * size / _TENSOR_RATE
    instructions = kernel.visitor.formula.cost + len(kernel.visitor.ports)
    outputs = tile.m * width * kernel.output_n / tile.n
    return mainloop, 400 + 60 * instructions + outputs / 128 * (instructions + 2)


def _overlapped(tile: Tile, mainloop: float, epilogue: float) -> float:
    # Even a hidden epilogue takes issue slots from the mainloop.
    hidden = max(mainloop, epilogue) + 0.15 * min(mainloop, epilogue)
    return hidden if tile.schedule == "pingpong" else mainloop + epilogue


def wave_time(kernel: Gemm3x, k: int) -> float:
    """From one tile's start to the next one's."""
    return _overlapped(kernel.tile, *_tile_times(kernel, kernel.tile.n, k))


def _slowest(power: int, *limits: float) -> float:
    """Limits that are close to each other slow each other down."""
    return sum(limit**power for limit in limits) ** (1 / power)


class _Work:
    """A kernel with tiles of one width, on the example's sizes."""

    def __init__(self, kernel: Gemm3x, width: int, problem: GemmProblem) -> None:
        self.kernel, self.width, tile = kernel, width, kernel.tile
        self.m, self.n, self.k = map(example, (problem.m, problem.n, problem.k))
        self.batches = math.prod(map(example, problem.batch))
        multiplying, self.epilogue = _tile_times(kernel, width, self.k)
        latency = _LATENCY if tile.cluster == (1, 1) else _CLUSTER_LATENCY
        waiting = ceil_div(self.k, tile.k) * latency / (tile.stages or 1)
        self.mainloop = _slowest(4, multiplying * _SUSTAINED, waiting, self._loading())

    def _loading(self) -> float:
        """TMA limits the mainloop only if the second operand's lines run across the tile."""
        tile, line = self.kernel.tile, 128 // self.kernel.b.dtype.bytes
        if self.kernel.b.layout == "row":
            return 0
        box = min(tile.n, line)
        is_straddling = self.n % line > 0 or (self.width % box > 0 and self.n > self.width)
        lines = ceil_div(min(self.width, self.n), box) * (1 + _STRADDLING * is_straddling + _FILLING * (self.n < box))
        return round_up(self.k, tile.k) * (tile.m / line + lines / tile.cluster[0]) * _LINE_TIME

    def waves(self, gpu: Gpu, columns: int | None = None) -> int:
        """For so many columns of tiles, or else for all."""
        n = self.n if columns is None else columns * self.width
        return ceil_div(self.batches * _padded_blocks(self.kernel.tile, self.width, self.m, n), example(gpu.sm_count))

    def time(self, busy: float) -> float:
        """The whole kernel, if the busiest SM computes for this long before its last epilogue."""
        kernel, tile = self.kernel, self.kernel.tile
        a, b = (rows * self.k * side.dtype.bytes for rows, side in ((self.m, kernel.a), (self.n, kernel.b)))
        across, down = ceil_div(self.n, self.width * tile.cluster[1]), ceil_div(self.m, tile.m * tile.cluster[0])
        moved = sum(port.dtype.bytes for port in kernel.visitor.ports if port.route in TMA_ROUTES)
        dram = (a * (_REREADING if across > 1 else 1) + b) / _READ_RATE
        dram += self.m * self.n * kernel.output_n / tile.n * moved / _WRITE_RATE
        l2 = (a * across + b * down) / _L2_RATE
        start = _START + _CLUSTER_START * (tile.cluster != (1, 1)) + _ELASTIC_START * (kernel.producer == "elastic")
        return start + _slowest(3, busy, self.batches * dram, self.batches * l2) + self.epilogue


def _order(work: _Work) -> tuple[int, int]:
    """Consecutive blocks walk along one operand, which is read again for each stripe of the other."""
    is_along_m = work.n > 2 * work.m
    walked = (work.m if is_along_m else work.n) * work.k * work.kernel.b.dtype.bytes
    # The results pass through L2 too.
    return 1 if 2 * walked <= _RESIDENT_BYTES else _STRIPE, RASTER_ALONG_M if is_along_m else RASTER_ALONG_N


def _whole_tiles(work: _Work, problem: GemmProblem, choices: Choices, gpu: Gpu) -> Iterator[Estimate]:
    kernel, settings = work.kernel, dict(zip(("swizzle", "raster"), choices.order or _order(work), strict=True))
    wave, waves = _overlapped(kernel.tile, work.mainloop, work.epilogue), work.waves(gpu)
    yield Estimate(work.time((waves - 1) * wave + work.mainloop), settings)
    if waves == 1 or not (isinstance(kernel, Elastic3x) and elastic.may_have_tail(kernel, problem)):
        return
    cut = elastic.cut_with_tail(kernel, work.width, work.m, work.n, example(gpu.sm_count))
    if cut.tail and cut.tail_width < cut.width:
        wide_waves, narrow = work.waves(gpu, cut.wide), _Work(kernel, cut.tail_width, problem)
        reading = work.m * work.k * kernel.a.dtype.bytes / _READ_RATE  # The tail reads all of the first operand.
        tail = max((work.waves(gpu, cut.wide + cut.tail) - wide_waves) * narrow.mainloop, reading)
        yield Estimate(work.time(wide_waves * wave + tail) * _TAIL_MARGIN, settings, has_tail=True)


def _shared_tiles(work: _Work, problem: GemmProblem, choices: Choices, gpu: Gpu) -> Iterator[Estimate]:
    kernel, tile = work.kernel, work.kernel.tile
    step = work.mainloop / ceil_div(work.k, tile.k)
    epilogues = (work.waves(gpu) - 1) * work.epilogue
    handover = tile.m * tile.n * kernel.accumulator.bytes / _HANDOVER_RATE
    # Blocks at different K share less in L2, and none of these kernels is swizzled.
    slowdown = 1.03 if min(work.m, work.n) * work.k * kernel.b.dtype.bytes > _RESIDENT_BYTES else 1
    for division in divisions_3x(kernel, blocks_of(tile, problem), ceil_div(problem.k, tile.k), choices, gpu):
        time = work.time(division.steps * step + epilogues) + _STREAM_K_START + (division.parts - 1) * handover
        yield Estimate(time * slowdown, division.settings, division.workspace)


def estimate(kernel: Gemm3x, width: int, problem: GemmProblem, choices: Choices, gpu: Gpu) -> Estimate:
    """The kernel's time with tiles of this width, under the best cut or division of them."""
    options = _shared_tiles if isinstance(kernel, StreamK3x) else _whole_tiles
    return min(options(_Work(kernel, width, problem), problem, choices, gpu), key=lambda option: option.time)


def reduce_time(size: int) -> float:
    """What parallel split-K's second kernel adds, for so many bytes of partial products."""
    return _REDUCE_START + size / _REDUCE_RATE
