"""Lays values that rearrange a product's columns, as RoPE does, back onto the product, so that its epilogue has them.

The number of columns is known, so each reshape, slice and `cat` is followed with a table of positions. What a value
reads of the product is then a `Shift`, what it reads of other tensors a `Take`, and where it goes a `Window`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cutlass_ops.arguments.dtypes import BF16, BOOL, F16, F32, I64, DType
from cutlass_ops.arguments.expressions import Arithmetic, Expression
from cutlass_ops.arguments.operands import ColumnRanges
from cutlass_ops.epilogues.fitting import positions
from cutlass_ops.epilogues.graph import (
    Arange,
    Arrange,
    Cast,
    Cat,
    Convert,
    Cut,
    Cycle,
    Expand,
    Graph,
    Node,
    Op,
    Product,
    Requirement,
    Reshape,
    Shift,
    Slice,
    Span,
    Take,
    Window,
)
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.recording import with_size
from cutlass_ops.epilogues.rewrites import Extents, Rewrite

MAX_SHIFTS = 3
"""Distances other than 0. Each takes registers in the kernel."""
COLUMN_GRANULE = 32
"""The columns that a Hopper kernel's epilogue moves at a time."""
_MAX_GROUP, _MAX_TABLE, _MAX_DEPTH, _MAX_VISITS, _MAX_ROOTS = 256, 2**16, 200, 5000, 8

Dims = tuple[int | None, ...]
"""For each axis of a value, the product's axis that it runs along. Those that come from its columns have None."""
Coordinates = tuple[Any, ...]
"""For each axis of a value: one of the product's other axes, or a position for each column of a window."""
_ELEMENT_WISE = (Operation, Cast, Convert, Expand)


class _Unfit(Exception):
    """The product's epilogue cannot hold the values."""


@functools.lru_cache(maxsize=256)
def _lookup(table: tuple[int | None, ...]) -> Operation:
    """From a column to its entry in a table that repeats. Any value will do for None."""
    known, place = (
        [(at, value) for at, value in enumerate(table) if value is not None],
        f"unsigned({{0}}) % {len(table)}u",
    )
    (first, start), (last, end) = known[0], known[-1]
    slope, ones = (end - start) // max(last - first, 1), [at for at, value in known if value == 1]
    if all(value == start + slope * (at - first) for at, value in known):
        values = start + slope * (np.arange(len(table)) - first)
        cuda = f"int({place}) * {slope} + {values[0]}"
    elif ones and all(value == (ones[0] <= at <= ones[-1]) for at, value in known):
        values = np.array([ones[0] <= at <= ones[-1] for at in range(len(table))])
        cuda = f"{place} - {ones[0]}u <= {ones[-1] - ones[0]}u"
    elif len(table) <= _MAX_TABLE:
        values = np.array([value or 0 for value in table])
        listed = ", ".join(map(str, values))
        cuda = f"[](unsigned at) {{ static constexpr int kTable[] = {{ {listed} }}; return kTable[at]; }}({place})"
    else:
        raise _Unfit
    return Operation("lookup", 1, cuda, lambda column: values[column % len(values)], cost=2)


def _dims_of(node: Node, inputs: Sequence[tuple[Node, Dims]], product: Node, extents: Extents) -> Dims | None:
    """From those of its inputs that come from the product. None unless it keeps the product's rows as they are."""
    op, (source, dims) = node.op, inputs[0]
    if isinstance(op, Arrange):
        dims = tuple(None if dim is None else dims[dim] for dim in op.dims)
    elif isinstance(op, Reshape):
        count = 1 + max(place for place, dim in enumerate(dims) if dim is not None)
        if not extents.same(source.shape[:count], node.shape[:count]):
            return None
        dims = (*dims[:count], *[None] * (len(node.shape) - count))
    elif isinstance(op, (*_ELEMENT_WISE, Slice, Cat)):
        dims, *others = {(None,) * (len(node.shape) - len(each)) + each for _, each in inputs}
        if others or (isinstance(op, Slice | Cat) and dims[op.dim] is not None):
            return None
    else:
        return None
    rows = {dim: size for dim, size in zip(dims, node.shape, strict=True) if dim is not None}
    return dims if extents.same(tuple(rows[dim] for dim in sorted(rows)), product.shape[:-1]) else None


