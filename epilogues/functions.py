"""Element-wise functions with PyTorch's signatures. They take traced values, torch tensors or arrays."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.applying import apply, as_number, torch_of
from cutlass_ops.epilogues.graph import Access, Axis, Counting
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.values import Size, Symbolic, Traced


def _function_for(operation: Operation) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if len(args) != operation.arity:
            raise EpilogueError(f"`{operation.name}` takes {operation.arity} arguments, but got {len(args)}.")
        return apply(operation, *args)

    function.__name__ = function.__qualname__ = operation.name
    return function


def define_operation(
    name: str, cuda: str, numpy: Callable[..., Any], *, arity: int | None = None, cost: int = 10
) -> Callable[..., Any]:
    """Makes an operation on floats that epilogues can call like any other function.

    `cuda` is a CUDA C++ expression with `{0}`, `{1}`, ... for the arguments; it is compiled as it stands.
    `numpy` computes the same on arrays, for `reference` and for calls outside a trace. `cost` is a rough
    count of instructions, which steers the choice of a tile.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise EpilogueError(f"An operation's name must be an identifier, but got {name!r}.")
    used = {int(index) for index in re.findall(r"\{(\d+)\}", cuda)} if isinstance(cuda, str) else set()
    if not used or (arity is not None and max(used) >= arity):
        raise EpilogueError(
            f"The CUDA form of {name} is {cuda!r}. Write an expression with {{0}}, {{1}}, ... for its"
            f" {'' if arity is None else f'{arity} '}arguments, such as '{{0}} * expf({{1}})'."
        )
    if not callable(numpy):
        raise EpilogueError(f"The NumPy form of {name} is {numpy!r}, but must be a function.")
    return _function_for(Operation(name, arity or max(used) + 1, cuda, numpy, cost=cost))


def _is_float(x: Any) -> bool:
    return not isinstance(x, Size | Traced) or (isinstance(x, Traced) and x.kind == "float")


def _rounding(name: str) -> Callable[[Any], Any]:
    def function(x: Any, decimals: int = 0) -> Any:
        if decimals:
            return apply("div", apply(name, apply("mul", x, 10.0**decimals)), 10.0**decimals)
        return apply(name, x) if _is_float(x) else apply("add", x, 0)

    return function


PRIMITIVES = {name: _function_for(operation) for name, operation in OPERATIONS.items()} | {
    name: _rounding(name) for name in ("round", "floor", "ceil", "trunc")
}


