"""Evaluates an epilogue with NumPy, in float64 and int64, from the very values that its kernel is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import F64, I64, DType, rounded
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import as_python
from cutlass_ops.arguments.expressions import evaluate as evaluate_size
from cutlass_ops.arguments.quantized import ROW_BLOCK
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.arguments.views import packed, packed_strides
from cutlass_ops.epilogues.epilogue import (
    Cycled,
    Epilogue,
    Fetch,
    Load,
    LoadSource,
    Output,
    Pitch,
    Reshaped,
    Stored,
    Total,
)
from cutlass_ops.epilogues.fitting import buffer_shape, positions, shape_of, value_shape
from cutlass_ops.epilogues.graph import (
    ACCUMULATOR,
    Arange,
    Cast,
    Constant,
    Convert,
    Cut,
    Node,
    Scalar,
    Shift,
    WithDerivative,
    pruned,
)
from cutlass_ops.epilogues.online import paired, powers
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.quantizing import quantize_array
from cutlass_ops.epilogues.recording import Recording

_WIDEST = {"bool": np.bool_, "int": np.int64, "float": np.float64}
_STEPS = tuple(OPERATIONS[name] for name in ("round", "floor", "ceil", "trunc"))
"""Their arguments are rounded as the kernel holds them, since further digits could move the result by a whole step."""


def _logsumexp(pairs: Any, **options: Any) -> Any:
    top, total = powers(pairs, **options)
    return top + np.log(total)


_REDUCTIONS: dict[str, Any] = {
    **{"sum": np.sum, "max": np.max, "min": np.min, "logsumexp": _logsumexp},
    "powers": lambda pairs, **options: paired(*powers(pairs, **options)),
    "argmax": lambda keys, **options: ~np.max(keys, **options) & 0xFFFFFFFF,
    "first": lambda values, **options: values[..., :1],
}


def sliced(array: Any, dim: int, cut: Cut, operands: Mapping[str, Any]) -> Any:
    start, length, step = positions(cut, array.shape[dim], operands)
    return array[(np.s_[:],) * dim + (np.s_[start : start + length * step : step],)]


def _read_stored(value: Stored, operands: Mapping[str, Any]) -> Any:
    """Its offsets are taken to be those of a packed array."""
    return np.broadcast_to(read_load(value.load, len(value.shape), operands), shape_of(value.shape, operands))


def _read_source(source: LoadSource, operands: Mapping[str, Any]) -> Any:
    if isinstance(source, str | Arange):
        return np.arange(evaluate_size(source.length, operands)) if isinstance(source, Arange) else operands[source]
    if isinstance(source, Reshaped):
        return _read_stored(source.value, operands).reshape(shape_of(source.shape, operands))
    if isinstance(source, Cycled):
        columns = np.arange(evaluate_size(source.shape[-1], operands)) % source.period
        return _read_stored(source.value, operands).take(columns, -1, mode="clip")
    view = packed("", I64, shape_of(source.value.shape, operands)).arranged(source.dims)
    return sum(map(np.multiply, np.indices(view.shape, sparse=True), view.strides), np.zeros((), np.int64))


def _fetched(value: Stored, offsets: Any, operands: Mapping[str, Any]) -> Any:
    flat = _read_stored(value, operands).ravel()
    outside = np.full(1, 0 if flat.dtype.kind in "biu" else np.nan).astype(flat.dtype)
    return np.concatenate([flat, outside])[np.where((offsets >= 0) & (offsets < flat.size), offsets, -1)]


def read_load(load: Load, rank: int, operands: Mapping[str, Any]) -> Any:
    array = _read_source(load.source, operands)
    for dim, axis in enumerate(load.axes):
        for part in axis.parts:
            array = sliced(array, dim, part, operands)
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
    if isinstance(op, Shift):
        return np.roll(operands[ACCUMULATOR], -op.distance, -1)
    if isinstance(op, Total):
        return _REDUCTIONS[op.reduction](np.broadcast_to(inputs[0], operands[ACCUMULATOR].shape), -1, keepdims=True)
    if isinstance(op, Pitch):
        return packed_strides(shape_of(op.value.shape, operands))[op.dim]
    if isinstance(op, Fetch):
        return _fetched(op.value, inputs[0], operands)
    return read_load(op, rank, operands) if isinstance(op, Load) else inputs[0]


def _held(value: Any, node: Node, real: DType) -> Any:
    """An integer wraps at its type. A float keeps its digits, but has only the range of `real`.

    Numbers and converted integers are rounded to `real`, since the kernel never has more of them.
    """
    if node.dtype.kind != "float":
        wrapped = value if isinstance(node.op, Load | Shift) else value.astype(node.dtype.numpy, copy=False)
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
    if output.quantized:
        with np.errstate(all="ignore"):
            return getattr(quantize_array(value, "e4m3", ROW_BLOCK), output.quantized)
    if (window := output.window) is not None:
        first, heads, width, period = window.columns
        value = value[..., first + np.arange(heads)[:, None] * period + np.arange(width)]
        dims = {window.head_dim: value.ndim - 2, window.column_dim: value.ndim - 1}
        order = [dims.get(dim, source) for dim, source in enumerate(output.dims) if dims.get(dim, source) is not None]
        return value.transpose([*dict.fromkeys((*order, *range(value.ndim)))]).reshape(buffer_shape(output, product))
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
