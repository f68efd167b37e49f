"""The 3.x kernels among which the library chooses for a layer.

Each takes a second or two to compile, so a layer has five at most, whatever its M. Which five depends on its N and K.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import FP8
from cutlass_ops.arguments.symbolic import example, is_dynamic
from cutlass_ops.emitter.gemm_3x import HopperElastic, HopperGemm, HopperStreamK
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.problem import ANY_WIDTH, Config, GemmProblem
from cutlass_ops.planning.repacking import layout_of
from cutlass_ops.planning.rules_3x import Form

MIN_ROWS = 64
"""Of a WGMMA instruction. Its columns go down to 8, so a short M belongs there."""

_MAX_KERNELS = 5
_STEPS_TO_SWAP, _STEPS_TO_PAIR, _STEPS_TO_SLICE, _STEPS_TO_STREAM = 8, 32, 64, 96
"""Along K. In a shorter product these gain too little to be worth another compile."""
_STEPS_TO_COOPERATE = 192
"""From here on an exposed epilogue costs less than the widest tile saves in loads."""
_NARROW, _WIDE = 2048, 8192
"""Of N. With a short M, a narrow layer needs parallel slices to fill the GPU, and a wide one needs no split."""


_tile = functools.cache(Tile)
"""A tile checks its numbers, which a new size need not wait for."""


class Option(NamedTuple):
    tile: Tile
    kind: type[HopperGemm] = HopperGemm
    swaps: bool = False


def k_step(problem: GemmProblem) -> int:
    """The usual tile.k: one line of shared memory."""
    return 128 // max(problem.a.dtype.bytes, problem.b.dtype.bytes)


def _may_be(extent: int, least: int = 0, most: float = math.inf) -> bool:
    return is_dynamic(extent) or least <= example(extent) <= most


def _has_steps(problem: GemmProblem, steps: int) -> bool:
    return _may_be(problem.k, steps * k_step(problem))


def may_slice(problem: GemmProblem, config: Config) -> bool:
    """Whether the library may take parallel split-K, which adds two kernels."""
    is_free = not problem.second_b and config.scheduler == "auto" and not (config.api or config.tile or config.splits_k)
    return is_free and _has_steps(problem, _STEPS_TO_SLICE) and _may_be(problem.n, most=_NARROW)


def _has_plain_mainloop(problem: GemmProblem, config: Config) -> bool:
    return not problem.is_mixed and (config.fast_accum or problem.a.dtype not in FP8)


def _short_tile(problem: GemmProblem, n: int) -> Tile:
    """Longer steps make up for its small stages. Exact fp8 cannot take them."""
    k = k_step(problem)
    return _tile(64, n, k if problem.a.dtype.bytes == problem.b.dtype.bytes == 1 else 2 * k, schedule="pingpong")


def _suits_widest_tile(problem: GemmProblem) -> bool:
    """The product is long, and its epilogue leaves shared memory for four stages."""
    if is_dynamic(problem.k) or example(problem.k) < _STEPS_TO_COOPERATE * k_step(problem):
        return False
    return sum(all(map(example, view.strides[-2:])) for view in problem.fusion.views) <= 1  # No matrix but the result.


def _large_tile(problem: GemmProblem, cluster: tuple[int, int]) -> Tile:
    if cluster != (1, 1) and _suits_widest_tile(problem):
        return _tile(128, 256, k_step(problem), None, cluster, "cooperative")
    return _tile(128, 192, k_step(problem), None, cluster, "pingpong")


def _elastic_tiles(problem: GemmProblem) -> Iterator[Option]:
    """M becomes the side whose width each launch chooses. The most useful come first."""
    k = k_step(problem)
    # A cluster would pad an odd count of few tiles, but it halves the slow loads of a column-major A.
    is_column_major = layout_of(problem.a) == "column"
    clusters = [(1, 1)] * (_may_be(problem.n, most=_NARROW - 1) and not is_column_major)
    clusters += [(2, 1)] * (_may_be(problem.n, _NARROW) or is_column_major)
    tiles = [
        *(_large_tile(problem, cluster) for cluster in clusters),  # For many waves
        _tile(128, 128, k, schedule="cooperative"),  # For one
        _tile(64, 128, k, schedule="pingpong"),
        _short_tile(problem, 64),
    ]
    yield Option(_short_tile(problem, 32), swaps=True)
    # Row sums are cheapest along a thread's own columns, and a large tile fills its waves either way round.
    sums_rows = {output.reduced[1:] for output in problem.fusion.outputs if output.reduction} - {(True, True)} == {
        (False, True)
    }
    yield from (Option(tile, HopperElastic, swaps=not (sums_rows and tile.n > 128)) for tile in tiles)


def _gated_tiles(problem: GemmProblem) -> Iterator[Option]:
    """Swapped, the branches are a warpgroup's two blocks of rows. Smaller tiles pair their columns instead."""
    k, cluster = k_step(problem), (2, 1)
    yield Option(_tile(128, 192, k, None, cluster, "pingpong"), HopperElastic, swaps=True)
    yield Option(_tile(128, 64, k, schedule="pingpong"), HopperElastic, swaps=True)
    yield Option(_tile(64, 128, k, schedule="pingpong"))
    if _has_steps(problem, _STEPS_TO_PAIR):
        yield Option(_tile(64, 128, k, cluster=cluster, schedule="pingpong"))


