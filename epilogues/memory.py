"""What traced values that would share memory have in common, so that a change in place reaches all of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Arithmetic, Expression, Shape
from cutlass_ops.arguments.views import COMPLEMENTS
from cutlass_ops.epilogues.graph import Arrange, Expand, Half
from cutlass_ops.epilogues.recording import Recording

_REPEATED = "This changes in place a value that was expanded from {right} to {left}. `clone` it first."


class Step(NamedTuple):
    op: Arrange | Half | Expand
    shape: Shape
    """Of its result."""


Steps = tuple[Step, ...]
"""What leads from the whole of a memory to one view of it."""


def extended(steps: Steps, step: Step, rank: int) -> Steps:
    """With one more step, and with successive arrangements as one. `rank` is the memory's."""
    op, last = step.op, steps[-1].op if steps else None
    if isinstance(op, Arrange) and isinstance(last, Arrange):
        op, steps = Arrange(tuple(None if dim is None else last.dims[dim] for dim in op.dims)), steps[:-1]
    is_identity = isinstance(op, Arrange) and op.dims == tuple(range(len(steps[-1].shape) if steps else rank))
    return steps if is_identity else (*steps, Step(op, step.shape))


def _are_disjoint(a: Steps, b: Steps) -> bool:
    left, right = next(((x.op, y.op) for x, y in zip(a, b, strict=False) if x.op != y.op), (None, None))
    return isinstance(left, Half) and right == Half(left.dim, COMPLEMENTS[left.part])


def product_of(sizes: Iterable[Expression]) -> Expression:
    factors = [size for size in sizes if size != 1] or [1]
    return functools.reduce(functools.partial(Arithmetic, "mul"), factors)


def packed_strides(shape: Shape) -> Shape:
    return tuple(product_of(shape[dim + 1 :]) for dim in range(len(shape)))


class Memory:
    def __init__(self, recording: Recording, node: int, strides: Shape | None = None, parameter: str = "") -> None:
        self._recording, self._strides, self.parameter = recording, strides, parameter
        self.shape = recording.nodes[node].shape
        self._contents: dict[Steps, int] = {(): node}
        """The whole, and any halves that were written after it."""
        self.version = 0
        self.doubles: list[Memory] = []
        """Those that on real tensors may or may not be this very memory."""
        self._is_lost = False

    def note_use(self) -> None:
        if self.parameter:
            self._recording.uses[self.parameter] = len(self._recording.written)

    def read(self, steps: Steps) -> int:
        holder = max((region for region in self._contents if steps[: len(region)] == region), key=len)
        if self._is_lost or not all(r == steps[: len(r)] or _are_disjoint(r, steps) for r in self._contents):
            raise EpilogueError(
                "This value was changed in place through another view of it, which cannot be fused. Write that"
                " step as `y = y + z` in place of `y += z`."
            )
        node = self._contents[holder]
        for op, shape in steps[len(holder) :]:
            node = self._recording.add(op, (node,), shape, self._recording.nodes[node].dtype)
        return node

    def write(self, steps: Steps, node: int) -> None:
        """`node` has the view's shape and type."""
        recording = self._recording
        self.note_use()
        while steps and not isinstance(op := steps[-1].op, Half):
            shape, steps, before = steps[-1].shape, steps[:-1], steps[-2].shape if len(steps) > 1 else self.shape
            dims = op.dims if isinstance(op, Arrange) else (*[None] * (len(shape) - len(before)), *range(len(before)))
            for size, dim in zip(shape, dims, strict=True):
                recording.require(size, 1 if dim is None else before[dim], _REPEATED)
            inverse = tuple(dims.index(dim) if dim in dims else None for dim in range(len(before)))
            node = recording.add(Arrange(inverse), (node,), before, recording.nodes[node].dtype)
        self._contents = {r: held for r, held in self._contents.items() if r[: len(steps)] != steps} | {steps: node}
        self.version += 1
        for double in self.doubles:
            double._is_lost, double.version = True, double.version + 1
        recording.has_mutation = True
        if self.parameter and self.parameter not in recording.written:
            recording.written.append(self.parameter)

    def is_packed(self, steps: Steps) -> Expression | None:
        """Whether a view is contiguous, or None if that depends on how PyTorch lays out a computed value."""
        if (strides := self._strides) is None:
            return None
        shape = self.shape
        for op, after in steps:
            if isinstance(op, Arrange):
                strides = tuple(0 if dim is None else strides[dim] for dim in op.dims)
            elif isinstance(op, Expand):
                kept = zip(strides, shape, after[len(after) - len(shape) :], strict=True)
                added = (0,) * (len(after) - len(shape))
                strides = (*added, *(Arithmetic("mul", s, Arithmetic("eq", a, b)) for s, a, b in kept))
            elif op.part in ("even", "odd"):
                strides = (*strides[: op.dim], Arithmetic("mul", strides[op.dim], 2), *strides[op.dim + 1 :])
            shape = after
        return Arithmetic("is_packed", *shape, *strides)
