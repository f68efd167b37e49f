"""An epilogue tied to the buffers of one call, with every operand laid along the accumulator's axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from cutlass_ops.arguments.dtypes import F32, F64, I64, DType, arithmetic_type
from cutlass_ops.arguments.limits import MOST_PORTS, check_limit
from cutlass_ops.arguments.ports import Reduction
from cutlass_ops.arguments.sources import Late
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.cpp import identifier
from cutlass_ops.emitter.formula import Formula
from cutlass_ops.epilogues.fitting import place, value_shape
from cutlass_ops.epilogues.folding import fold
from cutlass_ops.epilogues.graph import (
    PARTS,
    Access,
    Axis,
    Cast,
    Graph,
    Measure,
    Node,
    Number,
    Output,
    Pairing,
    Parameter,
)
from cutlass_ops.epilogues.sizes import ACCUMULATOR, evaluate_size, shapes_of

Product = Literal["accumulator", "left", "right"]


@dataclass(frozen=True)
class Source:
    """One parameter of the formula."""

    name: str
    dtype: DType
    origin: View | Product | Late | float
    is_read: bool = True


@dataclass(frozen=True)
class Sink:
    """One result of the formula."""

    name: str
    view: View
    """Of the value's full shape, with stride 0 along what is reduced."""
    reduction: Reduction | None = None
    reduced: tuple[bool, bool, bool] = (False, False, False)
    """Whether the batches, the rows and the columns are."""
    partial: DType = F32


@dataclass(frozen=True)
class Fusion:
    sources: tuple[Source, ...]
    sinks: tuple[Sink, ...]
    formula: Formula
    pairing: Pairing | None = None

    @property
    def views(self) -> list[View]:
        return [s.origin for s in self.sources if isinstance(s.origin, View)] + [sink.view for sink in self.sinks]

    def with_views(self, change: Callable[[View], View]) -> Fusion:
        sources = (replace(s, origin=change(s.origin)) if isinstance(s.origin, View) else s for s in self.sources)
        return replace(self, sources=tuple(sources), sinks=tuple(replace(s, view=change(s.view)) for s in self.sinks))

    def transposed(self) -> Fusion:
        """For the transposed product. Rows, columns and indices are all strides, so the formula stays."""
        assert self.pairing is None, "pairs lie along the columns"
        fusion = self.with_views(View.transposed)
        sinks = (replace(s, reduced=(s.reduced[0], s.reduced[2], s.reduced[1])) for s in fusion.sinks)
        return replace(fusion, sinks=tuple(sinks))


def storing_accumulator(view: View) -> Fusion:
    """The epilogue that writes the product as it is."""
    node = Node(Parameter("in_accum"), (), view.dtype.kind)
    formula = Formula((node,), (0,), F64 if view.dtype is F64 else F32, is_fast=False)
    return Fusion((Source("in_accum", view.dtype, "accumulator"),), (Sink("out_D", view),), formula)


def _sink(name: str, output: Output, buffer: View, graph: Graph, shape: tuple[int, ...], real: DType) -> Sink:
    view = buffer.arranged([output.dims.index(dim) if dim in output.dims else None for dim in range(graph.rank)])
    view = (view.part(-1, output.part) if output.part else view).broadcast(shape)
    if output.reduction is None:
        return Sink(name, view)
    kept = [dim in output.dims for dim in range(graph.rank)]
    partial = real if graph.nodes[output.node].kind == "float" else I64
    return Sink(name, view, output.reduction, (not any(kept[:-2]), not kept[-2], not kept[-1]), partial)


def real_type(graph: Graph, views: Iterable[View]) -> DType:
    """What float arithmetic is done in."""
    is_double = any(view.dtype is F64 for view in views) or any(node.op == Cast(F64) for node in graph.nodes)
    return F64 if is_double else F32


def _leaf(
    node: Node, graph: Graph, views: Mapping[str, View], numbers: Mapping[str, Late | float], real: DType
) -> tuple[str, DType, View | Product | Late | float] | None:
    """The label, the type and the origin of a node that comes from outside the formula."""
    op, dtype = node.op, arithmetic_type(node.kind, real)
    if isinstance(op, Number):
        return op.name, dtype, numbers[op.name]
    if isinstance(op, Measure):
        return "size", dtype, evaluate_size(op.size, shapes_of(views))
    if not isinstance(op, Access):
        return None
    if op.source != ACCUMULATOR:
        view = place(op, graph.rank, views).broadcast(value_shape(graph.outputs[0], views[ACCUMULATOR].shape))
        return op.source if isinstance(op.source, str) else "index", view.dtype.storage, view
    if graph.pairing is None:
        return "accum", views[ACCUMULATOR].dtype, "accumulator"
    member: Product = "left" if op.axes[-1] == Axis(graph.rank - 1, PARTS[graph.pairing][:1]) else "right"
    return member, views[ACCUMULATOR].dtype, member


def fuse(
    graph: Graph,
    views: Mapping[str, View],
    numbers: Mapping[str, Late | float],
    outputs: Mapping[str, View],
    unread: Collection[str] = (),
) -> Fusion:
    """`views` has the tensor operands and the accumulator; `outputs` has a buffer for each output's name."""
    graph = fold(graph)
    real = real_type(graph, (*views.values(), *outputs.values()))

    nodes = list(graph.nodes)
    sources: dict[str, Source] = {}
    leaves = [(index, leaf) for index, node in enumerate(nodes) if (leaf := _leaf(node, graph, views, numbers, real))]
    # In the function's order, so that the formula's signature does not depend on its arithmetic.
    order = {label: rank for rank, label in enumerate(("accum", "left", "right", *graph.parameters[1:]))}
    check_limit(len(leaves) + len(graph.outputs), MOST_PORTS, "inputs and outputs in one kernel", "Cut the function.")
    for index, (label, dtype, origin) in sorted(leaves, key=lambda item: order.get(item[1][0], math.inf)):
        name = identifier("in", label, sources)
        sources[name] = Source(name, dtype, origin, not (isinstance(origin, View) and origin.buffer in unread))
        nodes[index] = nodes[index]._replace(op=Parameter(name))

    sinks: dict[str, Sink] = {}
    for output in graph.outputs:
        name, shape = identifier("out", output.name, sinks), value_shape(output, views[ACCUMULATOR].shape)
        sinks[name] = _sink(name, output, outputs[output.name], graph, shape, real)
    is_fast = real is F32 and all(view.dtype.kind == "float" and view.dtype.bytes <= 2 for view in outputs.values())
    formula = Formula(tuple(nodes), tuple(output.node for output in graph.outputs), real, is_fast)
    return Fusion(tuple(sources.values()), tuple(sinks.values()), formula, graph.pairing)
