"""Integer expressions over the operands' extents, so that one trace holds for every size."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.limits import MOST_SIZE_TERMS
from cutlass_ops.arguments.views import View

ACCUMULATOR = "<accum>"
"""The accumulator's name among the operands. No parameter can have it."""

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Dim:
    operand: str
    index: int


@dataclass(frozen=True)
class Arithmetic:
    symbol: str
    left: SizeExpression
    right: SizeExpression
    terms: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        # Hashing and evaluating walk the whole tree, which sharing would make exponentially large.
        object.__setattr__(self, "terms", 1 + _terms(self.left) + _terms(self.right))
        if self.terms > MOST_SIZE_TERMS:
            raise EpilogueError(
                f"This size has over {MOST_SIZE_TERMS} terms, which is the limit. Compute it outside the function, and"
                " pass it as a number."
            )


@dataclass(frozen=True)
class Broadcast:
    """Whichever of several extents is not 1."""

    extents: tuple[SizeExpression, ...]


SizeExpression = int | Dim | Arithmetic | Broadcast

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "max": max,
}


def _terms(size: SizeExpression) -> int:
    if isinstance(size, Broadcast):
        return sum(map(_terms, size.extents))
    return size.terms if isinstance(size, Arithmetic) else 1


def shapes_of(operands: Mapping[str, object]) -> dict[str, tuple[int, ...]]:
    return {name: operand.shape for name, operand in operands.items() if isinstance(operand, View)}


def evaluate_size(size: SizeExpression, shapes: Shapes) -> int:
    if isinstance(size, Dim):
        return shapes[size.operand][size.index]
    if isinstance(size, Arithmetic):
        return _OPERATORS[size.symbol](evaluate_size(size.left, shapes), evaluate_size(size.right, shapes))
    if isinstance(size, Broadcast):
        extents = (evaluate_size(extent, shapes) for extent in size.extents)
        return next((extent for extent in extents if extent != 1), 1)
    return size


def dims_in(size: SizeExpression) -> Iterator[Dim]:
    if isinstance(size, Dim):
        yield size
    elif not isinstance(size, int):
        for inner in size.extents if isinstance(size, Broadcast) else (size.left, size.right):
            yield from dims_in(inner)


def _broadcast(a: SizeExpression, b: SizeExpression) -> SizeExpression:
    if a == 1 or a == b:
        return b
    if b == 1:
        return a
    for size in (a, b):  # Nothing may enlarge the accumulator, so its extent is the answer.
        if any(dim.operand == ACCUMULATOR for dim in dims_in(size)):
            return size
    extents = (e for size in (a, b) for e in (size.extents if isinstance(size, Broadcast) else (size,)))
    return Broadcast(tuple(dict.fromkeys(extents)))


def broadcast_shapes(*shapes: tuple[SizeExpression, ...]) -> tuple[SizeExpression, ...]:
    result: list[SizeExpression] = [1] * max(map(len, shapes))
    for shape in shapes:
        for index in range(-len(shape), 0):
            result[index] = _broadcast(result[index], shape[index])
    return tuple(result)


def format_size(size: SizeExpression, accumulator: str) -> str:
    if isinstance(size, Dim):
        return f"{accumulator if size.operand == ACCUMULATOR else size.operand}.shape[{size.index}]"
    if isinstance(size, Arithmetic):
        return f"({format_size(size.left, accumulator)} {size.symbol} {format_size(size.right, accumulator)})"
    return format_size(size.extents[0], accumulator) if isinstance(size, Broadcast) else str(size)
