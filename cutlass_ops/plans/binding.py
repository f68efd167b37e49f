"""Ties an epilogue to a call's operands: traces it, checks shapes, and settles each output's buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import BF16, BOOL, I32, I64, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.sources import Late
from cutlass_ops.arguments.views import Layout, View, dense, packed
from cutlass_ops.epilogues.evaluate import evaluate
from cutlass_ops.epilogues.fitting import buffer_shape, check_shapes
from cutlass_ops.epilogues.graph import Graph, Output
from cutlass_ops.epilogues.sizes import ACCUMULATOR
from cutlass_ops.epilogues.tracer import Epilogue
from cutlass_ops.epilogues.traces import Operand, RuntimeNumber
from cutlass_ops.planning.fusion import Fusion, fuse, real_type
from cutlass_ops.plans.factors import stock_factors
from cutlass_ops.plans.operands import Operands, is_output, output_label
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.overlap import refuse_self_overlap


@dataclass(frozen=True)
class Binding:
    graph: Graph
    numbers: Mapping[str, Late | float]
    outputs: Mapping[str, View]
    """By the outputs' names. A buffer that is not among the operands has to be allocated."""
    unread: frozenset[str]
    fusion: Fusion

    def evaluate(self, values: Mapping[str, Any], accumulator: Any) -> dict[str, Any]:
        """Each output by its label, with NumPy. `values` has the operands as arrays and numbers."""
        inputs = {name: np.zeros_like(value) if name in self.unread else value for name, value in values.items()}
        inputs |= {name: number for name, number in self.numbers.items() if not isinstance(number, Late)}
        dtypes = {name: view.dtype for name, view in self.outputs.items()}
        results = evaluate(self.graph, {**inputs, ACCUMULATOR: accumulator}, dtypes)
        return {view.buffer: results[name] for name, view in self.outputs.items()}


BindEpilogue = Callable[[Operands, Sequence[str], DType, Sequence[int]], Binding]
"""A plan's way to do it: from the operands, the names of those that make the accumulator, its type and its shape."""


def reduction_type(output: Output, graph: Graph, views: Mapping[str, View]) -> DType | None:
    """What an output defaults to if it is a reduction."""
    kind = graph.nodes[output.node].kind
    if output.reduction is None:
        return None
    if kind == "float":
        return real_type(graph, views.values())
    return I64 if output.reduction == "sum" else BOOL if kind == "bool" else I32


def _default_type(output: Output, graph: Graph, views: Mapping[str, View], like: DType) -> DType:
    if (kind := graph.nodes[output.node].kind) != "float":
        return BOOL if kind == "bool" else I32
    if "C" in views and views["C"].dtype is not BOOL:
        return views["C"].dtype.storage
    return like if like.kind == "float" and like.bytes >= 2 else BF16


def output_buffer(
    output: Output,
    label: str,
    graph: Graph,
    views: Mapping[str, View],
    default: DType,
    declared: DType | None = None,
    layout: Layout = "row",
) -> View:
    """The caller's view of this label, once checked, or else one to allocate."""
    given, shape = views.get(label), buffer_shape(output, views[ACCUMULATOR].shape)
    claims = {
        "the function converts it to": output.dtype,
        f"the buffer {label} is": given.dtype.storage if given else None,
        "the plan declares element_D as": declared.storage if declared else None,
    }
    types = {claim: dtype for claim, dtype in claims.items() if dtype is not None}
    if len(set(types.values())) > 1:
        listed = ", but ".join(f"{claim} {dtype}" for claim, dtype in types.items())
        raise OperandError(
            f"The output {output.name!r} has conflicting types: {listed}. Make them agree, or give only one."
        )
    if given is None:
        dtype = next(iter(types.values()), None) or default
        if graph.axes is not None:  # In the accumulator's own order, which is channels-last.
            return dense(label, dtype, shape, [-1 if dim is None else dim for dim in output.dims])
        return packed(label, dtype, shape, layout)
    if given.shape != shape:
        raise OperandError(
            f"{label} has shape {given.shape}, but the result has shape {shape}. Pass such a buffer, or leave it out."
        )
    refuse_self_overlap(given)
    return given


def bind_epilogue(
    epilogue: Epilogue, is_stock: bool, operands: Operands, accumulator: View, like: DType, options: Options
) -> Binding:
    """`operands` are the epilogue's alone. `like` is the type of A, which an output may default to."""
    buffers = {label: operands.tensor(label) for label in filter(is_output, operands.objects)}
    inputs = {name: view for name, view in operands.views.items() if name not in buffers}
    views = {ACCUMULATOR: accumulator, **inputs}
    traced: dict[str, Operand] = {name: RuntimeNumber(key.kind) for name, key in operands.numbers.items()}
    numbers: dict[str, Late | float] = {name: Late(name) for name in operands.numbers}
    unread: frozenset[str] = frozenset()
    if is_stock:
        factors = stock_factors(operands, accumulator.dtype, options)
        traced.pop("beta", None)  # Without a C, a beta of 0 has nothing to do.
        traced |= dict.fromkeys(factors.values, factors.traced_as)
        numbers, unread = numbers | factors.values, frozenset({"C"} if factors.skips_c else ())

    graph = epilogue.trace({**views, **traced, **operands.fixed})
    check_shapes(graph, views)
    labels = [output_label(output.name) for output in graph.outputs]
    for label in buffers:
        if label not in labels:
            names = ", ".join(repr(output.name) for output in graph.outputs)
            raise OperandError(
                f"{label} was passed, but the epilogue returns only {names}. Pass buffers as `out={{name: tensor}}`."
            )
    outputs, every = {}, views | buffers
    for label, output in zip(labels, graph.outputs, strict=True):
        default = reduction_type(output, graph, every) or _default_type(output, graph, every, like)
        declared, layout = options.elements.get(label), options.layouts.get(label, "row")
        outputs[output.name] = output_buffer(output, label, graph, every, default, declared, layout)
    return Binding(graph, numbers, outputs, unread, fuse(graph, views, numbers, outputs, unread))