def _roots(graph: Graph, product: int, extents: Extents, may_store: bool) -> dict[int, Dims]:
    """The rearranged values that leave the product's epilogue. None are, if storing the product would do as well."""
    nodes, results = graph.nodes, set(graph.results.values())
    region: dict[int, Dims] = {product: (*range(len(nodes[product].shape) - 1), None)}
    late, leaving, cut, moved, mixed = set[int](), set(results), set[int](), set[int](), set[int]()
    for index, node in enumerate(nodes[product + 1 :], product + 1):
        op, inputs = node.op, [(nodes[each], region[each]) for each in node.inputs if each in region]
        is_late = isinstance(op, Product) or not late.isdisjoint(node.inputs)
        dims = _dims_of(node, inputs, nodes[product], extents) if inputs and not is_late else None
        if dims is None:
            late.update([index] * bool(inputs or is_late))
            leaving.update(node.inputs)
            continue
        region[index], is_moved = dims, not moved.isdisjoint(node.inputs)
        is_pairing = isinstance(op, Slice) and not isinstance(op.part, Span) and cut.isdisjoint(node.inputs)
        if is_moved or (isinstance(op, Reshape | Cat | Slice) and not is_pairing):
            moved.add(index)
        if index in moved or isinstance(op, Slice) or not cut.isdisjoint(node.inputs):
            cut.add(index)
        if isinstance(op, Cat) or (is_moved and isinstance(op, Operation)) or not mixed.isdisjoint(node.inputs):
            mixed.add(index)

    def is_needed(index: int) -> bool:
        is_only_reshaped = isinstance(nodes[index].op, Reshape) and nodes[index].inputs[0] not in moved
        return not may_store or index in mixed or (index in results and not is_only_reshaped)

    return {index: region[index] for index in sorted(cut & leaving)} if any(map(is_needed, moved & leaving)) else {}


