"""The table of scalar operations. Tracing, emitting, evaluating and the tests all walk it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.graph import Derivative, Op

Typing = Literal[
    "float",  # floats in, a float out
    "number",  # integers or floats, of the inputs' common type
    "compare",  # the common type in, a bool out
    "logic",  # bools in, a bool out
    "bits",  # bools or ints
    "select",  # a bool, then two of the common type
]
Slope = Callable[[Any, Any], Any]
"""The derivative of a function of one float, from its argument and its result."""


@dataclass(frozen=True)
class Operation(Op):
    name: str
    """As PyTorch calls it, where PyTorch has it."""
    arity: int
    cuda: str
    """An expression in `{0}`, `{1}`, ... that holds for f32 and f64, and for int64 if `typing` allows."""
    numpy: Callable[..., Any]
    typing: Typing = "float"
    cost: int = 1
    """Roughly, the instructions that it takes. This steers the choice of a tile."""
    fast: str | None = None
    """An f32 form with a slightly larger error, for outputs of 16 bits or fewer."""
    fast_cost: int = 0
    symbol: str | None = None
    """Python's operator for it."""
    integer: str | None = None
    """The form for int64, where C++ leaves `cuda` undefined for some arguments."""
    derivative: Derivative | None = None
    """Written with other operations. One whose result is never a float needs none."""

    def __post_init__(self) -> None:
        _KNOWN[self.description] = self

    @property
    def description(self) -> tuple[Any, ...]:
        """Its fields, but for the functions."""
        rest = self.typing, self.cost, self.fast, self.fast_cost, self.symbol, self.integer
        return self.name, self.arity, self.cuda, *rest


_KNOWN: weakref.WeakValueDictionary[tuple[Any, ...], Operation] = weakref.WeakValueDictionary()


def known_operation(name: str, arity: int, cuda: str, *rest: Any) -> Operation:
    """From its `description`. One that another process defined can be compiled, but has no NumPy form here."""

    def missing(*args: Any) -> Any:
        raise EpilogueError(f"`{name}` was defined in another process. Define it in this one too.")

    return _KNOWN.get((name, arity, cuda, *rest)) or Operation(name, arity, cuda, missing, *rest)


def _erf(x: Any) -> Any:
    from scipy.special import erf  # SciPy takes long to import, and only `reference` needs it.

    return erf(x)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _sign(x: Any) -> Any:
    return np.subtract(x > 0, x < 0, dtype=np.result_type(x))


def _remainder(a: Any, b: Any) -> Any:
    """A zero has the dividend's sign, as in PyTorch."""
    rest = np.fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _power(base: Any, exponent: Any) -> Any:
    if np.result_type(base, exponent).kind == "f":
        return np.power(base, exponent)
    whole = np.power(base, np.maximum(exponent, 0))
    return np.where(exponent < 0, np.where(np.abs(base) == 1, np.where(exponent & 1, base, 1), 0), whole)


def _of_extremum(gradient: Any, is_first: Any, is_second: Any) -> Any:
    """A tie shares the gradient."""
    shared = gradient.where(is_first | is_second, gradient / 2)
    return shared.where(~is_second, 0.0), shared.where(~is_first, 0.0)


def _of_maximum(g: Any, y: Any, a: Any, b: Any) -> Any:
    return _of_extremum(g, a > b, a < b)


def _of_minimum(g: Any, y: Any, a: Any, b: Any) -> Any:
    return _of_extremum(g, a < b, a > b)


def _of_power(g: Any, y: Any, a: Any, b: Any) -> Any:
    return g * (b * a ** (b - 1)).where(b != 0, 0.0), g * (y * a.log()).where((a != 0) | (b < 0), 0.0)


def _of_step(g: Any, y: Any, *args: Any) -> Any:
    return [g.where(False, 0.0)] * len(args)


_GELU_SLOPE = Operation(
    "gelu_slope",
    1,
    "cutlass_ops::gelu_slope({0})",
    lambda x: 0.5 + 0.5 * _erf(x * math.sqrt(0.5)) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    cost=38,
    fast="cutlass_ops::fast::gelu_slope({0})",
    fast_cost=13,
)
"""An operation of its own for the sake of its fast form, which a backward epilogue needs."""


def slope_of_gelu(x: Any, y: Any = None) -> Any:
    return x.derived(_GELU_SLOPE, x.sizes, x.element)


def _slope_of_gelu_tanh(x: Any, y: Any) -> Any:
    """(1 + tanh(z)) / 2 is sigmoid(2 z), which has a fast form."""
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    gate = (x * (linear + cubic * x * x)).sigmoid()
    return gate * (1 + x * (1 - gate) * (linear + 3 * cubic * x * x))


def _infix(
    name: str,
    symbol: str,
    numpy: Callable[..., Any],
    typing: Typing,
    derivative: Derivative | None = None,
    cost: int = 1,
    on_integers: str | None = None,
) -> Operation:
    cuda, integer = f"{{0}} {symbol} {{1}}", on_integers and f"cutlass_ops::{on_integers}({{0}}, {{1}})"
    return Operation(name, 2, cuda, numpy, typing, cost, symbol=symbol, integer=integer, derivative=derivative)


def _call(name: str, numpy: Callable[..., Any], cost: int, slope: Slope | None, function: str = "") -> Operation:
    """Of one float. Without a `slope` it is a step function."""
    derivative = _of_step if slope is None else lambda g, y, x: [g * slope(x, y)]
    return Operation(name, 1, f"{function or name}({{0}})", numpy, cost=cost, derivative=derivative)


def _helper(
    name: str, function: str, numpy: Callable[..., Any], cost: int, derivative: Derivative, symbol: str | None = None
) -> Operation:
    cuda = f"cutlass_ops::{function}({{0}}, {{1}})"
    return Operation(name, 2, cuda, numpy, "number", cost, symbol=symbol, derivative=derivative)


