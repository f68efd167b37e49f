"""What Hopper's tensor memory accelerator can address, and which of an epilogue's matrices go through it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

from cutlass_ops.arguments.dtypes import BOOL, F64, I16, I64
from cutlass_ops.arguments.ports import SWITCHED, Port, Route
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.repacking import layout_of, readable_layout
from cutlass_ops.planning.routing import direct_visitor, port_views

_TMA_BUDGET = 14
"""Bytes of staging for each element of a subtile, beyond the first input's and output's. Other matrices bypass TMA."""
_STAGED: dict[Route, tuple[Route, int]] = {"load": ("tma_load", 4), "store": ("tma_store", 2)}
"""With the stages of each."""
_SLOTS: dict[Route, Route] = {"load": "C", "store": "D"}
_NOT_FOR_TMA = (BOOL, I16, I64, F64)


def tma_objection(view: View) -> str | None:
    layout = layout_of(view)
    if layout is None:
        return "it has no contiguous axis"
    if (alignment := view.alignment(layout)) < MAX_ALIGNMENT:
        return f"its address, strides and contiguous extent are multiples of only {alignment} bytes, and TMA needs 16"
    unit, lines = (-1, -2) if layout == "row" else (-2, -1)
    if view.shape[lines] > 1 and view.strides[lines] < view.shape[unit]:
        return "its rows overlap"
    if any(
        stride * view.dtype.bytes >= 2**40
        for stride, extent in zip(view.strides, view.shape, strict=True)
        if extent > 1
    ):
        return "a stride is past TMA's limit of 2^40 bytes"
    return None


def _addressable(fusion: Fusion) -> tuple[Visitor, list[Port]]:
    """A visitor without TMA, and its ports that could have it, with their layouts. The stock formula's C is first."""
    visitor, views = direct_visitor(fusion), port_views(fusion)
    able = (
        replace(port, layout=readable_layout(views[port.name]))
        for port in visitor.ports
        if port.route in ("load", "store") and port.dtype not in _NOT_FOR_TMA and not tma_objection(views[port.name])
    )
    return visitor, sorted(able, key=lambda port: port.name != SWITCHED)


@functools.lru_cache(maxsize=1024)
def _interned(visitor: Visitor) -> Visitor:
    """Equal ones become one object, which is quick to compare."""
    return visitor


def _rerouted(visitor: Visitor, ports: Iterable[Port]) -> Visitor:
    named = {port.name: port for port in ports}
    inputs, outputs = (tuple(named.get(port.name, port) for port in each) for each in (visitor.inputs, visitor.outputs))
    return _interned(Visitor(inputs, outputs, visitor.formula))


def tma_visitor(fusion: Fusion) -> Visitor:
    """Moves every matrix that TMA can address onto it, as far as shared memory is to spare."""
    (visitor, able), budget = _addressable(fusion), _TMA_BUDGET
    routed: list[Port] = []
    for port in able:
        route, stages = _STAGED[port.route]
        need = stages * port.dtype.bytes * any(other.route == route for other in routed)
        if need <= budget:
            budget -= need
            routed.append(replace(port, route=route))
    return _rerouted(visitor, routed)


def slot_visitor(fusion: Fusion) -> Visitor:
    """For a stock kernel, whose collective moves one input and one output. That output must be the last."""
    visitor, able = _addressable(fusion)
    slots = {_SLOTS[port.route]: port for port in reversed(able)}
    visitor = _rerouted(visitor, (replace(port, route=slot) for slot, port in slots.items()))
    results = sorted(zip(visitor.outputs, visitor.formula.results, strict=True), key=lambda pair: pair[0].route == "D")
    outputs, nodes = zip(*results, strict=True)
    return Visitor(visitor.inputs, outputs, replace(visitor.formula, results=nodes))
