"""Changes to a graph that keep its values, and prepare it for being cut into kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from cutlass_ops.arguments.dtypes import BF16, F16, F32, DType
from cutlass_ops.arguments.expressions import Arithmetic, Expression, Shape, evaluate
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.diagnostics import Line
from cutlass_ops.epilogues.flattening import can_reduce
from cutlass_ops.epilogues.graph import (
    Arange,
    Arrange,
    Builder,
    Cast,
    Cat,
    Convert,
    Expand,
    Graph,
    Input,
    Node,
    Op,
    Reduce,
    Reshape,
    WithDerivative,
    pruned,
)
from cutlass_ops.epilogues.recording import with_size

Made = TypeVar("Made")

_MAX_KNOWN = 64


class Extents:
    """Answers a pass's questions about the sizes of the call at hand, and notes them."""

    def __init__(self, operands: Mapping[str, Any]) -> None:
        self.operands = operands
        self.answers: dict[Expression, Any] = {}

    def value(self, size: Expression) -> Any:
        return size if isinstance(size, int) else self.answers.setdefault(size, evaluate(size, self.operands))

    def equal(self, a: Expression, b: Expression) -> bool:
        return a == b or self.value(Arithmetic("eq", a, b))

    def same(self, a: Shape, b: Shape) -> bool:
        return len(a) == len(b) and all(map(self.equal, a, b))


class BySizes(Generic[Made]):
    """Keeps what a pass makes of a graph, for all calls whose sizes give the same answers to its questions."""

    def __init__(self, make: Callable[[Extents], Made]) -> None:
        self._make = make
        self._known: list[tuple[dict[Expression, Any], Made]] = []

    def get(self, operands: Mapping[str, Any]) -> Made:
        return self.with_answers(operands)[1]

    def with_answers(self, operands: Mapping[str, Any]) -> tuple[dict[Expression, Any], Made]:
        plain = {name: each.example() for name, each in operands.items() if isinstance(each, View)}
        for answers, made in self._known:
            if all(evaluate(question, plain) == answer for question, answer in answers.items()):
                return answers, made
        extents = Extents(plain)
        self._known = [*self._known[1 - _MAX_KNOWN :], entry := (extents.answers, self._make(extents))]
        return entry


def cut_out(graph: Graph, results: Mapping[str, int], inputs: Mapping[int, str]) -> Graph:
    """The part that computes these results, given these nodes as operands. It has no requirements."""
    nodes = [
        node._replace(op=Input(inputs[i]), inputs=()) if i in inputs else node for i, node in enumerate(graph.nodes)
    ]
    kept, number = pruned(nodes, results.values(), keeps_order=True)
    return replace(
        graph,
        parameters=tuple(node.op.name for node in kept if isinstance(node.op, Input)),
        nodes=kept,
        lines=tuple(graph.lines[index] for index in number),
        results={name: number[index] for name, index in results.items()},
        requirements=(),
    )


def unmarked(nodes: Sequence[Node]) -> tuple[tuple[Node, ...], list[int]]:
    """The same nodes, none of which reads a `WithDerivative`; and for each, the one to use in its place."""
    stands_for: list[int] = []
    first: dict[Node, int] = {}
    changed = []
    for index, node in enumerate(nodes):
        changed.append(node := node._replace(inputs=tuple(stands_for[source] for source in node.inputs)))
        stands_for.append(node.inputs[0] if isinstance(node.op, WithDerivative) else first.setdefault(node, index))
    return tuple(changed), stands_for


