"""The epilogue of a plan that was given none. It is traced like any user's function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.applying import as_number
from cutlass_ops.epilogues.functions import FUNCTIONS, where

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


def stock_formula(activation: Any) -> Callable[..., Any]:
    """`activation(alpha * accum + beta * C + bias)`"""
    name, settings = _read_activation(activation)

    def linear_combination(accum: Any, alpha: Any = 1, beta: Any = 0, C: Any = None, bias: Any = None) -> Any:
        value = alpha * accum
        if C is not None:
            # A beta of 0 must hide NaN in C. For a number the plan sees to that, by not reading C.
            value = value + (where(beta == 0, 0, beta * C) if beta.stored else beta * C)
        if bias is not None:
            value = value + bias
        return value if name is None else FUNCTIONS[name](value, *settings)

    return linear_combination
