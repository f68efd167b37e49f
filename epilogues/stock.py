"""The epilogue of a plan that was given none. It is traced like any user's function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.functions import FUNCTIONS, where
from cutlass_ops.epilogues.values import as_number, is_traced

ACTIVATIONS = (
    *("elu", "gelu", "gelu_fast", "gelu_new", "gelu_quick", "gelu_tanh", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "softplus", "tanh", "threshold"),
)


def _read_activation(activation: Any) -> tuple[str | None, tuple[Any, ...]]:
    name, *settings = activation if isinstance(activation, tuple | list) and activation else (activation,)
    if name in (None, "identity") and not settings:
        return None, ()
    if name not in ACTIVATIONS:
        raise EpilogueError(
            f"activation is {activation!r}. Use one of {', '.join(ACTIVATIONS)}, with any settings in a tuple such"
            ' as ("leaky_relu", 0.1), or pass a function as `epilogue=`.'
        )
    numbers = tuple(as_number(setting) for setting in settings)
    try:
        if None in numbers:
            raise EpilogueError("they must be numbers")
        FUNCTIONS[name](0.5, *numbers)
    except (TypeError, EpilogueError):
        names = [p for p in inspect.signature(FUNCTIONS[name]).parameters if p not in ("x", "args", "approximate")]
        takes = f"the numbers ({', '.join(names)})" if names else "no settings"
        raise EpilogueError(f"activation is {activation!r}, but {name} takes {takes}.") from None
    return name, numbers


def _widened(x: Any) -> Any:
    """An integer product is scaled and added exactly, whatever the types of C and the bias."""
    return x.long() if is_traced(x) and not x.is_floating_point() else x


def linear_combination(
    name: str | None,
    settings: tuple[Any, ...],
    /,
    accum: Any,
    alpha: Any = 1,
    beta: Any = 0,
    C: Any = None,
    bias: Any = None,
) -> Any:
    accum, alpha, beta, C, bias = map(_widened, (accum, alpha, beta, C, bias))
    value = alpha * accum
    if C is not None:
        # A beta of 0 must hide NaN in C. For a number the plan sees to that, by not reading C.
        value = value + (where(beta == 0, 0, beta * C) if is_traced(beta) else beta * C)
    if bias is not None:
        value = value + bias
    has_whole_bounds = len(settings) == 2 and all(isinstance(setting, int) for setting in settings)
    if name in ("hardtanh", "threshold") and not (value.is_floating_point() or has_whole_bounds):
        value = value * 1.0
    return value if name is None else FUNCTIONS[name](value, *settings)


def default_epilogue(activation: Any) -> Callable[..., Any]:
    """`activation(alpha * accum + beta * C + bias)`"""
    return functools.partial(linear_combination, *_read_activation(activation))
