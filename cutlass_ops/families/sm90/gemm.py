"""The family of Hopper GEMMs. The cost model chooses among a few tiles for each kind of mainloop and of epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.dtypes import FP8
from cutlass_ops.arguments.symbolic import ceil_div, example, round_up
from cutlass_ops.arguments.views import layout_of
from cutlass_ops.emitter.kernels import BLOCKS, Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.families.family import Estimate, Family
from cutlass_ops.families.problem import ANY, Config, GemmProblem, Gpu
from cutlass_ops.families.schedule import Schedule, add_gemm_launches
from cutlass_ops.families.sm90.candidates import COLUMN_MAJOR, GATED, ROW_MAJOR, SLICED, cached_tile
from cutlass_ops.families.sm90.cost import Model
from cutlass_ops.families.sm90.kernels import EVICT_FIRST, EVICT_NORMAL, HopperGemm, HopperStreamK
from cutlass_ops.families.sm90.rules import (
    k_step,
    operands_objection,
    oriented,
    pairs_of,
    tma_visitor,
    uses_registers,
    wgmma_kernel,
    wgmma_objection,
)
from cutlass_ops.families.sm90.tiling import (
    Columns,
    box_settings,
    may_have_tail,
    stripe_settings,
    tiles_across,
    tiling_objection,
    with_tail,
)
from cutlass_ops.families.stream_k import counting_objection, sharing_of, workspace_bytes

_MIN_ROWS = 64
"""Of a WGMMA instruction. Its columns go down to 8, so a short M belongs there."""

_STEPS_TO_SWAP, _STEPS_TO_SPLIT, _STEPS_TO_PAIR, _STEPS_TO_SLICE, _STEPS_TO_STREAM = 8, 24, 32, 64, 96
"""Along K. In a shorter product these gain too little to be worth another compile."""
_NARROW, _WIDE = 2048, 8192
"""Of N. With a short M, a narrow layer needs parallel slices to fill the GPU, and a wide one needs no split."""


_MAX_BATCHES = 2**20
"""In one launch."""


def _has_plain_mainloop(problem: GemmProblem, config: Config) -> bool:
    return not problem.is_mixed and (config.fast_accum or problem.a.dtype not in FP8)


def _short_tile(problem: GemmProblem) -> Tile:
    """Longer steps make up for its small stages. Exact fp8 cannot take them."""
    k = k_step(problem)
    return cached_tile(64, 32, k if problem.a.dtype.bytes == problem.b.dtype.bytes == 1 else 2 * k, schedule="pingpong")


def _has_steps(problem: GemmProblem, steps: int) -> bool:
    return problem.may_be("k", steps * k_step(problem))


def may_slice(problem: GemmProblem, asked: Config) -> bool:
    """Whether the library may take parallel split-K, which adds two kernels."""
    is_free = asked.scheduler == "auto" and not (asked.api or asked.tile or asked.splits_k or asked.is_stock)
    is_single = math.prod(problem.batch) == 1 and not (problem.second_b or problem.addend)
    sides = "mn" if layout_of(problem.a) == "column" else "n"  # Either side of a weight's gradient may be narrow.
    is_narrow = any(problem.may_be(side, most=_NARROW) for side in sides)
    return is_free and is_single and _has_steps(problem, _STEPS_TO_SLICE) and is_narrow


class HopperGemmFamily(Family[GemmProblem]):
    api = 3

    def __init__(self, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
        super().__init__(problem, asked, gpu)
        self._sides: dict[bool, tuple[GemmProblem, Visitor]] = {}
        self._kernels: dict[tuple[Any, ...], HopperGemm] = {}

    @staticmethod
    def serves(problem: GemmProblem) -> bool:
        return not problem.is_quantized

    def _seen(self, swaps: bool | None = False) -> tuple[GemmProblem, Visitor]:
        """The problem as a kernel sees it, which with `swaps` is transposed."""
        if bool(swaps) not in self._sides:
            seen = oriented(self.problem).transposed() if swaps else oriented(self.problem)
            self._sides[bool(swaps)] = seen, tma_visitor(seen.fusion, stores_lines=True)
        return self._sides[bool(swaps)]

    def _fixed(self, tile: Tile, swaps: bool = False) -> Config:
        return replace(self.asked, tile=tile, swaps=swaps, width=0)

    def _elastic_configs(self) -> Iterator[Config]:
        """Most are swapped, so that M becomes the side whose width each launch chooses."""
        problem, asked, k = self.problem, self.asked, k_step(self.problem)
        table = GATED if problem.fusion.pairing else COLUMN_MAJOR if layout_of(problem.a) == "column" else ROW_MAJOR
        may_split = asked.scheduler == "auto" and _has_steps(problem, _STEPS_TO_SPLIT)
        # Row sums are cheapest along a thread's own columns, and a large tile fills its waves either way round.
        reduced = {output.reduced[1:] for output in problem.fusion.outputs if output.reduction}
        sums_rows = reduced - {(True, True)} == {(False, True)} and not problem.fusion.pairing
        for each in table:
            if (may_split or not each.is_split) and problem.may_be("n", *each.layers):
                steps = 1 if problem.a.dtype.bytes == 1 else each.steps
                yield each._replace(swaps=each.swaps and not (sums_rows and each.n > 128), steps=steps).config(asked, k)
        if problem.fusion.pairing:  # Smaller tiles pair their columns instead.
            yield self._fixed(cached_tile(64, 128, k, schedule="pingpong"))
            if _has_steps(problem, _STEPS_TO_PAIR):
                yield self._fixed(cached_tile(64, 128, k, cluster=(2, 1), schedule="pingpong"))

    def _configs_for_slices(self, is_elastic: bool) -> list[Config]:
        problem, k = self.problem, k_step(self.problem)
        if not is_elastic:
            return [self._fixed(cached_tile(64, 128, k, schedule="pingpong"))]
        table = SLICED["column" if layout_of(problem.a) == "column" else "row"]
        return [each.config(self.asked, k) for each in table if problem.may_be("n", *each.layers)]

    def _fixed_configs(self, can_swap: bool) -> Iterator[Config]:
        """Ping-pong hides an epilogue behind the next tile."""
        problem, k = self.problem, k_step(self.problem)
        yield self._fixed(cached_tile(64, 128, k, schedule="pingpong"))
        if not problem.fusion.pairing and _has_steps(problem, _STEPS_TO_SWAP):
            yield self._fixed(_short_tile(problem), swaps=can_swap)  # Narrow weights go first in any case.
        if uses_registers(problem):
            yield self._fixed(cached_tile(128, 128, k, cluster=(2, 1), schedule="cooperative"))
            return
        # This one is cooperative where ping-pong has too few registers.
        yield self._fixed(cached_tile(128, 128, k, cluster=(2, 1)))
        yield self._fixed(cached_tile(128, 192, k, None, (2, 1), "pingpong"))
        if problem.fusion.pairing and _has_steps(problem, _STEPS_TO_PAIR):
            yield self._fixed(cached_tile(64, 128, k, cluster=(2, 1), schedule="pingpong"))

    def _configs_to_move_columns(self) -> Iterator[Config]:
        """A thread has whole rows of an unswapped tile, as far as the columns of its quad go."""
        problem, k = self.problem, k_step(self.problem)
        group = math.lcm(16, *(source.shift.group for source in problem.fusion.inputs if source.shift))
        widths = [n for n in (128, 96, 160, 192, 256, 112, 144, 176, 208, 224, 240) if group and n % group == 0] or [
            128
        ]
        large = cached_tile(128, widths[0], k, None, (2, 1), "pingpong" if widths[0] <= 128 else "cooperative")
        yield from map(self._fixed, (large, cached_tile(64, widths[0], k, schedule="pingpong")))

    def _configs_to_quantize(self) -> Iterator[Config]:
        """A block of results lies along a row of one tile, or down a column of a swapped one."""
        k, is_gated = k_step(self.problem), self.problem.fusion.pairing
        can_swap = pairs_of(oriented(self.problem)) != "interleaved" and not uses_registers(self.problem)
        yield self._fixed(cached_tile(256 if is_gated else 128, 32, k, schedule="cooperative"), swaps=can_swap)
        if not uses_registers(self.problem):
            yield self._fixed(cached_tile(64, 256 if is_gated else 128, k, schedule="pingpong"))
        schedule = "cooperative" if is_gated or uses_registers(self.problem) else None
        yield self._fixed(cached_tile(128, 256 if is_gated else 128, k, None, (2, 1), schedule))

    def _may_stream(self, is_elastic: bool) -> bool:
        """Elastic tiles fill the waves without it, and their clusters split K."""
        problem, asked = self.problem, self.asked
        if asked.scheduler != "auto" or problem.addend or not _has_steps(problem, _STEPS_TO_STREAM):
            return False
        if asked.tile or is_elastic:
            return bool(asked.tile)
        return problem.may_be("n", 0 if asked.api else _NARROW + 1, _WIDE)

    def _swaps_asked_tile(self) -> bool:
        asked, tile, seen = self.asked, self.asked.tile, oriented(self.problem)
        swaps = (tile is not None and tile.n < _MIN_ROWS and seen.m < seen.n) if asked.swaps is None else asked.swaps
        if not swaps or not seen.fusion.pairing:
            return swaps
        # Each warpgroup needs a block of rows for each branch.
        return tile is not None and not asked.splits_k and tile.m >= (256 if tile.schedule == "cooperative" else 128)

    def configs(self) -> Iterator[Config]:
        problem, asked = self.problem, self.asked
        if problem.fusion.moves_columns or problem.fusion.quantizes:
            is_given = asked.tile or asked.splits_k
            usual = self._configs_to_move_columns if problem.fusion.moves_columns else self._configs_to_quantize
            tile = asked.tile or cached_tile(128, 128, k_step(problem), cluster=(1, 2))
            yield from [self._fixed(tile)] if is_given else usual()
            return
        can_swap = pairs_of(oriented(problem)) != "interleaved" and not uses_registers(problem)
        is_elastic = can_swap and _has_plain_mainloop(problem, asked) and not any(problem.gatherings)
        swaps = can_swap and self._swaps_asked_tile()
        may_stream = self._may_stream(is_elastic)
        if asked.tile and not asked.splits_k:
            yield replace(asked, swaps=swaps)
        elif asked.slices == ANY:
            yield from self._configs_for_slices(is_elastic)
        elif not asked.splits_k:
            yield from self._elastic_configs() if is_elastic else self._fixed_configs(can_swap)
        if asked.splits_k or may_stream:
            tile = asked.tile or cached_tile(128, 128, k_step(problem), cluster=(1, 2))
            yield replace(asked, tile=tile, swaps=swaps, width=0, scheduler="stream_k")

    def kernel(self, config: Config) -> HopperGemm:
        kind, is_split = HopperStreamK if config.splits_k else HopperGemm, bool(config.width) and config.splits != 1
        if (key := (kind, config.tile, config.swaps, bool(config.width), is_split)) not in self._kernels:
            seen, visitor = self._seen(config.swaps)
            own = {"has_addend": bool(seen.addend), "positions": seen.positions, "is_split": is_split}
            self._kernels[key] = wgmma_kernel(kind, seen, visitor, config, is_elastic=bool(config.width), **own)
        return self._kernels[key]

    def problem_objection(self) -> str | None:
        return operands_objection(self.problem, self.gpu, takes_odd_sizes=True)

    def objection(self, config: Config) -> str | None:
        kernel, (seen, _) = self.kernel(config), self._seen(config.swaps)
        if reason := wgmma_objection(kernel) or tiling_objection(kernel, config):
            return reason
        if kernel.shares_tiles:
            return counting_objection(seen.blocks(kernel.tile), ceil_div(seen.k, kernel.tile.k))
        return None

    def cost(self, config: Config, limit: float) -> Estimate:
        return Model(self.kernel(config), self._seen(config.swaps)[0], self.gpu).fastest(config, limit)

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, (seen, _), gpu = self.kernel(config), self._seen(config.swaps), self.gpu
        width, (m, n) = config.width or kernel.tile.n, seen.outputs
        columns = Columns.even(width * kernel.output_n // kernel.tile.n, n)
        if config.has_tail and may_have_tail(kernel, math.prod(seen.batch)):
            columns = with_tail(kernel, width, seen.m, n, gpu.sm_count)
        # In decoding the weights are the first operand and are read once, so they should not push others out of L2.
        rows, across, batches = map(example, (seen.m, seen.n, math.prod(seen.batch)))
        is_read_once = across <= min(width, _MIN_ROWS) < rows and batches == 1
        common = {**box_settings(kernel, m, n, columns), "hint_A": EVICT_FIRST if is_read_once else EVICT_NORMAL}

        if seen.addend:
            common |= {"border": (border := round_up(seen.k, kernel.tile.k)), "k": border + seen.addend[0].shape[-1]}

        def settings_of(part: GemmProblem) -> dict[str, int]:
            settings = common | stripe_settings(kernel, (*part.batch, *part.outputs), columns, config, gpu)
            if kernel.shares_tiles:
                splits, shared, blocks = sharing_of(kernel, part, config, gpu).division(config.parts)
                settings |= {"splits": splits, "shared_tiles": shared // kernel.cluster_size, BLOCKS: blocks}
            return settings

        shared = sharing_of(kernel, seen, config, gpu).max_shared if kernel.shares_tiles else 0
        add_gemm_launches(
            schedule,
            kernel,
            seen,
            _MAX_BATCHES,
            settings_of,
            workspace=workspace_bytes(kernel, shared),
            counters=shared * kernel.team_threads // 32,
            tiles_n=tiles_across(kernel, columns, config, n),
        )
