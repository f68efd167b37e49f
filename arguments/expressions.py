"""Python's arithmetic on a call's sizes and numbers, kept as expressions so that one trace serves every value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from cutlass_ops.arguments.dtypes import Kind
from cutlass_ops.arguments.errors import OperandError


@dataclass(frozen=True)
class Dim:
    """One extent of a tensor operand, or one of its strides."""

    operand: str
    index: int
    field: Literal["shape", "strides"] = "shape"


@dataclass(frozen=True)
class Argument:
    """A Python number that each call passes."""

    name: str
    kind: Kind


class Arithmetic:
    """One of `OPERATORS`, applied to other expressions."""

    __slots__ = ("_hash", "_key", "args", "op", "terms")

    def __init__(self, op: str, *args: Expression) -> None:
        self.op, self.args = op, args
        self.terms: int = 1 + sum(arg.terms if isinstance(arg, Arithmetic) else 1 for arg in args)
        # As text, since 1 equals 1.0 and 0.0 equals -0.0.
        self._key = op, *(repr(arg) if isinstance(arg, bool | float) else arg for arg in args)
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arithmetic) and self._hash == other._hash and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


Expression = float | Dim | Argument | Arithmetic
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
    return operands[expression.name] if isinstance(expression, Argument) else expression


def leaves(expression: Expression) -> Iterator[Any]:
    if isinstance(expression, Arithmetic):
        for arg in expression.args:
            yield from leaves(arg)
    else:
        yield expression


def arguments_in(expression: Expression) -> list[Argument]:
    return [leaf for leaf in leaves(expression) if isinstance(leaf, Argument)]


def _mapped(expression: Expression, change: Callable[[Any], Expression]) -> Expression:
    if isinstance(expression, Arithmetic) and expression.op != "broadcast":
        return Arithmetic(expression.op, *(_mapped(arg, change) for arg in expression.args))
    return change(expression)


def as_python(expression: Expression, names: Mapping[str, str] | None = None) -> str:
    """`names` has the operands that are known by other ones."""
    if isinstance(expression, Dim):
        return f"{(names or {}).get(expression.operand, expression.operand)}.{expression.field}[{expression.index}]"
    if not isinstance(expression, Arithmetic):
        return expression.name if isinstance(expression, Argument) else repr(expression)
    texts = [as_python(arg, names) for arg in expression.args]
    if expression.op in SYMBOLS:
        return f"({texts[0]} {SYMBOLS[expression.op]} {texts[1]})"
    return texts[0] if expression.op == "broadcast" else f"{expression.op}({', '.join(texts)})"


@dataclass(frozen=True)
class Computed:
    """A number that the host works out from those of each call. Any sizes in it already have their values."""

    expression: Expression
    where: str = field(default="", compare=False)
    """The user's line."""

    @staticmethod
    def of(expression: Expression, operands: Mapping[str, Any], where: str = "") -> Computed:
        """`operands` has the tensors, and any numbers that are the same in every call."""

        def settled(leaf: Any) -> Expression:
            return leaf if isinstance(leaf, Argument) and leaf.name not in operands else evaluate(leaf, operands)

        return Computed(_mapped(expression, settled), where)

    def renamed(self, labels: Mapping[str, str]) -> Computed:
        def rename(leaf: Any) -> Expression:
            return Argument(labels[leaf.name], leaf.kind) if isinstance(leaf, Argument) else leaf

        return Computed(_mapped(self.expression, rename), self.where)

    def value(self, numbers: Mapping[str, Any]) -> Any:
        try:
            return evaluate(self.expression, numbers)
        except (ArithmeticError, ValueError) as error:
            given = "".join(f" {leaf.name} is {numbers[leaf.name]!r}." for leaf in set(arguments_in(self.expression)))
            message = f"{as_python(self.expression)} has no value: {error}.{given}\n{self.where}"
            raise OperandError(message.rstrip()) from None