def _signed(name: str, cuda: str, numpy: Callable[..., Any], derivative: Derivative, **others: Any) -> Operation:
    return Operation(name, 1, cuda, numpy, "number", derivative=derivative, **others)


def _activation(name: str, numpy: Callable[..., Any], cost: int, fast_cost: int, slope: Slope) -> Operation:
    exact = _call(name, numpy, cost, slope, f"cutlass_ops::{name}")
    return replace(exact, fast=f"cutlass_ops::fast::{name}({{0}})", fast_cost=fast_cost)


def _of_where(g: Any, y: Any, condition: Any, a: Any, b: Any) -> Any:
    return None, g.where(condition, 0.0), g.where(~condition, 0.0)


_WRAPPING_NEG, _WRAPPING_ABS = "cutlass_ops::wrapping_sub(0, {0})", "cutlass_ops::wrapping_abs({0})"

_TABLE = (
    _infix("add", "+", np.add, "number", lambda g, y, a, b: (g, g), on_integers="wrapping_add"),
    _infix("sub", "-", np.subtract, "number", lambda g, y, a, b: (g, -g), on_integers="wrapping_sub"),
    _infix("mul", "*", np.multiply, "number", lambda g, y, a, b: (g * b, g * a), on_integers="wrapping_mul"),
    _infix("div", "/", np.true_divide, "float", lambda g, y, a, b: (g / b, -g * (y / b)), 10),
    _helper("floor_divide", "floor_divide", np.floor_divide, 40, _of_step, "//"),
    _helper("remainder", "floored_remainder", _remainder, 30, lambda g, y, a, b: (g, -g * (a // b)), "%"),
    _helper("fmod", "truncated_remainder", np.fmod, 30, lambda g, y, a, b: (g, -g * (a / b).trunc())),
    _helper("pow", "power", _power, 60, _of_power, "**"),
    _helper("maximum", "maximum", np.maximum, 1, _of_maximum),
    _helper("minimum", "minimum", np.minimum, 1, _of_minimum),
    _signed("neg", "-{0}", np.negative, lambda g, y, x: [-g], cost=0, symbol="-", integer=_WRAPPING_NEG),
    _signed("abs", "abs({0})", np.abs, lambda g, y, x: [g * x.sign()], cost=0, integer=_WRAPPING_ABS),
    _signed("sign", "({0} > 0) - ({0} < 0)", _sign, _of_step, cost=4),
    _infix("lt", "<", np.less, "compare"),
    _infix("le", "<=", np.less_equal, "compare"),
    _infix("gt", ">", np.greater, "compare"),
    _infix("ge", ">=", np.greater_equal, "compare"),
    _infix("eq", "==", np.equal, "compare"),
    _infix("ne", "!=", np.not_equal, "compare"),
    Operation("logical_and", 2, "{0} && {1}", np.logical_and, "logic"),
    Operation("logical_or", 2, "{0} || {1}", np.logical_or, "logic"),
    Operation("logical_xor", 2, "{0} != {1}", np.logical_xor, "logic"),
    Operation("logical_not", 1, "!{0}", np.logical_not, "logic"),
    _infix("bitwise_and", "&", np.bitwise_and, "bits"),
    _infix("bitwise_or", "|", np.bitwise_or, "bits"),
    _infix("bitwise_xor", "^", np.bitwise_xor, "bits"),
    _infix("bitwise_left_shift", "<<", np.left_shift, "bits", on_integers="shift_left"),
    _infix("bitwise_right_shift", ">>", np.right_shift, "bits", on_integers="shift_right"),
    Operation("bitwise_not", 1, "~{0}", np.invert, "bits", symbol="~"),
    Operation("where", 3, "{0} ? {1} : {2}", np.where, "select", derivative=_of_where),
    _call("exp", np.exp, 8, lambda x, y: y),
    _call("exp2", np.exp2, 5, lambda x, y: y * math.log(2)),
    _call("expm1", np.expm1, 20, lambda x, y: y + 1),
    _call("log", np.log, 20, lambda x, y: 1 / x),
    _call("log2", np.log2, 20, lambda x, y: 1 / (x * math.log(2))),
    _call("log10", np.log10, 21, lambda x, y: 1 / (x * math.log(10))),
    _call("log1p", np.log1p, 25, lambda x, y: 1 / (x + 1)),
    _call("sqrt", np.sqrt, 10, lambda x, y: 0.5 / y),
    _call("rsqrt", lambda x: 1 / np.sqrt(x), 5, lambda x, y: -0.5 * y * y * y),
    _call("erf", _erf, 25, lambda x, y: (-x * x).exp() * (2 / math.sqrt(math.pi))),
    _call("tanh", np.tanh, 16, lambda x, y: 1 - y * y),
    _call("sin", np.sin, 30, lambda x, y: x.cos()),
    _call("cos", np.cos, 30, lambda x, y: -x.sin()),
    _call("round", np.rint, 4, None, "rint"),
    _call("floor", np.floor, 4, None),
    _call("ceil", np.ceil, 4, None),
    _call("trunc", np.trunc, 4, None),
    _activation("sigmoid", _sigmoid, 18, 8, lambda x, y: y * (1 - y)),
    _activation("silu", lambda x: x * _sigmoid(x), 18, 8, lambda x, y: x.sigmoid() * (1 + x * (1 - x.sigmoid()))),
    _activation("gelu", _gelu, 28, 10, slope_of_gelu),
    _activation("gelu_tanh", _gelu_tanh, 22, 6, _slope_of_gelu_tanh),
)

OPERATIONS = {operation.name: operation for operation in _TABLE}
