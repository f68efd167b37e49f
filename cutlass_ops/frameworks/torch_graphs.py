"""Puts a callable of ours into a torch.compile graph, as the operator `cutlass_ops::jit`.

The graph allocates the results and the operator only writes them. So all shapes are in the graph itself, and a
compiled graph that another process has cached cannot mistake one function for another.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cutlass_ops.arguments.errors import EpilogueError, OperandError, UnsupportedError
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.epilogues.tracer import filled
from cutlass_ops.frameworks.callees import CALLEES, Placeholder
from cutlass_ops.frameworks.torch_constants import decode, encode, guard_on
from cutlass_ops.frameworks.torch_operators import define, refuse_gradients

_UNKNOWN_SIZE = 1024
"""Stands for a size that depends on data."""

_sites: dict[str, tuple[tuple[str, ...], Callable[[dict[str, Any]], object]]] = {}
"""The names of the operator's tensors and numbers, and what to call with them."""
_forms = types.ModuleType("forms")
"""How each call returns its results. torch.compile reads a module's attributes afresh, and guards only on those."""
_numbers: dict[Any, int] = {}
_lock = Lock()


def _run(site: str, read: list[Any], written: list[Any], numbers: list[float]) -> None:
    names, run = _sites[site]
    run(dict(zip(names, (*read, *written, *numbers), strict=True)))


_OPERATOR = define(
    "jit", "(str site, Tensor[] read, Tensor(a!)[] written, float[] numbers) -> ()", _run, lambda *args: None
)


def _example(size: Any) -> int:
    """The value of a symbol in this call, without tying the graph to it."""
    if not isinstance(size, torch.SymInt):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return Placeholder(TensorSpec([*map(_example, value.shape)], value.dtype, [*map(_example, value.stride())]), value)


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
    tensors = {name: item.tensor for name, item in site.operands.items() if isinstance(item, Placeholder)}
    numbers = {name: item for name, item in site.operands.items() if name not in tensors}
    refuse_gradients(tensors)
    first = next(iter(tensors.values()))
    for name, (shape, strides, dtype) in site.allocated.items():
        tensors[name] = torch.empty_strided(
            shape, strides, dtype=getattr(torch, dtype.storage.name), device=first.device
        )

    written = (*site.written, *site.allocated)
    read = tuple(name for name in tensors if name not in written)
    names = (*read, *written, *numbers)
    label = f"{key}.{_number_of((key, names, site.key))}"
    _sites[label] = names, site.run
    _OPERATOR(label, [tensors[name] for name in read], [tensors[name] for name in written], [*numbers.values()])

    results: list[Any] = []
    filled(site.returned, lambda name: results.append(tensors[name]))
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
