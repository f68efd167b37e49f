"""Carries any constant argument through a torch.compile graph, which can hold only plain values."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import inspect
import types
import weakref
from typing import Any

import numpy as np
import torch

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.epilogues.checks import Check

_PLAIN = (torch.Tensor, float, int, str, torch.dtype, torch.device, type(None))
_CONSTANTS = (
    enum.Enum,
    bytes,
    complex,
    range,
    slice,
    type(...),
    dict,
    set,
    frozenset,
    tuple,
    types.ModuleType,
    np.dtype,
    torch.layout,
    torch.memory_format,
)
"""Those that torch.compile passes as they are."""

_objects: dict[str, Any] = {}
"""Those that a graph has named. Holding them keeps their ids from being used again."""
_modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""These are not held, since their weights must go when the user deletes them."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(value: Any) -> str:
    (_modules if isinstance(value, torch.nn.Module) else _objects)[name := f"{id(value):x}"] = value
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_at(address: int) -> str:
    """PyTorch 2.11 cannot pass an instance to such a function. It keeps it alive while it traces, so its id will do."""
    return _name_of(ctypes.cast(address, ctypes.py_object).value)


def encode(value: Any) -> tuple[Any, ...]:
    """torch.compile traces this, and so guards on all that it reads."""
    if type(value) in (tuple, list, torch.Size):
        return "items", [encode(item) for item in value]
    if isinstance(value, _PLAIN):
        return "plain", value
    if not isinstance(value, enum.Enum) and dataclasses.is_dataclass(type(value)):  # PyTorch 2.9 cannot ask an enum.
        fields = [(field.name, encode(getattr(value, field.name))) for field in dataclasses.fields(value) if field.init]
        return "dataclass", _name_of(type(value)), fields
    if isinstance(value, torch.nn.Module) or not (callable(value) or isinstance(value, _CONSTANTS)):
        return "object", _name_at(id(value))  # The id also keeps it from sharing the graph of another of its class.
    return "object", _name_of(value)


def decode(encoded: tuple[Any, ...]) -> Any:
    """Turning a symbol into a number makes the graph specific to that value."""
    kind, value, *rest = encoded
    if kind == "items":
        return tuple(map(decode, value))
    if kind == "dataclass":
        return _objects[value](**{name: decode(field) for name, field in rest[0]})
    if kind == "object":
        return _modules[value] if value in _modules else _guarded(_objects[value])
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value


def _guarded(value: Any) -> Any:
    if inspect.isfunction(value) and "<" in value.__qualname__ and (value.__closure__ or value.__defaults__):
        raise OperandError(
            f"The argument {value.__qualname__} has captured values or defaults, but torch.compile tells functions"
            " apart only by their code. Pass those values as arguments of their own."
        )
    return value


def guard_on(check: Check) -> None:
    """Makes torch.compile compile again when something that a function read has changed.

    The operator checks too, but a CUDA graph replays without it, and it cannot change the results that were allocated.
    """
    from torch._dynamo.source import GlobalStateSource

    def install(builder: Any, guard: Any) -> None:
        text = "what a traced function reads is unchanged"
        builder.add_python_lambda_leaf_guard_to_root(["check() is None"], [text], {"check": check})

    if (context := torch._guards.TracingContext.try_get()) is not None:
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))
