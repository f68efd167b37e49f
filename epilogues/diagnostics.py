"""Finds the line of the user's own code that an error is about."""

from __future__ import annotations

import linecache
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

_LIBRARIES = frozenset({"cutlass_ops", "ml_dtypes", "numpy", "scipy", "torch", *sys.stdlib_module_names})


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f'  File "{self.file}", line {self.number}' + (f"\n    {source}" if source else "")


def is_library(module: object) -> bool:
    """Whether a module of this name is Python's, ours or an array library's, and so not the user's."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def current_line() -> Line | None:
    """In the function that is being traced. There is none if that is a library's, or has returned."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(module := frame.f_globals.get("__name__")):
        frame = None if module == "cutlass_ops.epilogues.tracer" else frame.f_back
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


def line_of(error: BaseException) -> Line | None:
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library(frame.f_globals.get("__name__")):
            return Line(frame.f_code.co_filename, number)
    return None


def definition_of(function: Any) -> Line | None:
    code = getattr(getattr(function, "func", function), "__code__", None)
    if code is None or is_library(getattr(function, "__module__", None)):
        return None
    return Line(code.co_filename, code.co_firstlineno)


def located(message: str, line: Line | None) -> str:
    return f"{message}\n{line}" if line else message
