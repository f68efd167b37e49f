"""Keeps expressions of whole sizes short, by the identities that hold for integers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from cutlass_ops.arguments.expressions import OPERATORS, Arithmetic, Expression, folding

NEGATIONS = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_DIVISIONS = ("floor_divide", "ceil_div", "remainder")


def total(op: str, *args: int) -> int:
    """One of `OPERATORS` for any arguments, so that a size can be worked out before the checks that it relies on."""
    if op in _DIVISIONS and args[1] == 0:
        return 0
    return args[0] << max(args[1], 0) if op == "bitwise_left_shift" else OPERATORS[op](*args)


@functools.lru_cache(maxsize=4096)
def _multiple(size: Expression) -> int:
    """What it is always divisible by."""
    if not isinstance(size, Arithmetic):
        return abs(size) if isinstance(size, int) else 1
    op, args = size.op, size.args
    if op == "mul":
        return math.prod(map(_multiple, args))
    if op in ("add", "sub", "minimum", "maximum", "select"):
        return math.gcd(*map(_multiple, args[-2:]))
    if op == "floor_divide" and isinstance(args[1], int) and args[1] and _multiple(args[0]) % args[1] == 0:
        return _multiple(args[0]) // abs(args[1])
    return 1


def _shortcut(op: str, a: Expression, b: Expression) -> Expression | None:
    if a == b and op in ("minimum", "maximum", "sub", *NEGATIONS):
        return a if op in ("minimum", "maximum") else int(OPERATORS[op](0, 0))
    if op in ("and", "or") and isinstance(known := a if isinstance(a, int) else b, int):
        return int(bool(known)) if bool(known) == (op == "or") else b if known is a else a
    if (op in ("add", "sub") and b == 0) or (op in ("mul", "floor_divide", "ceil_div") and b == 1):
        return a
    if (op == "add" and a == 0) or (op == "mul" and a == 1):
        return b
    if (op == "mul" and 0 in (a, b)) or (op == "remainder" and isinstance(b, int) and b and _multiple(a) % b == 0):
        return 0
    if isinstance(a, Arithmetic) and isinstance(b, int) and isinstance(inner := a.args[-1], int):
        if op == a.op == "mul":
            return simplified("mul", a.args[0], inner * b)
        if a.op == "mul" and op in ("floor_divide", "ceil_div") and b and inner % b == 0:
            return simplified("mul", a.args[0], inner // b)
        if op in ("add", "sub") and a.op in ("add", "sub"):
            both = OPERATORS[op](OPERATORS[a.op](0, inner), b)
            return simplified("add" if both >= 0 else "sub", a.args[0], abs(both))
    return None


def simplified(op: str, *args: Any) -> Expression:
    """`Arithmetic(op, *args)`, or something shorter with its value."""
    if all(isinstance(arg, int) for arg in args):
        return int(total(op, *args))
    if op == "select" and (isinstance(args[0], int) or args[1] == args[2]):
        return args[2] if args[0] == 0 else args[1]
    if op in ("add", "mul") and isinstance(args[0], int):
        args = args[::-1]
    if len(args) == 2 and (short := _shortcut(op, *args)) is not None:
        return short
    return Arithmetic(op, *args)


def substituter(values: Mapping[Any, Expression]) -> Callable[[Expression], Any]:
    """The symbols' values may mention each other, but not in a circle. With an int for every symbol, it evaluates."""

    def leaf(size: Expression) -> Expression:
        return fold(values[size]) if size in values else size

    fold: Callable[[Expression], Any] = folding(leaf, lambda node, *args: simplified(node.op, *args))
    return fold


def simplifier(least: Mapping[Any, int]) -> Callable[[Expression], Expression]:
    """Works out the maxima and comparisons that follow from these symbols' least values, of 0 or more."""

    def leaf(size: Expression) -> tuple[Expression, float]:
        return size, size if isinstance(size, int) else least.get(size, -math.inf)

    def node(size: Arithmetic, *args: tuple[Expression, float]) -> tuple[Expression, float]:
        op, (parts, lows) = size.op, zip(*args, strict=True)
        if op in ("maximum", "ge") and isinstance(parts[1], int) and lows[0] >= parts[1]:
            return args[0] if op == "maximum" else (1, 1)
        low = -math.inf
        if op in ("add", "minimum", "maximum") or (op == "mul" and min(lows) >= 0):
            low = OPERATORS[op](*lows)
        elif op == "select":
            low = min(lows[1:])
        elif op in ("ceil_div", "floor_divide") and min(lows) >= 0:
            low = op == "ceil_div" and min(lows) > 0
        return simplified(op, *parts), low

    fold = folding(leaf, node)
    return lambda size: fold(size)[0]
