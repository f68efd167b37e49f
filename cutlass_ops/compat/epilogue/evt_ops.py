"""The vocabulary of a visitor. Each function also takes real tensors, so that a visitor is its own reference."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.epilogue.fusing import Permuted, Reduced, Reshaped
from cutlass_ops.compat.tensors import is_number, is_torch
from cutlass_ops.epilogues.applying import common_type, converted
from cutlass_ops.epilogues.values import Number, is_traced

_LEAKY_SLOPE = 0.2
"""This interface's default, which is not PyTorch's."""


def _value(x: Any) -> Any:
    """In this interface a scalar operand is a tensor like any other."""
    return converted(x.recording, x, common_type(x.recording, x)) if type(x) is Number else x


def _elementwise(name: str, *defaults: float) -> Callable[..., Any]:
    compute = getattr(ops.epilogues, name)

    def function(x: Any, *others: Any) -> Any:
        return compute(_value(x), *(others or defaults))

    function.__name__ = function.__qualname__ = name
    return function


exp, maximum, minimum = map(_elementwise, ("exp", "maximum", "minimum"))
gelu, hardswish, relu, sigmoid, silu, tanh = map(_elementwise, ("gelu", "hardswish", "relu", "sigmoid", "silu", "tanh"))
leaky_relu = _elementwise("leaky_relu", _LEAKY_SLOPE)


def identity(x: Any) -> Any:
    return x


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    return x * y + z


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, values if isinstance(values, Sequence) else (values,)))


def _reduce(x: Any, method: str, dim: Any) -> Any:
    dims = None if dim is None else _integers(dim)
    if is_traced(x := _value(x)):
        return Reduced(method, dims).of(x)
    return getattr(x, method if is_torch(x) else method.removeprefix("a"))(dims or tuple(range(x.ndim)))


def sum(x: Any, dim: int | Sequence[int] | None = None) -> Any:
    return _reduce(x, "sum", dim)


def max(x: Any, dim: int | Sequence[int] | None = None) -> Any:
    """A reduction. The larger of two values is `maximum`."""
    if is_traced(dim) or isinstance(dim, float):
        raise ops.EpilogueError("`max` reduces over axes. For the larger of two values, write `maximum(a, b)`.")
    return _reduce(x, "amax", dim)


def permute(x: Any, indices: Sequence[int]) -> Any:
    order = _integers(indices)
    if is_traced(x := _value(x)):
        return Permuted(order).of(x)
    return x.permute(order) if is_torch(x) else x.transpose(order)


def reshape(x: Any, new_shape: Sequence[int]) -> Any:
    return Reshaped(_integers(new_shape)).of(x) if is_traced(x := _value(x)) else x.reshape(new_shape)


def get_activations() -> list[Callable[..., Any]]:
    return [gelu, hardswish, identity, leaky_relu, relu, sigmoid, silu, tanh]


def read_activation(given: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """From a function or its name, alone or in a tuple with its setting: the function, and the plans' keyword."""
    wanted, *settings = given if isinstance(given, tuple) and given else (given,)
    if len(settings) == 1 and isinstance(settings[0], list):
        settings = settings[0]
    for function in get_activations():
        if wanted is function or (isinstance(wanted, str) and wanted == function.__name__):
            most = int(function is leaky_relu)
            if len(settings) > most or not all(map(is_number, settings)):
                takes = "one number, its slope" if most else "no settings"
                raise ops.EpilogueError(f"activation is {given!r}, but {function.__name__} takes {takes}.")
            return function, (function.__name__, *map(float, settings or [_LEAKY_SLOPE] * most))
    names = ", ".join(function.__name__ for function in get_activations())
    raise ops.EpilogueError(f"activation is {given!r}. Use one of {names}, by name or from the `epilogue` module.")


VOCABULARY = {
    function.__name__: function
    for function in (*get_activations(), exp, maximum, minimum, multiply_add, sum, max, permute, reshape)
}
