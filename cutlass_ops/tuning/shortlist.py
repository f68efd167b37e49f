"""The configs that are worth timing for a call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from cutlass_ops.arguments.cutlass_structs import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.emitter.kernels import GemmKernel, Tile
from cutlass_ops.families.problem import Config
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.families.sm80.conv import Conv2x
from cutlass_ops.families.sm80.grouped import Grouped2x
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
    *((64, n, steps, (1, 1), "pingpong") for n, steps in ((64, 2), (96, 2), (128, 1))),
    *((128, 192, 1, cluster, "pingpong") for cluster in ((2, 1), (1, 1))),
    (128, 96, 1, (2, 1), "pingpong"),
    (128, 128, 1, (1, 1), "cooperative"),
    (128, 256, 1, (2, 1), "cooperative"),
)
"""The sides, the steps along K that a stage holds, the cluster and the schedule."""


def _main_kernel(schedule: Schedule) -> GemmKernel | None:
    return next((each.kernel for each in schedule.launches if isinstance(each.kernel, GemmKernel)), None)


def is_elastic(kernel: object) -> bool:
    return isinstance(kernel, HopperGemm) and kernel.is_elastic


def _tiles(kernel: GemmKernel) -> Iterator[tuple[Tile, bool, int]]:
    """With whether the product is transposed, and the width of an elastic one."""
    if kernel.api == 2:
        sides = itertools.product((128, 64, 256), repeat=2)
        yield from ((Tile(m, n, k), False, 0) for m, n in sides for k in (kernel.tile.k, 2 * kernel.tile.k))
        return
    step = 128 // max(kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    for schedule, shapes in (("pingpong", _PINGPONG), ("cooperative", _COOPERATIVE)):
        for (m, n), cluster in itertools.product(shapes, ((2, 1), (1, 1), (1, 2))):
            yield Tile(m, n, step, None, cluster, schedule), False, 0
    yield from ((Tile(m, n, step * (2 if m * n <= 64 * 64 else 1)), True, 0) for m, n in _SWAPPED)
    for (m, n, steps, cluster, schedule), swaps in itertools.product(_ELASTIC, (True, False)):
        yield from ((Tile(m, n, steps * step, None, cluster, schedule), swaps, w) for w in range(n, 0, -16))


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
    for tile, swaps, width in [(asked.tile, False, 0), (asked.tile, True, 0)] if asked.tile else _tiles(kernel):
        whole = replace(asked, api=kernel.api, tile=tile, swaps=swaps, width=width)
        yield replace(whole, scheduler="data_parallel") if is_free else whole
        if is_free and (width or tile.m * tile.n >= 64 * 128) and tile.cluster != (1, 2):
            yield from [] if width else [replace(whole, scheduler="stream_k")]
            yield from (replace(whole, slices=slices) for slices in (2, 4, 8))


def _planned(plan: Callable[[Config], Schedule], every: Iterable[Config]) -> dict[Config, Schedule]:
    """The legal ones. A family without elastic tiles ignores a width, and such a setup is left out too."""
    schedules = {}
    for config in every:
        with contextlib.suppress(UnsupportedError):
            schedule = plan(config)
            if not config.width or is_elastic(_main_kernel(schedule)):
                schedules[config] = schedule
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
    """The same kernels with their whole tiles in other orders and at the next widths, which compiles nothing."""
    launch = next((each for each in plan(config).launches if type(each.kernel) in (HopperGemm, Stock3x)), None)
    if launch is None:
        return {}
    used = launch.arguments.settings["swizzle"], launch.arguments.settings["raster"]
    others = [replace(config, order=order) for order in ORDERS if order != used]
    if isinstance(launch.kernel, HopperGemm) and config.width:
        step = launch.kernel.widths.step
        others += [replace(config, width=w) for w in (config.width - step, config.width + step) if w > 0]
    return _planned(plan, others)
