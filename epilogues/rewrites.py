"""Changes to a graph that keep its values, and prepare it for being cut into kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from cutlass_ops.arguments.dtypes import F32, DType
from cutlass_ops.arguments.expressions import Arithmetic, Expression, Shape, evaluate
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.diagnostics import Line
from cutlass_ops.epilogues.flattening import can_reduce
from cutlass_ops.epilogues.graph import (
    Arrange,
    Builder,
    Cast,
    Convert,
    Graph,
    Half,
    Input,
    Node,
    Op,
    Product,
    Reduce,
    WithDerivative,
    pruned,
    reachable,
)

AreEqual = Callable[[Expression, Expression], bool]
"""Whether two sizes are equal in the call at hand."""

Made = TypeVar("Made")


class BySizes(Generic[Made]):
    """Keeps what a pass makes of a graph, for all calls whose sizes give the same answers to its questions."""

    def __init__(self, make: Callable[[AreEqual], Made]) -> None:
        self._make = make
        self._known: list[tuple[dict[tuple[Expression, Expression], bool], Made]] = []

    def get(self, views: Mapping[str, View]) -> Made:
        plain = {name: view.example() for name, view in views.items()}
        for answers, made in self._known:
            if all((evaluate(a, plain) == evaluate(b, plain)) == answer for (a, b), answer in answers.items()):
                return made
        asked: dict[tuple[Expression, Expression], bool] = {}
        made = self._make(lambda a, b: asked.setdefault((a, b), evaluate(a, plain) == evaluate(b, plain)))
        self._known = [*self._known, (asked, made)]
        return made


def cut_out(graph: Graph, results: Mapping[str, int], inputs: Mapping[int, str]) -> Graph:
    """The part that computes these results, given these nodes as operands. It has no requirements."""
    nodes = [
        node._replace(op=Input(inputs[i]), inputs=()) if i in inputs else node for i, node in enumerate(graph.nodes)
    ]
    kept, number = pruned(nodes, results.values())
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


class _Rewrite(Builder):
    """A copy of a graph. The `rule` of `finish` gets each node, and returns the new node that stands for it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self._lines: list[Line | None] = []
        self.copies: dict[int, int] = {}

    def copy(self, index: int) -> int:
        op, inputs, shape, dtype = self._graph.nodes[index]
        return self.add(op, [self.copies[source] for source in inputs], shape, dtype)

    def finish(self, rule: Callable[[int], int], order: Sequence[int]) -> Graph:
        for index in order:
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


def with_simple_reductions(graph: Graph) -> Graph:
    """Each reduction then runs over axes that one kernel can reduce."""
    rewrite = _Rewrite(graph)

    def rule(index: int) -> int:
        op, inputs, _, dtype = graph.nodes[index]
        source = graph.nodes[inputs[0]] if inputs else None
        if source and isinstance(op, Cast) and isinstance(source.op, Reduce) and source.dtype is dtype:
            return rewrite.copies[inputs[0]]  # Storing it rounds it.
        if source and isinstance(op, Reduce):
            rank = len(source.shape)
            if rank < 2 or not can_reduce(range(rank), op.over, rank):
                return _in_passes(rewrite, rewrite.copies[inputs[0]], op, dtype)
        return rewrite.copy(index)

    return rewrite.finish(rule, range(len(graph.nodes)))


def _gated_pairs(nodes: Sequence[Node], are_equal: AreEqual) -> list[tuple[int, int]]:
    """Products of one matrix with two like weights, whose results meet element by element."""
    is_weight: list[bool] = []
    """Whether it comes from no product, so that both weights can be ready before either product."""
    products: list[frozenset[int]] = []
    """Those that reach each node without passing through a product or a reduction."""
    pairs: list[tuple[int, int]] = []

    def are_alike(first: Node, second: Node) -> bool:
        (a, b), (other_a, other_b) = first.inputs, second.inputs
        if a != other_a or first.dtype is not second.dtype or not (is_weight[b] and is_weight[other_b]):
            return False
        one, other = nodes[b], nodes[other_b]
        is_like = one.dtype is other.dtype and len(one.shape) == len(other.shape)
        return is_like and all(map(are_equal, one.shape, other.shape))

    for index, (op, inputs, _, _) in enumerate(nodes):
        is_weight.append(not isinstance(op, Product) and all(is_weight[source] for source in inputs))
        below = [products[source] for source in inputs if not isinstance(op, Product | Reduce)]
        products.append(frozenset([index]) if op == Product() else frozenset().union(*below))
        for left, right in itertools.combinations(below, 2):
            for first, second in itertools.product(sorted(left - right), sorted(right - left)):
                is_free = not any(first in pair or second in pair for pair in pairs)
                if is_free and are_alike(nodes[first], nodes[second]):
                    pairs.append((first, second))
    return pairs


def with_gated_products(graph: Graph, are_equal: AreEqual) -> Graph:
    """`f(x @ a) * (x @ b)` becomes one product that is twice as wide, whose halves its epilogue pairs."""
    nodes, rewrite = graph.nodes, _Rewrite(graph)
    pair_of = {index: pair for pair in _gated_pairs(nodes, are_equal) for index in pair}

    def rule(index: int) -> int:
        if index not in pair_of:
            return rewrite.copy(index)
        first, second = (nodes[each] for each in pair_of[index])
        inputs = [rewrite.copies[source] for source in (*first.inputs, second.inputs[1])]
        wide = rewrite.add(first.op, inputs, (*first.shape[:-1], Arithmetic("mul", first.shape[-1], 2)), first.dtype)
        half = Half(len(first.shape) - 1, "first" if index == pair_of[index][0] else "second")
        return rewrite.add(half, [wide], nodes[index].shape, first.dtype)

    weights = reachable(nodes, (nodes[index].inputs[1] for index in pair_of))
    return rewrite.finish(rule, [*dict.fromkeys((*weights, *range(len(nodes))))])