class _Laying:
    """Of one root. Without `homes`, it only finds which of the product's columns each of its own reads."""

    def __init__(self, rewrite: Rewrite, graph: Graph, product: int, value_of: Callable[[Expression], int]) -> None:
        self._rewrite, self._nodes, self._product, self._value_of = rewrite, graph.nodes, product, value_of
        self._shape = graph.nodes[product].shape
        self._done: dict[tuple[Any, ...], int] = {}
        self.reads: list[tuple[Any, Any]] = []
        """Each has the root's columns, and the product's that they read."""
        self.homes: Any = None
        """For each of the root's columns, the product's at which it is computed."""
        self.group = 0

    def _add(self, op: Op, inputs: Sequence[int], dtype: DType, along: Collection[Any] = ()) -> int:
        """It varies along the product's axes as its inputs do, and `along` those."""
        shapes, rank = (
            [self._rewrite.nodes[each].shape for each in inputs[isinstance(op, Take | Arrange) :]],
            len(self._shape),
        )
        varies = {*along, *(rank + dim for shape in shapes for dim in range(-len(shape), 0) if shape[dim] != 1)}
        return self._rewrite.add(op, inputs, tuple(n if d in varies else 1 for d, n in enumerate(self._shape)), dtype)

    def _table(self, values: Any, live: Any, dtype: DType = I64) -> int:
        """Only the entries that are `live` matter."""
        count = self._value_of(self._shape[-1])
        columns = self._rewrite.add(Arange(self._shape[-1]), (), self._shape[-1:], I64)
        if self.homes is None:
            return columns
        homes, values = self.homes[live], values[live].astype(np.int64)
        for period in (each for each in range(1, count + 1) if count % each == 0):
            table = np.full(period, -1)
            table[homes % period] = values
            if (table[homes % period] == values).all():
                break
        return self._add(_lookup(tuple(None if value < 0 else value for value in table.tolist())), [columns], dtype)

    def _chosen(self, choices: Sequence[tuple[Any, int]], live: Any, dtype: DType) -> int:
        """Each choice has the columns that take it."""
        result = choices[-1][1]
        for mask, value in choices[:-1]:
            result = self._add(OPERATIONS["where"], [self._table(mask, live, BOOL), value, result], dtype)
        return result

    def _from_product(self, columns: Any, live: Any) -> int:
        product, dtype = self._rewrite.copies[self._product], self._nodes[self._product].dtype
        self.reads.append((np.flatnonzero(live), columns[live]))
        if self.homes is None:
            return product
        distances, choices = columns - self.homes, []
        for distance in np.unique(distances[live]).tolist():
            value = self._add(Shift(distance, self.group), [product], dtype) if distance else product
            choices.append((distances == distance, value))
        return self._chosen(choices, live, dtype)

    def _from_tensor(self, index: int, at: Coordinates, live: Any) -> int:
        (op, _, shape, dtype), value, last = self._nodes[index], self._rewrite.copies[index], len(self._shape) - 1
        if isinstance(op, Arange) and not isinstance(at[0], int):
            return self._table(at[0], live)

        def axis_of(size: Expression, position: Any) -> int | None:
            if isinstance(position, int):
                return position
            is_as_product = self.homes is not None and (position == self.homes)[live].all()
            return last if is_as_product and self._value_of(size) == self._value_of(self._shape[-1]) else None

        axes = tuple(map(axis_of, shape, at))
        indexed = [dim for dim, axis in enumerate(axes) if axis is None]
        if all(self._value_of(shape[dim]) == 1 for dim in indexed):
            dims = tuple(axes.index(axis) if axis in axes else None for axis in range(last + 1))
            return self._add(Arrange(dims), [value], dtype, axes)
        wide = [dim for dim in indexed if self._value_of(shape[dim]) != 1]
        has_rows = last - 1 in axes and not self._value_of(Arithmetic("eq", shape[axes.index(last - 1)], 1))
        is_matrix = has_rows and last not in axes and len(wide) == 1 and wide[0] > axes.index(last - 1)
        if is_matrix and dtype in (F16, BF16, F32) and (period := self._period(at[wide[0]], live, shape[wide[0]])):
            dims = (*(axes.index(axis) if axis in axes else None for axis in range(last)), wide[0])
            own = tuple(1 if dim is None else shape[dim] for dim in dims)
            table = self._rewrite.add(Arrange(dims), [value], own, dtype)
            return self._rewrite.add(Cycle(period), [table], (*own[:-1], self._shape[-1]), dtype)
        return self._add(Take(axes), [value, *(self._table(at[dim], live) for dim in indexed)], dtype, axes)

    def _period(self, position: Any, live: Any, size: Expression) -> int | None:
        """After which a matrix's columns start again, if TMA can load it so."""
        count, extent = self._value_of(self._shape[-1]), self._value_of(size)
        if self.homes is None or extent % 8:
            return None
        periods = (
            each for each in range(COLUMN_GRANULE, count + 1, COLUMN_GRANULE) if count % each == 0 and each >= extent
        )
        return next((each for each in periods if (position == self.homes % each)[live].all()), None)

    def _broadcast(self, index: int, at: Coordinates, live: Any, depth: int) -> int:
        shape, zeros = self._nodes[index].shape, np.zeros(len(live), np.int64)

        def own(size: Expression, position: Any) -> Any:
            return zeros if size == 1 or not (isinstance(position, int) or self._value_of(size) != 1) else position

        return self.laid(index, tuple(map(own, shape, at[len(at) - len(shape) :])), live, depth)

    def _places(self, cut: Cut, size: Expression) -> tuple[int, int, int]:
        if isinstance(cut, Span):
            return self._value_of(cut.start), self._value_of(cut.length), cut.step
        return positions(cut, self._value_of(size), {})

    def _through_reshape(self, node: Node, at: Coordinates, zeros: Any) -> Coordinates | None:
        before = self._nodes[node.inputs[0]].shape
        count = max((dim + 1 for dim, position in enumerate(at) if isinstance(position, int)), default=0)
        if len(before) < count or not all(
            self._value_of(Arithmetic("eq", *pair)) for pair in zip(before[:count], node.shape, strict=False)
        ):
            return None
        old, new = ([1, *map(self._value_of, shape[count:])] for shape in (before, node.shape))
        flat = np.ravel_multi_index((zeros, *at[count:]), new)
        return (*at[:count], *np.unravel_index(flat, old)[1:])

    def _new(self, index: int, at: Coordinates, live: Any, depth: int) -> int:
        op, inputs, shape, dtype = node = self._nodes[index]
        if index == self._product:
            return self._from_product(at[-1], live)
        if not shape and not inputs:
            return self._rewrite.copies[index]
        if isinstance(op, _ELEMENT_WISE):
            values = [self._broadcast(each, at, live, depth) for each in inputs]
            return values[0] if isinstance(op, Expand) else self._add(op, values, dtype)
        if isinstance(op, Arrange):
            back = op.inverse(len(self._nodes[inputs[0]].shape)).dims
            return self.laid(inputs[0], tuple(live * 0 if dim is None else at[dim] for dim in back), live, depth)
        if isinstance(op, Reshape) and (before := self._through_reshape(node, at, live * 0)) is not None:
            return self.laid(inputs[0], before, live, depth)
        if isinstance(op, Take):
            given, places = iter(inputs[1:]), []
            axes = tuple(at[axis] if axis is not None and isinstance(at[axis], int) else None for axis in op.axes)
            for old, new in zip(op.axes, axes, strict=True):
                if new is None:
                    places.append(
                        self._broadcast(next(given), at, live, depth) if old is None else self._table(at[old], live)
                    )
            return self._add(Take(axes, op.is_gather), [self._rewrite.copies[inputs[0]], *places], dtype, axes)
        if not isinstance(op, Slice | Cat) or isinstance(at[op.dim], int):
            return self._from_tensor(index, at, live)
        if isinstance(op, Slice):
            start, _, step = self._places(op.part, self._nodes[inputs[0]].shape[op.dim])
            return self.laid(inputs[0], with_size(at, op.dim, start + step * at[op.dim]), live, depth)
        choices = []
        for source, part in zip(inputs, op.parts, strict=True):
            start, length, step = self._places(part, shape[op.dim])
            position, rest = np.divmod(at[op.dim] - start, step)
            if (mask := live & (rest == 0) & (position >= 0) & (position < length)).any():
                choices.append((mask, self.laid(source, with_size(at, op.dim, position * mask), mask, depth)))
        return self._chosen(choices, live, dtype)

    def laid(self, index: int, at: Coordinates, live: Any, depth: int = 0) -> int:
        """A node on the product that has this value's elements at these coordinates, in the columns that are `live`."""
        key = (index, live.tobytes(), *(each if isinstance(each, int) else each.tobytes() for each in at))
        if depth > _MAX_DEPTH or len(self._done) > _MAX_VISITS:
            raise _Unfit
        if key not in self._done:
            self._done[key] = self._new(index, at, live, depth + 1)
        return self._done[key]


