"""Derives a backward pass from a graph, and chooses what the forward pass saves for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import FP8
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues import shaping, spellings, tensors
from cutlass_ops.epilogues.applying import apply, converted
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.graph import (
    Arrange,
    Cast,
    Convert,
    Expand,
    Graph,
    Half,
    Input,
    Node,
    Product,
    Reduce,
    WithDerivative,
)
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.epilogues.recording import Recording
from cutlass_ops.epilogues.rewrites import AreEqual, cut_out, unmarked
from cutlass_ops.epilogues.values import Traced


class Passes(NamedTuple):
    forward: Graph
    """With a further result for each value that is saved."""
    backward: Graph
    """From the function's operands, the saved values and `gradient_of` each result, to `gradient_of` each operand."""
    differentiable: tuple[str, ...]
    """The results that have a gradient."""


def gradient_of(name: str) -> str:
    return f"{name}.grad"


def _differentiated_inputs(node: Node) -> tuple[int, ...]:
    return node.inputs[1:] if isinstance(node.op, WithDerivative) else node.inputs


class _Backward:
    """Adds the gradients' nodes after a graph's own."""

    def __init__(self, graph: Graph, are_equal: AreEqual) -> None:
        self._graph, self._are_equal = graph, are_equal
        self.recording = Recording({}, spellings)
        self.recording.start_from(graph)
        self.gradients: dict[int, Traced] = {}
        self.pinned: set[int] = set()
        """Values that have to be saved, since computing them again need not give the same bits."""

    def _value(self, index: int) -> Traced:
        return Traced.of(self.recording, index)

    def accumulate(self, index: int, gradient: Traced) -> None:
        """Sums it over the axes along which the value was broadcast."""
        _, _, shape, dtype = self._graph.nodes[index]
        added = len(gradient.sizes) - len(shape)
        over = [
            dim
            for dim, size in enumerate(gradient.sizes)
            if (dim < added or self._are_equal(shape[dim - added], 1)) and not self._are_equal(size, 1)
        ]
        if over:  # A bias's is returned as the reduction leaves it, which saves a kernel that only drops axes.
            gradient = tensors.reduce("sum", gradient, over, keepdim=over != [*range(added)])
        added = len(gradient.sizes) - len(shape)
        gradient = gradient.viewed(Arrange(tuple(range(added, len(gradient.sizes)))), gradient.sizes[added:])
        gradient = converted(self.recording, gradient, dtype)
        self.gradients[index] = apply("add", self.gradients[index], gradient) if index in self.gradients else gradient

    def propagate(self, index: int, active: Collection[int]) -> None:
        node, count, line = self._graph.nodes[index], len(self.recording.nodes), self._graph.lines[index]
        if reason := self._objection(node):
            raise EpilogueError(located(reason, line or self._graph.definition))
        inputs = _differentiated_inputs(node)
        gradients = self._of_inputs(index, self.gradients[index], *map(self._value, inputs))
        for source, gradient in zip(inputs, gradients, strict=True):
            if source in active and gradient is not None:
                self.accumulate(source, gradient)
        self.recording.lines[count:] = [line] * (len(self.recording.nodes) - count)

    def _objection(self, node: Node) -> str | None:
        op, types = node.op, {node.dtype, *(self._graph.nodes[source].dtype for source in node.inputs)}
        if isinstance(op, Half):
            return "A split has no derivative here. Split the tensor before the call; two weights are as fast as one."
        if isinstance(op, Operation) and op.derivative is None:
            return f"`{op.name}` has no derivative. Write it with the built-in operations, or `detach` its argument."
        if isinstance(op, Product) and op.window:
            return "A convolution has no derivative here. Use `ops.Conv2d`'s gradients in a `torch.autograd.Function`."
        if types & {*FP8} or (isinstance(op, Product) and len(types) > 1):
            return "There are no gradients through 8-bit types. Use a 16-bit float, or `detach` the value."
        return None

    def _of_inputs(self, index: int, gradient: Traced, *inputs: Traced) -> Sequence[Traced | None]:
        op = self._graph.nodes[index].op
        if isinstance(op, Operation | WithDerivative):
            assert op.derivative is not None
            return op.derivative(gradient, self._value(index), *inputs)
        if isinstance(op, Product):
            a, b = inputs
            return self._product(gradient, b.mT, len(a.sizes)), self._product(a.mT, gradient, len(b.sizes))
        if isinstance(op, Arrange):
            back = op.inverse(len(inputs[0].sizes))
            return [gradient.viewed(back, tuple(1 if dim is None else gradient.sizes[dim] for dim in back.dims))]
        if isinstance(op, Reduce):
            return [self._of_reduced(op, gradient, inputs[0])]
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


def _saved(nodes: Sequence[Node], count: int, roots: Collection[int], pinned: set[int], same: AreEqual) -> list[int]:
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
            is_as_large = len(before.shape) == len(after.shape) and all(map(same, before.shape, after.shape))
            if isinstance(after.op, Arrange | Half) or not is_as_large or after.dtype.bytes > before.dtype.bytes:
                break
            index = user
        return index

    return sorted({latest(index) for index in users if index < count and must_save(index)})


def differentiate(graph: Graph, wanted: Collection[str], are_equal: AreEqual) -> Passes:
    """For the gradients of the `wanted` operands. It holds for any sizes for which `are_equal` answers as it did."""
    active: set[int] = set()
    for index, node in enumerate(graph.nodes):
        is_wanted = isinstance(node.op, Input) and node.op.name in wanted
        if node.dtype.kind == "float" and (is_wanted or active.intersection(_differentiated_inputs(node))):
            active.add(index)
    backward = _Backward(graph, are_equal)
    recording, differentiable = backward.recording, {n: i for n, i in graph.results.items() if i in active}
    for name, index in differentiable.items():
        _, _, shape, dtype = graph.nodes[index]
        backward.accumulate(index, Traced.of(recording, recording.add(Input(gradient_of(name)), (), shape, dtype)))
    results = {}
    for index, node in reversed([*enumerate(graph.nodes)]):
        if index in backward.gradients and isinstance(node.op, Input):
            results[gradient_of(node.op.name)] = backward.gradients[index].node
        elif index in backward.gradients:
            backward.propagate(index, active)

    nodes, stands_for = unmarked(recording.nodes)
    joint = replace(graph, nodes=nodes, lines=tuple(recording.lines))
    results = {name: stands_for[index] for name, index in results.items()}
    pinned = {stands_for[index] for index in backward.pinned}
    own = {name: stands_for[index] for name, index in graph.results.items()}
    names = {index: name for name, index in own.items()}
    chosen = _saved(nodes, len(graph.nodes), results.values(), pinned, are_equal)
    saved = {index: names.get(index, f"saved[{number}]") for number, index in enumerate(chosen)}
    forward = cut_out(joint, own | {name: index for index, name in saved.items()}, {})
    return Passes(
        replace(forward, requirements=graph.requirements),
        cut_out(joint, results, saved),
        tuple(differentiable),
    )
