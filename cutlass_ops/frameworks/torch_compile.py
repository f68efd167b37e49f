"""Lets torch.compile and torch.export trace a call of a `jit` function.

A graph holds only plain values, so other constant arguments pass through Dynamo by name. Once the function is traced,
the graph holds its text, and no name of this process.
"""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import inspect
import types
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.arguments.quantized import Format, Quantized
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.epilogues.checks import Check
from cutlass_ops.epilogues.tracer import filled
from cutlass_ops.frameworks.callees import CALLEES, Placeholder
from cutlass_ops.frameworks.torch_captured import add_call

_UNKNOWN_SIZE = 1024
"""Stands for a size that depends on data."""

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
_instances: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""These are not held, since any weights in them must go when the user deletes them."""

_forms = types.ModuleType("forms")
"""How each call returns its results. torch.compile reads a module's attributes afresh, and guards only on those."""
_numbers: dict[Any, int] = {}
_lock = Lock()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(value: Any) -> str:
    _objects[name := f"{id(value):x}"] = value
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_at(address: int) -> str:
    """PyTorch 2.11 cannot pass an instance to such a function. It keeps it alive while it traces, so its id will do."""
    value = ctypes.cast(address, ctypes.py_object).value
    (_instances if type(value).__weakrefoffset__ else _objects)[name := f"{address:x}"] = value
    return name


def encode(value: Any) -> tuple[Any, ...]:
    """torch.compile traces this, and so guards on all that it reads."""
    if not isinstance(value, str) and type(value) in (tuple, list, torch.Size):  # Dynamo has no type for some texts.
        return "items", [encode(item) for item in value]
    if isinstance(value, torch.nn.Parameter):  # Autograd's tracing will not know.
        return "parameter", value
    if isinstance(value, _PLAIN):
        return "plain", value
    if isinstance(value, Quantized):
        return "quantized", value.parts, encode((*value.format,))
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
        return _instances[value] if value in _instances else _guarded(_objects[value])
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

    The graph holds one trace, and nothing in it would notice.
    """
    from torch._dynamo.source import GlobalStateSource

    def install(builder: Any, guard: Any) -> None:
        text = "what a traced function reads is unchanged"
        builder.add_python_lambda_leaf_guard_to_root(["check() is None"], [text], {"check": check})

    if (context := torch._guards.TracingContext.try_get()) is not None:
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def example_size(size: Any) -> int:
    """The value of a symbol in this call, without tying the graph to it."""
    if not isinstance(size, torch.SymInt):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def _argument(encoded: tuple[Any, ...]) -> Any:
    if encoded[0] == "quantized":
        return Quantized.of_parts([_argument(("plain", part)) for part in encoded[1]], Format(*decode(encoded[2])))
    if not isinstance(value := decode(encoded), torch.Tensor):
        return value
    spec = TensorSpec([*map(example_size, value.shape)], value.dtype, [*map(example_size, value.stride())])
    return Placeholder(spec, value, torch.nn.Parameter if encoded[0] == "parameter" else torch.Tensor)


def _number_of(item: Any) -> int:
    with _lock:
        return _numbers.setdefault(item, len(_numbers))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _trace(key: str, args: list[Any], keywords: list[tuple[str, Any]], has_stream: bool) -> tuple[Any, ...]:
    """Runs as ordinary Python, on fake tensors.

    It may return only tensors, so the last is an empty one whose shape has the number of the results' form.
    """
    if has_stream:
        raise OperandError("`stream` was passed, but a compiled graph runs on the current stream. Leave it out.")
    given = tuple(map(_argument, args)), {name: _argument(arg) for name, arg in keywords}
    site = CALLEES[key]._site(*given)
    if site.check and site.check():  # A first trace may fill a cache that it reads.
        site = CALLEES[key]._site(*given)
    if site.check and (changed := site.check()):
        raise EpilogueError(f"The function reads {changed}, which changes with every call. Pass it as an argument.")
    if site.check is not None:
        guard_on(site.check)
    operands = {name: item.tensor if isinstance(item, Placeholder) else item for name, item in site.operands.items()}
    returned = filled(site.returned, add_call(site.text, operands).__getitem__)
    results: list[Any] = []
    filled(returned, results.append)
    first = next(each for each in operands.values() if isinstance(each, torch.Tensor))
    formats = list[Any]()
    filled(returned, lambda each: formats.append((*each.format,) if type(each) is Quantized else None), by_parts=False)
    form = type(site.returned).__name__, tuple(site.returned) if isinstance(site.returned, dict) else (), tuple(formats)
    setattr(_forms, f"form_{(number := _number_of(form))}", form)
    return *results, torch.empty((0, number), device=first.device)


def call_in_graph(key: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], stream: Any) -> Any:
    """torch.compile traces this in place of the callee."""
    keywords = [(name, encode(value)) for name, value in kwargs.items()]
    *tensors, marker = _trace(key, [encode(arg) for arg in args], keywords, stream is not None)
    kind, keys, formats = getattr(_forms, f"form_{marker.shape[1]}")
    results = []
    for format in formats:
        count = 1 if format is None else 1 + len(format[1])
        results.append(tensors[0] if format is None else Quantized.of_parts(tensors[:count], Format(*format)))
        tensors = tensors[count:]
    if kind == "dict":
        return {name: results[index] for index, name in enumerate(keys)}
    if kind in ("tuple", "list"):
        return tuple(results) if kind == "tuple" else list(results)
    return results[0] if results else None
