"""Changes to a graph that let one kernel do the work of two products, or spare one a copy of its operand."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cutlass_ops.arguments.expressions import Arithmetic
from cutlass_ops.epilogues.graph import (
    Arrange,
    Cat,
    Constant,
    Dequantize,
    Graph,
    Input,
    Node,
    Product,
    Quantize,
    Reduce,
    Reshape,
    Scalar,
    Slice,
    Take,
    reachable,
)
from cutlass_ops.epilogues.operations import OPERATIONS
from cutlass_ops.epilogues.rewrites import Extents, Rewrite, use_counts

_MUL, _ADD = OPERATIONS["mul"], OPERATIONS["add"]
_ENDS = (Product, Reduce, Reshape, Cat, Take, Quantize)
"""An epilogue goes no further than these."""


def _gated_pairs(nodes: Sequence[Node], extents: Extents) -> list[tuple[int, int]]:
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
        if isinstance(nodes[b].op, Dequantize) != isinstance(nodes[other_b].op, Dequantize):
            return False
        return nodes[b].dtype is nodes[other_b].dtype and extents.same(nodes[b].shape, nodes[other_b].shape)

    for index, (op, inputs, _, _) in enumerate(nodes):
        is_weight.append(not isinstance(op, Product) and all(is_weight[source] for source in inputs))
        below = [products[source] for source in inputs if not isinstance(op, _ENDS)]
        products.append(frozenset([index]) if op == Product() else frozenset().union(*below))
        for left, right in itertools.combinations(below, 2):
            for first, second in itertools.product(sorted(left - right), sorted(right - left)):
                is_free = not any(first in pair or second in pair for pair in pairs)
                if is_free and are_alike(nodes[first], nodes[second]):
                    pairs.append((first, second))
    return pairs


def with_gated_products(graph: Graph, extents: Extents) -> Graph:
    """`f(x @ a) * (x @ b)` becomes one product that is twice as wide, whose halves its epilogue pairs."""
    nodes, rewrite = graph.nodes, Rewrite(graph)
    pair_of = {index: pair for pair in _gated_pairs(nodes, extents) for index in pair}

    def rule(index: int) -> int:
        if index not in pair_of:
            return rewrite.copy(index)
        first, second = (nodes[each] for each in pair_of[index])
        inputs = [rewrite.copies[source] for source in (*first.inputs, second.inputs[1])]
        wide = rewrite.add(first.op, inputs, (*first.shape[:-1], Arithmetic("mul", first.shape[-1], 2)), first.dtype)
        half = Slice(len(first.shape) - 1, "first" if index == pair_of[index][0] else "second")
        return rewrite.add(half, [wide], nodes[index].shape, first.dtype)

    return rewrite.finish(rule, reachable(nodes, (nodes[index].inputs[1] for index in pair_of)))


def with_early_combines(graph: Graph) -> Graph:
    """Each then follows its rows at once, so a weight's gradient that comes later can lend its memory for those."""
    nodes, order = graph.nodes, list[int]()
    for index in (index for index, node in enumerate(nodes) if node.op == Product(combines=True)):
        order += (*range(nodes[index].inputs[1]), *reachable(nodes, [index]))
    return (rewrite := Rewrite(graph)).finish(rewrite.copy, order) if order else graph


def _scaled(nodes: Sequence[Node], index: int) -> tuple[int, int | None]:
    """A value, and the number that it is multiplied by, if there is one."""
    op, inputs, _, dtype = nodes[index]
    for value, factor in itertools.permutations(inputs) if op is _MUL and dtype.kind == "float" else ():
        if isinstance(nodes[factor].op, Constant | Scalar):
            return value, factor
    return index, None


def with_late_scales(graph: Graph) -> Graph:
    """`(x * s) @ w` becomes `(x @ w) * s` for an operand `x`, as in the gradients of a scaled product."""
    nodes, rewrite = graph.nodes, Rewrite(graph)

    def rule(index: int) -> int:
        op, inputs, shape, dtype = nodes[index]
        for side, source in enumerate(inputs if isinstance(op, Product) and not op.is_of_rows else ()):
            view = nodes[source] if isinstance(nodes[source].op, Arrange) else None
            value, factor = _scaled(nodes, view.inputs[0] if view else source)
            if factor is not None and isinstance(nodes[value].op, Input) and nodes[value].dtype is dtype:
                factors, value = [rewrite.copies[each] for each in inputs], rewrite.copies[value]
                factors[side] = rewrite.add(view.op, [value], view.shape, dtype) if view else value
                return rewrite.add(_MUL, [rewrite.add(op, factors, shape, dtype), rewrite.copies[factor]], shape, dtype)
        return rewrite.copy(index)

    return rewrite.finish(rule)


def with_summed_products(graph: Graph, extents: Extents) -> Graph:
    """`x @ a + (y @ b) * s` becomes one product with a longer K. The product that makes `y` then applies `s`."""
    nodes, rewrite, uses, joined = graph.nodes, Rewrite(graph), use_counts(graph), set[int]()

    def is_free(index: int) -> bool:
        op, inputs, _, dtype = nodes[index]
        is_plain = op == Product() and len(inputs) == 2 and all(nodes[each].dtype is dtype for each in inputs)
        return is_plain and uses[index] == 1

    def way_to_product(index: int) -> list[int]:
        """Through additions whose results nothing else uses."""
        way = [index]
        while nodes[way[-1]].op is _ADD and uses[way[-1]] == 1 and way[-1] not in joined:
            left, right = nodes[way[-1]].inputs
            way.append(right if is_free(right) else left)
        return way if is_free(way[-1]) else []

    def summed(way: list[int], other: int) -> int | None:
        second, factor = _scaled(nodes, other)
        if not (way and is_free(second) and uses[other] == 1):
            return None
        first, (_, (a, b), shape, dtype) = nodes[way[-1]], nodes[second]
        can_scale = factor is None or isinstance(nodes[a].op, Product)
        if not (can_scale and first.dtype is dtype and extents.same(first.shape, shape)):
            return None
        factors = [rewrite.copies[each] for each in (*first.inputs, a, b)]
        if factor is not None:
            factors[2] = rewrite.add(_MUL, [factors[2], rewrite.copies[factor]], nodes[a].shape, dtype)
        rewrite.copies[way[-1]] = rewrite.add(Product(), factors, first.shape, dtype)
        for index in reversed(way[:-1]):
            rewrite.copies[index] = rewrite.copy(index)
        return rewrite.copies[way[0]]

    def rule(index: int) -> int:
        for one, other in itertools.permutations(nodes[index].inputs) if nodes[index].op is _ADD else ():
            if (found := summed(way_to_product(one), other)) is not None:
                joined.add(index)
                return found
        return rewrite.copy(index)

    return rewrite.finish(rule)