class Rewrite(Builder):
    """A copy of a graph. The `rule` of `finish` gets each node, and returns the new node that stands for it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self._lines: list[Line | None] = []
        self.copies: dict[int, int] = {}

    def copy(self, index: int) -> int:
        op, inputs, shape, dtype = self._graph.nodes[index]
        return self.add(op, [self.copies[source] for source in inputs], shape, dtype)

    def finish(self, rule: Callable[[int], int], first: Iterable[int] = ()) -> Graph:
        for index in dict.fromkeys((*first, *range(len(self._graph.nodes)))):
            self.copies[index] = rule(index)
            self._lines += [self._graph.lines[index]] * (len(self.nodes) - len(self._lines))
        whole = replace(self._graph, nodes=tuple(self.nodes), lines=tuple(self._lines))
        used = cut_out(whole, {name: self.copies[index] for name, index in whole.results.items()}, {})
        return replace(used, requirements=whole.requirements)


def _in_passes(builder: Builder, value: int, op: Reduce, dtype: DType) -> int:
    """One pass for the rows and columns, and one for each batch axis, which takes the place of the rows."""

    def then(op: Op, shape: Shape, result: DType | None = None) -> None:
        nonlocal value
        value = builder.add(op, [value], shape, result or builder.nodes[value].dtype)

    def arrange(dims: Sequence[int | None]) -> None:
        then(Arrange(tuple(dims)), tuple(1 if dim is None else builder.nodes[value].shape[dim] for dim in dims))

    rank = len(builder.nodes[value].shape)
    if rank == 0:
        return builder.add(Convert(), [value], (), dtype)
    added = int(rank == 1)
    arrange([None] * added + [*range(rank)])
    rank, over = rank + added, {axis + added for axis in op.over}
    passes = [each for each in (over & {rank - 2, rank - 1}, *({axis} for axis in over if axis < rank - 2)) if each]
    partial = F32 if dtype.kind == "float" and dtype.bytes < 4 else dtype
    for axes in passes:
        row = min(*axes, rank - 2)
        swap = [rank - 2 if dim == row else row if dim == rank - 2 else dim for dim in range(rank)]
        arrange(swap)
        reduced = frozenset(swap[axis] for axis in axes)
        shape = tuple(1 if dim in reduced else size for dim, size in enumerate(builder.nodes[value].shape))
        then(Reduce(op.reduction, reduced, True), shape, dtype if axes is passes[-1] else partial)
        arrange(swap)
    arrange([dim for dim in range(added, rank) if op.keepdim or dim not in over])
    return value


def use_counts(graph: Graph) -> Counter[int]:
    return Counter([*graph.results.values(), *(source for node in graph.nodes for source in node.inputs)])


def _reduced(builder: Builder, value: int, op: Reduce, shape: Shape, dtype: DType) -> int:
    source, rank = builder.nodes[value], len(builder.nodes[value].shape)
    if rank < 2 or not can_reduce(range(rank), op.over, rank):
        return _in_passes(builder, value, op, dtype)
    if not isinstance(source.op, Cat) or source.op.dim in op.over:
        return builder.add(op, [value], shape, dtype)
    # The kernels that make the parts can also reduce them.
    joined, dim = source.op.dim, source.op.dim - sum(axis < source.op.dim for axis in op.over if not op.keepdim)
    shapes = (with_size(shape, dim, builder.nodes[part].shape[joined]) for part in source.inputs)
    parts = [builder.add(op, [part], own, dtype) for part, own in zip(source.inputs, shapes, strict=True)]
    return builder.add(Cat(dim, source.op.parts), parts, shape, dtype)


def with_simple_reductions(graph: Graph) -> Graph:
    """Each reduction then runs over axes that one kernel can reduce, and has the type that it is returned in."""
    rewrite, uses, results = Rewrite(graph), use_counts(graph), set(graph.results.values())

    def rule(index: int) -> int:
        op, inputs, shape, dtype = graph.nodes[index]
        source = graph.nodes[inputs[0]] if inputs else None
        if source and isinstance(op, Cast | Convert) and isinstance(source.op, Reduce):
            if source.dtype is dtype:
                return rewrite.copies[inputs[0]]  # Storing it rounds it.
            if index in results and uses[inputs[0]] == 1 and source.dtype is F32 and dtype in (F16, BF16):
                return _reduced(rewrite, rewrite.copies[source.inputs[0]], source.op, shape, dtype)
        if isinstance(op, Reduce):
            return _reduced(rewrite, rewrite.copies[inputs[0]], op, shape, dtype)
        return rewrite.copy(index)

    return rewrite.finish(rule)


def with_early_reshapes(graph: Graph, copies: bool) -> Graph:
    """Before any widening, so that the narrower value is stored. With `copies`, each reshapes a packed copy."""
    rewrite = Rewrite(graph)

    def reshaped(value: int, shape: Shape) -> int:
        op, inputs, before, dtype = rewrite.nodes[value]
        if isinstance(op, Cast | Convert) and rewrite.nodes[inputs[0]].dtype.bytes < dtype.bytes:
            return rewrite.add(op, [reshaped(inputs[0], shape)], shape, dtype)
        if isinstance(op, Reshape):
            (value,) = inputs
        elif copies and not isinstance(op, Arange):
            value = rewrite.add(Expand(), [value], before, dtype)
        return rewrite.add(Reshape(), [value], shape, dtype)

    def rule(index: int) -> int:
        op, inputs, shape, _ = graph.nodes[index]
        return reshaped(rewrite.copies[inputs[0]], shape) if isinstance(op, Reshape) else rewrite.copy(index)

    return rewrite.finish(rule)
