"""Derives a backward pass from a graph, and chooses what the forward pass saves for it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass_ops.arguments.dtypes import FP8, I64
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Expression, Shape
from cutlass_ops.arguments.views import COMPLEMENTS
from cutlass_ops.epilogues import shaping, spellings, tensors
from cutlass_ops.epilogues.applying import apply, converted
from cutlass_ops.epilogues.diagnostics import line_of, located
from cutlass_ops.epilogues.functions import counting
from cutlass_ops.epilogues.graph import (
    Arrange,
    Cast,
    Cat,
    Convert,
    Cut,
    Expand,
    Graph,
    Input,
    Node,
    Product,
    Quantize,
    Reduce,
    Reshape,
    Scalar,
    Slice,
    Span,
    Take,
    WithDerivative,
)
from cutlass_ops.epilogues.indexing import taken
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.epilogues.products import grouped
from cutlass_ops.epilogues.recording import RECORDING, Recording, minus, plus, with_size
from cutlass_ops.epilogues.rewrites import Extents, cut_out, unmarked
from cutlass_ops.epilogues.values import Traced


class Passes(NamedTuple):
    forward: Graph
    """With a further result for each value that is saved."""
    backward: Graph
    """From the function's operands, the saved values and `gradient_of` each result, to `gradient_of` each operand."""
    differentiable: tuple[str, ...]
    """The results that have a gradient."""
    wanted: tuple[str, ...]


def gradient_of(name: str) -> str:
    return f"{name}.grad"


def _differentiated_inputs(node: Node) -> tuple[int, ...]:
    return node.inputs[1:] if isinstance(node.op, WithDerivative) else node.inputs


