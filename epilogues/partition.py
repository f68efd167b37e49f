"""Cuts a graph into steps that each fit one kernel.

A product's epilogue takes all that it can hold. The rest goes to steps without a product. A value is stored where
a product or a reduction makes that necessary. Otherwise each step computes it again, unless that reads too much.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.expressions import Shape
from cutlass_ops.epilogues.epilogue import PARTS, Pairing
from cutlass_ops.epilogues.flattening import Placement, can_reduce, placed
from cutlass_ops.epilogues.graph import (
    Arrange,
    Cast,
    Convert,
    Graph,
    Half,
    Input,
    Node,
    Product,
    Reduce,
    pruned,
)
from cutlass_ops.epilogues.rewrites import AreEqual, cut_out, with_gated_products, with_simple_reductions


class Step(NamedTuple):
    graph: Graph
    """It reads the function's operands and the results of earlier steps, by name."""
    channels_last: frozenset[str] = frozenset()
    """The results that a convolution reads."""


class _Slot(NamedTuple):
    """A step's place in the order of launches. It reads only what steps at earlier times have stored."""

    time: tuple[float, int]
    """The latest product that it waits for, and how many steps after that one it runs."""
    shape: Shape | None = None
    """Of a step without a product. Values of one shape and time share a step."""
    number: int = 0
    """Tells apart such steps, if there are too many values for one."""


_START, _END = (-1, 0), (math.inf, 0)
_MAX_READS = 8
"""Tensors that a value is computed again from. Otherwise a residual stream's every layer would read all before it."""
_MAX_RESULTS = 4
"""Of a step without a product."""


def is_intermediate(name: str) -> bool:
    """Whether a step's result is only for later steps."""
    return name.startswith("<")


