"""The table of scalar operations. Tracing, emitting, evaluating and the tests all walk it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cutlass_ops.epilogues.graph import Op

Typing = Literal[
    "float",  # floats in, a float out
    "number",  # integers or floats, of the inputs' common type
    "compare",  # the common type in, a bool out
    "logic",  # bools in, a bool out
    "bits",  # bools or ints
    "select",  # a bool, then two of the common type
]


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


def _infix(
    name: str, symbol: str, numpy: Callable[..., Any], typing: Typing, cost: int = 1, on_integers: str | None = None
) -> Operation:
    integer = on_integers and f"cutlass_ops::{on_integers}({{0}}, {{1}})"
    return Operation(name, 2, f"{{0}} {symbol} {{1}}", numpy, typing, cost, symbol=symbol, integer=integer)


def _call(name: str, numpy: Callable[..., Any], cost: int, function: str | None = None) -> Operation:
    return Operation(name, 1, f"{function or name}({{0}})", numpy, cost=cost)


def _helper(name: str, function: str, numpy: Callable[..., Any], cost: int, symbol: str | None = None) -> Operation:
    return Operation(name, 2, f"cutlass_ops::{function}({{0}}, {{1}})", numpy, "number", cost, symbol=symbol)


def _activation(name: str, numpy: Callable[..., Any], cost: int, fast_cost: int) -> Operation:
    exact, fast = f"cutlass_ops::{name}({{0}})", f"cutlass_ops::fast::{name}({{0}})"
    return Operation(name, 1, exact, numpy, cost=cost, fast=fast, fast_cost=fast_cost)


_TABLE = (
    _infix("add", "+", np.add, "number", on_integers="wrapping_add"),
    _infix("sub", "-", np.subtract, "number", on_integers="wrapping_sub"),
    _infix("mul", "*", np.multiply, "number", on_integers="wrapping_mul"),
    _infix("div", "/", np.true_divide, "float", 10),
    _helper("floor_divide", "floor_divide", np.floor_divide, 40, "//"),
    _helper("remainder", "floored_remainder", _remainder, 30, "%"),
    _helper("fmod", "truncated_remainder", np.fmod, 30),
    _helper("pow", "power", _power, 60, "**"),
    _helper("maximum", "maximum", np.maximum, 1),
    _helper("minimum", "minimum", np.minimum, 1),
    Operation("neg", 1, "-{0}", np.negative, "number", 0, symbol="-", integer="cutlass_ops::wrapping_sub(0, {0})"),
    Operation("abs", 1, "abs({0})", np.abs, "number", 0, integer="cutlass_ops::wrapping_abs({0})"),
    Operation("sign", 1, "({0} > 0) - ({0} < 0)", _sign, "number", 4),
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
    Operation("where", 3, "{0} ? {1} : {2}", np.where, "select"),
    _call("exp", np.exp, 8),
    _call("exp2", np.exp2, 5),
    _call("expm1", np.expm1, 20),
    _call("log", np.log, 20),
    _call("log2", np.log2, 20),
    _call("log10", np.log10, 21),
    _call("log1p", np.log1p, 25),
    _call("sqrt", np.sqrt, 10),
    _call("rsqrt", lambda x: 1 / np.sqrt(x), 5),
    _call("erf", _erf, 25),
    _call("tanh", np.tanh, 16),
    _call("sin", np.sin, 30),
    _call("cos", np.cos, 30),
    _call("round", np.rint, 4, "rint"),
    _call("floor", np.floor, 4),
    _call("ceil", np.ceil, 4),
    _call("trunc", np.trunc, 4),
    _activation("sigmoid", _sigmoid, 18, 8),
    _activation("silu", lambda x: x * _sigmoid(x), 18, 8),
    _activation("gelu", _gelu, 28, 10),
    _activation("gelu_tanh", _gelu_tanh, 22, 6),
)

OPERATIONS = {operation.name: operation for operation in _TABLE}
