"""Finds the line of the user's own code that an error is about."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

_LIBRARIES = frozenset({"cutlass_ops", "functools", "numpy", "scipy", "torch"})


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _describe(filename: str, line: int) -> str:
    source = linecache.getline(filename, line).strip()
    return f'  File "{filename}", line {line}' + (f"\n    {source}" if source else "")


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if not is_library(frame.f_globals.get("__name__")):
            return _describe(frame.f_code.co_filename, line)
    return ""


def current_line() -> str:
    return _first_of_user(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> str:
    return _first_of_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def definition_of(function: Any) -> str:
    code = getattr(getattr(function, "func", function), "__code__", None)
    if code is None or is_library(getattr(function, "__module__", None)):
        return ""
    return _describe(code.co_filename, code.co_firstlineno)


def located(message: str, where: str) -> str:
    return f"{message}\n{where}" if where else message