class _Partition:
    def __init__(self, graph: Graph, are_equal: AreEqual) -> None:
        self._graph, self._nodes, self._are_equal = graph, graph.nodes, are_equal
        self._owners: dict[int, tuple[int, Placement]] = {}
        """For each value that an epilogue can compute: the product, and how the value lies on it."""
        self._ready: dict[int, tuple[float, int]] = {}
        """The time of the latest stored value that computing it reads."""
        self._reads: dict[int, frozenset[int]] = {}
        """The operands and stored values that computing it reads."""
        self._pairings: dict[int, Pairing] = {}
        self._sharing: Counter[_Slot] = Counter()
        self.stored: dict[int, _Slot] = {}
        for index, node in enumerate(graph.nodes):
            if isinstance(node.op, Product):
                self._add_product(index, node)
            elif isinstance(node.op, Reduce):
                self._add_reduction(index, node)
            else:
                self._add_element_wise(index, node)

    def store(self, index: int, is_last: bool = False) -> _Slot:
        if index in self._owners:
            return self.stored.setdefault(index, _Slot((self._owners[index][0], 0)))
        if index not in self.stored:
            self.stored[index] = self._after(_END if is_last else self._ready[index], self._nodes[index].shape)
        return self.stored[index]

    def _after(self, time: tuple[float, int], shape: Shape) -> _Slot:
        slot = _Slot((time[0], time[1] + 1), shape)
        self._sharing[slot] += 1
        return slot._replace(number=(self._sharing[slot] - 1) // _MAX_RESULTS)

    def _base(self, index: int) -> int:
        """What to store so that a later step can have this value."""
        while index not in self.stored:
            op, inputs, _, _ = self._nodes[index]
            is_exact = isinstance(op, Convert) and isinstance(self._nodes[inputs[0]].op, Cast)
            if not (isinstance(op, Arrange) or is_exact):
                break
            (index,) = inputs
        return index

    def _available(self, index: int) -> tuple[float, int]:
        """When any step can have a value. One from an epilogue is stored for that."""
        return (
            self.store(self._base(index)).time if index in self._owners or index in self.stored else self._ready[index]
        )

    def _add_product(self, index: int, node: Node) -> None:
        assert isinstance(node.op, Product)
        for factor in node.inputs:
            while factor not in self.stored and self._is_strided(self._nodes[factor]):
                (factor,) = self._nodes[factor].inputs
            if not isinstance(self._nodes[factor].op, Input):
                self.store(factor)
        self._owners[index] = index, Placement(node.op.axes or tuple(range(len(node.shape))), frozenset())
        self._ready[index] = _START

    def _is_strided(self, node: Node) -> bool:
        """Whether a product can read it from its input's memory, without more being stored than it needs."""
        if not isinstance(node.op, Arrange | Half | Cast):
            return False
        source = self._nodes[node.inputs[0]]
        if isinstance(node.op, Half):
            return isinstance(source.op, Input) or self._is_strided(source)
        return source.dtype is node.dtype

    def _add_reduction(self, index: int, node: Node) -> None:
        assert isinstance(node.op, Reduce)
        (value,) = node.inputs
        product, placement = self._owners.get(value, (0, None))
        if placement and can_reduce(placement.dims, node.op.over, len(self._nodes[product].shape)):
            slot = _Slot((product, 0))
        else:
            slot = self._after(self._available(value), self._nodes[value].shape)
        self.stored[index], self._ready[index] = slot, slot.time

    def _add_element_wise(self, index: int, node: Node) -> None:
        product = max((self._owners[source][0] for source in node.inputs if source in self._owners), default=None)
        own = [source for source in node.inputs if source in self._owners and self._owners[source][0] == product]
        ready = max((self._ready[s] if s in own else self._available(s) for s in node.inputs), default=_START)
        if product is not None and ready < (product, 0) and (placement := self._placement(node, product, own)):
            self._owners[index], self._ready[index] = (product, placement), ready
        else:
            self._ready[index] = max([ready, *map(self._available, own)])
            below = ({source} if source in self.stored else self._reads.get(source, {source}) for source in node.inputs)
            self._reads[index] = frozenset([index] if isinstance(node.op, Input) else []).union(*below)
            if len(self._reads[index]) > _MAX_READS:
                self.store(index)

    def _placement(self, node: Node, product: int, own: list[int]) -> Placement | None:
        """None if the product's epilogue cannot compute the node. `own` has its inputs from that epilogue."""
        placement = placed(node, [self._owners[source][1] for source in own], len(self._nodes[product].shape))
        if isinstance(placement, str) or any(
            dim is None and size != 1 for dim, size in zip(placement.dims, node.shape, strict=True)
        ):
            return None
        if isinstance(node.op, Half):
            pairing = next(name for name, parts in PARTS.items() if node.op.part in parts)
            return placement if self._pairings.setdefault(product, pairing) == pairing else None
        sizes = (pair for s in own for pair in zip(self._nodes[s].shape[::-1], node.shape[::-1], strict=False))
        is_enlarged = not isinstance(node.op, Arrange) and any(
            before != after and self._are_equal(before, 1) and not self._are_equal(after, 1) for before, after in sizes
        )
        return None if is_enlarged else placement

    def cut_out(self, slot: _Slot, results: Mapping[str, int], names: Mapping[int, str]) -> Graph:
        """The graph of one step, in which what earlier steps have stored is an input."""
        earlier = {index: names[index] for index, other in self.stored.items() if other.time < slot.time}
        return cut_out(self._graph, results, earlier)


def _multiplies(graph: Graph, names: Collection[str]) -> bool:
    """Whether its product reads one of these operands."""
    factors = (source for node in graph.nodes if isinstance(node.op, Product) for source in node.inputs)
    return any(isinstance(node.op, Input) and node.op.name in names for node in pruned(graph.nodes, factors)[0])


def partition(graph: Graph, written: Collection[str], are_equal: AreEqual) -> list[Step]:
    """In the order of their launches. The steps hold for any sizes for which `are_equal` gives the same answers.

    The results in `written` overwrite parameters. Earlier steps may still need those, so they are written last.
    """
    graph = with_gated_products(with_simple_reductions(graph), are_equal)
    found = _Partition(graph, are_equal)
    for name, index in sorted(graph.results.items(), key=lambda result: result[0] in written):
        found.store(index, is_last=name in written)
    names = {index: f"<{number}>" for number, index in enumerate(found.stored)}
    names |= {index: name for name, index in graph.results.items() if name not in written}
    slots = sorted(dict.fromkeys(found.stored.values()), key=lambda slot: slot.time)

    graphs, copies = list[Graph](), list[Graph]()
    for slot in slots:
        own = {name: index for name, index in graph.results.items() if found.stored[index] == slot}
        shared = {names[index]: index for index, other in found.stored.items() if other == slot}
        step = found.cut_out(slot, own, names) if slot is slots[-1] else None
        if step is None or _multiplies(step, written):
            copies += [
                cut_out(graph, {name: index}, {index: names[index]}) for name, index in own.items() if name in written
            ]
            step = found.cut_out(slot, {n: index for n, index in own.items() if n not in written} | shared, names)
        graphs.append(step)
    graphs[0] = replace(graphs[0], requirements=graph.requirements)
    convolutions = (node for node in graph.nodes if isinstance(node.op, Product) and node.op.window)
    convolved = {names[index] for node in convolutions for index in node.inputs if index in names}
    return [Step(each, frozenset(convolved.intersection(each.results))) for each in (*graphs, *copies)]
