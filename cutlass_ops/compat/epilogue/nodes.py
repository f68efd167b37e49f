"""The three operations of a visitor whose meaning depends on the buffers of each call, as nodes of its graph."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cutlass_ops as ops
from cutlass_ops.epilogues.graph import Op
from cutlass_ops.epilogues.values import Traced, expression_of


@dataclass(frozen=True)
class Permuted(Op):
    """Fewer indices than axes speak of the last ones, and more add axes."""

    indices: tuple[int, ...]

    def order(self, rank: int) -> tuple[int, ...]:
        """Of all the axes, for a value that has at least as many as there are indices."""
        count = len(self.indices)
        if sorted(index + count * (index < 0) for index in self.indices) != list(range(count)):
            raise ops.EpilogueError(
                f"`permute` got the indices {self.indices}, which are not an order of {count} axes."
            )
        return (*range(rank - count), *(rank - count + index % count for index in self.indices))

    def of(self, x: Traced) -> Traced:
        sizes = (1,) * (len(self.indices) - len(x.sizes)) + x.sizes
        return x.derived(self, tuple(sizes[dim] for dim in self.order(len(sizes))), x.element)


@dataclass(frozen=True)
class Reshaped(Op):
    shape: tuple[int, ...]

    def of(self, x: Traced) -> Traced:
        rest: Any = math.prod(x.shape) // max(-math.prod(self.shape), 1)
        return x.derived(self, tuple(expression_of(rest) if size == -1 else size for size in self.shape), x.element)


@dataclass(frozen=True)
class Reduced(Op):
    """The output's shape says how its `dims` count the axes."""

    method: str
    dims: tuple[int, ...] | None

    def of(self, x: Traced) -> Traced:
        return x.derived(self, (), x.element)
