"""Ties a traced epilogue to the buffers of one call."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.dtypes import BOOL, F32, F64, I64, DType, arithmetic_type
from cutlass_ops.arguments.expressions import Argument, Symbol, leaves
from cutlass_ops.arguments.limits import MAX_OPERANDS, check_limit
from cutlass_ops.arguments.operands import SWITCHED, ColumnRanges
from cutlass_ops.arguments.sources import Computed, Deferred, Value
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.formula import Formula
from cutlass_ops.epilogues.epilogue import PARTS, Cycled, Epilogue, Fetch, Load, Output, Pitch, Stored, Total, fold
from cutlass_ops.epilogues.fitting import place, stored_view, value_shape
from cutlass_ops.epilogues.graph import ACCUMULATOR, Cast, Constant, Input, Node, Op, Scalar, Shift
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.families.fusion import Branch, Fusion, FusionInput, FusionOutput, RowTotal, total_of


def _output(
    name: str, output: Output, buffer: View, epilogue: Epilogue, shape: tuple[int, ...], real: DType
) -> FusionOutput:
    view = buffer.arranged([output.dims.index(dim) if dim in output.dims else None for dim in range(epilogue.rank)])
    view = view.narrowed(-1, 0, shape[-1]) if output.quantized == "scale" else view
    view = (view.part(-1, output.part) if output.part else view).broadcast(shape)
    if output.quantized:
        return FusionOutput(name, view, quantized=output.quantized, blocks="row")
    if (window := output.window) is not None:
        strides = tuple(0 if dim is None else buffer.strides[dim] for dim in (window.head_dim, window.column_dim))
        first, heads, width, period = columns = window.columns
        if period == width and strides[0] == width * strides[1]:
            columns = ColumnRanges(first, 1, heads * width, heads * width)
        return FusionOutput(name, view, columns=columns, column_strides=strides)
    if output.reduction is None:
        return FusionOutput(name, view)
    kept = [dim in output.dims for dim in range(epilogue.rank)]
    partial = real if epilogue.nodes[output.node].dtype.kind == "float" else I64
    return FusionOutput(name, view, output.reduction, (not any(kept[:-2]), not kept[-2], not kept[-1]), partial)


def real_type(epilogue: Epilogue, views: Iterable[View]) -> DType:
    """What float arithmetic is done in."""
    return F64 if epilogue.has_doubles or any(view.dtype is F64 for view in views) else F32


def _number(op: Scalar, known: Mapping[str, Any]) -> Value:
    computed = Computed.of(op.expression, known, str(op.line or ""))
    if isinstance(expression := computed.expression, Argument):
        return Deferred(expression.name)
    varies = any(isinstance(leaf, Argument | Symbol) for leaf in leaves(expression))
    return computed if varies else computed.value({})


@dataclass(frozen=True)
class _Reach(Op):
    """The lowest address of a value, or how many elements there are from that to its highest."""

    value: Stored
    is_address: bool


@functools.cache
def _fetching(dtype: DType) -> Operation:
    outside = {"float": "0.f / 0.f" if dtype is not F64 else "0. / 0.", "int": "0LL", "bool": "false"}[dtype.kind]
    element = dtype.short if dtype is BOOL else f"cutlass_ops::elementwise::{dtype.short}"
    return Operation(
        "fetch", 3, f"cutlass_ops::fetch<{element}>({{0}}, {{1}}, {{2}}, {outside})", NotImplemented, cost=4
    )


def _of_memory(op: Pitch | _Reach, known: Mapping[str, Any]) -> Value:
    view = stored_view(op.value, known)
    low, high = view.byte_range()
    if isinstance(op, _Reach) and op.is_address:
        return Deferred(view.buffer, low)
    return view.strides[op.dim] if isinstance(op, Pitch) else (high - low) // view.dtype.bytes


def _for_formula(epilogue: Epilogue, real: DType) -> tuple[list[Node], list[int], list[RowTotal]]:
    """Its nodes, with only operations among the operands; the terms of the totals; and those."""
    nodes, terms, totals, phases = [*epilogue.nodes], list[int](), list[RowTotal](), list[int]()
    for index, (op, inputs, _, dtype) in enumerate(epilogue.nodes):
        phase = max((phases[source] for source in inputs), default=0)
        phases.append(phase + isinstance(op, Total))
        if dtype.kind == "float" and not isinstance(op, Cast):  # Only casts tell floats apart in a kernel.
            nodes[index] = nodes[index]._replace(dtype=real)
        if isinstance(op, Total):
            nodes[index] = nodes[index]._replace(op=Input(total_of(len(totals))), inputs=())
            terms += inputs
            totals.append(RowTotal(op.reduction, nodes[index].dtype, phase))
        elif isinstance(op, Fetch):
            reach = [Node(_Reach(op.value, is_address), (), (), I64) for is_address in (True, False)]
            nodes += [node for node in reach if node not in nodes]
            nodes[index] = nodes[index]._replace(op=_fetching(dtype), inputs=(*map(nodes.index, reach), *inputs))
    return nodes, terms, totals


def _input(node: Node, epilogue: Epilogue, known: Mapping[str, Any], real: DType) -> tuple[Any, FusionInput] | None:
    """For a node that comes from outside the formula, after what decides its place among the others."""
    op, dtype = node.op, arithmetic_type(node.dtype.kind, real)
    if isinstance(op, Scalar) or (isinstance(op, Constant) and op.is_passed):
        return (1, dtype.name), FusionInput("", dtype, _number(op, known) if isinstance(op, Scalar) else op.value)
    if isinstance(op, Pitch | _Reach):
        return (1, I64.name), FusionInput("", I64, _of_memory(op, known))
    accumulator = known[ACCUMULATOR]
    if isinstance(op, Shift):
        return (0, str(op.distance)), FusionInput("", accumulator.dtype, "shifted", shift=op)
    if not isinstance(op, Load):
        return None
    if op.source != ACCUMULATOR:
        view = place(op, epilogue.rank, known).broadcast(value_shape(epilogue.outputs[0], accumulator.shape))
        axes = sorted(epilogue.rank - axis.target for axis in op.axes if axis.target is not None)
        source = FusionInput("", view.dtype.storage, view)
        if isinstance(op.source, Cycled):
            table = stored_view(op.source.value, known)
            source = source._replace(cycle=(op.source.period, table.shape[-1], table.strides[-1]))
        return (2, len(axes), axes, view.dtype.storage.name), source
    if epilogue.pairing is None:
        return (0,), FusionInput("in_accum", accumulator.dtype, "accumulator")
    branch: Branch = "left" if op.axes[-1].parts == PARTS[epilogue.pairing][:1] else "right"
    return (0, branch), FusionInput(f"in_{branch}", accumulator.dtype, branch)


def fuse(
    epilogue: Epilogue,
    views: Mapping[str, View],
    outputs: Mapping[str, View],
    constants: Mapping[str, float] | None = None,
    reads_c: bool | None = None,
) -> Fusion:
    """`views` has the tensor operands and the accumulator, and `outputs` a buffer for each output's name.

    The default epilogue has `constants` for the numbers that the call leaves out, and a C that beta can switch off.
    """
    epilogue = fold(epilogue)
    real, known = real_type(epilogue, (*views.values(), *outputs.values())), {**views, **(constants or {})}

    nodes, terms, totals = _for_formula(epilogue, real)
    found = [(*each, index) for index, node in enumerate(nodes) if (each := _input(node, epilogue, known, real))]
    check_limit(
        len(found) + len(epilogue.outputs), MAX_OPERANDS, "inputs and outputs in one kernel", "Cut the function."
    )
    # By what they are, so that the formula's signature depends neither on its arithmetic nor on the function's names.
    inputs: list[FusionInput] = []
    for _, source, index in sorted(found, key=lambda each: each[0]):
        if reads_c is not None and isinstance(source.origin, View) and source.origin.buffer == "C":
            source = source._replace(name=SWITCHED, is_read=reads_c)
        inputs.append(source._replace(name=source.name or f"in_{len(inputs)}"))
        nodes[index] = nodes[index]._replace(op=Input(inputs[-1].name))

    product = views[ACCUMULATOR].shape
    written = (
        _output(f"out_{index}", output, outputs[output.name], epilogue, value_shape(output, product), real)
        for index, output in enumerate(epilogue.outputs)
    )
    types = (outputs[output.name].dtype for output in epilogue.outputs if not output.quantized)
    is_fast = real is F32 and all(dtype.kind == "float" and dtype.bytes <= 2 for dtype in types)
    formula = Formula(tuple(nodes), (*(output.node for output in epilogue.outputs), *terms), real, is_fast)
    return Fusion(tuple(inputs), tuple(written), formula, epilogue.pairing, tuple(totals))
