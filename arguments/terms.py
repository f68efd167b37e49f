"""Integer expressions in a call's extents and strides, from which exported code works out its arguments."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class Symbol:
    """One of an operand's extents or strides, or a number of the device, which has no `owner`."""

    owner: str
    field: Literal["shape", "strides", "sm_count", "device"]
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Applied:
    """Equal ones are one object, so that comparing and hashing never walk the expression."""

    op: str
    args: tuple[Term, ...]
    multiple: int
    """What it is always divisible by."""


Term = int | Symbol | Applied

OPERATORS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<<": lambda a, b: a << max(b, 0),
    "floor_div": lambda a, b: a // b if b else 0,
    "ceil_div": lambda a, b: -(-a // b) if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "abs": abs,
    "min": min,
    "max": max,
    "bit_length": lambda a: max(a, 0).bit_length(),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
    "select": lambda condition, a, b: a if condition else b,
}
"""All are defined for any arguments, so they can be worked out before the checks that make them meaningful."""
NEGATIONS = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}

_applied: weakref.WeakValueDictionary[tuple[str, tuple[Term, ...]], Applied] = weakref.WeakValueDictionary()


def _multiple(term: Term) -> int:
    return abs(term) if isinstance(term, int) else term.multiple if isinstance(term, Applied) else 1


def _multiple_of_result(op: str, args: tuple[Term, ...]) -> int:
    if op == "*":
        return math.prod(map(_multiple, args))
    if op in ("+", "-", "min", "max", "select"):
        return math.gcd(*map(_multiple, args[-2:]))
    if op == "floor_div" and isinstance(args[1], int) and args[1] and _multiple(args[0]) % args[1] == 0:
        return _multiple(args[0]) // abs(args[1])
    return 1


def _shortcut(op: str, a: Term, b: Term) -> Term | None:
    if a == b and op in ("min", "max", "-", *NEGATIONS):
        return a if op in ("min", "max") else int(OPERATORS[op](0, 0))
    if op in ("&&", "||") and isinstance(known := a if isinstance(a, int) else b, int):
        return int(bool(known)) if bool(known) == (op == "||") else b if known is a else a
    if (op in ("+", "-") and b == 0) or (op in ("*", "floor_div", "ceil_div") and b == 1):
        return a
    if (op == "+" and a == 0) or (op == "*" and a == 1):
        return b
    if (op == "*" and 0 in (a, b)) or (op == "mod" and isinstance(b, int) and b and _multiple(a) % b == 0):
        return 0
    if isinstance(a, Applied) and isinstance(b, int) and isinstance(inner := a.args[-1], int):
        if op == a.op == "*":
            return apply("*", a.args[0], inner * b)
        if a.op == "*" and op in ("floor_div", "ceil_div") and b and inner % b == 0:
            return apply("*", a.args[0], inner // b)
        if op in ("+", "-") and a.op in ("+", "-"):
            total = OPERATORS[op](OPERATORS[a.op](0, inner), b)
            return apply("+" if total >= 0 else "-", a.args[0], abs(total))
    return None


def apply(op: str, *args: Term) -> Term:
    if all(isinstance(arg, int) for arg in args):
        return int(OPERATORS[op](*args))
    if op == "select" and (isinstance(args[0], int) or args[1] == args[2]):
        return args[2] if args[0] == 0 else args[1]
    if op in ("+", "*") and isinstance(args[0], int):
        args = args[::-1]
    if len(args) == 2 and (short := _shortcut(op, *args)) is not None:
        return short
    return _applied.setdefault((op, args), Applied(op, args, _multiple_of_result(op, args)))


def folder(leaf: Callable[[int | Symbol], Value], node: Callable[..., Value]) -> Callable[[Term], Value]:
    """A function that visits each shared part once. `node` takes an `Applied`, and the results for its arguments."""
    done: dict[Applied, Value] = {}

    def fold(term: Term) -> Value:
        if not isinstance(term, Applied):
            return leaf(term)
        if term not in done:
            done[term] = node(term, *map(fold, term.args))
        return done[term]

    return fold


def substituter(values: Mapping[Symbol, Term]) -> Callable[[Term], Term]:
    """The values may mention each other, but not in a circle. With an int for every symbol, it evaluates."""

    def leaf(term: int | Symbol) -> Term:
        return fold(values[term]) if isinstance(term, Symbol) and term in values else term

    fold: Callable[[Term], Term] = folder(leaf, lambda applied, *args: apply(applied.op, *args))
    return fold


def symbols_in(terms: Iterable[Term]) -> set[Symbol]:
    found: set[Symbol] = set()
    fold = folder(lambda leaf: found.add(leaf) if isinstance(leaf, Symbol) else None, lambda *_: None)
    for term in terms:
        fold(term)
    return found


def mentions_strides(term: Term) -> bool:
    return any(symbol.field == "strides" for symbol in symbols_in([term]))


def simplifier(least: Mapping[Symbol, int]) -> Callable[[Term], Term]:
    """Works out the maxima and comparisons that follow from these symbols' least values, of 0 or more."""

    def leaf(term: int | Symbol) -> tuple[Term, float]:
        return term, term if isinstance(term, int) else least.get(term, -math.inf)

    def node(applied: Applied, *args: tuple[Term, float]) -> tuple[Term, float]:
        op, (terms, lows) = applied.op, zip(*args, strict=True)
        if op in ("max", ">=") and isinstance(terms[1], int) and lows[0] >= terms[1]:
            return args[0] if op == "max" else (1, 1)
        low = -math.inf
        if op in ("+", "min", "max") or (op == "*" and min(lows) >= 0):
            low = OPERATORS[op](*lows)
        elif op == "select":
            low = min(lows[1:])
        elif op in ("ceil_div", "floor_div") and min(lows) >= 0:
            low = op == "ceil_div" and min(lows) > 0
        return apply(op, *terms), low

    fold = folder(leaf, node)
    return lambda term: fold(term)[0]
