"""Cuts a graph into steps that each fit one kernel, and names the buffers that pass between them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.expressions import Arithmetic, Shape
from cutlass_ops.arguments.quantized import scale_ranks
from cutlass_ops.arguments.views import PADDED
from cutlass_ops.epilogues.columns import with_laid_columns
from cutlass_ops.epilogues.graph import (
    Arrange,
    Cat,
    Cycle,
    Graph,
    Input,
    Node,
    Product,
    Quantize,
    Reshape,
    Slice,
    Take,
    pruned,
)
from cutlass_ops.epilogues.product_rewrites import (
    with_early_combines,
    with_gated_products,
    with_late_scales,
    with_summed_products,
)
from cutlass_ops.epilogues.products import CHANNELS_FIRST
from cutlass_ops.epilogues.rewrites import Extents, cut_out, with_early_reshapes, with_simple_reductions
from cutlass_ops.epilogues.slots import NO_KERNEL, Slot, Slots, is_convolution


class Step(NamedTuple):
    graph: Graph
    """It reads the function's operands and the results of earlier steps, by name."""
    per_row: frozenset[str] = frozenset()
    """The results of a row kernel that have one value for each row."""


class Buffer(NamedTuple):
    """One that passes from step to step, or that several steps fill."""

    shape: Shape
    dtype: DType
    ranks: tuple[int, ...] | None = None
    """As `dense` takes them, unless its axes are in the usual order."""
    home: tuple[str, Slice | Reshape] | None = None
    """The buffer that it is a view of, and which view."""


class Partition(NamedTuple):
    steps: list[Step]
    buffers: dict[str, Buffer]


def is_intermediate(name: str) -> bool:
    """Whether a step's result is only for later steps."""
    return name.startswith("<")


def _reads_widely(graph: Graph, names: Collection[str]) -> bool:
    """Whether one of these operands is read by a product, an index or a view, and so maybe not where it is written."""
    sources = (
        source
        for op, inputs, _, _ in graph.nodes
        for source in (
            inputs if isinstance(op, Product) else inputs[:1] if isinstance(op, Take | Slice | Reshape | Cycle) else ()
        )
    )
    return any(isinstance(node.op, Input) and node.op.name in names for node in pruned(graph.nodes, sources)[0])


def _is_only_reshaping(node: Node) -> bool:
    dims = [dim for dim in node.op.dims if dim is not None] if isinstance(node.op, Arrange) else None
    return isinstance(node.op, Reshape) or (dims is not None and dims == sorted(dims))


def _rewritten(graph: Graph, extents: Extents, is_plain: bool) -> Graph:
    graph = with_simple_reductions(with_early_reshapes(graph, copies=is_plain))
    graph = with_early_combines(graph)
    graph = with_summed_products(with_gated_products(with_late_scales(graph), extents), extents)
    return graph if is_plain else with_laid_columns(graph, extents, may_store=True)