class _Backward:
    """Adds the gradients' nodes after a graph's own."""

    def __init__(self, graph: Graph, extents: Extents) -> None:
        self._graph, self._extents = graph, extents
        self.recording = Recording(extents.operands, spellings)
        self.recording.start_from(graph)
        self.gradients: dict[int, Traced] = {}
        self.slices: dict[int, dict[Slice, Traced]] = {}
        """Each value's slices that have gradients, with those."""
        self.pinned: set[int] = set()
        """Values that have to be saved, since computing them again need not give the same bits."""

    def _value(self, index: int) -> Traced:
        return Traced.of(self.recording, index)

    def accumulate(self, index: int, gradient: Traced) -> None:
        """Sums it over the axes along which the value was broadcast."""
        _, _, shape, dtype = self._graph.nodes[index]
        added = len(gradient.sizes) - len(shape)
        equal, sizes = self._extents.equal, gradient.sizes
        over = [dim for dim in range(added, len(sizes)) if equal(shape[dim - added], 1) and not equal(sizes[dim], 1)]
        if over or not all(equal(size, 1) for size in sizes[:added]):
            gradient = tensors.reduce("sum", gradient, [*range(added), *over], keepdim=bool(over))
        added = len(gradient.sizes) - len(shape)
        gradient = gradient.viewed(Arrange(tuple(range(added, len(gradient.sizes)))), gradient.sizes[added:])
        gradient = converted(self.recording, gradient, dtype)
        self.gradients[index] = apply("add", self.gradients[index], gradient) if index in self.gradients else gradient

    def _spread(self, index: int, op: Slice, gradient: Traced) -> Traced:
        """A slice's gradient, with zeros for the rest of the value."""
        (_, _, shape, dtype), dim, part = self._graph.nodes[index], op.dim, op.part
        if isinstance(part, Span) and part.step > 1:
            distance: Any = apply(
                "sub",
                counting(self.recording, shape[dim]),
                self._value(self.recording.add(Scalar(part.start), (), (), I64)),
            )
            length = self._value(self.recording.add(Scalar(part.length), (), (), I64))
            is_taken = (distance % part.step == 0) & (distance >= 0) & (distance // part.step < length)
            along = shaping.arranged(is_taken, [0 if each == dim else None for each in range(len(shape))])
            return taken(gradient, dim, distance // part.step).where(along, 0.0)
        others: dict[Cut, Expression] = {}
        if isinstance(part, Span):
            spans = Span(0, part.start), Span(end := plus(part.start, part.length), minus(shape[dim], end))
            others |= {span: span.length for span in spans if not self._extents.equal(span.length, 0)}
        else:
            others[COMPLEMENTS[part]] = gradient.sizes[dim]
        zero = converted(self.recording, 0.0, dtype)
        zeros = [zero.viewed(Expand(), with_size(shape, dim, size)) for size in others.values()]
        return gradient.derived(Cat(dim, (part, *others)), shape, dtype, zeros) if zeros else gradient

    def _tiling(self, ops: Collection[Slice], shape: Shape) -> list[Slice]:
        """Some of these that together are the whole value, if there are any."""
        for op in ops:
            if not isinstance(op.part, Span) and (other := Slice(op.dim, COMPLEMENTS[op.part])) in ops:
                return [op, other]
        for dim in {op.dim for op in ops}:
            spans = [op.part for op in ops if op.dim == dim and isinstance(op.part, Span) and op.part.step == 1]
            chain = list[Slice]()
            end: Expression = 0
            while span := next((each for each in spans if self._extents.equal(each.start, end)), None):
                spans.remove(span)
                chain, end = [*chain, Slice(dim, span)], plus(span.start, span.length)
            if len(chain) > 1 and self._extents.equal(end, shape[dim]):
                return chain
        return []

    def join_slices(self, index: int) -> None:
        """Once all of a value's slices have their gradients."""
        slices, (_, _, shape, dtype) = self.slices.pop(index, {}), self._graph.nodes[index]
        while tiling := self._tiling(slices, shape):
            first, *others = map(slices.pop, tiling)
            self.accumulate(
                index, first.derived(Cat(tiling[0].dim, tuple(op.part for op in tiling)), shape, dtype, others)
            )
        for op, gradient in slices.items():
            self.accumulate(index, self._spread(index, op, gradient))

    def propagate(self, index: int, active: Collection[int]) -> None:
        node, count, line = self._graph.nodes[index], len(self.recording.nodes), self._graph.lines[index]
        if reason := self._objection(node):
            raise EpilogueError(located(reason, line or self._graph.definition))
        inputs = _differentiated_inputs(node)
        if isinstance(node.op, Slice):
            self.slices.setdefault(inputs[0], {})[node.op] = self.gradients[index]
            return
        token = RECORDING.set(self.recording)
        try:
            gradients = self._of_inputs(index, self.gradients[index], *map(self._value, inputs))
        except Exception as error:  # A user's own derivative runs here.
            raise EpilogueError(located(f"The derivative failed: {error}", line_of(error) or line)) from error
        finally:
            RECORDING.reset(token)
        for source, gradient in zip(inputs, gradients, strict=True):
            if source in active and gradient is not None:
                self.accumulate(source, gradient)
        self.recording.lines[count:] = [line] * (len(self.recording.nodes) - count)

    def _objection(self, node: Node) -> str | None:
        op, types = node.op, {node.dtype, *(self._graph.nodes[source].dtype for source in node.inputs)}
        if isinstance(op, Operation) and op.derivative is None:
            return f"`{op.name}` has no derivative. Give `define_operation` one, or `detach` its argument."
        if isinstance(op, Product) and op.window:
            return "A convolution has no derivative here. Use `ops.Conv2d`'s gradients in a `torch.autograd.Function`."
        if isinstance(op, Product) and op.cut:
            types = {node.dtype, *(self._graph.nodes[source].dtype for source in node.inputs[:2])}
        if types & {*FP8} or isinstance(op, Quantize) or (isinstance(op, Product) and len(types) > 1):
            return "There are no gradients through 8-bit types. Use a 16-bit float, or `detach` the value."
        return None

    def _of_inputs(self, index: int, gradient: Traced, *inputs: Traced) -> Sequence[Traced | None]:
        op = self._graph.nodes[index].op
        if isinstance(op, Operation | WithDerivative):
            assert op.derivative is not None
            return op.derivative(gradient, self._value(index), *inputs)
        if isinstance(op, Product) and op.cut:
            a, b, offsets = inputs
            by_groups = functools.partial(grouped, offsets=offsets, dtype=gradient.element)
            of_a = by_groups(gradient, b.mT) if op.cut == "m" else by_groups(b, gradient.mT).mT
            return of_a, by_groups(a.mT, gradient), None
        if isinstance(op, Product):
            a, b = inputs
            return self._product(gradient, b.mT, len(a.sizes)), self._product(a.mT, gradient, len(b.sizes))
        if isinstance(op, Arrange):
            back = op.inverse(len(inputs[0].sizes))
            return [gradient.viewed(back, tuple(1 if dim is None else gradient.sizes[dim] for dim in back.dims))]
        if isinstance(op, Reduce):
            return [self._of_reduced(op, gradient, inputs[0])]
        if isinstance(op, Cat):
            return [gradient.viewed(Slice(op.dim, part), x.sizes) for part, x in zip(op.parts, inputs, strict=True)]
        if isinstance(op, Reshape):
            return [gradient.viewed(op, inputs[0].sizes)]
        assert isinstance(op, Cast | Convert | Expand)
        return [gradient]

    def _product(self, a: Traced, b: Traced, rank: int) -> Traced:
        """A gradient of this rank. A matrix that served a whole batch gets one longer sum."""
        if rank == 2 < len(a.sizes) == len(b.sizes):
            return a.derived(Product(sums_batch=True), (a.sizes[-2], b.sizes[-1]), a.element, [b])
        batch = self.recording.broadcast(a.sizes[:-2], b.sizes[:-2])
        return a.derived(Product(), (*batch, a.sizes[-2], b.sizes[-1]), a.element, [b])

    def _of_reduced(self, op: Reduce, gradient: Traced, x: Traced) -> Traced:
        if not x.sizes:
            return gradient
        for dim in () if op.keepdim else sorted(op.over):
            gradient = shaping.unsqueeze(gradient, dim)
        if op.reduction == "sum":
            return shaping.expanded(gradient, x.sizes)
        self.pinned.add(x.node)
        held = x.derived(Cast(), x.sizes, x.element)  # A new node, so that the extremum is that of the saved values.
        is_chosen = apply("eq", held, tensors.reduce(op.reduction, held, sorted(op.over), True), rounds=False)
        count = tensors.reduce("sum", is_chosen, sorted(op.over), True)
        return apply("mul", apply("div", gradient, count), is_chosen)


def _saved(nodes: Sequence[Node], count: int, roots: Collection[int], pinned: set[int], extents: Extents) -> list[int]:
    """Among the first `count` nodes, which are the forward pass's. The backward pass computes the rest again.

    Products and reductions are saved, each as late as possible: a product with its bias added, for example.
    """
    is_costly: list[bool] = []
    for op, inputs, _, _ in nodes[:count]:
        is_costly.append(isinstance(op, Product | Reduce) or any(is_costly[source] for source in inputs))

    def must_save(index: int) -> bool:
        op = nodes[index].op  # A comparison or a norm has to see again the very value that it rounded.
        is_rounding = op == Cast(is_explicit=False) and is_costly[index]
        return isinstance(op, Product | Reduce) or is_rounding or (index in pinned and not isinstance(op, Input))

    users: dict[int, set[int]] = {index: {len(nodes)} for index in roots}
    for index in reversed(range(len(nodes))):
        if index in users and (index >= count or not must_save(index)):
            for source in nodes[index].inputs:
                users.setdefault(source, set()).add(index)

    def latest(index: int) -> int:
        while len(users[index]) == 1 and (user := min(users[index])) < count:
            before, after = nodes[index], nodes[user]
            is_moved = isinstance(after.op, Arrange | Slice | Cat | Reshape | Take)
            if is_moved or not extents.same(before.shape, after.shape) or after.dtype.bytes > before.dtype.bytes:
                break
            index = user
        return index

    return sorted({latest(index) for index in users if index < count and must_save(index)})


def differentiate(graph: Graph, wanted: Collection[str], extents: Extents) -> Passes:
    """For the gradients of the `wanted` operands. It holds for any sizes for which `extents` answers as it did."""
    active: set[int] = set()
    for index, node in enumerate(graph.nodes):
        is_wanted = isinstance(node.op, Input) and node.op.name in wanted
        if node.dtype.kind == "float" and (is_wanted or active.intersection(_differentiated_inputs(node))):
            active.add(index)
    backward = _Backward(graph, extents)
    recording, differentiable = backward.recording, {n: i for n, i in graph.results.items() if i in active}
    for name, index in differentiable.items():
        _, _, shape, dtype = graph.nodes[index]
        backward.accumulate(index, Traced.of(recording, recording.add(Input(gradient_of(name)), (), shape, dtype)))
    results = {}
    for index, node in reversed([*enumerate(graph.nodes)]):
        backward.join_slices(index)
        if index in backward.gradients and isinstance(node.op, Input):
            results[gradient_of(node.op.name)] = backward.gradients[index].node
        elif index in backward.gradients:
            backward.propagate(index, active)

    for guard in recording.guards:
        extents.value(guard)
    nodes, stands_for = unmarked(recording.nodes)
    joint = replace(graph, nodes=nodes, lines=tuple(recording.lines))
    results = {name: stands_for[index] for name, index in results.items()}
    pinned = {stands_for[index] for index in backward.pinned}
    own = {name: stands_for[index] for name, index in graph.results.items()}
    names = {index: name for name, index in own.items()}
    chosen = _saved(nodes, len(graph.nodes), results.values(), pinned, extents)
    saved = {index: names.get(index, f"saved[{number}]") for number, index in enumerate(chosen)}
    forward = cut_out(joint, own | {name: index for index, name in saved.items()}, {})
    return Passes(
        replace(forward, requirements=graph.requirements),
        cut_out(joint, results, saved),
        tuple(differentiable),
        tuple(wanted),
    )
