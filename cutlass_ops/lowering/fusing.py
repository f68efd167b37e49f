"""Ties a traced epilogue to the buffers of one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cutlass_ops.arguments.dtypes import F32, F64, I64, DType, arithmetic_type
from cutlass_ops.arguments.expressions import Argument, Symbol, leaves
from cutlass_ops.arguments.limits import MAX_OPERANDS, check_limit
from cutlass_ops.arguments.operands import SWITCHED
from cutlass_ops.arguments.sources import Computed, Deferred, Value
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.formula import Formula
from cutlass_ops.epilogues.epilogue import PARTS, Epilogue, Load, Output, fold
from cutlass_ops.epilogues.fitting import place, value_shape
from cutlass_ops.epilogues.graph import ACCUMULATOR, Cast, Constant, Input, Node, Scalar
from cutlass_ops.families.fusion import Branch, Fusion, FusionInput, FusionOutput


def _output(
    name: str, output: Output, buffer: View, epilogue: Epilogue, shape: tuple[int, ...], real: DType
) -> FusionOutput:
    view = buffer.arranged([output.dims.index(dim) if dim in output.dims else None for dim in range(epilogue.rank)])
    view = (view.part(-1, output.part) if output.part else view).broadcast(shape)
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


def _input(node: Node, epilogue: Epilogue, known: Mapping[str, Any], real: DType) -> tuple[Any, FusionInput] | None:
    """For a node that comes from outside the formula, after what decides its place among the others."""
    op, dtype = node.op, arithmetic_type(node.dtype.kind, real)
    if isinstance(op, Scalar) or (isinstance(op, Constant) and op.is_passed):
        return (1, dtype.name), FusionInput("", dtype, _number(op, known) if isinstance(op, Scalar) else op.value)
    if not isinstance(op, Load):
        return None
    accumulator = known[ACCUMULATOR]
    if op.source != ACCUMULATOR:
        view = place(op, epilogue.rank, known).broadcast(value_shape(epilogue.outputs[0], accumulator.shape))
        axes = sorted(epilogue.rank - axis.target for axis in op.axes if axis.target is not None)
        return (2, len(axes), axes, view.dtype.storage.name), FusionInput("", view.dtype.storage, view)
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

    # Only casts tell floats apart in a kernel.
    nodes = [
        n._replace(dtype=real) if n.dtype.kind == "float" and not isinstance(n.op, Cast) else n for n in epilogue.nodes
    ]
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
    is_fast = real is F32 and all(view.dtype.kind == "float" and view.dtype.bytes <= 2 for view in outputs.values())
    formula = Formula(tuple(nodes), tuple(output.node for output in epilogue.outputs), real, is_fast)
    return Fusion(tuple(inputs), tuple(written), formula, epilogue.pairing)
