"""Sizes that remember what is done with them. An export plans one call on these, and so learns how to plan any.

A symbolic size has an example's value, and arithmetic on it builds a `Term`. Whenever code branches on one, or makes a
plain int of it, the outcome becomes a requirement that the exported code checks. Planning is therefore right for an
export without knowing of it. The functions below only keep the requirements few, and work on plain ints too.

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

from cutlass_ops.arguments.terms import NEGATIONS, OPERATORS, Applied, Term, apply

_requirements: ContextVar[list[Term] | None] = ContextVar("requirements", default=None)


@contextlib.contextmanager
def recording(requirements: list[Term] | None) -> Iterator[None]:
    token = _requirements.set(requirements)
    try:
        yield
    finally:
        _requirements.reset(token)


def heuristic() -> contextlib._GeneratorContextManager[None]:
    """For a decision on which only speed depends. An export keeps the example's for every size."""
    return recording(None)


def _require(term: Term) -> None:
    if (requirements := _requirements.get()) is not None:
        requirements.append(term)


def symbolic(term: Term, value: int) -> Any:
    """It passes for an int."""
    return term if isinstance(term, int) else Symbolic(term, value)


def term_of(size: Any) -> Term:
    return size.term if isinstance(size, Symbolic) else int(size)


def example(size: Any) -> int:
    """Its value, with no requirement."""
    return size.value if isinstance(size, Symbolic) else size


def combine(op: str, *sizes: Any) -> Any:
    """One of `OPERATORS`."""
    value = OPERATORS[op](*map(example, sizes))
    return symbolic(apply(op, *map(term_of, sizes)), value) if Symbolic in map(type, sizes) else value


def _binary(op: str, on_floats: str, *, is_reflected: bool = False) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if isinstance(other, float) or (not op and isinstance(other, int | Symbolic)):
            return getattr(float(self), on_floats)(float(other))
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return combine(op, other, self) if is_reflected else combine(op, self, other)

    return method


def _both(op: str, name: str) -> tuple[Callable[[Symbolic, Any], Any], ...]:
    return _binary(op, f"__{name}__"), _binary(op, f"__r{name}__", is_reflected=True)


class Symbolic:
    """Not a subclass of int, which Python's own functions would read without telling it."""

    def __init__(self, term: Term, value: int) -> None:
        self.term, self.value = term, value

    __add__, __radd__ = _both("+", "add")
    __sub__, __rsub__ = _both("-", "sub")
    __mul__, __rmul__ = _both("*", "mul")
    __floordiv__, __rfloordiv__ = _both("floor_div", "floordiv")
    __mod__, __rmod__ = _both("mod", "mod")
    __lshift__, __rlshift__ = _both("<<", "lshift")
    __and__, __rand__ = _both("&&", "and")
    __or__, __ror__ = _both("||", "or")
    __truediv__, __rtruediv__ = _both("", "truediv")
    __pow__, __rpow__ = _both("", "pow")
    __eq__, __ne__ = _binary("==", "__eq__"), _binary("!=", "__ne__")
    __lt__, __le__ = _binary("<", "__lt__"), _binary("<=", "__le__")
    __gt__, __ge__ = _binary(">", "__gt__"), _binary(">=", "__ge__")

    def __neg__(self) -> Any:
        return combine("-", 0, self)

    def __abs__(self) -> Any:
        return combine("abs", self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return combine("bit_length", self)

    def __bool__(self) -> bool:
        term = self.term
        op, args = (term.op, term.args) if isinstance(term, Applied) else ("", ())
        if op not in NEGATIONS:
            op, args = ("==", (term, 1)) if op in ("&&", "||") else ("!=", (term, 0))
        op = op if self.value else NEGATIONS[op]
        if op != "!=" and (op, args[1]) != (">", 1):
            _require(apply(op, *args))
        return bool(self.value)

    def __index__(self) -> int:
        _require(apply("==", self.term, self.value))
        return int(self.value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


def smallest(*sizes: int) -> int:
    """`min`, without requiring the example's order."""
    return functools.reduce(functools.partial(combine, "min"), sizes) if Symbolic in map(type, sizes) else min(sizes)


def largest(*sizes: int) -> int:
    return functools.reduce(functools.partial(combine, "max"), sizes) if Symbolic in map(type, sizes) else max(sizes)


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
        _require(term_of(size % divisor == 0))
    return divisor
