"""Collects an epilogue's steps, and puts together again the activations that PyTorch's decompositions took apart.

Whole, they have fast forms. A precise `erf` for each element would take longer than a short product.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from cutlass_ops.pytorch.backend.operator import Step

_ERF = ("add", ("erf", ("mul", "x", math.sqrt(0.5))), 1)
_DENSITY = ("mul", ("exp", ("mul", ("mul", "x", "x"), -0.5)), 1 / math.sqrt(2 * math.pi))
_DENOMINATOR = ("add", ("exp", ("neg", "x")), 1)
_LOGISTIC = ("sigmoid", ("mul", "x", 2.0))
_IDENTITIES = (
    (("mul", ("mul", "x", 0.5), _ERF), ("gelu", "x")),
    (("add", ("mul", _ERF, 0.5), ("mul", "x", _DENSITY)), ("gelu_slope", "x")),
    (("div", "x", _DENOMINATOR), ("silu", "x")),
    (("reciprocal", _DENOMINATOR), ("sigmoid", "x")),
    (("add", ("tanh", "x"), 1), ("mul", _LOGISTIC, 2.0)),
    (("sub", 1, ("mul", ("tanh", "x"), ("tanh", "x"))), ("mul", ("mul", _LOGISTIC, 4.0), ("sub", 1, _LOGISTIC))),
)
"""In a pattern, "x" is one and the same value."""


class Steps:
    """A growing list in which equal steps are one."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[str, int] = {}

    def add(self, name: str, *args: Any, **keywords: Any) -> list[int]:
        """Returns the step's value, as later ones take it."""
        step = name, [*args], keywords
        for pattern, whole in _IDENTITIES:
            if self._is_step(pattern, step, found := list[Any]()):
                return self._built(whole, found[0])
        number = self._numbers.setdefault(repr(step), len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
        return [number]

    def names(self, results: Iterable[list[int]], start: int) -> list[str]:
        """Of the operations from step `start` on that these values need, each once."""
        needed = {number for (number,) in results}
        for number in reversed(range(len(self.steps))):
            needed.update(arg[0] for arg in self.steps[number][1] if number in needed and isinstance(arg, list))
        names = dict.fromkeys(self.steps[number][0] for number in sorted(needed) if number >= start)
        return [name for name in names if name not in ("input", "constant", "half")]

    def _built(self, pattern: Any, x: list[int]) -> Any:
        if isinstance(pattern, tuple):
            return self.add(pattern[0], *(self._built(part, x) for part in pattern[1:]))
        return x if pattern == "x" else pattern

    def _is_step(self, pattern: tuple[Any, ...], step: Step, found: list[Any]) -> bool:
        """`found` gets each value that stood for "x"."""
        name, args, keywords = step
        if (name, len(args)) != (pattern[0], len(pattern) - 1) or keywords:
            return False
        for order in (args, args[::-1]) if name in ("add", "mul") else (args,):
            own = [*found]
            if all(self._is_value(part, arg, own) for part, arg in zip(pattern[1:], order, strict=True)):
                found[:] = own
                return True
        return False

    def _is_value(self, pattern: Any, arg: Any, found: list[Any]) -> bool:
        if not isinstance(arg, list):
            return isinstance(pattern, int | float) and math.isclose(arg, pattern, rel_tol=1e-12)
        if pattern == "x":
            found.append(arg)
            return arg == found[0]
        return isinstance(pattern, tuple) and self._is_step(pattern, self.steps[arg[0]], found)
