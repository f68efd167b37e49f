"""The shape of each node of a visitor's graph, and the way from it back to the accumulator's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

import cutlass_ops as ops
from cutlass_ops.compat.epilogue.nodes import Permuted, Reduced, Reshaped
from cutlass_ops.compat.layouts import Route, Shape, Step, prepended
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.graph import Cast, Constant, Convert, Graph, Input, Product, Scalar
from cutlass_ops.epilogues.operations import Operation

_CONVENTIONAL_RANK = 3
"""This interface numbers the accumulator's axes as (batch, M, N), even if it has no batch."""


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def same_but_for_leading_ones(left: Shape, right: Shape) -> bool:
    return padded(left, len(right)) == padded(right, len(left))


def _permutation(shape: Shape, op: Permuted) -> Route:
    before = padded(shape, len(op.indices))
    order = op.order(len(before))
    return Step(shape, before), Step(before, tuple(before[dim] for dim in order), order)


def _reshaping(shape: Shape, wanted: Shape) -> Route:
    known = math.prod(extent for extent in wanted if extent != -1)
    after = tuple(math.prod(shape) // known if extent == -1 and known else extent for extent in wanted)
    if math.prod(after) != math.prod(shape) or wanted.count(-1) > 1 or any(extent < 0 for extent in after):
        raise ops.OperandError(f"`reshape` cannot turn a value of shape {shape} into {wanted}. Check the sizes.")
    return (Step(shape, after),)


class Shapes:
    def __init__(self, graph: Graph, accumulator: Shape, operands: Mapping[str, Shape]) -> None:
        self._graph = graph
        self.of: list[Shape] = []
        self.edges: list[list[tuple[int, Route]]] = []
        """For each node its inputs, with the steps from their shapes to its own."""
        self.to_accumulator: list[Route | None] = []
        """None for a node that does not depend on the accumulator."""
        for index, (op, *_) in enumerate(graph.nodes):
            self.edges.append(edges := self._find_edges(index))
            leaf = accumulator if isinstance(op, Product) else operands[op.name] if isinstance(op, Input) else ()
            self.of.append(edges[0][1][-1].after if edges else leaf)
            self.to_accumulator.append(() if isinstance(op, Product) else self._find_route(edges))

    def _find_edges(self, index: int) -> list[tuple[int, Route]]:
        nodes = self._graph.nodes
        op, inputs = nodes[index][:2]
        if any(isinstance(nodes[source].op, Reduced) for source in inputs):
            message = (
                "A `sum` or a `max` is complete only when the kernel ends, so it can be returned but not used further."
            )
            raise ops.EpilogueError(located(message, self._graph.lines[index]))
        if isinstance(op, Permuted):
            return [(inputs[0], _permutation(self.of[inputs[0]], op))]
        if isinstance(op, Reshaped):
            return [(inputs[0], _reshaping(self.of[inputs[0]], op.shape))]
        if not isinstance(op, Operation | Cast | Convert | Reduced if inputs else Input | Constant | Scalar | Product):
            message = "A visitor rearranges and reduces only with its own `permute`, `reshape`, `sum` and `max`."
            raise ops.EpilogueError(located(message, self._graph.lines[index]))
        shapes = [self.of[source] for source in inputs]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            names = (each.name if isinstance(each := nodes[source].op, Input) else "a value" for source in inputs)
            listed = " and ".join(f"{name} of shape {shape}" for name, shape in zip(names, shapes, strict=True))
            raise ops.OperandError(
                f"The epilogue combines {listed}, which do not broadcast. A value for each row is (M, 1), and one for"
                " each column (N,)."
            ) from None
        return [(source, (Step(before, shape),)) for source, before in zip(inputs, shapes, strict=True)]

    def _find_route(self, edges: list[tuple[int, Route]]) -> Route | None:
        for source, steps in edges:
            if (rest := self.to_accumulator[source]) is None:
                continue
            if steps[0].repeats:
                raise ops.OperandError(
                    f"An operand enlarges the accumulator from {steps[0].before} to {steps[0].after}. Give A or B"
                    " those batch axes."
                )
            return prepended([step.inverse() for step in reversed(steps)], rest)
        return None


def reduced_shape(name: str, value: Reduced, source: Shape, buffer: Shape) -> Shape:
    """The result's shape with the reduced axes kept, by the one reading of `dim` that fits the buffer."""
    rank = max(len(source), len(buffer), _CONVENTIONAL_RANK)
    whole, given, fits = padded(source, rank), padded(buffer, rank), set()
    if value.dims is None and all(extent in (1, full) for extent, full in zip(given, whole, strict=True)):
        fits.add(given)
    for count in {len(source), max(len(source), _CONVENTIONAL_RANK)}:
        if value.dims and all(-count <= dim < count for dim in value.dims):
            over = {dim % count + rank - count for dim in value.dims}
            kept = tuple(1 if dim in over else extent for dim, extent in enumerate(whole))
            dropped = tuple(extent for dim, extent in enumerate(whole) if dim not in over and dim >= rank - len(source))
            if given == kept or buffer == dropped:
                fits.add(kept)
    if len(fits) != 1:
        problem = "could hold either its rows or its columns" if fits else "does not fit that"
        raise ops.OperandError(
            f"{name} reduces a value of shape {source} over dim={value.dims}, but its shape {buffer} {problem}. Give it"
            " the value's shape, with 1 for each reduced axis."
        )
    return fits.pop()[rank - len(source) :]