def _fixed_tiles(form: Form) -> Iterator[Option]:
    """The most useful come first. Ping-pong hides an epilogue behind the next tile."""
    problem, k = form.problem, k_step(form.problem)
    yield Option(_tile(64, 128, k, schedule="pingpong"))
    if form.pairs is None and _has_steps(problem, _STEPS_TO_SWAP):
        yield Option(_short_tile(problem, 32), swaps=form.can_transpose)  # Narrow weights go first in any case.
    if form.uses_registers:
        yield Option(_tile(128, 128, k, cluster=(2, 1), schedule="cooperative"))
        return
    yield Option(_tile(128, 128, k, cluster=(2, 1)))  # Cooperative where ping-pong has too few registers.
    yield Option(_tile(128, 192, k, None, (2, 1), "pingpong"))
    if form.pairs and _has_steps(problem, _STEPS_TO_PAIR):
        yield Option(_tile(64, 128, k, cluster=(2, 1), schedule="pingpong"))


def _is_elastic(problem: GemmProblem, form: Form, config: Config) -> bool:
    return form.can_transpose and _has_plain_mainloop(problem, config)


def _may_stream(problem: GemmProblem, form: Form, config: Config) -> bool:
    """Elastic tiles fill the waves without it, unless the layer is narrow and may not be sliced."""
    if config.scheduler != "auto" or not _has_steps(problem, _STEPS_TO_STREAM):
        return False
    if config.tile or (config.api and _may_be(problem.n, most=_NARROW)):
        return True
    return _may_be(problem.n, _NARROW + 1, _WIDE) and not _is_elastic(problem, form, config)


def _whole_tiles(problem: GemmProblem, form: Form, config: Config) -> list[Option]:
    elastic_tiles = _gated_tiles if form.pairs else _elastic_tiles
    tiles = list(elastic_tiles(problem) if _is_elastic(problem, form, config) else _fixed_tiles(form))
    if is_dynamic(problem.n) or is_dynamic(problem.k):  # That is many layers.
        return tiles
    return tiles[: _MAX_KERNELS - 2 * may_slice(problem, config) - _may_stream(problem, form, config)]


def options(problem: GemmProblem, form: Form, config: Config) -> Iterator[Option]:
    """Within what the user has asked for. Some may be illegal."""
    whole, tile = form.problem, config.tile
    swaps = tile is not None and tile.n < MIN_ROWS and example(whole.m) < example(whole.n)
    swaps = form.can_transpose and (swaps if config.swaps is None else config.swaps)
    if form.pairs:  # Swapped, each warpgroup needs a block of rows for each branch.
        swaps = (
            swaps
            and tile is not None
            and not config.splits_k
            and tile.m >= (256 if tile.schedule == "cooperative" else 128)
        )
    if not config.splits_k:
        kind = HopperElastic if config.width else HopperGemm
        yield from [Option(tile, kind, swaps)] if tile else _whole_tiles(problem, form, config)
    if config.splits_k or _may_stream(problem, form, config):
        yield Option(tile or _tile(128, 128, k_step(problem), cluster=(1, 2)), HopperStreamK, swaps)


def for_slicing(problem: GemmProblem, form: Form, config: Config) -> Config:
    """The one kernel of the library's own parallel slices. They store bare sums, so any epilogue can have it."""
    is_elastic = not form.uses_registers and _has_plain_mainloop(problem, config)
    tile = _tile(64, 128, k_step(problem), schedule="pingpong")
    return replace(config, api=3, tile=tile, swaps=is_elastic, width=ANY_WIDTH if is_elastic else 0)
