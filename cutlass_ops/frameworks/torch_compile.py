"""Puts a callable of ours into a torch.compile graph, as the operator `cutlass_ops::jit`.

The graph allocates the results and the operator only writes them. So all shapes are in the graph itself, and a
compiled graph that another process has cached cannot mistake one function for another. A graph holds only plain values,
so other constant arguments pass through it by name.
"""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import inspect
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from cutlass_ops.arguments.errors import EpilogueError, OperandError, UnsupportedError
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.epilogues.checks import Check
from cutlass_ops.epilogues.differentiation import gradient_of
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS
from cutlass_ops.epilogues.tracer import filled
from cutlass_ops.frameworks.callees import CALLEES, SEED_TENSOR, Backward, Placeholder, Shapes, Site
from cutlass_ops.frameworks.torch_autograd import call_with_gradients
from cutlass_ops.frameworks.torch_operators import define
from cutlass_ops.frameworks.torch_random import seed_tensor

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
_modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""These are not held, since their weights must go when the user deletes them."""

_sites: dict[str, tuple[tuple[str, ...], Callable[[dict[str, Any]], object]]] = {}
"""The names of the operator's tensors and numbers, and what to call with them."""
_forms = types.ModuleType("forms")
"""How each call returns its results. torch.compile reads a module's attributes afresh, and guards only on those."""
_numbers: dict[Any, int] = {}
_lock = Lock()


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


def _run(site: str, read: list[Any], written: list[Any], numbers: list[float]) -> None:
    names, run = _sites[site]
    operands: dict[str, Any] = dict(zip(names, (*read, *written, *numbers), strict=True))
    if SEED_TENSOR in operands:
        operands |= {SEED: 0, SEED_ADDRESS: operands.pop(SEED_TENSOR).data_ptr()}
    run(operands)


_OPERATOR = define(
    "jit", "(str site, Tensor[] read, Tensor(a!)[] written, float[] numbers) -> ()", _run, lambda *args: None
)


def example_size(size: Any) -> int:
    """The value of a symbol in this call, without tying the graph to it."""
    if not isinstance(size, torch.SymInt):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return Placeholder(
        TensorSpec([*map(example_size, value.shape)], value.dtype, [*map(example_size, value.stride())]), value
    )


def _number_of(item: Any) -> int:
    with _lock:
        return _numbers.setdefault(item, len(_numbers))


def _call(
    key: tuple[Any, ...], run: Callable[[dict[str, Any]], object], operands: Mapping[str, Any], written: Sequence[str]
) -> None:
    """Adds the operator to the graph. `key` tells `run` from others."""
    read = [name for name, each in operands.items() if isinstance(each, torch.Tensor) and name not in written]
    numbers = [name for name, each in operands.items() if not isinstance(each, torch.Tensor)]
    names = (*read, *written, *numbers)
    _sites[label := f"{key[0]}.{_number_of((key, names))}"] = names, run
    _OPERATOR(label, *([operands[name] for name in each] for each in (read, written, numbers)))


class _BackwardInGraph:
    """A backward pass as a call of the operator. An operand that it does not read comes as an empty tensor."""

    def __init__(self, key: tuple[Any, ...], plan: Backward, operands: Mapping[str, Any]) -> None:
        self.returned, self.results, self.differentiable = plan.returned, plan.results, plan.differentiable
        self.reads, self.gradients, self._key, self._plan = plan.reads, plan.gradients, (*key, id(plan)), plan
        self._likes = {name: (operands[name].shape, operands[name].dtype) for name in plan.gradients}

    def run(
        self, operands: dict[str, Any], shapes: Shapes, gradients: Mapping[str, Any], donates: bool
    ) -> Mapping[str, Any]:
        plan, first, unread = self._plan, next(iter(gradients.values())), [name for name, _ in shapes]
        found = {name: first.new_empty(shape, dtype=dtype) for name, (shape, dtype) in self._likes.items()}
        written = {gradient_of(name): each for name, each in found.items()}
        given = {gradient_of(name): each for name, each in gradients.items()}
        given |= {name: first.new_empty((0, *shape)) for name, shape in shapes}

        def run(real: dict[str, Any]) -> object:
            return plan.run(real, tuple((name, real.pop(name).shape[1:]) for name in unread), {}, False)

        _call(self._key, run, operands | given | written, [*written])
        return found


def _forward(key: str, site: Site, operands: dict[str, Any]) -> dict[str, Any]:
    """The results by name. It adds any seed to `operands`."""
    device, run = next(each.device for each in operands.values() if isinstance(each, torch.Tensor)), site.run
    if site.draws:
        operands[SEED_TENSOR] = seed_tensor(device)
    found = {
        name: torch.empty_strided(shape, strides, dtype=getattr(torch, dtype.storage.name), device=device)
        for name, (shape, strides, dtype) in site.allocated.items()
    }
    narrow = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    if narrow is not None:  # A compiled graph runs without it.
        run = partial(_under_autocast, narrow, run)
    _call((key, site.key, narrow), run, operands | found, (*site.written, *found))
    return found


def _under_autocast(dtype: torch.dtype, run: Callable[[dict[str, Any]], object], operands: dict[str, Any]) -> object:
    with torch.autocast("cuda", dtype):
        return run(operands)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _trace(key: str, args: list[Any], keywords: list[tuple[str, Any]], has_stream: bool) -> tuple[Any, ...]:
    """Runs as ordinary Python, on fake tensors.

    It may return only tensors, so the last is an empty one whose shape has the number of the results' form.
    """
    if has_stream:
        raise OperandError("`stream` was passed, but a compiled graph runs on the current stream. Leave it out.")
    if torch.compiler.is_exporting():
        raise UnsupportedError(
            "An exported graph would name an `@ops.jit` function by a key that another process gives to another. Use"
            " `torch.compile`, or export the function itself with `.lower(...).export(..., target='torch')`."
        )
    given = tuple(_stand_in(decode(arg)) for arg in args), {name: _stand_in(decode(arg)) for name, arg in keywords}
    site = CALLEES[key]._site(*given)
    if site.check and site.check():  # A first trace may fill a cache that it reads.
        site = CALLEES[key]._site(*given)
    if site.check and (changed := site.check()):
        raise EpilogueError(f"The function reads {changed}, which changes with every call. Pass it as an argument.")
    if site.check is not None:
        guard_on(site.check)
    operands = {name: item.tensor if isinstance(item, Placeholder) else item for name, item in site.operands.items()}
    if site.backward is None:
        returned = filled(site.returned, (operands | _forward(key, site, dict(operands))).__getitem__)
    else:
        backward = _BackwardInGraph((key,), site.backward, operands)
        returned = call_with_gradients(lambda given: (_forward(key, site, given), backward), operands, ())

    results: list[Any] = []
    filled(returned, results.append)
    first = next(each for each in operands.values() if isinstance(each, torch.Tensor))
    form = type(site.returned).__name__, tuple(site.returned) if isinstance(site.returned, dict) else ()
    setattr(_forms, f"form_{(number := _number_of(form))}", form)
    return *results, torch.empty((0, number), device=first.device)


def call_in_graph(key: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], stream: Any) -> Any:
    """torch.compile traces this in place of the callee."""
    keywords = [(name, encode(value)) for name, value in kwargs.items()]
    *results, marker = _trace(key, [encode(arg) for arg in args], keywords, stream is not None)
    kind, keys = getattr(_forms, f"form_{marker.shape[1]}")
    if kind == "dict":
        return {name: results[index] for index, name in enumerate(keys)}
    if kind in ("tuple", "list"):
        return tuple(results) if kind == "tuple" else list(results)
    return results[0] if results else None
