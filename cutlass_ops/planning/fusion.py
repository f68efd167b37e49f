"""An epilogue tied to the buffers of one call, with every operand laid along the accumulator's axes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from cutlass_ops.arguments.dtypes import BOOL, F32, F64, I64, DType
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
    Cast,
    Graph,
    Measure,
    Node,
    Number,
    Output,
    Pairing,
    Parameter,
)
from cutlass_ops.epilogues.sizes import ACCUMULATOR, evaluate_size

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
        return [s.origin for s in self.sources if isinstance(s.origin, View)] + [
            sink.view for sink in self.sinks
        ]

    def with_views(self, change: Callable[[View], View]) -> Fusion:
        sources = (
            replace(s, origin=change(s.origin)) if isinstance(s.origin, View) else s for s in self.sources
        )
        return replace(
            self, sources=tuple(sources), sinks=tuple(replace(s, view=change(s.view)) for s in self.sinks)
        )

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
    view = buffer.arranged(
        [output.dims.index(dim) if dim in output.dims else None for dim in range(graph.rank)]
    )
    view = (view.part(-1, output.part) if output.part else view).broadcast(shape)
    if output.reduction is None:
        return Sink(name, view)
    kept = [dim in output.dims for dim in range(graph.rank)]
    partial = real if graph.nodes[output.node].kind == "float" else I64
    return Sink(name, view, output.reduction, (not any(kept[:-2]), not kept[-2], not kept[-1]), partial)


def fuse(
    graph: Graph,
    views: Mapping[str, View],
    numbers: Mapping[str, Late | float],
    outputs: Mapping[str, View],
    unread: Collection[str] = (),
) -> Fusion:
    """`views` has the tensor operands and the accumulator; `outputs` has a buffer for each output's name."""
    graph = fold(graph)
    shapes = {name: view.shape for name, view in views.items()}
    shape = value_shape(graph.outputs[0], shapes[ACCUMULATOR])
    types = [view.dtype for view in (*views.values(), *outputs.values())]
    real = F64 if F64 in types or any(node.op == Cast(F64) for node in graph.nodes) else F32

    sources: dict[str, Source] = {}
    nodes = []
    for node in graph.nodes:
        op, dtype = node.op, {"bool": BOOL, "int": I64, "float": real}[node.kind]
        origin: View | Product | Late | float
        if isinstance(op, Number):
            label, origin = op.name, numbers[op.name]
        elif isinstance(op, Measure):
            label, origin = "size", evaluate_size(op.size, shapes)
        elif isinstance(op, Access) and op.source == ACCUMULATOR:
            parts = op.axes[-1].parts if op.axes[-1] else ()
            origin = (
                "accumulator"
                if graph.pairing is None
                else "left"
                if parts[0] == PARTS[graph.pairing][0]
                else "right"
            )
            label, dtype = "accum" if graph.pairing is None else origin, views[ACCUMULATOR].dtype
        elif isinstance(op, Access):
            origin = place(op, graph.rank, views).broadcast(shape)
            label, dtype = op.source if isinstance(op.source, str) else "index", origin.dtype.storage
        else:
            nodes.append(node)
            continue
        name = identifier("in", label, sources)
        sources[name] = Source(
            name, dtype, origin, not (isinstance(origin, View) and origin.buffer in unread)
        )
        nodes.append(node._replace(op=Parameter(name)))

    sinks: dict[str, Sink] = {}
    for output in graph.outputs:
        name = identifier("out", output.name, sinks)
        sinks[name] = _sink(name, output, outputs[output.name], graph, shape, real)
    is_fast = real is F32 and all(
        view.dtype.kind == "float" and view.dtype.bytes <= 2 for view in outputs.values()
    )
    formula = Formula(tuple(nodes), tuple(output.node for output in graph.outputs), real, is_fast)
    return Fusion(tuple(sources.values()), tuple(sinks.values()), formula, graph.pairing)
