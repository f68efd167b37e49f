"""Turns a graph into the epilogue of one kernel, or says at which line it needs more than one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass_ops.arguments.composites import COLUMNS, ROWS
from cutlass_ops.arguments.dtypes import BOOL, I32, I64, DType, holds
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Arithmetic, Dim, Expression, Shape
from cutlass_ops.arguments.limits import MAX_COPIED_NODES
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.epilogue import (
    PARTS,
    Axis,
    Cycled,
    ElementOffsets,
    Epilogue,
    Factors,
    Fetch,
    Load,
    Output,
    Pitch,
    Reshaped,
    Stored,
    Total,
    compacted,
)
from cutlass_ops.epilogues.graph import (
    ACCUMULATOR,
    Arange,
    Arrange,
    Builder,
    Cast,
    Cat,
    Constant,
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
    Requirement,
    Reshape,
    Scalar,
    Shift,
    Slice,
    Span,
    Spill,
    Take,
    Window,
    gather_under,
)
from cutlass_ops.epilogues.operations import OPERATIONS

Axes = tuple[Axis, ...]

_ADDED = -1
"""As a target: an axis of an output that the accumulator lacks."""
_VIEWS = (Arrange, Slice, Expand, Spill)
_MOVED = (
    "This moves the accumulator's elements further than one kernel can, which is among nearby columns of a Gemm."
    " Do it to the operands or to the result, or use `@ops.jit`."
)
_QUANTIZED = (
    "An epilogue can quantise only the rows of a matrix product, as they lie, and in a gated one only a value that"
    " combines the two halves. Quantise the result, or use `@ops.jit`."
)
_COMPUTED = "{} needs a tensor in memory, but this one is computed. Do it before the call, or use `@ops.jit`."


class Placement(NamedTuple):
    """How a value that is computed from the accumulator lies on it."""

    dims: tuple[int | None, ...]
    """The accumulator's axis along each of the value's."""
    parts: frozenset[Part]
    """The halves of its columns that the value reads. With none, it reads them all."""


def placed(node: Node, inputs: Sequence[Placement], rank: int) -> Placement | str:
    """From those of its inputs that come from an accumulator of this rank. Or why an epilogue cannot compute it."""
    op, (dims, parts) = node.op, inputs[0]
    if isinstance(op, Arrange):
        return Placement(tuple(None if dim is None else dims[dim] for dim in op.dims), parts)
    if isinstance(op, Slice):
        if parts or dims[op.dim] != rank - 1 or isinstance(op.part, Span):
            return _MOVED
        return Placement(dims, frozenset([op.part]))
    if isinstance(op, Reshape | Cat | Take | Spill):
        return _MOVED
    if isinstance(op, Window):
        return Placement(op.dims, parts)
    orders = {(None,) * (len(node.shape) - len(each.dims)) + each.dims for each in inputs}
    if len(orders) > 1:
        return (
            "This combines the accumulator with a transposed copy of itself, but a kernel sees one element at a"
            " time. Return the accumulator and combine the two outside."
        )
    if len({bool(each.parts) for each in inputs}) > 1:
        return "This combines the whole accumulator with half of it, and they differ in width."
    return Placement(orders.pop(), frozenset().union(*(each.parts for each in inputs)))


def can_reduce(dims: Sequence[int | None], over: Collection[int], rank: int) -> bool:
    """Whether a kernel can reduce these axes of a value that lies along `dims` of an accumulator of this rank."""
    reduced = {dims[position] for position in over}
    batch = {dim for dim in dims if dim is not None and dim < rank - 2}
    return bool(reduced & {rank - 2, rank - 1}) and (batch <= reduced or not reduced & batch)


def gathered_factor(nodes: Sequence[Node], index: int, product: int) -> tuple[int, bool] | None:
    """What `gather_under` gives, if the product can read its operand so."""
    op, inputs, _, _ = nodes[product]
    assert isinstance(op, Product)
    can_gather = not op.is_of_rows and len(inputs) < 4 and (len(inputs) == 2 or op.cut or index not in inputs[1:])
    found = gather_under(nodes, index) if can_gather else None
    return found if found and nodes[nodes[found[0]].inputs[1]].dtype in (I32, I64) else None


def _as_they_are(shape: Shape) -> Axes:
    return tuple(Axis(dim) for dim in range(len(shape)))


def _axes_of_input(node: Node, axes: Axes, source: Node) -> Axes:
    op = node.op
    if isinstance(op, Reduce | Window):
        return _as_they_are(source.shape)
    if isinstance(op, Arrange):
        return tuple(axes[op.dims.index(dim)] if dim in op.dims else Axis(None) for dim in range(len(source.shape)))
    if isinstance(op, Slice):
        return (*axes[: op.dim], Axis(axes[op.dim].target, (op.part, *axes[op.dim].parts)), *axes[op.dim + 1 :])
    last = axes[len(axes) - len(source.shape) :]
    return tuple(Axis(None) if size == 1 else axis for size, axis in zip(source.shape, last, strict=True))


class _Flattening(Builder):
    def __init__(self, graph: Graph, operands: Mapping[str, Any], axes: tuple[int, ...] | None) -> None:
        super().__init__()
        self._graph, self._operands = graph, operands
        self.requirements = list(graph.requirements)
        self.axes, self.per_row = axes, frozenset[str]()
        self.rank = len(operands[ACCUMULATOR].shape) if ACCUMULATOR in operands else 0
        self._done: dict[tuple[int, Axes], int] = {}
        self._placements: dict[int, Placement] = {}
        self._reductions: dict[int, int] = {}
        """For a reduction, and for a cast of one, the reduction."""

    def _refuse(self, message: str, index: int) -> EpilogueError:
        return EpilogueError(located(message, self._graph.lines[index] or self._graph.definition))

    def _require(self, left: Expression, right: Expression, message: str, index: int) -> None:
        if left != right:
            self.requirements.append(Requirement(left, right, message, self._graph.lines[index]))

    def survey(self, has_totals: bool) -> None:
        """Follows the accumulator and the reductions through the graph. A row kernel `has_totals` to go on with."""
        used = {source for node in self._graph.nodes for source in node.inputs}
        for index, node in enumerate(self._graph.nodes):
            if isinstance(node.op, Cat) or (isinstance(node.op, Window) and index in used):
                message = _MOVED if self.rank else _COMPUTED.format("Joining or changing a part in place")
                raise self._refuse(message, index)
            if isinstance(node.op, Quantize) and index in used:
                message = "A quantised value can be returned, but not used further in its kernel. Use `@ops.jit`."
                raise self._refuse(message, index)
            if has_totals and isinstance(node.op, Reduce) and index in used:
                continue
            reduced = [self._reductions[source] for source in node.inputs if source in self._reductions]
            if reduced and not isinstance(node.op, Cast | Expand):
                raise self._refuse(
                    "A reduction is only complete when the kernel ends, so its result can be returned but not used"
                    ' further. Use `@ops.jit`, or return it as in `{"D": y, "total": y.sum(-1)}` and go on outside.',
                    index,
                )
            if reduced or isinstance(node.op, Reduce):
                self._reductions[index] = reduced[0] if reduced else index
            elif isinstance(node.op, Product):
                self.rank, self.axes = len(node.shape), node.op.axes
                self._placements[index] = Placement(node.op.axes or tuple(range(self.rank)), frozenset())
            elif inputs := [self._placements[source] for source in node.inputs if source in self._placements]:
                if isinstance(placement := placed(node, inputs, self.rank), str):
                    raise self._refuse(placement, index)
                self._placements[index] = placement

    def pushed(self, root: int, axes: Axes) -> int:
        """The node for one element of a value whose axes lie so."""
        nodes, done, stack = self._graph.nodes, self._done, [(root, axes)]
        while stack:
            index, own = stack[-1]
            node = nodes[index]
            sources = (
                ()
                if isinstance(node.op, Product | Shift | Reshape | Cycle)
                else node.inputs[isinstance(node.op, Take) :]
            )
            keys = [(source, _axes_of_input(node, own, nodes[source])) for source in sources]
            if waiting := [key for key in keys if key not in done]:
                stack += reversed(waiting)
            elif (key := stack.pop()) not in done:
                done[key] = self._element(index, own, [done[each] for each in keys])
            if len(done) > len(nodes) + MAX_COPIED_NODES:
                raise self._refuse(
                    f"The function's slices and transposes repeat over {MAX_COPIED_NODES} operations, which is the"
                    " limit. Apply them earlier, or cut the function in parts.",
                    root,
                )
        return done[root, axes]

    def _element(self, index: int, axes: Axes, inputs: list[int]) -> int:
        op, _, shape, dtype = node = self._graph.nodes[index]
        if isinstance(op, Take):
            return self._fetch(index, op, axes, inputs)
        if isinstance(op, Reduce):  # It is rounded as it would be if it were stored.
            total = self.add(Total(op.reduction), inputs, (), dtype if dtype.kind == "float" else I64)
            return self.add(Cast(is_explicit=False) if dtype.kind == "float" else Convert(), [total], (), dtype)
        if isinstance(op, Product):
            parts = tuple(part for axis in axes for part in axis.parts)
            op = Load(ACCUMULATOR, tuple(Axis(dim, parts if dim == self.rank - 1 else ()) for dim in range(self.rank)))
        elif isinstance(op, Input | Arange):
            op = Load(op.name if isinstance(op, Input) else op, axes)
            self._refuse_enlarging(op)
        elif isinstance(op, Cycle):
            stored, dtype = self._stored(node.inputs[0], _COMPUTED.format("A table for each head"), index)
            op = Load(Cycled(stored, op.period, shape), axes)
        elif isinstance(op, Reshape):
            stored, dtype = self._stored(node.inputs[0], _COMPUTED.format("A reshape"), index)
            self._refuse_enlarging(op := Load(Reshaped(stored, shape), axes))
        elif isinstance(op, (*_VIEWS, Window)) or self._changes_nothing(node, inputs):
            return inputs[0]
        elif op is OPERATIONS["div"] and isinstance(divisor := self.nodes[inputs[1]].op, Constant):
            value = divisor.value
            if not divisor.is_passed and abs(math.frexp(value)[0]) == 0.5 and 2**-100 < abs(value) < 2**100:
                # Exact for a power of two, and ten times cheaper.
                op, inputs = OPERATIONS["mul"], [inputs[0], self.add(Constant(repr(1 / value)), (), (), dtype)]
        return self.add(op, inputs, (), dtype)

    def _stored(self, index: int, refusal: str, user: int) -> tuple[Stored, DType]:
        """With its type in memory."""
        shape = self._graph.nodes[index].shape
        node = self.nodes[self.pushed(index, _as_they_are(shape))]
        while isinstance(node.op, Cast) and self.nodes[node.inputs[0]].dtype is node.dtype:
            node = self.nodes[node.inputs[0]]
        is_counting = isinstance(node.op, Load) and isinstance(node.op.origin, Arange)
        if not isinstance(node.op, Load) or (is_counting and not isinstance(self._graph.nodes[user].op, Reshape)):
            raise self._refuse(refusal, user)
        return Stored(node.op, shape), node.dtype

    def _fetch(self, index: int, op: Take, axes: Axes, positions: list[int]) -> int:
        def whole(name: str, *args: int) -> int:
            return self.add(OPERATIONS[name], args, (), I64 if name in ("add", "mul", "where") else BOOL)

        value, dtype = self._stored(self._graph.nodes[index].inputs[0], _COMPUTED.format("An index"), index)
        kept = {dim: axes[axis] for dim, axis in enumerate(op.axes) if axis is not None}
        self._refuse_enlarging(load := Load(ElementOffsets(value, tuple(kept)), tuple(kept.values())))
        zero, outside = (self.add(Constant(text), (), (), I64) for text in ("0", "-1"))
        offset, is_inside = self.add(load, (), (), I64), self.add(Constant("True"), (), (), BOOL)
        for dim, position in zip((dim for dim in range(len(op.axes)) if dim not in kept), positions, strict=True):
            extent, pitch = (self.add(each, (), (), I64) for each in (Scalar(value.shape[dim]), Pitch(value, dim)))
            is_position = whole("logical_and", whole("ge", position, zero), whole("lt", position, extent))
            is_inside, offset = (
                whole("logical_and", is_inside, is_position),
                whole("add", offset, whole("mul", position, pitch)),
            )
        fetched = self.add(Fetch(value), [whole("where", is_inside, offset, outside)], (), dtype)
        if op.is_gather and dtype.kind == "float":
            return self.add(
                OPERATIONS["where"], [is_inside, fetched, self.add(Constant("0.0"), (), (), dtype)], (), dtype
            )
        return fetched

    def _changes_nothing(self, node: Node, inputs: Sequence[int]) -> bool:
        if node.op not in (Convert(), Cast(is_explicit=False)):
            return False
        op, _, _, dtype = self.nodes[inputs[0]]
        if node.op == Convert():
            return dtype.kind == node.dtype.kind == "float" or holds(node.dtype, dtype)
        is_rounded = isinstance(op, Cast | Fetch) or (isinstance(op, Load) and op.source != ACCUMULATOR)
        return is_rounded and holds(node.dtype, dtype)

    def _refuse_enlarging(self, load: Load) -> None:
        if any(axis.target == _ADDED for axis in load.axes):
            name = load.origin
            what = f"{name} has shape {self._operands[name].shape}, and is" if isinstance(name, str) else "An index is"
            raise OperandError(
                f"{what} used so that it adds an axis to the accumulator's {self.rank}. An operand may broadcast"
                " against the accumulator but never enlarge it; give A or B the batch axes instead."
            )

    def factors(self, index: int) -> Factors:
        op, inputs, shape, _ = self._graph.nodes[index]
        assert isinstance(op, Product)
        order = [(op.axes or range(len(shape))).index(dim) for dim in range(len(shape))]
        operands = [self._parts(source, index) for source in inputs]
        ops = (self._graph.nodes[source].op for source in inputs)
        return Factors(
            tuple(load for parts in operands for load in parts.values()),
            tuple(tuple(parts)[1:] for parts in operands),
            tuple(each.format if isinstance(each, Dequantize) else None for each in ops),
            op,
            tuple(shape[dim] for dim in order),
            self._graph.lines[index],
        )

    def _parts(self, index: int, product: int) -> dict[str, tuple[Load, int]]:
        nodes, op = self._graph.nodes, self._graph.nodes[index].op
        if isinstance(op, Dequantize):
            parts = zip(("", *op.format.parts), nodes[index].inputs, strict=True)
            return {name: self._factor(each, product) for name, each in parts}
        if (found := gathered_factor(nodes, index, product)) is None:
            return {"": self._factor(index, product)}
        (matrix, _), rows = (self._factor(each, product) for each in nodes[found[0]].inputs)
        if not found[1]:
            return {"": (matrix, 2), ROWS: rows}
        axes = (axis if axis.target is None else axis._replace(target=1 - axis.target) for axis in matrix.axes)
        return {"": (Load(matrix.source, tuple(axes)), 2), COLUMNS: rows}

    def _factor(self, index: int, product: int) -> tuple[Load, int]:
        (load, shape), _ = self._stored(index, _COMPUTED.format("A product"), product)
        stored: list[Expression] = [1] * len(shape)
        for dim, (target, parts) in enumerate(load.axes):
            if target is not None:
                stored[target] = (
                    load.source.shape[dim] if isinstance(load.source, Reshaped) else Dim(str(load.source), dim)
                )
                for part in parts:
                    rule = ("minimum", part.length) if isinstance(part, Span) else ("floor_divide", 2)
                    stored[target] = Arithmetic(rule[0], stored[target], rule[1])
        message = "A product's operand is expanded from {right} to {left}. Expand it before the call."
        for size, extent in zip(shape, stored, strict=True):
            self._require(size, extent, message, product)
        return load, len(shape)

    def _is_cast(self, index: int) -> bool:
        nodes = self._graph.nodes
        while isinstance(nodes[index].op, (*_VIEWS, Window)):
            (index,) = nodes[index].inputs
        return nodes[index].op == Cast()

    def lone_output(self, name: str, index: int) -> Output:
        """Of a kernel without a product."""
        if index in self._reductions:
            message = "An elementwise kernel cannot reduce. Use `@ops.jit`, or cut the function before this line."
            raise self._refuse(message, self._reductions[index])
        op, inputs, shape, dtype = self._graph.nodes[index]
        if isinstance(op, Quantize):
            return self._quantized(self.lone_output(name, inputs[0]), index)
        node = self.pushed(index, _as_they_are(shape))
        return Output(name, node, tuple(range(len(shape))), shape, dtype, self._is_cast(index))

    def _quantized(self, output: Output, index: int) -> Output:
        op, _, _, dtype = self._graph.nodes[index]
        assert isinstance(op, Quantize)
        if self.axes or output.window or output.dims != tuple(range(len(output.extents))):
            raise self._refuse(_QUANTIZED, index)
        return replace(output, dtype=dtype, is_cast=True, quantized=op.part)

    def row_output(self, name: str, index: int) -> Output:
        """Of a row kernel, with one value for each row."""
        _, _, shape, dtype = self._graph.nodes[index]
        dims = (*range(self.rank - 1), None)[: len(shape)]
        node, rows = self.pushed(index, tuple(map(Axis, dims))), self._operands[ACCUMULATOR].shape
        return Output(name, node, dims, rows, dtype, self._is_cast(index), reduction="first")

    def output(self, name: str, index: int) -> tuple[Output, frozenset[Part] | None]:
        """With the halves of the accumulator that it reads, or None if it does not read that."""
        nodes = self._graph.nodes
        op, inputs, _, dtype = nodes[index]
        if isinstance(op, Quantize):
            output, parts = self.output(name, inputs[0])
            return self._quantized(output, index), parts
        if isinstance(op, Window):
            node, extents = self.pushed(index, ()), nodes[inputs[0]].shape
            return Output(name, node, op.dims, extents, dtype, self._is_cast(index), window=op), frozenset()
        if name in self.per_row and index not in self._reductions:
            return self.row_output(name, index), None
        value = nodes[self._reductions[index]].inputs[0] if index in self._reductions else index
        shape, placement = nodes[value].shape, self._placements.get(value)
        if placement is None and len(shape) != self.rank:
            raise self._refuse(
                f"The output {name!r} has {len(shape)} axes and does not depend on the accumulator, which has"
                f" {self.rank}. Compute it outside the epilogue.",
                index,
            )
        dims = placement.dims if placement else self.axes or tuple(range(self.rank))
        node = self.pushed(value, tuple(Axis(_ADDED if dim is None else dim) for dim in dims))
        for size, dim in zip(shape, dims, strict=True):
            if dim is None:
                self._require(size, 1, "An output repeats the accumulator {left} times. Expand it outside.", value)
        extents = tuple(shape[dims.index(dim)] if dim in dims else 1 for dim in range(self.rank))
        output = Output(name, node, dims, extents, nodes[index].dtype, self._is_cast(index))
        return self._reduced(output, index) if index in self._reductions else output, placement and placement.parts

    def _reduced(self, output: Output, index: int) -> Output:
        nodes, at, rank = self._graph.nodes, self._reductions[index], self.rank
        op, roundings = nodes[at].op, set()
        assert isinstance(op, Reduce)
        while index != at:
            node, source = nodes[index], nodes[nodes[index].inputs[0]]
            if node.dtype is not source.dtype or (isinstance(node.op, Cast) and node.dtype.bytes < 4):
                roundings.add(node.dtype)
            if len(roundings) > 1 or len(node.shape) != len(source.shape):
                raise self._refuse("A reduction can be converted once, and not expanded. Do the rest outside.", index)
            for wide, own in zip(node.shape, source.shape, strict=True):
                self._require(
                    wide, own, "This repeats a reduction of extent {right} to {left}. Do that outside.", index
                )
            (index,) = node.inputs
        if not can_reduce(output.dims, op.over, rank):
            rule = (
                "rows, columns or both, and over either all batch axes or none"
                if self.axes is None
                else "the width, the channels or both, and over either both images and height or neither"
            )
            raise self._refuse(
                f"The output {output.name!r} reduces over axes {tuple(sorted(op.over))}. A fused reduction runs over"
                f" {rule}. Keep the other axes, and reduce them outside.",
                at,
            )
        kept = (None if i in op.over else dim for i, dim in enumerate(output.dims) if op.keepdim or i not in op.over)
        return replace(output, dims=tuple(kept), reduction=op.reduction)


def _product_in(graph: Graph, refusal: str | None) -> int | None:
    found = [index for index, node in enumerate(graph.nodes) if isinstance(node.op, Product) and node.inputs]
    if found and refusal:
        raise EpilogueError(located(refusal, graph.lines[found[0]]))
    if len(found) > 1:
        raise EpilogueError(located("A kernel has only one product, and this is a second.", graph.lines[found[1]]))
    return found[0] if found else None


def flatten(
    graph: Graph,
    operands: Mapping[str, Any],
    returns_dict: bool,
    *,
    axes: tuple[int, ...] | None = None,
    product_refusal: str | None = None,
    per_row: frozenset[str] | None = None,
) -> Epilogue:
    """`operands` has the tensors' views, and any accumulator that the plan supplies, which is seen with these `axes`.

    With a `product_refusal`, the function may hold no product of its own. With `per_row` it is for a row kernel, and
    those results have one value for each row.
    """
    product, flattening = _product_in(graph, product_refusal), _Flattening(graph, operands, axes)
    flattening.per_row = per_row or frozenset()
    flattening.survey(has_totals=per_row is not None)
    factors = None if product is None else flattening.factors(product)
    parameters, pairing = ("accum" if flattening.rank else "", *graph.parameters), None
    if not flattening.rank:
        outputs = [flattening.lone_output(*result) for result in graph.results.items()]
        if len({len(output.dims) for output in outputs}) > 1:
            ranks = ", ".join(f"{output.name} has {len(output.dims)}" for output in outputs)
            message = f"One kernel's results have one shape, but of axes {ranks}. Cut the function."
            raise EpilogueError(located(message, graph.definition))
    else:
        found = [flattening.output(*result) for result in graph.results.items()]
        pairings = [name for name, pair in PARTS.items() if any(parts and parts & {*pair} for _, parts in found)]
        if len(pairings) > 1:
            message = "The epilogue pairs the accumulator both by halves and by adjacent columns. Use one of the two."
            raise EpilogueError(located(message, graph.definition))
        pairing = pairings[0] if pairings else None
        if pairing and any(o.reduction == "logsumexp" and parts == frozenset() for o, parts in found):
            message = "A gated epilogue can take the `logsumexp` only of a value that combines the two halves."
            raise EpilogueError(located(message, graph.definition))
        if pairing and any(o.quantized and parts == frozenset() for o, parts in found):
            raise EpilogueError(located(_QUANTIZED, graph.definition))
        # An output that does not read the accumulator has no width of its own, and takes the pairs'.
        outputs = [replace(o, is_paired=pairing is not None and parts != frozenset()) for o, parts in found]
    nodes, kept = compacted(flattening.nodes, outputs)
    rank, requirements = len(kept[0].extents), tuple(dict.fromkeys(flattening.requirements))
    return Epilogue(
        graph.name, parameters, rank, nodes, kept, returns_dict, pairing, requirements, flattening.axes, factors
    )
