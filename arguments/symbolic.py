"""The symbolic size: it passes for an int, has an example's value, and keeps an expression of what was done with it.

A dynamic size is one, and an export plans one call on them to learn how to plan any. Whenever code branches on one, or
makes a plain int of it, the outcome becomes a requirement that the exported code checks. So code that is written for
ints is right for an export too. The functions below only keep the requirements few.

Two outcomes are never required: that two sizes differ, and that one is above 1. The branches for equal sizes and for
extents of 1 must be shortcuts, with the other branch right for those too.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from cutlass_ops.arguments.expressions import Arithmetic, Expression, Variable, as_python, symbols_in
from cutlass_ops.arguments.simplifying import NEGATIONS, simplified, total

_requirements: ContextVar[list[Expression] | None] = ContextVar("requirements", default=None)


@contextlib.contextmanager
def recording(requirements: list[Expression]) -> Iterator[None]:
    token = _requirements.set(requirements)
    try:
        yield
    finally:
        _requirements.reset(token)


def _require(expression: Expression) -> None:
    if (requirements := _requirements.get()) is not None:
        requirements.append(expression)


def symbolic(expression: Expression, value: int) -> Any:
    """It passes for an int."""
    return expression if isinstance(expression, int) else Symbolic(expression, value)


def as_expression(size: Any) -> Expression:
    return size.expression if isinstance(size, Symbolic) else int(size) if isinstance(size, int) else size


def example(size: Any) -> int:
    """Its value, with no requirement."""
    return size.value if isinstance(size, Symbolic) else size


def combine(op: str, *sizes: Any) -> Any:
    """One of `OPERATORS`."""
    value = total(op, *map(example, sizes))
    return symbolic(simplified(op, *map(as_expression, sizes)), value) if Symbolic in map(type, sizes) else value


def _binary(op: str | None, name: str) -> Callable[[Symbolic, Any], Any]:
    """Python's special method of this name. Without an `op`, or beside a float, it works on the plain value."""

    def method(self: Symbolic, other: Any) -> Any:
        if isinstance(other, float):
            return getattr(float(self), name)(other)
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        if op is None or (op in ("and", "or") and {type(self.value), type(example(other))} != {bool}):
            return getattr(int(self), name)(int(other))
        return combine(op, other, self) if name.startswith("__r") else combine(op, self, other)

    return method


def _both(op: str | None, name: str) -> tuple[Callable[[Symbolic, Any], Any], ...]:
    return _binary(op, f"__{name}__"), _binary(op, f"__r{name}__")


class Symbolic:
    """Not a subclass of int, which Python's own functions would read without telling it."""

    def __init__(self, expression: Expression, value: int) -> None:
        self.expression, self.value = expression, value

    __add__, __radd__ = _both("add", "add")
    __sub__, __rsub__ = _both("sub", "sub")
    __mul__, __rmul__ = _both("mul", "mul")
    __floordiv__, __rfloordiv__ = _both("floor_divide", "floordiv")
    __mod__, __rmod__ = _both("remainder", "mod")
    __lshift__, __rlshift__ = _both("bitwise_left_shift", "lshift")
    __and__, __rand__ = _both("and", "and")
    __or__, __ror__ = _both("or", "or")
    __rshift__, __rrshift__ = _both(None, "rshift")
    __xor__, __rxor__ = _both(None, "xor")
    __truediv__, __rtruediv__ = _both(None, "truediv")
    __pow__, __rpow__ = _both(None, "pow")
    __eq__, __ne__ = _binary("eq", "__eq__"), _binary("ne", "__ne__")
    __lt__, __le__ = _binary("lt", "__lt__"), _binary("le", "__le__")
    __gt__, __ge__ = _binary("gt", "__gt__"), _binary("ge", "__ge__")

    def __neg__(self) -> Any:
        return combine("sub", 0, self)

    def __abs__(self) -> Any:
        return combine("abs", self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return combine("bit_length", self)

    def __bool__(self) -> bool:
        whole = self.expression
        op, args = (whole.op, whole.args) if isinstance(whole, Arithmetic) else ("", ())
        if op not in NEGATIONS:
            op, args = ("eq", (whole, 1)) if op in ("and", "or") else ("ne", (whole, 0))
        op = op if self.value else NEGATIONS[op]
        if op != "ne" and (op, args[1]) != ("gt", 1):
            _require(simplified(op, *args))
        return bool(self.value)

    def __index__(self) -> int:
        _require(simplified("eq", self.expression, self.value))
        return int(self.value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(as_python(self.expression) if is_dynamic(self) else self.value)


def dynamic_size(name: str, value: int) -> Any:
    """One that is known only when the kernel runs. `value` stands in for it until then."""
    return Symbolic(Variable(name), value)


def is_dynamic(size: Any) -> bool:
    """Whether it depends on a dynamic size."""
    return isinstance(size, Symbolic) and any(isinstance(each, Variable) for each in symbols_in([size.expression]))


def smallest(*sizes: int) -> int:
    """`min`, without requiring the example's order."""
    return (
        functools.reduce(functools.partial(combine, "minimum"), sizes) if Symbolic in map(type, sizes) else min(sizes)
    )


def largest(*sizes: int) -> int:
    return (
        functools.reduce(functools.partial(combine, "maximum"), sizes) if Symbolic in map(type, sizes) else max(sizes)
    )


def select(condition: bool, if_true: int, if_false: int) -> int:
    if type(condition) is bool:
        return if_true if condition else if_false
    return combine("select", condition, if_true, if_false)


def may_hold(condition: Any) -> bool:
    """At any size."""
    return isinstance(condition, Symbolic) or bool(condition)


def parts_within(*limits: int) -> int:
    """How many parts some work is cut into. What the example leaves whole stays whole."""
    parts = smallest(*limits)
    return parts if example(parts) > 1 else 1


def common_divisor(limit: int, *sizes: int) -> int:
    """The greatest, as a plain int. An export requires only that the sizes stay multiples of it."""
    if Symbolic not in map(type, sizes):
        return math.gcd(limit, *sizes)
    divisor = math.gcd(limit, *map(example, sizes))
    for size in sizes:
        _require(as_expression(size % divisor == 0))
    return divisor


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor) if type(value) is type(divisor) is int else combine("ceil_div", value, divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
