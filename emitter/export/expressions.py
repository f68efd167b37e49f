"""Terms as C++, as Python, and as text for a person."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from cutlass_ops.arguments.terms import Applied, Symbol, Term, folder

_ATOM = 9
_PRECEDENCE = {"select": 1, "||": 2, "&&": 3, "+": 6, "-": 6, "*": 7, "%": 7, "//": 7}
_PRECEDENCE |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), 4)
_IN_PYTHON = {"floor_div": "//", "mod": "%"}
_FUNCTIONS = {"<<": "shifted", "abs": "magnitude"}

Text = tuple[str, int]
"""With the precedence of its outermost operator."""


def _applied(op: str, args: tuple[Text, ...]) -> Text:
    if op not in _PRECEDENCE:
        return f"{_FUNCTIONS.get(op, op)}({', '.join(text for text, _ in args)})", _ATOM
    level = _PRECEDENCE[op]
    groups_left = level > _PRECEDENCE["=="]
    texts = [
        text if own > level or (own == level and index == 0 and groups_left) else f"({text})"
        for index, (text, own) in enumerate(args)
    ]
    return "{} ? {} : {}".format(*texts) if op == "select" else f" {op} ".join(texts), level


def _leaves(names: Mapping[str, str], number: Callable[[int], str] = str) -> Callable[[int | Symbol], Text]:
    def leaf(term: int | Symbol) -> Text:
        if isinstance(term, int):
            return number(term), _ATOM if term >= 0 else _PRECEDENCE["-"]
        if not term.owner:
            return term.field, _ATOM
        return f"{names[term.owner]}.{term.field}[{term.axis}]", _ATOM

    return leaf


def as_python(names: Mapping[str, str]) -> Callable[[Term], str]:
    """Also the form in messages."""
    fold = folder(_leaves(names), lambda term, *args: _applied(_IN_PYTHON.get(term.op, term.op), args))
    return lambda term: fold(term)[0]


def _cpp_number(value: int) -> str:
    return str(value) if abs(value) < 2**63 else f"(shifted({value >> 62}, 62) + {value % 2**62})"


class CppTerms:
    """Spells the terms of one function. A part that is used twice gets a constant, whose line goes to `lines`."""

    def __init__(self, terms: Iterable[Term], names: Mapping[str, str], lines: list[str]) -> None:
        self._uses: Counter[Term] = Counter()
        count = folder(lambda _: None, lambda term, *_: self._uses.update(term.args))
        for term in terms:
            self._uses[term] += 1
            count(term)
        self._lines, self._count = lines, 0
        self._fold = folder(_leaves(names, _cpp_number), self._spell)

    def _spell(self, term: Applied, *args: Text) -> Text:
        text = _applied(term.op, args)
        if self._uses[term] == 1:
            return text
        self._count += 1
        self._lines.append(f"  Size const t{self._count} = {text[0]};")
        return f"t{self._count}", _ATOM

    def __call__(self, term: Term) -> str:
        return self._fold(term)[0]
