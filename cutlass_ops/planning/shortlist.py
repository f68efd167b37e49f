"""The setups that are worth timing for a call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.gemm import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.emitter.conv import Conv2x, Conv3x
from cutlass_ops.emitter.gemm import GemmDescription
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.grouped import Grouped2x, Grouped3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.problem import Choices
from cutlass_ops.planning.schedule import Schedule

ORDERS = tuple(itertools.product((1, 2, 4, 8), (RASTER_ALONG_M, RASTER_ALONG_N)))
"""Each swizzle and raster order."""

_MOST_KERNELS, _WORST_ESTIMATE = 12, 1.6
"""The second is against the best one's."""
_PINGPONG = ((64, 64), (64, 128), (64, 256), (128, 64), (128, 96), (128, 128), (128, 160), (128, 192))
_COOPERATIVE = ((128, 64), (128, 128), (128, 192), (128, 256), (256, 128))
_SWAPPED = ((64, 16), (64, 32), (64, 64), (64, 96), (128, 64))


def _main_kernel(schedule: Schedule) -> GemmDescription | None:
    return next((each.kernel for each in schedule.launches if isinstance(each.kernel, GemmDescription)), None)


def _tiles(kernel: GemmDescription) -> Iterator[tuple[Tile, bool]]:
    """With whether the product is transposed."""
    if kernel.api == 2:
        sides = itertools.product((128, 64, 256), repeat=2)
        yield from ((Tile(m, n, k), False) for m, n in sides for k in (kernel.tile.k, 2 * kernel.tile.k))
        return
    step = 128 // max(kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    for schedule, shapes in (("pingpong", _PINGPONG), ("cooperative", _COOPERATIVE)):
        for (m, n), cluster in itertools.product(shapes, ((2, 1), (1, 1), (1, 2))):
            yield Tile(m, n, step, None, cluster, schedule), False
    yield from ((Tile(m, n, step * (2 if m * n <= 64 * 64 else 1)), True) for m, n in _SWAPPED)


def _setups(kernel: GemmDescription, asked: Choices) -> Iterator[Choices]:
    """What the user has asked for stays."""
    is_free = asked.scheduler == "auto" and asked.splits == asked.slices == 1
    is_free &= not isinstance(kernel, Conv2x | Conv3x | Grouped2x | Grouped3x)
    for tile, swaps in [(asked.tile, False), (asked.tile, True)] if asked.tile else _tiles(kernel):
        whole = replace(asked, api=kernel.api, tile=tile, swaps=swaps)
        yield replace(whole, scheduler="data_parallel") if is_free else whole
        if is_free and tile.m * tile.n >= 64 * 128 and tile.cluster != (1, 2):
            yield replace(whole, scheduler="stream_k")
            yield from (replace(whole, slices=slices) for slices in (2, 4, 8))


def _likeness(schedule: Schedule) -> object:
    return tuple((launch.kernel, launch.bindings.settings.get("batches")) for launch in schedule.launches)


def shortlist(plan: Callable[[Choices], Schedule], asked: Choices) -> dict[Choices, Schedule]:
    """The default, and then the others that the cost model likes best."""
    default = plan(asked)
    found = {_likeness(default): (asked, default)}
    for choices in _setups(kernel, asked) if (kernel := _main_kernel(default)) else ():
        with contextlib.suppress(UnsupportedError):
            found.setdefault(_likeness(schedule := plan(choices)), (choices, schedule))
    first, *others = found.values()
    others.sort(key=lambda pair: pair[1].time)
    likely = (pair for pair in others if pair[1].time <= _WORST_ESTIMATE * others[0][1].time)
    return dict([first, *itertools.islice(likely, _MOST_KERNELS - 1)])


def in_other_orders(choices: Choices, schedule: Schedule) -> list[Choices]:
    """For a kernel whose order of whole tiles is a run-time argument."""
    if type(_main_kernel(schedule)) is not Gemm3x:
        return []
    settings = next(each.bindings.settings for each in schedule.launches if type(each.kernel) is Gemm3x)
    return [replace(choices, order=order) for order in ORDERS if order != (settings["swizzle"], settings["raster"])]
