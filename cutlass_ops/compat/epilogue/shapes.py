"""The shape of each recorded value, and the way from it back to the accumulator's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import cutlass_ops as ops
from cutlass_ops.compat.epilogue.values import ACCUMULATOR, Applied, Operand, Permuted, Reduced, Reshaped, Value
from cutlass_ops.compat.layouts import Route, Shape, Step, prepended

_CONVENTIONAL_RANK = 3
"""This interface numbers the accumulator's axes as (batch, M, N), even if it has no batch."""


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def same_but_for_leading_ones(left: Shape, right: Shape) -> bool:
    return padded(left, len(right)) == padded(right, len(left))


def _permutation(shape: Shape, indices: Shape) -> Route:
    """Fewer indices than axes speak of the last ones."""
    count, before = len(indices), padded(shape, len(indices))
    if sorted(index + count * (index < 0) for index in indices) != list(range(count)):
        raise ops.EpilogueError(f"`permute` got the indices {indices}, which are not an order of {count} axes.")
    kept = len(before) - count
    order = (*range(kept), *(kept + index % count for index in indices))
    return Step(shape, before), Step(before, tuple(before[dim] for dim in order), order)


def _reshaping(shape: Shape, wanted: Shape) -> Route:
    known = math.prod(extent for extent in wanted if extent != -1)
    after = tuple(math.prod(shape) // known if extent == -1 and known else extent for extent in wanted)
    if math.prod(after) != math.prod(shape) or wanted.count(-1) > 1 or any(extent < 0 for extent in after):
        raise ops.OperandError(f"`reshape` cannot turn a value of shape {shape} into {wanted}. Check the sizes.")
    return (Step(shape, after),)


class Shapes:
    def __init__(self, operands: Mapping[str, Shape]) -> None:
        self._operands = operands
        self._edges: dict[Value, list[tuple[Any, Route]]] = {}
        self._routes: dict[Value, Route | None] = {}

    def of(self, value: Any) -> Shape:
        if isinstance(value, Operand):
            return self._operands[value.name]
        return self.edges(value)[0][1][-1].after if isinstance(value, Value) else ()

    def edges(self, value: Value) -> list[tuple[Any, Route]]:
        """Each input, with the steps from its shape to this value's."""
        if value not in self._edges:
            self._edges[value] = self._find_edges(value)
        return self._edges[value]

    def _find_edges(self, value: Value) -> list[tuple[Any, Route]]:
        if isinstance(value, Permuted):
            return [(value.source, _permutation(self.of(value.source), value.indices))]
        if isinstance(value, Reshaped):
            return [(value.source, _reshaping(self.of(value.source), value.shape))]
        if isinstance(value, Reduced):
            raise ops.EpilogueError(
                "A `sum` or a `max` is complete only when the kernel ends, so it can be returned but not used further."
            )
        inputs = value.inputs if isinstance(value, Applied) else ()
        shapes = [self.of(item) for item in inputs]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(
                f"{item.name if isinstance(item, Operand) else 'a value'} of shape {shape}"
                for item, shape in zip(inputs, shapes, strict=True)
            )
            raise ops.OperandError(
                f"The epilogue combines {listed}, which do not broadcast. A value for each row is (M, 1), and one for"
                " each column (N,)."
            ) from None
        return [(item, (Step(before, shape),)) for item, before in zip(inputs, shapes, strict=True)]

    def to_accumulator(self, value: Any) -> Route | None:
        """None if the value does not depend on the accumulator."""
        if not isinstance(value, Value) or isinstance(value, Operand):
            return () if isinstance(value, Operand) and value.name == ACCUMULATOR else None
        if value not in self._routes:
            self._routes[value] = None
            for item, steps in self.edges(value):
                if (rest := self.to_accumulator(item)) is None:
                    continue
                if steps[0].repeats:
                    raise ops.OperandError(
                        f"An operand enlarges the accumulator from {steps[0].before} to {steps[0].after}. Give A or B"
                        " those batch axes."
                    )
                self._routes[value] = prepended([step.inverse() for step in reversed(steps)], rest)
                break
        return self._routes[value]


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