def add(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return apply("add", x, other if alpha is None else apply("mul", alpha, other))


def sub(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return apply("sub", x, other if alpha is None else apply("mul", alpha, other))


def div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return apply("floor_divide", x, other)
    if rounding_mode == "trunc":
        return apply("floor_divide", apply("sub", x, apply("fmod", x, other)), other)
    if rounding_mode is not None:
        raise EpilogueError(f'rounding_mode is {rounding_mode!r}. Use None, "floor" or "trunc".')
    divisor = as_number(other)
    if divisor and abs(math.frexp(divisor)[0]) == 0.5 and 2**-100 < abs(divisor) < 2**100:
        return apply("mul", x, 1 / divisor)  # Exact for a power of two, and ten times cheaper.
    return apply("div", x, other)


def reciprocal(x: Any) -> Any:
    return apply("div", 1.0, x)


def square(x: Any) -> Any:
    return apply("mul", x, x)


def pow(x: Any, exponent: Any) -> Any:
    """The exponents that PyTorch treats specially cost a multiplication or a root here too."""
    power = as_number(exponent)
    if power is not None and isinstance(x, Symbolic):
        if power in (2, 3, 4):
            base = x if _is_float(x) or isinstance(power, int) else apply("mul", x, 1.0)
            squared = square(base)
            return squared if power == 2 else apply("mul", squared, base if power == 3 else squared)
        if power in (0.5, -0.5):
            return apply("sqrt" if power > 0 else "rsqrt", x)
        if power < 0 and (power in (-1, -2) or not _is_float(x)):
            return reciprocal(x if power == -1 else pow(x, float(-power)))
    return apply("pow", x, exponent)


def where(condition: Any, input: Any, other: Any) -> Any:
    return apply("where", condition, input, other)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise EpilogueError("`clamp` needs `min`, `max` or both.")
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return where(mask, value, x)


def isnan(x: Any) -> Any:
    return apply("ne", x, x)


def isinf(x: Any) -> Any:
    return apply("eq", apply("abs", x), math.inf)


def isfinite(x: Any) -> Any:
    return apply("lt", apply("abs", x), math.inf)


def lerp(start: Any, end: Any, weight: Any) -> Any:
    return apply("add", start, apply("mul", weight, apply("sub", end, start)))


def addcmul(x: Any, tensor1: Any, tensor2: Any, *, value: Any = None) -> Any:
    return add(x, apply("mul", tensor1, tensor2), alpha=value)


def relu(x: Any) -> Any:
    return apply("maximum", x, 0)


def relu6(x: Any) -> Any:
    return clamp(x, 0, 6)


def hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    return clamp(x, min_val, max_val)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return where(apply("gt", x, 0), x, apply("mul", x, negative_slope))


def elu(x: Any, alpha: Any = 1.0) -> Any:
    return where(apply("gt", x, 0), x, apply("mul", apply("expm1", x), alpha))


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise EpilogueError(f'approximate is {approximate!r}. Use "none" or "tanh".')
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


def gelu_quick(x: Any) -> Any:
    return apply("mul", x, apply("sigmoid", apply("mul", x, 1.702)))


def hardsigmoid(x: Any) -> Any:
    return apply("mul", relu6(apply("add", x, 3)), 1 / 6)


def hardswish(x: Any) -> Any:
    return apply("mul", x, hardsigmoid(x))


def softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = apply("mul", x, beta)
    return where(apply("gt", scaled, threshold), x, div(apply("log1p", apply("exp", scaled)), beta))


def mish(x: Any) -> Any:
    return apply("mul", x, apply("tanh", softplus(x)))


def threshold(x: Any, threshold: Any, value: Any = 0.0) -> Any:
    return where(apply("le", x, threshold), value, x)


def counting(like: Symbolic, length: Any, trailing_axes: int = 0) -> Traced:
    """The traced vector 0, 1, ... of this length, followed by axes of extent 1."""
    node = like.recorder.add(Access(Counting(length), (Axis(0), *[None] * trailing_axes)), (), "int")
    return Traced(like.recorder, node, (length, *[1] * trailing_axes))


def _positions(x: Any, dim: int) -> Any:
    if len(getattr(x, "shape", ())) < -dim:
        raise EpilogueError(f"Row and column indices need a matrix, such as the accumulator, but got {x!r}.")
    if isinstance(x, Traced):
        return counting(x, x.sizes[dim], -1 - dim)
    torch = torch_of(x)
    positions = np.arange(x.shape[dim]) if torch is None else torch.arange(x.shape[dim], device=x.device)
    return positions[:, None] if dim == -2 else positions


def row_index(x: Any) -> Any:
    """The integer row of each element of `x`, with shape (rows, 1)."""
    return _positions(x, -2)


def column_index(x: Any) -> Any:
    """The integer column of each element of `x`, with shape (columns,)."""
    return _positions(x, -1)


def tril(x: Any, diagonal: Any = 0) -> Any:
    return where(apply("le", apply("sub", column_index(x), row_index(x)), diagonal), x, False)


def triu(x: Any, diagonal: Any = 0) -> Any:
    return where(apply("ge", apply("sub", column_index(x), row_index(x)), diagonal), x, False)


_COMPOSITES: tuple[Callable[..., Any], ...] = (
    *(add, sub, div, reciprocal, square, pow, where, clamp, masked_fill, isnan, isinf, isfinite, lerp, addcmul),
    *(relu, relu6, hardtanh, leaky_relu, elu, gelu, gelu_quick, hardsigmoid, hardswish, softplus, mish, threshold),
    *(row_index, column_index, tril, triu),
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **PRIMITIVES,
    **{function.__name__: function for function in _COMPOSITES},
    # Two other libraries' names for the tanh form, which they only bracket differently.
    "gelu_fast": PRIMITIVES["gelu_tanh"],
    "gelu_new": PRIMITIVES["gelu_tanh"],
}
"""Everything element-wise, under its one main name."""
