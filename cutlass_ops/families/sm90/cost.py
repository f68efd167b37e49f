"""A model of the Hopper kernel's time, from its waves, its epilogue's weight and its memory traffic.

Times are in nanoseconds, and only have to rank the kernels. docs/performance.md says how the constants were fitted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.cutlass_structs import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.arguments.dtypes import E4M3, I8, U4
from cutlass_ops.arguments.operands import STAGED_KINDS
from cutlass_ops.arguments.symbolic import ceil_div, round_up
from cutlass_ops.families.family import Estimate
from cutlass_ops.families.problem import Config, GemmProblem, Gpu
from cutlass_ops.families.sm90.kernels import HopperGemm
from cutlass_ops.families.sm90.tiling import Order, may_have_tail, split_objection, useful_widths, with_tail
from cutlass_ops.families.stream_k import Sharing

_TENSOR_RATE = 8192
"""Multiply-adds of one SM, times the width of an element."""
_EXTRA_COLUMNS = 10
"""What it costs to read A once for each tile, in columns of that tile. It favours wide ones."""
_MIN_AREA = 64 * 63
"""A smaller tile is no faster, as each WGMMA waits for the one before."""
_DECODING = {U4: 40, I8: 64, E4M3: 64}
"""What a quantised operand takes to be decoded, in columns of a tile."""
_SENDING = 500
"""For a cluster that splits K to add its sums."""
_SUSTAINED = 1.09
"""How much longer a GEMM's mainloop takes than its instructions."""
_LATENCY, _CLUSTER_LATENCY = 1060, 1320
"""Of a stage's load. The stages hide it between them."""
_LINE_TIME, _STRADDLING, _FILLING = 0.6, 1.8, 0.4
"""For TMA to load 128 bytes, and the shares of it that a line adds if it starts unaligned or ends past the matrix."""
READ_RATE, _WRITE_RATE, _L2_RATE = 4480, 2300, 15400
"""In bytes."""
_REREADING = 1.12
"""Blocks that stream the same rows of the first operand do not always find them in L2."""
_START, _CLUSTER_START, _ELASTIC_START = 1550, 60, 150
_STREAM_K_START, _HANDOVER_RATE = 4600, 48
"""Clearing and waiting for barriers, and the bytes of sums that one block hands to the next."""
_RESIDENT_BYTES = 24 * 2**20
"""What stays in L2 while the other operand streams past."""
_STRIPE = 8
"""Clusters across. A wave is then nearly square, which reads the least from device memory."""
_TAIL_MARGIN = 1.01
"""A tail upsets the order of the tiles, so it has to gain at least this."""


class Trial(NamedTuple):
    """One use of a kernel that the model has timed."""

    time: float
    width: int
    order: Order
    has_tail: bool = False
    parts: int = 1


