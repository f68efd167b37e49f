"""Sizes as C++, as Python, and as text for a person."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from cutlass_ops.arguments.expressions import SYMBOLS, Arithmetic, Expression, Symbol, Variable, folding
from cutlass_ops.arguments.simplifying import NEGATIONS

_ATOM = 9
_SYMBOLS = {"and": "&&", "or": "||", "select": "select"}
_SYMBOLS |= {op: SYMBOLS[op] for op in ("add", "sub", "mul", *NEGATIONS)}
_PRECEDENCE = {"select": 1, "||": 2, "&&": 3, "+": 6, "-": 6, "*": 7, "%": 7, "//": 7}
_PRECEDENCE |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), 4)
_FUNCTIONS = {"floor_divide": "floor_div", "remainder": "mod", "minimum": "min", "maximum": "max"}
_FUNCTIONS |= {"bitwise_left_shift": "shifted", "abs": "magnitude"}
"""As export/plan.hpp calls them."""
_IN_PYTHON = {"floor_divide": "//", "remainder": "%"}

Text = tuple[str, int]
"""With the precedence of its outermost operator."""


def _applied(op: str, args: tuple[Text, ...]) -> Text:
    if (op := _SYMBOLS.get(op, op)) not in _PRECEDENCE:
        return f"{_FUNCTIONS.get(op, op)}({', '.join(text for text, _ in args)})", _ATOM
    level = _PRECEDENCE[op]
    groups_left = level > _PRECEDENCE["=="]
    texts = [
        text if own > level or (own == level and index == 0 and groups_left) else f"({text})"
        for index, (text, own) in enumerate(args)
    ]
    return "{} ? {} : {}".format(*texts) if op == "select" else f" {op} ".join(texts), level


def _leaves(names: Mapping[str, str], number: Callable[[int], str] = str) -> Callable[[int | Symbol], Text]:
    def leaf(size: int | Symbol) -> Text:
        if isinstance(size, int):
            return number(size), _ATOM if size >= 0 else _PRECEDENCE["-"]
        if isinstance(size, Variable):
            return size.name, _ATOM
        return f"{names[size.operand]}.{size.field}[{size.index}]", _ATOM

    return leaf


def python_printer(names: Mapping[str, str]) -> Callable[[Expression], str]:
    """Also the form in messages."""
    fold = folding(_leaves(names), lambda size, *args: _applied(_IN_PYTHON.get(size.op, size.op), args))
    return lambda size: fold(size)[0]


def _cpp_number(value: int) -> str:
    return str(int(value)) if abs(value) < 2**63 else f"(shifted({value >> 62}, 62) + {value % 2**62})"


class CppSizes:
    """Spells the sizes of one function. A part that is used twice gets a constant, whose line goes to `lines`."""

    def __init__(self, sizes: Iterable[Expression], names: Mapping[str, str], lines: list[str]) -> None:
        self._uses: Counter[Expression] = Counter()
        count = folding(lambda _: None, lambda size, *_: self._uses.update(size.args))
        for size in sizes:
            self._uses[size] += 1
            count(size)
        self._lines, self._count = lines, 0
        self._fold = folding(_leaves(names, _cpp_number), self._spell)

    def _spell(self, size: Arithmetic, *args: Text) -> Text:
        text = _applied(size.op, args)
        if self._uses[size] == 1:
            return text
        self._count += 1
        self._lines.append(f"  Size const t{self._count} = {text[0]};")
        return f"t{self._count}", _ATOM

    def __call__(self, size: Expression) -> str:
        return self._fold(size)[0]
