"""Arithmetic on a call's sizes and numbers, kept as expressions, so that one trace or one export serves every value."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from cutlass_ops.arguments.dtypes import Kind

Value = TypeVar("Value")


@dataclass(frozen=True)
class Dim:
    """One extent of a tensor operand, or one of its strides."""

    operand: str
    index: int
    field: Literal["shape", "strides"] = "shape"


@dataclass(frozen=True)
class Variable:
    """A size that is known only by its name: a dynamic one, or a number of the device."""

    name: str


@dataclass(frozen=True)
class Argument:
    """A Python number that each call passes."""

    name: str
    kind: Kind


class Arithmetic:
    """One of `OPERATORS`, applied to other expressions. Equal ones are one object, so comparing never walks them."""

    __slots__ = ("__weakref__", "_hash", "_key", "args", "op", "terms")
    _every: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Arithmetic]] = weakref.WeakValueDictionary()
    op: str
    args: tuple[Expression, ...]
    terms: int
    _key: tuple[Any, ...]
    _hash: int

    def __new__(cls, op: str, *args: Expression) -> Arithmetic:
        new = super().__new__(cls)
        new.op, new.args = op, args
        new.terms = 1 + sum(arg.terms if isinstance(arg, Arithmetic) else 1 for arg in args)
        # As text, since 1 equals 1.0 and 0.0 equals -0.0.
        new._key = op, *(repr(arg) if isinstance(arg, bool | float) else arg for arg in args)
        new._hash = hash(new._key)
        return cls._every.setdefault(new._key, new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arithmetic, (self.op, *self.args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arithmetic) and self._hash == other._hash and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


Symbol = Dim | Variable
Expression = float | Symbol | Argument | Arithmetic
Shape = tuple[Expression, ...]

SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%", "pow": "**"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "bitwise_left_shift": "<<"},
    **{"bitwise_right_shift": ">>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
MATH_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf", "tanh", "sin", "cos")
"""Python's `math` and C++ have these under the same names."""


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(result := base**exponent, complex):
        raise ValueError("the power is a complex number")
    return result


def _is_packed(*sizes: int) -> bool:
    """Of a tensor's extents and then its strides: what PyTorch's `is_contiguous` says."""
    shape, strides = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    return 0 in shape or all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(math, name) for name in MATH_FUNCTIONS},
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": _power,
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda x: -1 - x,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "int": int,
    "ceil_div": lambda a, b: -(-a // b),
    "bit_length": lambda a: max(a, 0).bit_length(),
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "select": lambda condition, a, b: a if condition else b,
    "broadcast": lambda *extents: next((extent for extent in extents if extent != 1), 1),
    "is_packed": _is_packed,
}
"""By the names of the operations on tensors, where there is one."""


def evaluate(expression: Expression, operands: Mapping[str, Any]) -> Any:
    """`operands` has each number, and for each tensor anything with its `shape` and `strides`."""
    if isinstance(expression, Arithmetic):
        return OPERATORS[expression.op](*(evaluate(arg, operands) for arg in expression.args))
    if isinstance(expression, Dim):
        return getattr(operands[expression.operand], expression.field)[expression.index]
    return operands[expression.name] if isinstance(expression, Argument | Variable) else expression


def leaves(expression: Expression) -> Iterator[Any]:
    if isinstance(expression, Arithmetic):
        for arg in expression.args:
            yield from leaves(arg)
    else:
        yield expression


def arguments_in(expression: Expression) -> list[Argument]:
    return [leaf for leaf in leaves(expression) if isinstance(leaf, Argument)]


def mapped(expression: Expression, change: Callable[[Any], Expression]) -> Expression:
    if isinstance(expression, Arithmetic) and expression.op != "broadcast":
        return Arithmetic(expression.op, *(mapped(arg, change) for arg in expression.args))
    return change(expression)


def as_python(expression: Expression, names: Mapping[str, str] | None = None) -> str:
    """`names` has the operands that are known by other ones."""
    if isinstance(expression, Dim):
        return f"{(names or {}).get(expression.operand, expression.operand)}.{expression.field}[{expression.index}]"
    if not isinstance(expression, Arithmetic):
        return expression.name if isinstance(expression, Argument | Variable) else repr(expression)
    texts = [as_python(arg, names) for arg in expression.args]
    if expression.op in SYMBOLS:
        return f"({texts[0]} {SYMBOLS[expression.op]} {texts[1]})"
    return texts[0] if expression.op == "broadcast" else f"{expression.op}({', '.join(texts)})"


def folding(leaf: Callable[[Any], Value], node: Callable[..., Value]) -> Callable[[Expression], Value]:
    """A function that visits each shared part once. `node` takes an `Arithmetic`, and the results for its arguments."""
    done: dict[Arithmetic, Value] = {}

    def fold(expression: Expression) -> Value:
        if not isinstance(expression, Arithmetic):
            return leaf(expression)
        if expression not in done:
            done[expression] = node(expression, *map(fold, expression.args))
        return done[expression]

    return fold


def symbols_in(expressions: Iterable[Expression]) -> set[Symbol]:
    found: set[Symbol] = set()
    fold = folding(lambda leaf: found.add(leaf) if isinstance(leaf, Symbol) else None, lambda *_: None)
    for expression in expressions:
        fold(expression)
    return found


def mentions_strides(expression: Expression) -> bool:
    return any(isinstance(symbol, Dim) and symbol.field == "strides" for symbol in symbols_in([expression]))
