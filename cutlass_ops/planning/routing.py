"""Gives each of an epilogue's operands a way into the kernel, and binds those ports for a launch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from cutlass_ops.arguments.dtypes import I32, U8
from cutlass_ops.arguments.ports import PROGRESS, WORKSPACE, Port, Route, counters_of, group_of, partials_of, pitch_of
from cutlass_ops.arguments.sm90 import second_of
from cutlass_ops.arguments.sources import Bindings
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.planning.fusion import Fusion, Sink, Source
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.planning.rounding import ceil_div
from cutlass_ops.planning.schedule import SCRATCH, ZEROED, Schedule

_LOADS: dict[tuple[bool, bool], Route] = {
    (False, False): "scalar",
    (False, True): "row",
    (True, False): "column",
    (True, True): "load",
}
_REDUCTIONS: dict[tuple[bool, ...], Route] = {
    (True, False): "to_row",
    (False, True): "to_column",
    (True, True): "to_scalar",
}


def _input(source: Source) -> Port:
    origin = source.origin
    if not isinstance(origin, View):
        return Port(source.name, origin if isinstance(origin, str) else "number", source.dtype)
    route = "index" if origin.buffer == INDEX_BUFFER else _LOADS[bool(origin.strides[-2]), bool(origin.strides[-1])]
    return Port(source.name, route, source.dtype)


def _output(sink: Sink) -> Port:
    # Merging a batch of single rows into M can leave nothing to reduce along either axis.
    if sink.reduction is None or not any(sink.reduced[1:]):
        return Port(sink.name, "store", sink.view.dtype.storage)
    return Port(
        sink.name,
        _REDUCTIONS[sink.reduced[1:]],
        sink.view.dtype.storage,
        reduction=sink.reduction,
        partial=sink.partial,
    )


def direct_visitor(fusion: Fusion) -> Visitor:
    """With ports that work in either generation, for any strides."""
    return Visitor(tuple(map(_input, fusion.sources)), tuple(map(_output, fusion.sinks)), fusion.formula)


def port_views(fusion: Fusion) -> dict[str, View]:
    loads = {source.name: source.origin for source in fusion.sources if isinstance(source.origin, View)}
    return loads | {sink.name: sink.view for sink in fusion.sinks}


def main_output(fusion: Fusion) -> Sink | None:
    """The first full-size output, whose layout steers the kernel."""
    return next((sink for sink in fusion.sinks if sink.reduction is None), None)


def reduction_workspace(
    schedule: Schedule,
    fusion: Fusion,
    visitor: Visitor,
    tile: tuple[int, int],
    tiles_n: int | None = None,
    *,
    is_stacked: bool = False,
) -> Bindings:
    """What the reductions' ports need, for all of a problem's launches together.

    `tiles_n` is for tiles that are narrowed. With `is_stacked` the batches are groups that share one matrix's
    rows, and each adds at most one stripe.
    """
    settings: dict[str, int] = {}
    views = {}
    reducing = {port.name for port in visitor.outputs if port.reduction}
    for sink in fusion.sinks:
        if sink.name in reducing:
            batches = math.prod(sink.view.shape[:-2])
            tiles = [ceil_div(extent, step) for extent, step in zip(sink.view.shape[-2:], tile, strict=True)]
            tiles[1] = tiles[1] if tiles_n is None else tiles_n
            kept = [axis for axis in (0, 1) if not sink.reduced[1 + axis]]
            group = batches if sink.reduced[0] else 1
            each, length = (tiles[kept[0]], tile[kept[0]]) if kept else (1, 1)
            stripes = each + batches if is_stacked else batches // group * each
            parts = group * math.prod(tiles) // each
            settings |= {group_of(sink.name): group, pitch_of(sink.name): 1 if is_stacked else each}
            views[partials_of(sink.name)] = schedule.reserve(SCRATCH, sink.partial, (stripes, parts, length))
            views[counters_of(sink.name)] = schedule.reserve(ZEROED, I32, (stripes,))
    return Bindings(settings, views)


def kernel_workspace(schedule: Schedule, bindings: Bindings, size: int, counters: int = 0) -> Bindings:
    """Adds the memory in which a kernel's blocks share sums. Launches on one stream can share it."""
    views = {WORKSPACE: schedule.reserve(SCRATCH, U8, (size,)), PROGRESS: schedule.reserve(ZEROED, I32, (counters,))}
    return replace(bindings, views={**bindings.views, **views})


def bind_ports(fusion: Fusion, shared: Bindings, views: Mapping[str, View], **settings: int) -> Bindings:
    """For one launch, whose views have a single batch axis. `views` are those that are not the epilogue's."""
    return Bindings(
        settings={**shared.settings, **settings},
        views={**views, **port_views(fusion), **shared.views},
        scalars={s.name: s.origin for s in fusion.sources if not isinstance(s.origin, View | str)},
        unread=frozenset(source.name for source in fusion.sources if not source.is_read),
    )


def bind(problem: GemmProblem, shared: Bindings, **settings: int) -> Bindings:
    extents = dict(zip(("m", "n", "k", "batches"), (*problem.outputs, problem.k, problem.batch[0]), strict=True))
    views = {"A": problem.a, "B": problem.b, second_of("A"): problem.second_a, second_of("B"): problem.second_b}
    return bind_ports(
        problem.fusion, shared, {name: view for name, view in views.items() if view}, **(extents | settings)
    )
