"""The configs that are worth timing for a call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from cutlass_ops.arguments.cutlass_structs import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.emitter.kernels import CLUSTER_PARTS, GemmKernel, Tile
from cutlass_ops.families.problem import ANY, Config
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.families.sm80.conv import Conv2x
from cutlass_ops.families.sm80.grouped import Grouped2x
from cutlass_ops.families.sm90.candidates import (
    ACROSS,
    ALONE,
    COLUMN_MAJOR,
    CONVOLUTIONS,
    DOWN,
    GATED,
    ROW_MAJOR,
    Candidate,
)
from cutlass_ops.families.sm90.conv import HopperConv
from cutlass_ops.families.sm90.grouped import HopperGrouped
from cutlass_ops.families.sm90.kernels import HopperGemm
from cutlass_ops.families.stock import Stock3x

ORDERS = tuple(itertools.product((1, 2, 4, 8), (RASTER_ALONG_M, RASTER_ALONG_N)))
"""Each swizzle and raster order."""

_MAX_KERNELS, _WORST_ESTIMATE = 12, 1.6
"""The second is against the best one's."""
_PINGPONG = ((64, 64), (64, 128), (64, 256), (128, 64), (128, 96), (128, 128), (128, 160), (128, 192))
_COOPERATIVE = ((128, 64), (128, 128), (128, 192), (128, 256), (256, 128))
_SWAPPED = ((64, 16), (64, 32), (64, 64), (64, 96), (128, 64))
_SCALED = (*itertools.product((128, 256), (16, 32, 64, 96, 128)), (128, 256))
_ELASTIC = (
    *itertools.chain(ROW_MAJOR, COLUMN_MAJOR, GATED, *CONVOLUTIONS.values()),
    *(Candidate(128, 192, "pingpong", cluster) for cluster in (ALONE, DOWN, ACROSS)),
    *(Candidate(128, n, "cooperative", cluster) for n in (64, 128, 256) for cluster in (ALONE, DOWN, ACROSS)),
    *(Candidate(128, n, "cooperative", is_split=True) for n in (128, 256)),
    Candidate(64, 128, "pingpong", is_split=True),
)


def _main_kernel(schedule: Schedule) -> GemmKernel | None:
    return next((each.kernel for each in schedule.launches if isinstance(each.kernel, GemmKernel)), None)


def is_elastic(kernel: object) -> bool:
    return isinstance(kernel, HopperGemm) and kernel.is_elastic


def _tiles(kernel: GemmKernel, asked: Config) -> Iterator[Config]:
    if kernel.api == 2:
        sides = itertools.product((128, 64, 256), repeat=2)
        tiles = (Tile(m, n, k) for m, n in sides for k in (kernel.tile.k, 2 * kernel.tile.k))
        yield from (replace(asked, tile=tile, swaps=False) for tile in tiles)
        return
    step = kernel.tile.k if isinstance(kernel, HopperConv) else 128 // max(kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    for schedule, shapes in (("pingpong", _PINGPONG), ("cooperative", _COOPERATIVE)):
        for (m, n), cluster in itertools.product(shapes, (DOWN, ALONE, ACROSS)):
            yield replace(asked, tile=Tile(m, n, step, None, cluster, schedule), swaps=False)
    for m, n in _SWAPPED:
        yield replace(asked, tile=Tile(m, n, step * (2 if m * n <= 64 * 64 else 1)), swaps=True)
    if not (asked.splits_k or asked.is_stock or isinstance(kernel, HopperGrouped)):
        for each, swaps in itertools.product(_ELASTIC, (True, False)):
            if not each.is_split or (asked.scheduler == "auto" and asked.slices == 1):
                yield each._replace(swaps=swaps).config(asked, step)


def _scaled_configs(kernel: HopperGemm, asked: Config) -> Iterator[Config]:
    shapes = itertools.product(_SCALED, (128, 256), ((1, 1), (2, 1), (1, 2)))
    tiles = [Tile(m, n, k, None, cluster, "cooperative") for (m, n), k, cluster in shapes if k == 128 or n < 64]
    may_split = asked.scheduler == "auto" and asked.splits == 1 and not isinstance(kernel, HopperGrouped)
    for tile, swaps in itertools.product([asked.tile] if asked.tile else tiles, (False, True)):
        for splits in (1, 2, 3, 4) if may_split and tile.n <= 64 else (asked.splits,):
            yield replace(asked, api=3, tile=tile, swaps=swaps, splits=splits)


