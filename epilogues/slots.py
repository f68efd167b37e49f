"""Decides which values of a graph are stored, and by which step.

A product's epilogue takes all that it can hold, and so does the row kernel of a reduction along the last axis. A value
is stored where a product, a reduction or a reshape makes that necessary. Otherwise each step computes it again, unless
that reads too much.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Arithmetic, Shape
from cutlass_ops.arguments.operands import ENCODED
from cutlass_ops.epilogues.epilogue import PARTS, Pairing
from cutlass_ops.epilogues.flattening import Placement, can_reduce, gathered_factor, placed
from cutlass_ops.epilogues.graph import (
    Arange,
    Arrange,
    Cast,
    Cat,
    Convert,
    Cycle,
    Dequantize,
    Expand,
    Graph,
    Input,
    Node,
    Product,
    Quantize,
    Reduce,
    Reshape,
    Slice,
    Take,
    Window,
)
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.epilogues.recording import product_of
from cutlass_ops.epilogues.rewrites import Extents


class Slot(NamedTuple):
    """A step's place in the order of launches. It reads only what steps at earlier times have stored."""

    time: tuple[float, int]
    """The latest product that it waits for, and how many steps after that one it runs."""
    shape: Shape | None = None
    """Of a step without a product. Values of one shape and time share a step."""
    number: int = 0
    """Tells apart such steps, if there are too many values for one."""


_START, _END = (-1, 0), (math.inf, 0)
_NO_ROWS, NO_KERNEL = -1, -2
"""As a slot's number: for what a row kernel cannot reduce or quantise, and for a value that other steps fill."""
_MAX_READS = 8
"""Tensors that a value is computed again from. Otherwise a residual stream's every layer would read all before it."""
_MAX_RESULTS, _MAX_TOTALS = 4, 6
"""Of a step without a product."""
FEW_ROWS, LONG_ROW = 32, 2**18
"""A row kernel gives a row to one block, so it would leave most of the GPU idle."""


def _is_element_wise(node: Node) -> bool:
    return isinstance(node.op, Operation | Cast | Convert | Expand)


def is_convolution(node: Node) -> bool:
    return isinstance(node.op, Product) and node.op.window is not None


def _is_along_rows(nodes: Sequence[Node], node: Node) -> bool:
    return (
        isinstance(node.op, Reduce)
        and node.op.reduction not in ENCODED
        and node.op.over == {len(nodes[node.inputs[0]].shape) - 1}
    )


def _for_row_kernels(nodes: Sequence[Node], extents: Extents) -> set[int]:
    """The values on the way to a reduction that a whole row goes on with, from where they are narrowest or rounded."""
    reaching: list[frozenset[int]] = []
    found, waiting = set[int](), list[tuple[int, int]]()
    for index, node in enumerate(nodes):
        sources = node.inputs if _is_element_wise(node) or isinstance(node.op, Arrange) else ()
        totals = frozenset([index] * _is_along_rows(nodes, node)).union(*(reaching[source] for source in sources))
        values = {total: nodes[total].inputs[0] for total in totals if total != index}
        spread = {total for total, value in values.items() if extents.same(nodes[value].shape, node.shape)}
        waiting += [(values[total], nodes[values[total]].dtype.bytes) for total in spread]
        found |= spread
        reaching.append(totals - spread)
    while waiting:
        index, width = waiting.pop()
        node = nodes[index]
        is_rounding = isinstance(node.op, Cast) and nodes[node.inputs[0]].dtype.bytes >= node.dtype.bytes
        if index not in found and _is_element_wise(node) and not is_rounding and node.dtype.bytes >= width:
            found.add(index)
            waiting += [(source, width) for source in node.inputs]
    return found


