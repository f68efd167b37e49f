"""What a Hopper kernel uses of the GPU at each width and split that it can have, and which of those is the fastest."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass_ops.arguments.cutlass_structs import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.arguments.dtypes import E4M3, I8, U4
from cutlass_ops.arguments.operands import STAGED_KINDS
from cutlass_ops.arguments.symbolic import ceil_div, round_up
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.kernels import HOPPER
from cutlass_ops.families import timing
from cutlass_ops.families.family import Estimate
from cutlass_ops.families.problem import ANY, Config, GemmProblem, Gpu
from cutlass_ops.families.sm90.kernels import MAX_PARTS, HopperGemm, Side, instructions_of
from cutlass_ops.families.sm90.tiling import Order, may_have_tail, owners_of, split_objection, useful_widths, with_tail
from cutlass_ops.families.stream_k import Sharing
from cutlass_ops.families.timing import FITTED, Step, Tiles, Usage

_DECODING = {U4: 40, I8: 64, E4M3: 64}
"""What a quantised operand takes to be decoded, in columns of a tile."""
_SCALING = 0.1
"""What it takes to scale and add the partial sums of block-scaled fp8, as a share of the product."""
_STREAM_K_START, _HANDOVER_RATE = 4600, 48
"""Clearing and waiting for barriers, and the bytes of sums that one block hands to the next in a nanosecond."""
_RESIDENT_BYTES = 24 * 2**20
"""What stays in L2 while the other operand streams past."""
_STRIPE = 8
"""Clusters across. A wave is then nearly square, which reads the least from device memory."""
_MIN_STEPS, _MIN_SLICE_STEPS = 2, 4
"""Along K, for each block of a cluster that splits it, and for a slice."""
_MAX_NARROWING = 48
"""A tail fills the last wave at any width, so only the widest are tried with one."""
_MEASURED_SMS = Gpu.typical(HOPPER).sm_count


class Source(NamedTuple):
    """How an operand lies in memory."""

    bytes: float
    """Of all batches."""
    pitch: int
    """Of its contiguous lines, in bytes."""
    is_gathered: bool = False

    @staticmethod
    def of(view: View, side: Side, batches: float) -> Source:
        size, (*_, rows, columns) = view.dtype.bytes, view.shape
        return Source(batches * side.branches * rows * columns * size, view.strides[-1 - side.is_k_major] * size)


class Trial(NamedTuple):
    """One use of a kernel that the model has timed."""

    time: float
    width: int
    splits: int
    has_tail: bool = False
    parts: int = 1
    slices: int = 1


def decoding_columns(kernel: HopperGemm) -> int:
    return _DECODING[kernel.a.dtype] if kernel.scaling and kernel.b.dtype.bytes == 2 else 0


def _scales_sums(kernel: HopperGemm) -> bool:
    return bool(kernel.scaling) and kernel.b.dtype.bytes == 1


class _Traits(NamedTuple):
    """What a kernel uses at any size."""

    outputs: float
    """For each column of a tile."""
    subtile: int
    written: float
    """The bytes for each element of the product."""
    ends: float
    """The least time that a launch takes to start and to finish."""
    usage: tuple[float, float, float, float, float, float, float]
    """From `Usage.operations` on."""


@functools.lru_cache(maxsize=1024)
def _traits(kernel: HopperGemm) -> _Traits:
    operands, branches, c = kernel.visitor.operands, 2 if kernel.pairs else 1, FITTED
    staged = [operand for operand in operands if operand.kind in STAGED_KINDS]
    outputs, subtile = kernel.tile.m / branches, kernel.team_threads // 2 * kernel.subtile_n
    fewest = outputs * kernel.widths.start / (MAX_PARTS if kernel.is_split else 1)
    start = c.start + kernel.is_elastic * c.elastic_start + kernel.is_split * c.split_start
    start += math.log2(kernel.cluster_size) * c.cluster_start
    usage = (
        kernel.visitor.formula.cost + len(operands),
        kernel.tile.schedule == "pingpong",
        any(operand.kind == "line_store" for operand in staged),
        sum(operand.kind in ("load", "store") for operand in operands),
        kernel.is_elastic,
        kernel.is_split,
        kernel.cluster_size >= 4,
    )
    written = sum(operand.dtype.bytes for operand in staged) / branches
    ends = start + c.epilogue + fewest * (c.subtile / subtile + c.element / 128)
    return _Traits(outputs, subtile, written, ends, usage)


def _loads(side: Side, source: Source, extent: int, width: int) -> tuple[float, float, float, float]:
    """For one step: the bytes that arrive, the lines that a block asks for, and those gathered, and unaligned."""
    size, elements = side.matrix.dtype.bytes, side.line
    line = elements * size
    alignment = math.gcd(source.pitch, line)
    if side.is_k_major:
        lines = min(width, extent) * side.branches * ceil_div(side.depth, elements)
    else:
        lines = ceil_div(min(width, extent), elements) * side.branches * side.depth
        alignment = math.gcd(alignment, width * size * (extent > width))
    own = lines / side.sharing
    return lines * line, own, own * source.is_gathered, own * (1 - alignment / line)


class Model:
    """A kernel on a whole product. A convolution's `sources` are not those of the product's views."""

    def __init__(self, kernel: HopperGemm, problem: GemmProblem, gpu: Gpu, sources: tuple[Source, ...] = ()) -> None:
        self.kernel, self.gpu, self.tile, self._traits = kernel, gpu, kernel.tile, _traits(kernel)
        self.batches, self.m, self.n = math.prod(problem.batch), problem.m, problem.n
        self.k, (a, b), distinct = problem.slice or problem.k, kernel.sides, 1 if problem.slice else self.batches
        self._a, self._b = sources or (Source.of(problem.a, a, distinct), Source.of(problem.b, b, distinct))
        self._down, self._depth = ceil_div(self.m, self.tile.m * self.tile.cluster[0]), ceil_div(self.k, self.tile.k)
        self._a_loads = _loads(a, self._a, ceil_div(self.m, a.branches), a.rows)
        self._scale = _MEASURED_SMS / gpu.sm_count
        self._products, self._results = distinct, distinct * self.m * self.n * self._traits.written
        self._columns = self.blocks(1) / self.tile.cluster[1] * self.n / gpu.sm_count
        self._memory_time = self._scale * (
            (self._a.bytes + self._b.bytes) * FITTED.read_byte + self._written * FITTED.written_byte
        )
        each = self._scale * self.batches * self._depth
        self._a_received = each * a.depth * a.matrix.dtype.bytes * self.m  # By each column of tiles
        self._b_received = each * b.depth * b.matrix.dtype.bytes * self.n * ceil_div(self.m, self.tile.m)

    @property
    def _written(self) -> float:
        """To device memory. The sums of slices stay in L2 for the kernel that adds them."""
        return 0 if self.batches > self._products else self._results

    def _tiles(
        self, waves: int, width: int, stages: int, splits: int = 1, owners: int = 1
    ) -> tuple[Tiles, float, float]:
        """With the bytes that each takes from L2, and that each receives."""
        kernel, tile, (a, b) = self.kernel, self.tile, self.kernel.sides
        a_bytes, a_lines, a_gathered, a_straddling = self._a_loads
        b_bytes, b_lines, b_gathered, b_straddling = _loads(
            b, self._b, ceil_div(self.n, b.branches), width // b.branches
        )
        depth, received = tile.k * kernel.b.dtype.bytes, a_bytes + b_bytes
        elements, across = self._traits.outputs * width / owners, len(instructions_of(width))
        step = Step(
            tile.m * (width * (1 + _scales_sums(kernel) * _SCALING) + decoding_columns(kernel)) * depth,
            across * depth // 32 * tile.m * 2 // kernel.team_threads,
            received + tile.m // 64 * (64 * across + width) * depth,
            a_lines + b_lines,
            a_gathered + b_gathered,
            a_straddling + b_straddling,
            stages,
            kernel.cluster_size.bit_length() - 1,
        )
        tiles = Tiles(waves, ceil_div(self._depth, splits), elements / self._traits.subtile, elements / 128, step)
        return tiles, self._depth * (a_bytes / a.sharing + b_bytes / b.sharing), self._depth * received

    def blocks(self, columns: int) -> int:
        """For so many columns of tiles."""
        down, across = self.tile.cluster
        return self.batches * self._down * down * round_up(columns, across)

    def usage(self, width: int, splits: int = 1, has_tail: bool = False) -> Usage | None:
        """None if it can have no tail."""
        kernel, columns, tail_width, tail = self.kernel, ceil_div(self.n, width), width, 0
        if has_tail:
            _, columns, tail_width, tail = with_tail(kernel, width, self.m, self.n, self.gpu.sm_count)
            if not tail or tail_width == width:
                return None
        places = self.gpu.resident_blocks(kernel.cluster_size * splits) // splits
        first, blocks, owners = self.blocks(columns), self.blocks(columns + tail), owners_of(kernel, width, splits)
        waves, every = ceil_div(first, places), ceil_div(blocks, places)
        stages = kernel.rings[width].stages
        wide, wide_l2, wide_in = self._tiles(waves, width, stages, splits, owners)
        last, last_l2, last_in = self._tiles(every - waves, tail_width, stages) if tail else (Tiles(0, *wide[1:]), 0, 0)
        l2, received = first * wide_l2 + (blocks - first) * last_l2, first * wide_in + (blocks - first) * last_in
        a, b = self._a.bytes, self._b.bytes
        reread = a * math.log2(ceil_div(columns + tail, self.tile.cluster[1])) + b * math.log2(self._down)
        sent = (splits - 1) * self.tile.m * width // owners * kernel.accumulator.bytes
        again = a * (tail > 0 and a > _RESIDENT_BYTES)  # A tail reads all of the first operand.
        memory = [self._scale * each for each in (a + b, again, self._written, reread, l2, received)]
        return Usage(wide, last, every - blocks * splits / self.gpu.sm_count, *self._traits.usage, sent, *memory)

    def order(self, width: int) -> Order:
        """Consecutive blocks walk along one operand, which is read again for each stripe of the other."""
        down, across = self.tile.cluster
        if down != across and self.blocks(ceil_div(self.n, width)) <= self.gpu.sm_count:
            # Neighbouring SMs then load at once what no cluster shares, which is up to a fifth faster.
            return 1, RASTER_ALONG_N if down > across else RASTER_ALONG_M
        is_along_m = self.n > 2 * self.m
        walked = (self.m if is_along_m else self.n) * self.k * self.kernel.b.dtype.bytes
        # The results pass through L2 too.
        return 1 if 2 * walked <= _RESIDENT_BYTES else _STRIPE, RASTER_ALONG_M if is_along_m else RASTER_ALONG_N

    def _splits(self, width: int, config: Config) -> Iterator[int]:
        """The few largest that leave one wave."""
        if not self.kernel.is_split or config.splits > 1:
            counts = [config.splits if self.kernel.is_split else 1]
        else:
            blocks = self.blocks(ceil_div(self.n, width))
            most = min(MAX_PARTS, self._depth // _MIN_STEPS, self.gpu.sm_count // blocks)
            counts = [n for n in range(most, 1, -1) if blocks * n <= self.gpu.resident_blocks(n)][:3]
        return (count for count in counts if count == 1 or not split_objection(self.kernel, width, count))

    def whole_tiles(self, width: int, config: Config, limit: float) -> Iterator[Trial]:
        waves = self._waves(width)
        is_wide = config.width > 0 or width > self.tile.n - _MAX_NARROWING
        may_end = config.has_tail is not False and waves > 1 and is_wide and may_have_tail(self.kernel, self.batches)
        if may_end and (ending := self.usage(width, has_tail=True)):
            yield Trial(timing.time_of(ending), width, 1, has_tail=True)
            if config.has_tail:
                return
        if self.kernel.is_split or self._min_time(width, math.ceil(waves)) < limit:
            for splits in self._splits(width, config):
                usage = self.usage(width, splits)
                assert usage is not None
                yield Trial(timing.time_of(usage), width, splits)

    def sliced_tiles(self, width: int, config: Config, limit: float) -> Iterator[Trial]:
        """With the kernel that adds the slices, which are as many as fill up to three waves."""
        places, blocks = self.gpu.resident_blocks(self.kernel.cluster_size), self.blocks(ceil_div(self.n, width))
        for count in {max(min(waves * places // blocks, self._depth // _MIN_SLICE_STEPS), 1) for waves in (1, 2, 3)}:
            part = copy.copy(self)
            part._depth = ceil_div(self._depth, count)
            part.batches = ceil_div(self._depth, part._depth)
            usage = part.usage(width)
            assert usage is not None
            adding = timing.reduce_time(self._results * part.batches, part.batches)
            yield Trial(timing.time_of(usage) + adding, width, 1, slices=part.batches)

    def shared_tiles(self, width: int, config: Config, limit: float) -> Iterator[Trial]:
        kernel, depth, usage = self.kernel, self._depth, self.usage(width)
        assert usage is not None
        step, epilogue = timing.mainloop_time(usage, usage.wide) / depth, timing.epilogue_time(usage, usage.wide)
        handover = self.tile.m * width * kernel.accumulator.bytes / _HANDOVER_RATE
        # Blocks at different K share less in L2, and none of these kernels is swizzled.
        slowdown = 1.03 if min(self.m, self.n) * self.k * kernel.b.dtype.bytes > _RESIDENT_BYTES else 1
        sharing = Sharing(kernel, tiles := self.blocks(ceil_div(self.n, width)), depth, config, self.gpu)
        for wanted in sharing.splits_to_try():
            splits, shared, _ = sharing.division(wanted)
            if splits > 1 or not shared:
                steps, parts = float(ceil_div(tiles * splits, sharing.wave) * ceil_div(depth, splits)), splits
            else:
                steps, parts = tiles * depth / sharing.wave, 2 if tiles >= sharing.wave else 3
            mainloop = steps * step / usage.wide.waves
            busy = timing.further_waves_time(usage.wide, mainloop + epilogue) + mainloop
            busy *= 1 + FITTED.droop * tiles * depth / steps / sharing.wave
            time = timing.launch_time(usage, busy, epilogue)
            yield Trial(
                (time + _STREAM_K_START + (parts - 1) * handover) * slowdown, width, config.splits, parts=wanted
            )

    def _min_time(self, width: int, waves: float) -> float:
        """Of so many waves of tiles. It leaves out what takes long to work out."""
        tile, depth, c = self.tile, self.tile.k * self.kernel.b.dtype.bytes, FITTED
        stages = self.kernel.ring_bytes / ((tile.m + width) * depth) if self.kernel.is_elastic else tile.stages or 1
        step = timing.slowest(c.step_power, tile.m * width * depth * c.product, c.latency / stages)
        busy = waves * self._depth * step * (1 + c.droop * min(self._waves(width) / waves, 1))
        a, b, (down, across) = self._a_received * max(self.n / width, 1), self._b_received, tile.cluster
        *_, has_four = self._traits.usage
        middle = timing.slowest(c.power, busy, self._memory_time, timing.receiving_time(a + b, has_four))
        ends = self._traits.ends + (self._waves(width) > 0.5) * c.crowding
        return ends + timing.throttled_time(middle, a / across + b / down)

    def _waves(self, width: int) -> float:
        """If they were all full."""
        return self._columns / width

    def fastest(self, config: Config, limit: float) -> Estimate:
        """With the width, the order and the split of K that the config leaves open."""
        kernel, best = self.kernel, None
        widths = [config.width] if config.width > 0 else useful_widths(kernel, self.n)
        trials = (
            self.shared_tiles
            if kernel.shares_tiles
            else self.sliced_tiles
            if config.slices == ANY
            else self.whole_tiles
        )
        for width in widths if kernel.is_elastic else [kernel.tile.n]:  # The widest first
            if self._min_time(width, self._waves(width)) >= limit:  # And so is any narrower one.
                break
            if config.splits == ANY and 2 * self._waves(width) > 1:  # No SMs are left for the parts.
                break
            for trial in trials(width, config, limit):
                if trial.time < limit:
                    best, limit = trial, trial.time
        if best is None:
            return Estimate(math.inf, config)
        order = (1, RASTER_ALONG_M) if kernel.shares_tiles else config.order or self.order(best.width)
        chosen: dict[str, Any] = {"splits": best.splits, "has_tail": best.has_tail, "parts": best.parts}
        chosen["slices"] = best.slices if config.slices == ANY else config.slices
        return Estimate(best.time, replace(config, width=best.width * kernel.is_elastic, order=order, **chosen))
