"""Copies a function with the numbers that it has captured, so that later traces see the same ones."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

from cutlass_ops.epilogues.diagnostics import is_library

_LARGEST_CONTAINER = 1024
"""Anything longer is data rather than configuration, and is not worth keeping a copy of."""


def frozen(value: Any, seen: dict[int, Any] | None = None) -> Any:
    """Follows closures, globals, helper functions, small containers and the attributes of plain objects."""
    seen = {} if seen is None else seen
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = value  # A cycle ends at the original.
    seen[id(value)] = _copy_of(value, seen)
    return seen[id(value)]


def _copy_of(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, types.FunctionType):
        return value if is_library(value.__globals__.get("__name__")) else _frozen_function(value, seen)
    if isinstance(value, types.MethodType):
        return types.MethodType(frozen(value.__func__, seen), frozen(value.__self__, seen))
    if type(value) is functools.partial:
        return functools.partial(frozen(value.func, seen), *value.args, **value.keywords)
    if type(value) in (list, tuple) and len(value) <= _LARGEST_CONTAINER:
        return type(value)(frozen(item, seen) for item in value)
    if type(value) is dict and len(value) <= _LARGEST_CONTAINER:
        return {key: frozen(item, seen) for key, item in value.items()}
    attributes = {} if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", {})
    if not hasattr(type(value), "shape") and any(isinstance(item, int | float) for item in attributes.values()):
        with contextlib.suppress(Exception):  # An object may refuse to be copied in any way it likes.
            return copy.copy(value)
    return value


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _frozen_function(function: types.FunctionType, seen: dict[int, Any]) -> types.FunctionType:
    original = function.__globals__
    scope: dict[str, Any] = {
        name: original[name] for name in ("__builtins__", "__name__", "__package__") if name in original
    }
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    result = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells or None)
    result.__kwdefaults__ = function.__kwdefaults__
    result.__dict__.update(function.__dict__)
    seen[id(function)] = result
    scope.update({name: frozen(original[name], seen) for name in _global_names(function.__code__) if name in original})
    for cell, source in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            cell.cell_contents = frozen(source.cell_contents, seen)
    return result