class Slots:
    """Gives each value that has to be stored the step that stores it."""

    def __init__(self, graph: Graph, extents: Extents) -> None:
        self._nodes, self._extents = graph.nodes, extents
        self._for_rows = _for_row_kernels(graph.nodes, extents)
        self._owners: dict[int, Slot] = {}
        """For each value that only an epilogue or a row kernel can compute."""
        self._placements: dict[int, Placement] = {}
        """How each value of an epilogue lies on its product."""
        self._ready: dict[int, tuple[float, int]] = {}
        """The time of the latest stored value that computing it reads."""
        self._reads: dict[int, frozenset[int]] = {}
        """The operands and stored values that computing it reads."""
        self._pairings: dict[Slot, Pairing | None] = {}
        """None for an epilogue that must not pair columns."""
        self._counts: Counter[tuple[Slot, bool]] = Counter()
        self._shapes: list[Shape] = []
        self.stored: dict[int, Slot] = {}
        self.pieces: dict[tuple[int, int], Slot] = {}
        """For each input of a `Cat`, the step that writes it into its place."""
        self.factors: dict[int, int] = {}
        """The values that are stored for a product to read, each with the first such product."""
        self.viewed: set[int] = set()
        """Those that are reshaped or indexed."""
        adders = {Product: self._add_product, Reduce: self._add_reduction, Cat: self._add_cat, Window: self._add_window}
        adders |= {Quantize: self._add_quantize, Dequantize: lambda index, node: None}
        for index, node in enumerate(graph.nodes):
            adders.get(type(node.op), self._add_element_wise)(index, node)
        for index, product in self.factors.items():
            self._move_to_epilogue(index, product)

    def store(self, index: int, is_last: bool = False) -> Slot:
        if index in self._owners:
            return self.stored.setdefault(index, self._owners[index])
        if index not in self.stored:
            self.stored[index] = self._after(_END if is_last else self._ready[index], self._nodes[index].shape)
        return self.stored[index]

    def is_per_row(self, index: int) -> bool:
        shape, rows = self._nodes[index].shape, self._owners[index].shape if index in self._owners else None
        return rows is not None and (len(shape) < len(rows) or self._extents.equal(shape[-1], 1))

    def _after(self, time: tuple[float, int], shape: Shape, is_total: bool = False) -> Slot:
        if (known := next((each for each in self._shapes if self._extents.same(each, shape)), None)) is None:
            self._shapes.append(known := shape)
        slot = Slot((time[0], time[1] + 1), known)
        self._counts[slot, is_total] += 1
        return slot._replace(number=(self._counts[slot, is_total] - 1) // (_MAX_TOTALS if is_total else _MAX_RESULTS))

    def _base(self, index: int) -> int:
        """What to store so that a later step can have this value."""
        while index not in self.stored:
            op, inputs, _, _ = self._nodes[index]
            is_exact = isinstance(op, Convert) and isinstance(self._nodes[inputs[0]].op, Cast)
            if not (isinstance(op, Arrange) or is_exact) or self._owners.get(inputs[0]) != self._owners[index]:
                break
            (index,) = inputs
        return index

    def _available(self, index: int) -> tuple[float, int]:
        """When any step can have a value. One from an epilogue is stored for that."""
        return (
            self.store(self._base(index)).time if index in self._owners or index in self.stored else self._ready[index]
        )

    def _is_strided(self, node: Node) -> bool:
        """Whether it can be read from its input's memory, without more being stored than it needs."""
        if not isinstance(node.op, Arrange | Slice | Cast | Reshape):
            return False
        source = self._nodes[index := node.inputs[0]]
        if isinstance(node.op, Slice):
            return index in self.stored or isinstance(source.op, Input) or self._is_strided(source)
        return source.dtype is node.dtype

    def _under_strides(self, index: int) -> int:
        while index not in self.stored and self._is_strided(self._nodes[index]):
            (index,) = self._nodes[index].inputs
        return index

    def _parts(self, index: int, product: int) -> Sequence[int]:
        """What a product reads from memory for one of its operands."""
        if isinstance(self._nodes[index].op, Dequantize):
            return self._nodes[index].inputs
        found = gathered_factor(self._nodes, index, product)
        return [index] if found is None else self._nodes[found[0]].inputs

    def _add_product(self, index: int, node: Node) -> None:
        assert isinstance(node.op, Product)
        parts = (part for each in node.inputs for part in self._parts(each, index))
        for factor in map(self._under_strides, parts):
            if not isinstance(self._nodes[factor].op, Input):
                self.store(factor)
                self.factors.setdefault(factor, index)
        self._owners[index], self._ready[index], self._reads[index] = Slot((index, 0)), _START, frozenset()
        self._placements[index] = Placement(node.op.axes or tuple(range(len(node.shape))), frozenset())

    def _move_to_epilogue(self, index: int, user: int) -> None:
        """An epilogue that reads all that a later product's operand is computed from can as well store that too."""
        if index in self._owners or index in self.viewed or not _is_element_wise(node := self._nodes[index]):
            return
        for value, placement in self._placements.items():
            slot, reads = self._owners[value], self._reads[index]
            product = self._nodes[int(slot.time[0])]
            is_in_time = self.stored[index].time < slot.time < (user, 0)
            is_plain = product.op in (Product(), Product(cut="m")) and placement == (
                tuple(range(len(node.shape))),
                frozenset(),
            )
            is_free = is_in_time and is_plain and slot not in self._pairings and reads and reads <= self._reads[value]
            if is_free and self._extents.same(product.shape, node.shape):
                self.stored[index] = slot
                return

    def _suits_rows(self, shape: Shape) -> bool:
        extents, is_long = self._extents, Arithmetic("gt", shape[-1], LONG_ROW)
        is_few = extents.value(is_long) and extents.value(Arithmetic("lt", product_of(shape[:-1]), FEW_ROWS))
        return extents.value(Arithmetic("gt", shape[-1], 1)) and not is_few

    def _add_reduction(self, index: int, node: Node) -> None:
        assert isinstance(node.op, Reduce)
        (value,), over = node.inputs, node.op.over
        shape, owner, placement = self._nodes[value].shape, self._owners.get(value), self._placements.get(value)
        is_in_rows = owner is not None and placement is None and not self.is_per_row(value)
        is_in_epilogue = placement and can_reduce(
            placement.dims, over, len(self._nodes[int(self._owners[value].time[0])].shape)
        )
        if owner and is_in_epilogue and index not in self._for_rows:
            self.stored[index], self._ready[index] = owner, owner.time
            return
        if _is_along_rows(self._nodes, node) and self._suits_rows(shape):
            if owner and is_in_rows and self._counts[owner, True] < _MAX_TOTALS:
                self._counts[owner, True] += 1
                self._owners[index], self._ready[index] = owner, self._ready[value]
            else:
                self._ready[index] = self._available(value)
                self._owners[index] = self._after(self._ready[index], shape, is_total=True)
            self._reads[index] = frozenset()
            return
        is_down_columns = len(shape) - 1 not in over and all(
            dim in over or self._extents.equal(size, 1) for dim, size in enumerate(shape[:-1])
        )
        slot = owner if owner and is_in_rows and is_down_columns else self._after(self._available(value), shape)
        self.stored[index], self._ready[index] = slot if is_down_columns else slot._replace(number=_NO_ROWS), slot.time

    def _add_quantize(self, index: int, node: Node) -> None:
        (value,) = node.inputs
        placement, slot = self._placements.get(value), self._owners.get(value)
        if slot and placement:
            product = self._nodes[int(slot.time[0])]
            is_as_it_lies = placement.dims == tuple(range(len(product.shape))) and not is_convolution(product)
            if is_as_it_lies and (placement.parts or not self._pairings.setdefault(slot, None)):
                self.stored[index], self._ready[index] = slot, slot.time
                return
        slot = self._after(self._available(value), self._nodes[value].shape)
        self.stored[index], self._ready[index] = slot._replace(number=_NO_ROWS), slot.time

    def _add_cat(self, index: int, node: Node) -> None:
        for number, source in enumerate(node.inputs):
            is_reduction = isinstance(self._nodes[source].op, Reduce) and source in self.stored
            slot = self.stored[source] if is_reduction else self._owners.get(source)
            self.pieces[index, number] = slot or self._after(self._available(source), self._nodes[source].shape)
        self._ready[index] = max(self.pieces[index, number].time for number in range(len(node.inputs)))
        self.stored[index] = Slot(self._ready[index], None, NO_KERNEL)

    def _add_window(self, index: int, node: Node) -> None:
        if node.inputs[0] not in self._placements:
            raise EpilogueError("The rearranged columns do not fit their product's kernel.")
        self.stored[index] = self._owners[node.inputs[0]]
        self._ready[index] = self.stored[index].time

    def _put_in_memory(self, node: Node) -> tuple[float, int]:
        """What a node reads out of order. Returns when it is there. Axes merge only in a packed value."""
        source = self._nodes[value := node.inputs[0]]
        base, is_reshape = self._under_strides(value), isinstance(node.op, Reshape)
        if isinstance(self._nodes[base].op, (Input, Arange) if is_reshape else Input):
            return _START
        is_merging = is_reshape and not self._extents.same(source.shape[:-1], node.shape[: len(source.shape) - 1])
        self.viewed.add(value := value if is_merging else base)
        return self.store(value).time

    def _add_element_wise(self, index: int, node: Node) -> None:
        is_view = isinstance(node.op, Reshape | Take | Cycle)
        in_memory = self._put_in_memory(node) if is_view else _START
        owner = max(
            (self._owners[s] for s in node.inputs[is_view:] if s in self._owners), key=lambda s: s.time, default=None
        )
        own = [source for source in node.inputs if owner and self._owners.get(source) == owner]
        ready = max((self._ready[s] if s in own else self._available(s) for s in node.inputs), default=_START)
        below = ({s} if s in self.stored else self._reads[s] for s in node.inputs)
        self._reads[index] = frozenset([index] if isinstance(node.op, Input) else []).union(*below)
        if owner and not is_view and ready < owner.time and self._can_hold(owner, index, own):
            self._owners[index], self._ready[index] = owner, ready
            return
        self._ready[index] = max([ready, in_memory, *map(self._available, own)])
        below = ({s} if s in self.stored or s in self._owners else self._reads[s] for s in node.inputs)
        self._reads[index] = frozenset([index] if isinstance(node.op, Input) else []).union(*below)
        if len(self._reads[index]) > _MAX_READS and _is_element_wise(node):
            self.store(index)

    def _can_hold(self, owner: Slot, index: int, own: list[int]) -> bool:
        """`own` has the node's inputs from that step."""
        node, extents = self._nodes[index], self._extents
        if owner.shape is None:
            placement = None if index in self._for_rows else self._placement(node, owner, own)
            self._placements.update({index: placement} if placement else {})
            return placement is not None
        rows = tuple(range(len(owner.shape) - 1))
        if isinstance(node.op, Arrange):
            return self.is_per_row(own[0]) and node.op.dims in (rows, (*rows, None))
        if not _is_element_wise(node) or any(len(self._nodes[source].shape) != len(node.shape) for source in own):
            return False
        is_as_wide = len(node.shape) == len(rows) or any(extents.equal(node.shape[-1], n) for n in (owner.shape[-1], 1))
        return is_as_wide and extents.same(node.shape[: len(rows)], owner.shape[:-1])

    def _placement(self, node: Node, owner: Slot, own: list[int]) -> Placement | None:
        """None if the product's epilogue cannot compute the node."""
        product = self._nodes[int(owner.time[0])]
        placement = placed(node, [self._placements[source] for source in own], len(product.shape))
        if isinstance(placement, str) or any(
            dim is None and size != 1 for dim, size in zip(placement.dims, node.shape, strict=True)
        ):
            return None
        if isinstance(node.op, Slice):
            pairing = next(name for name, parts in PARTS.items() if node.op.part in parts)
            return placement if self._pairings.setdefault(owner, pairing) == pairing else None
        sizes = (pair for s in own for pair in zip(self._nodes[s].shape[::-1], node.shape[::-1], strict=False))
        is_enlarged = not isinstance(node.op, Arrange) and any(
            before != after and self._extents.equal(before, 1) and not self._extents.equal(after, 1)
            for before, after in sizes
        )
        return None if is_enlarged else placement
