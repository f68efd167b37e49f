"""What Hopper's tensor memory accelerator can address, and which of an epilogue's matrices go through it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

from cutlass_ops.arguments.dtypes import BOOL, F64, I16, I64
from cutlass_ops.arguments.ports import SWITCHED, KernelOperand, OperandKind
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.repacking import layout_of, readable_layout
from cutlass_ops.planning.routing import direct_visitor, operand_views

_TMA_BUDGET = 14
"""Bytes of staging for each element of a subtile, beyond the first input's and output's. Other matrices bypass TMA."""
_STAGED: dict[OperandKind, tuple[OperandKind, int]] = {"load": ("tma_load", 4), "store": ("tma_store", 2)}
"""With the stages of each."""
_SLOTS: dict[OperandKind, OperandKind] = {"load": "C", "store": "D"}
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


def _addressable(fusion: Fusion) -> tuple[Visitor, list[KernelOperand]]:
    """A visitor without TMA, and the operands that could have it. The default epilogue's C is first."""
    visitor, views = direct_visitor(fusion), operand_views(fusion)
    able = (
        replace(operand, layout=readable_layout(views[operand.name]))
        for operand in visitor.operands
        if operand.kind in ("load", "store")
        and operand.dtype not in _NOT_FOR_TMA
        and not tma_objection(views[operand.name])
    )
    return visitor, sorted(able, key=lambda operand: operand.name != SWITCHED)


@functools.lru_cache(maxsize=1024)
def _interned(visitor: Visitor) -> Visitor:
    """Equal ones become one object, which is quick to compare."""
    return visitor


def _with_operands(visitor: Visitor, operands: Iterable[KernelOperand]) -> Visitor:
    named = {operand.name: operand for operand in operands}
    inputs, outputs = (
        tuple(named.get(operand.name, operand) for operand in each) for each in (visitor.inputs, visitor.outputs)
    )
    return _interned(Visitor(inputs, outputs, visitor.formula))


def tma_visitor(fusion: Fusion) -> Visitor:
    """Moves every matrix that TMA can address onto it, as far as shared memory is to spare."""
    (visitor, able), budget = _addressable(fusion), _TMA_BUDGET
    staged: list[KernelOperand] = []
    for operand in able:
        kind, stages = _STAGED[operand.kind]
        need = stages * operand.dtype.bytes * any(other.kind == kind for other in staged)
        if need <= budget:
            budget -= need
            staged.append(replace(operand, kind=kind))
    return _with_operands(visitor, staged)


def slot_visitor(fusion: Fusion) -> Visitor:
    """For a stock kernel, whose collective moves one input and one output. That output must be the last."""
    visitor, able = _addressable(fusion)
    slots = {_SLOTS[operand.kind]: operand for operand in reversed(able)}
    visitor = _with_operands(visitor, (replace(operand, kind=slot) for slot, operand in slots.items()))
    results = sorted(zip(visitor.outputs, visitor.formula.results, strict=True), key=lambda pair: pair[0].kind == "D")
    outputs, nodes = zip(*results, strict=True)
    return Visitor(visitor.inputs, outputs, replace(visitor.formula, results=nodes))
