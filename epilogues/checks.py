"""Writes one function that says whether some Python values are still what they were. It holds objects only weakly."""

from __future__ import annotations

import enum
import gc
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cutlass_ops.epilogues.diagnostics import is_library

Check = Callable[[], str | None]
"""Gives the name of something that has changed, or None."""

MISSING = object()
"""The check knows it as `missing`."""
_CONTAINERS = (dict, list, tuple, types.MappingProxyType)
_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)))


def is_plain(value: Any) -> bool:
    """Whether it is an immutable value that keeps nothing else alive."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_plain, value))
    is_of_torch = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "memory_format", "Size")
    return kind in _PLAIN or is_of_torch or issubclass(kind, np.number | np.bool_ | np.dtype)


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__")


def cached_results(function: Any) -> list[Any]:
    """What a function under `functools.lru_cache` holds, which only the garbage collector is told."""
    own = {id(each) for each in (vars(function), function.__wrapped__, type(function), type(function.cache_info()))}
    held = [each for each in gc.get_referents(function) if id(each) not in own]
    values = (value for each in held for value in (each.values() if type(each) is dict else [each]))
    return [value for value in values if type(value).__name__ not in ("object", "_lru_list_elem")]


def _same(a: Any, b: Any) -> bool:
    """As text, since 1 equals 1.0, 0.0 equals -0.0 and NaN does not equal itself."""
    return type(a) is type(b) and ((type(a) in (int, float, str) and a == b != 0) or repr(a) == repr(b))


def _same_items(items: Any, before: list[Any]) -> bool:
    return len(items) == len(before) and (all(map(operator.is_, items, before)) or all(map(_same, items, before)))


def _is_lasting(value: Any) -> bool:
    """Whether it lives as long as the process anyway."""
    if inspect.isbuiltin(value):
        return isinstance(value.__self__, types.ModuleType | type | None)
    is_named = isinstance(value, type | types.FunctionType) and "<" not in value.__qualname__
    return isinstance(value, types.ModuleType | enum.Enum) or (is_named and is_library(value.__module__))


def is_of_stdlib(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in sys.stdlib_module_names


def _is_opaque(value: Any) -> bool:
    """Whether it is a small object of Python's own that is used whole, such as a fraction, a slice or a sentinel."""
    kind = type(value)
    return is_of_stdlib(value) and not (
        kind.__weakrefoffset__ or kind.__dictoffset__ or callable(value) or isinstance(value, Sized)
    )


@dataclass(eq=False)
class Held:
    """A value that the check reaches."""

    value: Any
    variable: str
    """What the check calls it."""
    label: str
    """What the user calls it."""
    below: dict[str, Held | None] = field(default_factory=dict)


class CheckWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scope: dict[str, Any] = {
            "same": _same,
            "same_items": _same_items,
            "missing": MISSING,
            "cached": cached_results,
        }
        self._held: dict[int, Held] = {}

    def constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def require(self, condition: str, label: str) -> None:
        self.lines.append(f"if not ({condition}): return {label!r}")

    def root(self, value: Any, label: str, is_kept: bool = False) -> Held:
        """A value that is known to stay the same object. One that `is_kept` is alive anyway."""
        if id(value) not in self._held:
            if is_kept or not type(value).__weakrefoffset__:
                variable = self.constant(value)
            else:
                variable = f"t{len(self.lines)}"
                self.lines.append(f"{variable} = {self.constant(weakref.ref(value))}()")
            self._held[id(value)] = Held(value, variable, label)
        return self._held[id(value)]

    def below(self, held: Held, source: str, value: Any, label: str = "", is_fresh: bool = False) -> Held | None:
        """Checks that `source`, with `{}` for `held`, is still `value`. A plain value leads no further.

        Only the type is compared of a value that `is_fresh`, which is to say made anew whenever it is read.
        """
        if source not in held.below:
            text, label = source.replace("{}", held.variable, 1), label or source.replace("{}", held.label, 1)
            held.below[source] = self._reach(text, value, label, is_fresh)
        return held.below[source]

    def _reach(self, source: str, value: Any, label: str, is_fresh: bool) -> Held | None:
        variable, kind = f"t{len(self.lines)}", type(value)
        if is_plain(value):
            name = self.constant(value)
            self.require(f"({variable} := {source}) is {name} or same({variable}, {name})", label)
            return None
        if (known := self._held.get(id(value))) is not None:
            self.require(f"{source} is {known.variable}", label)
            return known
        if not is_fresh and (value is MISSING or _is_lasting(value)):
            self.require(f"{source} is {(variable := self.constant(value))}", label)
        elif _is_opaque(value):
            name = self.constant(value)
            self.require(f"({variable} := {source}) is {name} or same({variable}, {name})", label)
        elif kind.__weakrefoffset__ and not (is_fresh or is_array(value)):
            # A dead reference gives None, which may also be the new value.
            self.require(f"({variable} := {source}) is {self.constant(weakref.ref(value))}() is not None", label)
        elif not is_fresh and not is_array(value) and not isinstance(value, _CONTAINERS):
            self.require(f"id({variable} := {source}) == {id(value)}", label)  # What is read from it is checked too.
        else:
            self.require(f"type({variable} := {source}) is {self.constant(kind)}", label)
        return self._held.setdefault(id(value), Held(value, variable, label))

    def finish(self) -> Check | None:
        """None if there is nothing to check."""
        if not self.lines:
            return None
        body = "".join(f"        {line}\n" for line in self.lines)
        text = f"def check():\n    try:\n{body}    except Exception:\n        return 'something that it reads'\n"
        exec(compile(text, "<watched values>", "exec"), scope := {"__name__": __name__, **self._scope})
        return scope.pop("check")