class _Sizes(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    sm_count: int


class _Tiles:
    """The times of one tile of a kernel, for a K."""

    def __init__(self, kernel: HopperGemm, k: int, splits: int = 1) -> None:
        self._tile = tile = kernel.tile
        self._steps = ceil_div(k, tile.k * splits)
        self._area_time = self._steps * tile.k * max(kernel.a.dtype.bytes, kernel.b.dtype.bytes) / _TENSOR_RATE
        is_decoded = kernel.scaling and kernel.b.dtype.bytes == 2
        self._min_area = tile.m * _DECODING[kernel.a.dtype] if is_decoded else _MIN_AREA
        self._instructions = kernel.visitor.formula.cost + len(kernel.visitor.operands)
        self.branches = 2 if kernel.pairs else 1

    def multiplying(self, width: int) -> float:
        """Of the mainloop's instructions."""
        return max(self._tile.m * (width + _EXTRA_COLUMNS), self._min_area) * self._area_time

    def epilogue(self, width: int) -> float:
        return 400 + 60 * self._instructions + self._tile.m * width / self.branches / 128 * (self._instructions + 2)

    def overlapped(self, mainloop: float, epilogue: float) -> float:
        if self._tile.schedule != "pingpong":
            return mainloop + epilogue
        return max(mainloop, epilogue) + 0.15 * min(mainloop, epilogue)  # Even a hidden epilogue takes issue slots.


def wave_time(kernel: HopperGemm, k: int) -> float:
    """From one tile's start to the next one's."""
    tiles, width = _Tiles(kernel, k), kernel.tile.n
    return tiles.overlapped(tiles.multiplying(width), tiles.epilogue(width))


def _slowest(power: int, first: float, second: float, third: float) -> float:
    """Limits that are close to each other slow each other down."""
    return (first**power + second**power + third**power) ** (1 / power)


class Model(_Tiles):
    """A kernel on a whole product."""

    def __init__(
        self, kernel: HopperGemm, problem: GemmProblem, gpu: Gpu, splits: int = 1, stored: tuple[int, int] | None = None
    ) -> None:
        sizes = _Sizes(math.prod(problem.batch), problem.m, problem.n, problem.k, gpu.sm_count)
        super().__init__(kernel, sizes.k, splits)
        self.splits = splits
        self.kernel, self.sizes, (_, m, n, k, _), tile = kernel, sizes, sizes, kernel.tile
        is_clustered = tile.cluster != (1, 1)
        self._waiting = self._steps * (_CLUSTER_LATENCY if is_clustered else _LATENCY) / (tile.stages or 1)
        self._start = _START + _CLUSTER_START * is_clustered + _ELASTIC_START * kernel.is_elastic
        self._start += _SENDING * kernel.is_split
        self._a_bytes, self._b_bytes = (
            m * k * kernel.sides[0].depth / tile.k * kernel.a.dtype.bytes,
            n * k * kernel.b.dtype.bytes,
        )
        self._stored = stored or (self._a_bytes, self._b_bytes)
        moved = sum([operand.dtype.bytes for operand in kernel.visitor.operands if operand.kind in STAGED_KINDS])
        self._writing = m * n / self.branches * moved / _WRITE_RATE
        self._down = ceil_div(m, tile.m * tile.cluster[0])

    def mainloop(self, width: int) -> float:
        return _slowest(4, self.multiplying(width) * _SUSTAINED, self._waiting, self._loading(width))

    def _loading(self, width: int) -> float:
        """TMA limits the mainloop only if the second operand's lines run across the tile."""
        if self.kernel.b.layout == "row":
            return 0
        tile, line, n = self._tile, 128 // self.kernel.b.dtype.bytes, self.sizes.n
        box = min(tile.n, line)
        is_straddling = n % line > 0 or (width % box > 0 and n > width)
        lines = ceil_div(min(width, n), box) * (1 + _STRADDLING * is_straddling + _FILLING * (n < box))
        return round_up(self.sizes.k, tile.k) * (tile.m / line + lines / tile.cluster[0]) * _LINE_TIME

    def blocks(self, columns: int) -> int:
        """For so many columns of tiles."""
        down, across = self._tile.cluster
        return self.sizes.batches * self._down * down * round_up(columns, across) * self.splits

    def waves(self, columns: int) -> int:
        return ceil_div(self.blocks(columns), self.sizes.sm_count)

    def time(self, width: int, busy: float) -> float:
        """The whole kernel, if the busiest SM computes for this long before its last epilogue."""
        a, b, across = self._a_bytes, self._b_bytes, ceil_div(self.sizes.n, width * self._tile.cluster[1])
        dram = (self._stored[0] * (_REREADING if across > 1 else 1) + self._stored[1]) / READ_RATE + self._writing
        l2, batches = (a * across + b * self._down) / _L2_RATE, self.sizes.batches
        return self._start + _slowest(3, busy, batches * dram, batches * l2) + self.epilogue(width)

    def min_time(self, width: int) -> float:
        """With tiles of this width or of a smaller one."""
        waves = self.blocks(1) / self._tile.cluster[1] * self.sizes.n / width / self.sizes.sm_count
        return self._start + waves * _slowest(4, self.multiplying(width) * _SUSTAINED, self._waiting, 0)

    def order(self) -> Order:
        """Consecutive blocks walk along one operand, which is read again for each stripe of the other."""
        _, m, n, k, _ = self.sizes
        is_along_m = n > 2 * m
        walked = (m if is_along_m else n) * k * self.kernel.b.dtype.bytes
        # The results pass through L2 too.
        return 1 if 2 * walked <= _RESIDENT_BYTES else _STRIPE, RASTER_ALONG_M if is_along_m else RASTER_ALONG_N

    def whole_tiles(self, width: int, config: Config) -> Iterator[Trial]:
        order = config.order or self.order()
        kernel, (batches, m, n, _, sm_count), mainloop = self.kernel, self.sizes, self.mainloop(width)
        wave, waves = self.overlapped(mainloop, self.epilogue(width)), self.waves(ceil_div(n, width))
        yield Trial(self.time(width, (waves - 1) * wave + mainloop) * (1.2 if config.has_tail else 1), width, order)
        if waves == 1 or config.has_tail is False or not (may_have_tail(kernel, batches)):
            return
        _, wide, tail_width, tail = with_tail(kernel, width, m, n, sm_count)
        if tail and tail_width < width:
            wide_waves, reading = (
                self.waves(wide),
                self._a_bytes / READ_RATE,
            )  # The tail reads all of the first operand.
            last = max((self.waves(wide + tail) - wide_waves) * self.mainloop(tail_width), reading)
            yield Trial(self.time(width, wide_waves * wave + last) * _TAIL_MARGIN, width, order, has_tail=True)

    def shared_tiles(self, config: Config) -> Iterator[Trial]:
        kernel, tile, (_, m, n, k, sm_count) = self.kernel, self._tile, self.sizes
        columns, depth = ceil_div(n, tile.n), ceil_div(k, tile.k)
        step, epilogues = self.mainloop(tile.n) / depth, (self.waves(columns) - 1) * self.epilogue(tile.n)
        handover = tile.m * tile.n * kernel.accumulator.bytes / _HANDOVER_RATE
        # Blocks at different K share less in L2, and none of these kernels is swizzled.
        slowdown = 1.03 if min(m, n) * k * kernel.b.dtype.bytes > _RESIDENT_BYTES else 1
        sharing = Sharing(kernel, tiles := self.blocks(columns), depth, config, Gpu(kernel.arch, sm_count))
        for wanted in sharing.splits_to_try():
            splits, shared, _ = sharing.division(wanted)
            if splits > 1 or not shared:
                steps, parts = float(ceil_div(tiles * splits, sharing.wave) * ceil_div(depth, splits)), splits
            else:
                steps, parts = tiles * depth / sharing.wave, 2 if tiles >= sharing.wave else 3
            time = self.time(tile.n, steps * step + epilogues) + _STREAM_K_START + (parts - 1) * handover
            yield Trial(time * slowdown, tile.n, (1, RASTER_ALONG_M), parts=wanted)

    def fastest(self, config: Config, limit: float) -> Estimate:
        """With the width, the order and the sharing of tiles that the config leaves open."""
        kernel, best = self.kernel, None
        widths = [kernel.tile.n]
        if kernel.is_elastic:
            widths = [config.width] if config.width > 0 else useful_widths(kernel, self.sizes.n)
        for width in widths:  # The widest first
            if kernel.is_split and split_objection(kernel, width, self.splits):
                continue
            if self.min_time(width) >= limit:
                break
            for trial in self.shared_tiles(config) if kernel.shares_tiles else self.whole_tiles(width, config):
                if trial.time < limit:
                    best, limit = trial, trial.time
        if best is None:
            return Estimate(math.inf, config)
        width = best.width if kernel.is_elastic else 0
        return Estimate(
            best.time, replace(config, width=width, order=best.order, has_tail=best.has_tail, parts=best.parts)
        )
