"""What Hopper's tensor memory accelerator can address, and which of an epilogue's matrices go through it."""

from __future__ import annotations

from dataclasses import replace

from cutlass_ops.arguments.dtypes import BOOL, F64, I16, I64
from cutlass_ops.arguments.ports import SWITCHED, Port, Route
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.repacking import layout_of, readable_layout
from cutlass_ops.planning.routing import direct_visitor, port_views

_TMA_BUDGET = 14
"""Bytes of staging for each element of a subtile, beyond C's and D's. Further matrices bypass TMA."""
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


def tma_visitor(fusion: Fusion, *, only_slots: bool = False) -> Visitor:
    """Moves every matrix that TMA can address onto it, as far as shared memory is to spare.

    With `only_slots` that is one load and one store, for the kernels that can point only those at a group.
    """
    visitor, views = direct_visitor(fusion), port_views(fusion)
    able = [
        port
        for port in visitor.ports
        if port.route in ("load", "store") and port.dtype not in _NOT_FOR_TMA and not tma_objection(views[port.name])
    ]

    # The stock formula's C must get its own slot, the only one that beta = 0 can switch off at run time.
    c = min((port for port in able if port.route == "load"), key=lambda port: port.name != SWITCHED, default=None)
    d = next((port for port in able if port.route == "store"), None)
    routed: dict[Port, Port] = {}
    budget = 0 if only_slots else _TMA_BUDGET
    for port in able:
        route: Route = "C" if port is c else "D" if port is d else "tma_load" if port.route == "load" else "tma_store"
        need = {"tma_load": 4, "tma_store": 2}.get(route, 0) * port.dtype.bytes
        if need <= budget:
            budget -= need
            routed[port] = replace(port, route=route, layout=readable_layout(views[port.name]))
    results = sorted(zip(visitor.outputs, visitor.formula.results, strict=True), key=lambda pair: pair[0] is d)
    return Visitor(
        tuple(routed.get(port, port) for port in visitor.inputs),
        tuple(routed.get(port, port) for port, _ in results),
        replace(visitor.formula, results=tuple(node for _, node in results)),
    )
