"""What a visitor's function computes with.

The library's own tracer cannot reshape, so the function is first recorded here. Its reshapes then move into the
operands' strides, and the arithmetic that remains is replayed as an ordinary epilogue.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.tensors import is_number

ACCUMULATOR = "accum"


class Value:
    __array_ufunc__ = None  # A NumPy scalar on the left then leaves the operation to us.

    def __bool__(self) -> bool:
        raise ops.EpilogueError("A traced value cannot decide an `if`. Write `maximum(a, b)` or `minimum(a, b)`.")

    def __neg__(self) -> Value:
        return Applied(operator.neg, (self,))


@dataclass(eq=False)
class Operand(Value):
    name: str


@dataclass(eq=False)
class Applied(Value):
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    """Values and numbers."""

    def __post_init__(self) -> None:
        for item in self.inputs:
            if not isinstance(item, Value) and not is_number(item):
                raise ops.EpilogueError(
                    f"It computes with a {type(item).__name__} that is not among its parameters. Make it one, and"
                    " pass it in `visitor_args`."
                )


@dataclass(eq=False)
class Permuted(Value):
    source: Value
    indices: tuple[int, ...]


@dataclass(eq=False)
class Reshaped(Value):
    source: Value
    shape: tuple[int, ...]


@dataclass(eq=False)
class Reduced(Value):
    source: Value
    method: str
    dims: tuple[int, ...] | None


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[..., Value]:
    return lambda self, other: Applied(function, (other, self) if reflected else (self, other))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Value, f"__{_name}__", _binary(getattr(operator, _name), False))
    setattr(Value, f"__r{_name}__", _binary(getattr(operator, _name), True))
