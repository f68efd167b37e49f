"""Evaluates an epilogue with NumPy, in float64 and int64, from the very values that its kernel is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import F64, DType, rounded
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import as_python
from cutlass_ops.arguments.expressions import evaluate as evaluate_size
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.epilogues.epilogue import Epilogue, Load, Output
from cutlass_ops.epilogues.fitting import buffer_shape, value_shape
from cutlass_ops.epilogues.graph import (
    ACCUMULATOR,
    Arange,
    Cast,
    Constant,
    Convert,
    Node,
    Scalar,
    WithDerivative,
    pruned,
)
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.recording import Recording

_WIDEST = {"bool": np.bool_, "int": np.int64, "float": np.float64}
_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "max": np.max, "min": np.min}
_STEPS = tuple(OPERATIONS[name] for name in ("round", "floor", "ceil", "trunc"))
"""Their arguments are rounded as the kernel holds them, since further digits could move the result by a whole step."""


def read_load(load: Load, rank: int, operands: Mapping[str, Any]) -> Any:
    source = load.source
    array = np.arange(evaluate_size(source.length, operands)) if isinstance(source, Arange) else operands[source]
    for dim, axis in enumerate(load.axes):
        for part in axis.parts:
            half = array.shape[dim] // 2
            cut = {"first": np.s_[:half], "second": np.s_[half:], "even": np.s_[0::2], "odd": np.s_[1::2]}[part]
            array = array if array.shape[dim] == 1 else array[(np.s_[:],) * dim + (cut,)]
    extents = {axis.target: extent for axis, extent in zip(load.axes, array.shape, strict=True)}
    order = sorted(range(array.ndim), key=lambda dim: load.axes[dim].target or 0)
    return array.transpose(order).reshape([extents.get(dim, 1) for dim in range(rank)])


def _number(op: Scalar, dtype: DType, operands: Mapping[str, Any]) -> Any:
    value = Computed(op.expression, str(op.line or "")).value(operands)
    if dtype.kind == "int" and not -(2**63) <= value < 2**63:
        raise OperandError(f"{as_python(op.expression)} is {value}, which does not fit in the 64 bits of an integer.")
    return float(value) if dtype.kind == "float" else value


def _compute(node: Node, inputs: list[Any], rank: int, operands: Mapping[str, Any]) -> Any:
    op = node.op
    if isinstance(op, Operation):
        return op.numpy(*inputs)
    if isinstance(op, Cast):
        return rounded(inputs[0], node.dtype)
    if isinstance(op, Constant):
        return op.value
    if isinstance(op, Scalar):
        return _number(op, node.dtype, operands)
    return read_load(op, rank, operands) if isinstance(op, Load) else inputs[0]


def _held(value: Any, node: Node, real: DType) -> Any:
    """An integer wraps at its type. A float keeps its digits, but has only the range of `real`.

    Numbers and converted integers are rounded to `real`, since the kernel never has more of them.
    """
    if node.dtype.kind != "float":
        wrapped = value if isinstance(node.op, Load) else value.astype(node.dtype.numpy, copy=False)
        return wrapped.astype(_WIDEST[node.dtype.kind], copy=False)
    value = value.astype(np.float64, copy=False)
    if real is F64:
        return value
    narrow = value.astype(real.numpy)
    return np.where(isinstance(node.op, Constant | Scalar | Convert) | np.isinf(narrow) | (narrow == 0), narrow, value)


def _values(
    nodes: Sequence[Node], roots: Sequence[int], rank: int, operands: Mapping[str, Any], real: DType
) -> dict[int, Any]:
    last_use = {source: index for index, node in enumerate(nodes) for source in node.inputs}
    last_use |= dict.fromkeys(roots, len(nodes))
    values: dict[int, Any] = {}
    with np.errstate(all="ignore"):
        for index, node in enumerate(nodes):
            inputs = [values[source] for source in node.inputs]
            if node.op in _STEPS or (isinstance(node.op, Cast) and node.dtype.kind == "int"):
                inputs = [rounded(each, real).astype(np.float64) if each.dtype.kind == "f" else each for each in inputs]
            value = np.asarray(_compute(node, inputs, rank, operands))
            values[index] = _held(value, node, real)
            for source in set(node.inputs):
                if last_use[source] == index:
                    del values[source]
    return values


def _finish(output: Output, value: Any, product: tuple[int, ...]) -> Any:
    value = np.broadcast_to(value, value_shape(output, product))
    others = [dim for dim in range(len(product)) if dim not in output.dims]
    if output.reduction is not None:
        with np.errstate(all="ignore"):
            value = _REDUCTIONS[output.reduction](value, axis=tuple(others), keepdims=True)
    order = [dim for dim in output.dims if dim is not None]
    return value.transpose(order + others).reshape(buffer_shape(output, product))


def evaluate(
    epilogue: Epilogue, operands: Mapping[str, Any], dtypes: Mapping[str, DType], real: DType
) -> dict[str, Any]:
    """Each output by name, rounded to its entry in `dtypes`. `operands` holds arrays and numbers.

    `real` is the type of the kernel's arithmetic on floats.
    """
    values = _values(epilogue.nodes, [output.node for output in epilogue.outputs], epilogue.rank, operands, real)
    product = operands[ACCUMULATOR].shape
    return {o.name: rounded(_finish(o, values[o.node], product), dtypes[o.name]).copy() for o in epilogue.outputs}


def constant_value(recording: Recording, index: int) -> Any:
    """The Python number in a tensor that the function made of numbers alone, and otherwise None."""
    nodes, _ = pruned(recording.nodes, [index])
    if not all(isinstance(node.op, Operation | Cast | Convert | Constant | Scalar | WithDerivative) for node in nodes):
        return None
    for node in nodes:
        if isinstance(node.op, Scalar):
            recording.force(node.op.expression)
    values = _values(nodes, [last := len(nodes) - 1], 0, recording.operands, F64)
    return rounded(values[last], nodes[last].dtype).astype(_WIDEST[nodes[last].dtype.kind]).item()