class _Cutting:
    """From the slots of the values to the steps and their buffers."""

    def __init__(self, graph: Graph, written: Collection[str], extents: Extents) -> None:
        self._graph, self._written, self._found = graph, written, Slots(graph, extents)
        self._homes: dict[int, int] = {}
        """Values that are stored straight into the result that reshapes them."""
        for name, index in sorted(graph.results.items(), key=lambda result: result[0] in written):
            self._store_result(name, index)
        self._convolved = {index for node in filter(is_convolution, graph.nodes) for index in node.inputs}
        self._names = {
            index: f"{PADDED} {number}>" if self._needs_padding(index, extents) else f"<{number}>"
            for number, index in enumerate(self._found.stored)
        }
        self._names |= {index: name for name, index in graph.results.items() if name not in written}
        self._outputs: dict[Slot, dict[str, int]] = {}
        self._buffers: dict[str, Buffer] = {}
        for index, slot in self._found.stored.items():
            self._add_value(index, slot)
        for (index, number), slot in self._found.pieces.items():
            self._add_piece(index, number, slot)

    def _store_result(self, name: str, index: int) -> None:
        node, stored = self._graph.nodes[index], self._found.stored
        if _is_only_reshaping(node) and index not in stored and name not in self._written:
            source = node.inputs[0]
            if source in stored and source not in (*self._homes, *self._graph.results.values()):
                self._homes[source], stored[index] = index, Slot(stored[source].time, None, NO_KERNEL)
        self._found.store(index, is_last=name in self._written)

    def _needs_padding(self, index: int, extents: Extents) -> bool:
        """Whether TMA could not address it otherwise."""
        (op, _, shape, _), slot = self._graph.nodes[index], self._found.stored[index]
        is_free = index not in (*self._found.viewed, *self._homes, *self._convolved) and slot.number >= 0
        is_free = is_free and op != Quantize("scale")
        is_of_product = len(shape) > 1 and shape[-1] != 1 and (index in self._found.factors or slot.shape is None)
        return is_free and is_of_product and not extents.equal(Arithmetic("remainder", shape[-1], 8), 0)

    def _add_value(self, index: int, slot: Slot) -> None:
        name, (op, _, shape, dtype) = self._names[index], self._graph.nodes[index]
        if slot.number != NO_KERNEL:
            self._outputs.setdefault(slot, {})[name] = index
        if is_intermediate(name) or slot.number == NO_KERNEL:
            home = (self._names[self._homes[index]], Reshape()) if index in self._homes else None
            is_scale = op == Quantize("scale") and index not in self._found.viewed
            ranks = CHANNELS_FIRST if index in self._convolved else scale_ranks(len(shape)) if is_scale else None
            self._buffers[name] = Buffer(shape, dtype, ranks, home)

    def _add_piece(self, index: int, number: int, slot: Slot) -> None:
        (op, inputs, _, dtype), name = self._graph.nodes[index], f"<{index}[{number}]>"
        assert isinstance(op, Cat)
        self._outputs.setdefault(slot, {})[name] = inputs[number]
        home = self._names[index], Slice(op.dim, op.parts[number])
        self._buffers[name] = Buffer(self._graph.nodes[inputs[number]].shape, dtype, home=home)

    def _step(self, slot: Slot) -> Step:
        results, found = self._outputs[slot], self._found
        earlier = {index: self._names[index] for index, other in found.stored.items() if other.time < slot.time}
        per_row = frozenset(name for name, index in results.items() if found.is_per_row(index))
        return Step(cut_out(self._graph, results, earlier), per_row)

    def _can_write(self, name: str, index: int, steps: Mapping[Slot, Step]) -> bool:
        """Whether the step that computes a result can write it."""
        if (slot := self._found.stored[index]) not in steps or name not in self._written:
            return slot in steps
        is_needed = any(
            name in steps[other].graph.parameters for other in steps if other != slot and other.time >= slot.time
        )
        is_read = name in steps[slot].graph.parameters
        return not (
            is_needed or _reads_widely(steps[slot].graph, [name]) or (is_read and self._found.is_per_row(index))
        )

    def finish(self) -> Partition:
        graph, names, copies = self._graph, self._names, list[Step]()
        steps = {slot: self._step(slot) for slot in sorted(self._outputs, key=lambda slot: slot.time)}
        for name, index in graph.results.items():
            if names[index] != name and self._can_write(name, index, steps):
                self._outputs[self._found.stored[index]][name] = index
            elif names[index] != name:
                copies.append(Step(cut_out(graph, {name: index}, {index: names[index]})))
        read = {name for step in (*steps.values(), *copies) for name in step.graph.parameters}
        for name in [name for name, buffer in self._buffers.items() if name not in read and not buffer.home]:
            for outputs in self._outputs.values() if is_intermediate(name) else ():
                if name in outputs and [*outputs.values()].count(outputs[name]) > 1:
                    del outputs[name], self._buffers[name]
        every = [self._step(slot) for slot in steps] + copies
        every[0] = every[0]._replace(graph=replace(every[0].graph, requirements=graph.requirements))
        return Partition(every, self._buffers)


def partition(graph: Graph, written: Collection[str], extents: Extents, is_plain: bool = False) -> Partition:
    """The steps are in the order of their launches, and hold for any sizes for which `extents` answers as it did.

    The results in `written` overwrite parameters, once no step needs those. If it `is_plain`, it asks nothing of the
    operands' strides.
    """
    return _Cutting(_rewritten(graph, extents, is_plain), written, extents).finish()
