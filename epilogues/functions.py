"""Element-wise functions with PyTorch's signatures. They take traced values, torch tensors or arrays."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import BOOL, I64
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Expression
from cutlass_ops.epilogues.applying import apply, check_fits, converted, filler, promoted, torch_of, with_derivative
from cutlass_ops.epilogues.graph import Arange, Arrange, Derivative
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.recording import Recording, dynamic_size_in
from cutlass_ops.epilogues.values import Number, Traced, as_number, as_scalar, computed, is_traced, kind_of


def _function_for(operation: Operation) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if len(args) != operation.arity:
            raise EpilogueError(f"`{operation.name}` takes {operation.arity} arguments, but got {len(args)}.")
        return apply(operation, *args)

    function.__name__ = function.__qualname__ = operation.name
    return function


def define_operation(
    name: str,
    cuda: str,
    numpy: Callable[..., Any],
    *,
    arity: int | None = None,
    cost: int = 10,
    derivative: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Makes an operation on floats that epilogues can call like any other function.

    `cuda` is a CUDA C++ expression with `{0}`, `{1}`, ... for the arguments; it is compiled as it stands.
    `numpy` computes the same on arrays, for `reference` and for calls outside a trace. `cost` is a rough
    count of instructions, which steers the choice of a tile. `derivative` is traced, and maps the arguments to the
    partial derivative by each.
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
    if derivative is not None and not callable(derivative):
        raise EpilogueError(f"The derivative of {name} is {derivative!r}, but must be a function.")
    chained = None if derivative is None else functools.partial(_chained, name, derivative)
    return _function_for(Operation(name, arity or max(used) + 1, cuda, numpy, cost=cost, derivative=chained))


def _chained(name: str, partials: Callable[..., Any], gradient: Any, y: Any, *args: Any) -> list[Any]:
    found = partials(*args)
    slopes = found if isinstance(found, tuple | list) else [found]
    if len(slopes) != len(args) or any(slope is None for slope in slopes):
        raise EpilogueError(f"The derivative of {name} must return one value for each of its {len(args)} arguments.")
    return [gradient * slope for slope in slopes]


def _is_whole(x: Any) -> bool:
    """Whether it is a traced tensor of integers or bools."""
    return is_traced(x) and x.element.kind != "float"


def _floats(x: Any) -> Any:
    return promoted(x, to_float=True)[0]


def _copy(x: Traced) -> Traced:
    return Traced.of(x.recording, x.node)


def _rounding(name: str) -> Callable[[Any], Any]:
    def function(x: Any, decimals: int = 0) -> Any:
        if decimals > 0:
            return apply("div", apply(name, apply("mul", x, 10.0**decimals)), 10.0**decimals)
        if decimals < 0:
            return apply("mul", apply(name, apply("div", x, 10.0**-decimals)), 10.0**-decimals)
        return _copy(x) if _is_whole(x) else apply(name, x)

    function.__name__ = function.__qualname__ = name
    return function


PRIMITIVES = {name: _function_for(operation) for name, operation in OPERATIONS.items()} | {
    name: _rounding(name) for name in ("round", "floor", "ceil", "trunc")
}


def _with_scaled(name: str, x: Any, other: Any, factor: Any) -> Any:
    if factor is None:
        return apply(name, x, other)
    x, other = promoted(x, other)
    if _is_whole(other) and other.element is not BOOL and kind_of(as_scalar(factor)) == "float":
        raise EpilogueError(f"The factor is a float, but the tensors are {other.element}. Convert them to floats.")
    if _is_whole(other):
        if (scalar := as_scalar(factor)) is not None:  # To subtract, PyTorch adds with the opposite factor.
            check_fits(-scalar if name == "sub" else scalar, other.element)
        factor = converted(other.recording, factor, other.element)
    return apply(name, x, apply("mul", factor, other))


def add(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return _with_scaled("add", x, other, alpha)


def sub(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return _with_scaled("sub", x, other, alpha)


def div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "floor", "trunc"):
        raise EpilogueError(f'rounding_mode is {rounding_mode!r}. Use None, "floor" or "trunc".')
    if rounding_mode != "trunc":
        return apply("floor_divide" if rounding_mode else "div", x, other)
    by_tensor, (x, other) = is_traced(other), promoted(x, other)
    if _is_whole(x):
        return apply("floor_divide", apply("sub", x, apply("fmod", x, other)), other)
    quotient = apply("div", x, other)
    return apply("trunc", filler(quotient, quotient) if by_tensor else quotient)  # PyTorch rounds that one first.


def reciprocal(x: Any) -> Any:
    return apply("div", 1.0, x)


def square(x: Any) -> Any:
    return pow(x, 2)


def _of_power(gradient: Any, y: Any, base: Any, exponent: Any) -> Any:
    return gradient * exponent * (base ** (exponent - 1)).where(exponent != 0, 0.0), None


def pow(x: Any, exponent: Any) -> Any:
    """The exponents that PyTorch treats specially cost a multiplication or a root here too."""
    power = as_scalar(exponent)
    if power is None or not is_traced(x):
        return apply("pow", x, exponent)
    base, passed = promoted(x, power)
    if base.element is BOOL:
        return apply("logical_or", base, apply("logical_not", passed))
    is_known = type(power) is not Number or dynamic_size_in(power.expression, x.recording.operands) is None
    if _is_whole(base) and is_known and power < 0:
        raise EpilogueError("PyTorch does not raise integers to a negative power. Convert them with `.float()`.")
    if _is_whole(base):
        check_fits(power, base.element)
    if type(power) is Number:
        result = apply("pow", base, passed)
        if kind_of(power) == "float":  # The roots differ from `pow` at minus infinity.
            for root, name in ((0.5, "sqrt"), (-0.5, "rsqrt")):
                result = where(computed("eq", power, root), apply(name, base), result)
        return with_derivative(result, _of_power, base, passed)
    if power in (2, 3, 4, -2):
        squared = apply("mul", base, base)
        if power in (2, -2):
            return squared if power == 2 else with_derivative(reciprocal(squared), _of_power, base, passed)
        return apply("mul", squared, base if power == 3 else squared)
    if power in (0.5, -0.5):
        return apply("sqrt" if power > 0 else "rsqrt", base)
    return reciprocal(base) if power == -1 else apply("pow", base, passed)


def where(condition: Any, input: Any, other: Any) -> Any:
    return apply("where", condition, input, other)


def _of_bounded(is_inside: Callable[[Any, Any], Any]) -> Derivative:
    """Of a value that is replaced by a bound unless it is inside that."""
    return lambda g, y, x, bound: (g.where(is_inside(x, bound), 0.0), g.where(~is_inside(x, bound), 0.0))


_OF_CLAMPED = {"maximum": _of_bounded(operator.ge), "minimum": _of_bounded(operator.le)}


def _of_flattened(gradient: Any, y: Any, x: Any, low: Any, high: Any) -> Any:
    """Unlike `clamp`, the activations pass no gradient at a corner."""
    return gradient.where(~((x <= low) | (x >= high)), 0.0), None, None


def _of_rectified(gradient: Any, y: Any, x: Any, high: Any = None) -> Any:
    """By the result, which is usually stored anyway."""
    is_flat = y <= 0 if high is None else (y <= 0) | apply("ge", y, high, rounds=False)
    return gradient.where(~is_flat, 0.0), *[None] * (high is not None)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    bounds = {name: bound for name, bound in (("maximum", min), ("minimum", max)) if bound is not None}
    if not bounds:
        raise EpilogueError("`clamp` needs `min`, `max` or both.")
    x, *limits = promoted(x, *bounds.values())
    for (name, bound), limit in zip(bounds.items(), limits, strict=True):
        if _is_whole(x):
            check_fits(bound, x.element)
        x = with_derivative(apply(name, x, limit), _OF_CLAMPED[name], x, limit)
    return x


def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return where(mask, filler(x, value), x)


def isnan(x: Any) -> Any:
    return apply("ne", x, x, rounds=False)


def isinf(x: Any) -> Any:
    return apply("eq", apply("abs", _floats(x)), math.inf)


def isfinite(x: Any) -> Any:
    return apply("lt", apply("abs", _floats(x)), math.inf)


def lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    start, end, *_ = promoted(start, end, weight, to_float=True)
    if is_traced(start) and is_traced(weight):
        weight = converted(start.recording, weight, start.element)
    span = apply("sub", end, start)
    from_start = apply("add", start, apply("mul", weight, span))
    from_end = apply("sub", end, apply("mul", span, apply("sub", 1, weight)))
    if (known := as_number(weight)) is not None:
        return from_start if abs(known) < 0.5 else from_end
    return where(apply("lt", apply("abs", weight), 0.5, rounds=False), from_start, from_end)


def addcmul(x: Any, tensor1: Any, tensor2: Any, *, value: Any = None) -> Any:
    x, tensor1, tensor2 = promoted(x, tensor1, tensor2)
    product = apply("mul", tensor1, tensor2)
    if value is not None and _is_whole(product):  # On a GPU it takes any int64, and the result wraps.
        wide = converted(product.recording, product, I64)
        product = converted(product.recording, apply("mul", filler(wide, value), wide), product.element)
    elif value is not None:
        product = apply("mul", value, product)
    return apply("add", x, product)


def relu(x: Any) -> Any:
    return with_derivative(apply("maximum", x, 0), _of_rectified, x)


def relu6(x: Any) -> Any:
    return with_derivative(clamp(x, 0, 6), _of_rectified, x, 6)


def hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    if _is_whole(x):
        return clamp(x, filler(x, min_val), filler(x, max_val))
    return with_derivative(clamp(x, min_val, max_val), _of_flattened, x, min_val, max_val)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    x = _floats(x)
    return where(apply("gt", x, 0), x, apply("mul", x, negative_slope))


def _of_elu(gradient: Any, y: Any, x: Any, alpha: Any) -> Any:
    """By its operations, the branch that is not taken would give 0 times infinity."""
    return gradient.where(x > 0, gradient * alpha * x.exp()), None


def elu(x: Any, alpha: Any = 1.0) -> Any:
    x = _floats(x)
    y = where(apply("gt", x, 0), x, apply("mul", apply("expm1", x), alpha))
    return with_derivative(y, _of_elu, x, alpha)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise EpilogueError(f'approximate is {approximate!r}. Use "none" or "tanh".')
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


def gelu_quick(x: Any) -> Any:
    return apply("mul", x, apply("sigmoid", apply("mul", x, 1.702)))


def hardsigmoid(x: Any) -> Any:
    return apply("mul", relu6(apply("add", _floats(x), 3)), 1 / 6)


def _of_hardswish(gradient: Any, y: Any, x: Any) -> Any:
    is_flat, is_linear = apply("le", x, -3, rounds=False), apply("ge", x, 3, rounds=False)
    return [gradient.where(is_linear, gradient * (x * (1 / 3) + 0.5)).where(~is_flat, 0.0)]


def hardswish(x: Any) -> Any:
    return with_derivative(apply("mul", x, hardsigmoid(x)), _of_hardswish, x)


def _of_softplus(gradient: Any, y: Any, x: Any, beta: Any, threshold: Any) -> Any:
    return gradient.where(apply("gt", x * beta, threshold, rounds=False), gradient * (x * beta).sigmoid()), None, None


def softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = apply("mul", x := _floats(x), beta)
    y = where(apply("gt", scaled, threshold, rounds=False), x, div(apply("log1p", apply("exp", scaled)), beta))
    return with_derivative(y, _of_softplus, x, beta, threshold)


def mish(x: Any) -> Any:
    return apply("mul", x, apply("tanh", softplus(x)))


def threshold(x: Any, threshold: Any, value: Any = 0.0) -> Any:
    is_checked = _is_whole(x) or as_number(threshold) is not None
    return where(apply("le", x, filler(x, threshold) if is_checked else threshold), filler(x, value), x)


def counting(recording: Recording, length: Expression) -> Traced:
    """The traced vector 0, 1, ... of this length."""
    return Traced.of(recording, recording.add(Arange(length), (), (length,), I64))


def _positions(x: Any, dim: int) -> Any:
    if len(getattr(x, "shape", ())) < -dim:
        raise EpilogueError(f"Row and column indices need a matrix, such as the accumulator, but got {x!r}.")
    if is_traced(x):
        vector = counting(x.recording, x.sizes[dim])
        return vector.viewed(Arrange((0, None)), (x.sizes[dim], 1)) if dim == -2 else vector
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


def __getattr__(name: str) -> Any:
    """Where pickle looks for the functions that are made from the table."""
    if name not in PRIMITIVES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return PRIMITIVES[name]
