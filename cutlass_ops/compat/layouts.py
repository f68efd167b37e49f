"""Permutations, reshapes and broadcasts as changes of strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    """In elements."""

    @staticmethod
    def packed(shape: Sequence[int]) -> Layout:
        return Layout(tuple(shape), tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))

    @property
    def is_column_major(self) -> bool:
        return len(self.shape) >= 2 and self.strides[-2] == 1 and self.strides[-1] != 1

    def squeezed(self) -> list[tuple[int, int]]:
        """The extents and strides that tell elements apart."""
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]

    def collapsed(self) -> Layout:
        """With an extent of 1 wherever it only repeats."""
        if 0 in self.shape:
            return self
        return Layout(tuple(extent if stride else 1 for extent, stride in zip(*self, strict=True)), self.strides)

    def permuted(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[dim] for dim in order), tuple(self.strides[dim] for dim in order))

    def expanded(self, shape: Shape) -> Layout:
        strides = (0 if extent == 1 else stride for extent, stride in zip(*self, strict=True))
        return Layout(shape, (*[0] * (len(shape) - len(self.shape)), *strides))

    def reshaped(self, shape: Shape) -> Layout | None:
        """None if no strides can do it."""
        axes, strides = self.squeezed(), []
        if [extent for extent, _ in axes] == [extent for extent in shape if extent != 1]:
            return Layout(shape, tuple(0 if extent == 1 else axes.pop(0)[1] for extent in shape))
        if 0 in shape:
            return Layout.packed(shape)
        left, step = 1, 0  # What remains of a run of evenly spaced elements, and their distance.
        for extent in reversed(shape):
            while left % extent:
                outer, stride = axes.pop()
                if left > 1 and stride != left * step:
                    return None
                left, step = left * outer, stride if left == 1 else step
            strides.append(0 if extent == 1 else step)
            left, step = left // extent, step * extent
        return Layout(shape, tuple(reversed(strides)))


class Step(NamedTuple):
    """A permutation if it has an order, a reshape if it keeps the number of elements, and else a broadcast."""

    before: Shape
    after: Shape
    order: Shape | None = None

    @property
    def repeats(self) -> bool:
        return math.prod(self.before) != math.prod(self.after) or (0 in self.after and self._is_broadcast)

    @property
    def _is_broadcast(self) -> bool:
        added = len(self.after) - len(self.before)
        before = (1,) * added + self.before
        fits = added >= 0 and all(old in (1, new) for old, new in zip(before, self.after, strict=True))
        return fits and before != self.after and self.order is None

    def inverse(self) -> Step:
        order = self.order and tuple(self.order.index(dim) for dim in range(len(self.order)))
        return Step(self.after, self.before, order)


Route = tuple[Step, ...]


def prepended(steps: Sequence[Step], route: Route) -> Route:
    """A step and its inverse cancel, since strides may be unable to express what lies between them."""
    for step in reversed(steps):
        if route and route[0] == step.inverse():
            route = route[1:]
        elif step.order is not None or step.before != step.after:
            route = (step, *route)
    return route


def follow(layout: Layout, route: Route) -> Layout | None:
    for step in route:
        if step.order is not None:
            layout = layout.permuted(step.order)
        elif step.repeats:
            layout = layout.expanded(step.after)
        elif (reshaped := layout.reshaped(step.after)) is not None:
            layout = reshaped
        else:
            return None
    return layout