class _Root(NamedTuple):
    at: Coordinates
    homes: Any
    reads: list[tuple[Any, Any]]
    window: Window


def _surveyed(
    laying: _Laying, node: Node, index: int, dims: Dims, count: int, value_of: Callable[[Expression], int]
) -> _Root:
    """Each head is computed where the columns that it reads start."""
    wide = [dim for dim, axis in enumerate(dims) if axis is None and value_of(node.shape[dim]) != 1]
    head_dim, column_dim = (None, None, *wide)[-2:]
    heads, width = (1 if dim is None else value_of(node.shape[dim]) for dim in (head_dim, column_dim))
    if len(wide) > 2 or not 0 < heads * width <= count:
        raise _Unfit
    head, column = np.divmod(np.arange(heads * width), width)
    tables = {head_dim: head, column_dim: column}
    at = tuple(tables.get(dim, head * 0) if axis is None else axis for dim, axis in enumerate(dims))
    laying.laid(index, at, np.ones(len(head), bool))
    starts = np.full(len(head), count)
    for own, read in laying.reads:
        np.minimum.at(starts, own, read)
    if heads == 1 and len(steps := np.unique(np.diff(starts))) == 1 and steps[0] > 1:  # Each column is a head.
        head_dim, column_dim, heads, width, head, column = column_dim, None, width, 1, column, head
    starts = starts.reshape(heads, width).min(1)
    period = int(starts[1] - starts[0]) if heads > 1 else width
    first = min(int(starts[0]), count - (heads - 1) * period - width)
    if first < 0 or period < width:
        raise _Unfit
    window = Window(ColumnRanges(first, heads, width, period), dims, head_dim, column_dim)
    return _Root(at, first + head * period + column, laying.reads, window)