def _configs(default: Schedule, asked: Config) -> Iterator[Config]:
    """All that may be worth timing, including illegal ones. What the user has asked for stays."""
    if (kernel := _main_kernel(default)) is None:
        return
    if isinstance(kernel, HopperGemm) and kernel.scaling:
        yield from _scaled_configs(kernel, asked)
        return
    is_free = asked.scheduler == "auto" and asked.splits == asked.slices == 1
    is_free &= not isinstance(kernel, Conv2x | HopperConv | Grouped2x | HopperGrouped)
    asked = replace(asked, api=kernel.api)
    for whole in [replace(asked, swaps=swaps) for swaps in (False, True)] if asked.tile else _tiles(kernel, asked):
        plain, tile = replace(whole, scheduler="data_parallel"), whole.tile
        yield plain if is_free else whole
        if is_free and tile and whole.splits == 1 and tile.m * tile.n >= 64 * 128 and tile.cluster != ACROSS:
            yield from [] if whole.width else [replace(whole, scheduler="stream_k")]
            yield from (replace(plain, slices=slices) for slices in (2, 4, 8, 16))


def _spelt_out(config: Config, schedule: Schedule) -> Config:
    """With the width and the splits that the cost model chose, as a record keeps them."""
    settings = next(each.arguments.settings for each in schedule.launches if isinstance(each.kernel, GemmKernel))
    return replace(config, width=settings["width"], splits=settings.get(CLUSTER_PARTS, 1))


def _planned(plan: Callable[[Config], Schedule], every: Iterable[Config]) -> dict[Config, Schedule]:
    """The legal ones. A family without elastic tiles ignores a width, and such a setup is left out too."""
    schedules = {}
    for config in dict.fromkeys(every):  # The tables of tiles overlap.
        with contextlib.suppress(UnsupportedError):
            schedule = plan(config)
            if not config.width or is_elastic(_main_kernel(schedule)):
                config = _spelt_out(config, schedule) if config.width == ANY else config
                schedules[config] = plan(config) if len(schedule.launches) > 1 else schedule
    return schedules


def _likeness(schedule: Schedule) -> object:
    return tuple((launch.kernel, launch.arguments.settings.get("batches")) for launch in schedule.launches)


def shortlist(plan: Callable[[Config], Schedule], asked: Config) -> dict[Config, Schedule]:
    """The default, and then the other kernels that the cost model likes best."""
    default = plan(asked)
    # An elastic default's kernel comes again with its width spelt out, which `variations` can then change.
    found = {None if is_elastic(_main_kernel(default)) else _likeness(default): (asked, default)}
    for pair in sorted(_planned(plan, _configs(default, asked)).items(), key=lambda pair: pair[1].time):
        found.setdefault(_likeness(pair[1]), pair)
    first, *others = found.values()
    likely = (pair for pair in others if pair[1].time <= _WORST_ESTIMATE * others[0][1].time)
    return dict([first, *itertools.islice(likely, _MAX_KERNELS - 1)])


def variations(plan: Callable[[Config], Schedule], config: Config) -> dict[Config, Schedule]:
    """The same kernels in other orders of their tiles, and at the next widths and splits. That compiles nothing."""
    launch = next((each for each in plan(config).launches if type(each.kernel) in (HopperGemm, Stock3x)), None)
    if launch is None:
        return {}
    used = launch.arguments.settings["swizzle"], launch.arguments.settings["raster"]
    others = [replace(config, order=order) for order in ORDERS if order != used]
    if isinstance(launch.kernel, HopperGemm) and config.width:
        step = launch.kernel.widths.step
        others += [replace(config, width=w) for w in (config.width - step, config.width + step) if w > 0]
        others += [
            replace(config, splits=n) for n in (config.splits - 1, config.splits + 1) if min(n, config.splits) > 1
        ]
    return _planned(plan, others)
