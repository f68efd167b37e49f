"""Evaluates a graph with NumPy, in float64 and int64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from cutlass_ops.arguments.dtypes import FP8, DType
from cutlass_ops.epilogues.fitting import buffer_shape, value_shape
from cutlass_ops.epilogues.graph import Access, Cast, Constant, Counting, Graph, Measure, Node, Number, Output
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.epilogues.sizes import ACCUMULATOR, Shapes, evaluate_size

_ARITHMETIC = {"bool": np.bool_, "int": np.int64, "float": np.float64}
_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "max": np.max, "min": np.min}


def rounded(values: Any, dtype: DType) -> Any:
    """What `.to(dtype)` gives, as an array of that type."""
    values = np.asarray(values)
    if dtype in FP8:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        values = np.clip(values.astype(np.float64), -largest, largest)
    elif dtype.kind == "int" and values.dtype.kind == "f":
        limits, values = np.iinfo(dtype.numpy), np.where(np.isnan(values), 0, values)
        inside = np.clip(values, limits.min, np.nextafter(float(limits.max) + 1, 0)).astype(np.int64)
        values = np.where(values >= limits.max, limits.max, inside)
    elif dtype.kind == "int" and dtype.bytes == 1:
        values = np.clip(values.astype(np.int64), np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    return np.asarray(values).astype(dtype.numpy)


def read_access(access: Access, operands: Mapping[str, Any], shapes: Shapes) -> Any:
    source = access.source
    array = np.arange(evaluate_size(source.length, shapes)) if isinstance(source, Counting) else operands[source]
    axes = [axis for axis in access.axes if axis is not None]
    for axis in axes:
        for part in axis.parts:
            half = array.shape[axis.dim] // 2
            cut = {"first": np.s_[:half], "second": np.s_[half:], "even": np.s_[0::2], "odd": np.s_[1::2]}[part]
            array = array if array.shape[axis.dim] == 1 else array[(np.s_[:],) * axis.dim + (cut,)]
    order = [axis.dim for axis in axes]
    shape = [1 if axis is None else array.shape[axis.dim] for axis in access.axes]
    return array.transpose(order + [dim for dim in range(array.ndim) if dim not in order]).reshape(shape)


def _compute(node: Node, inputs: list[Any], operands: Mapping[str, Any], shapes: Shapes) -> Any:
    op = node.op
    if isinstance(op, Operation):
        return op.numpy(*inputs)
    if isinstance(op, Cast):
        return rounded(inputs[0], op.dtype)
    if isinstance(op, Constant):
        return op.value
    if isinstance(op, Number):
        return operands[op.name]
    if isinstance(op, Measure):
        return evaluate_size(op.size, shapes)
    assert isinstance(op, Access)
    return read_access(op, operands, shapes)


def _finish(output: Output, value: Any, product: tuple[int, ...]) -> Any:
    value = np.broadcast_to(value, value_shape(output, product))
    others = [dim for dim in range(len(product)) if dim not in output.dims]
    if output.reduction is not None:
        value = _REDUCTIONS[output.reduction](value, axis=tuple(others), keepdims=True)
    order = [dim for dim in output.dims if dim is not None]
    return value.transpose(order + others).reshape(buffer_shape(output, product))


def evaluate(graph: Graph, operands: Mapping[str, Any], dtypes: Mapping[str, DType]) -> dict[str, Any]:
    """Each output by name, rounded to its entry in `dtypes`. `operands` holds arrays and numbers."""
    shapes = {name: value.shape for name, value in operands.items() if isinstance(value, np.ndarray)}
    last_use = {source: index for index, node in enumerate(graph.nodes) for source in node.inputs}
    last_use |= {output.node: len(graph.nodes) for output in graph.outputs}
    values: dict[int, Any] = {}
    with np.errstate(all="ignore"):
        for index, node in enumerate(graph.nodes):
            value = _compute(node, [values[source] for source in node.inputs], operands, shapes)
            values[index] = np.asarray(value).astype(_ARITHMETIC[node.kind], copy=False)
            for source in set(node.inputs):
                if last_use[source] == index:
                    del values[source]
        return {
            output.name: rounded(_finish(output, values[output.node], shapes[ACCUMULATOR]), dtypes[output.name]).copy()
            for output in graph.outputs
        }