def _group(roots: Iterable[_Root]) -> int:
    """The fewest columns whose multiples no read crosses, or 0 if no tile is that wide."""
    pairs = [(root.homes[own], read) for root in roots for own, read in root.reads]
    homes, reads = (np.concatenate(each) for each in zip(*pairs, strict=True))
    if len(set((reads - homes).tolist()) - {0}) > MAX_SHIFTS:
        raise _Unfit
    return next((size for size in range(1, _MAX_GROUP + 1) if (homes // size == reads // size).all()), 0)


def _laid_on(graph: Graph, product: int, dims: Mapping[int, Dims], extents: Extents) -> Graph:
    nodes, shape, fixed = graph.nodes, graph.nodes[product].shape, dict[Expression, int]()

    def value_of(size: Expression) -> int:
        return fixed.setdefault(size, extents.value(size))

    def surveyed(index: int) -> _Root:
        scrap = Rewrite(graph)
        for each in range(len(nodes)):
            scrap.copies[each] = scrap.copy(each)
        laying = _Laying(scrap, graph, product, value_of)
        return _surveyed(laying, nodes[index], index, dims[index], value_of(shape[-1]), value_of)

    if len(dims) > _MAX_ROOTS:
        raise _Unfit
    roots, rewrite = {index: surveyed(index) for index in dims}, Rewrite(graph)
    group = _group(roots.values())

    def rule(index: int) -> int:
        if (root := roots.get(index)) is None:
            return rewrite.copy(index)
        laying, (_, _, own, dtype) = _Laying(rewrite, graph, product, value_of), nodes[index]
        laying.homes, laying.group = root.homes, group
        value = laying.laid(index, root.at, np.ones(len(root.homes), bool))
        if root.window.columns.width < value_of(shape[-1]):
            return rewrite.add(root.window, [value], own, dtype)
        whole = tuple(len(shape) - 1 if dim == root.window.column_dim else axis for dim, axis in enumerate(dims[index]))
        return rewrite.add(Arrange(whole), [value], own, dtype)

    laid, message = rewrite.finish(rule), "The columns were rearranged for a size of {right}, but it is {left}."
    pinned = (Requirement(size, value, message, graph.definition) for size, value in fixed.items() if size != value)
    return replace(laid, requirements=(*laid.requirements, *pinned))


def with_laid_columns(graph: Graph, extents: Extents, may_store: bool) -> Graph:
    """Wherever that is possible. If it `may_store` a product, later kernels read slices of that for nothing."""
    done = 0
    while any(isinstance(node.op, Reshape | Slice | Cat) for node in graph.nodes):
        products = [index for index, node in enumerate(graph.nodes) if node.op == Product() and len(node.inputs) != 3]
        if done >= len(products):
            break
        if dims := _roots(graph, products[done], extents, may_store):
            with contextlib.suppress(_Unfit):
                graph = _laid_on(graph, products[done], dims, extents)
        done += 1
    return graph
