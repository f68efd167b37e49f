"""One use of each operation, written for real torch tensors. The CPU and GPU tests both walk these."""

import math

import torch
import torch.nn.functional as F

from cutlass_ops import epilogues
from cutlass_ops.epilogues.operations import OPERATIONS

SPECIAL_VALUES = [
    *(0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 2.0, -2.0, 3.0, -3.0, 6.0, 20.0, 21.0, -20.0),
    *(100.0, -100.0, 1e-3, 1e4, math.inf, -math.inf, math.nan),
]

NAMED_ACTIVATIONS = (
    *("elu", "gelu", "gelu_fast", "gelu_new", "gelu_quick", "gelu_tanh", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "softplus", "tanh", "threshold"),
)
"""Those that docs/api.md lists for `activation`."""
_OF_FLOATS = {name: each.arity for name, each in OPERATIONS.items() if each.typing == "float" and hasattr(torch, name)}
"""A new row of the table is tested without a line here."""
_UNARY = "abs neg sign reciprocal square isnan isinf isfinite logical_not relu tril triu".split()  # noqa: SIM905
_UNARY += [name for name, arity in _OF_FLOATS.items() if arity == 1]
_ACTIVATIONS = "silu gelu hardswish hardsigmoid hardtanh relu6 softplus elu mish leaky_relu".split()  # noqa: SIM905
_BINARY = "add sub mul maximum minimum remainder fmod floor_divide lt le gt ge eq ne".split()  # noqa: SIM905
_BINARY += ["logical_and", "logical_or", "logical_xor"]


def _of_x(function):
    return lambda x, y: function(x)


FLOAT_CASES = {
    **{name: _of_x(getattr(torch, name)) for name in _UNARY},
    **{name: _of_x(getattr(F, name)) for name in _ACTIVATIONS},
    **{
        name: getattr(torch, name)
        for name in (*_BINARY, "pow", *(name for name, arity in _OF_FLOATS.items() if arity == 2))
    },
    **{f"power {p}": (lambda x, y, p=p: x**p) for p in (2, 3, 4, 0.5, -0.5, -1, -2, 1.5)},
    "two to the": lambda x, y: 2**x,
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "gelu_fast": lambda x, y: epilogues.gelu_fast(x),
    "gelu_new": lambda x, y: epilogues.gelu_new(x),
    "gelu_quick": lambda x, y: epilogues.gelu_quick(x),
    "leaky_relu 0.2": lambda x, y: F.leaky_relu(x, 0.2),
    "softplus 2 5": lambda x, y: F.softplus(x, beta=2, threshold=5),
    "threshold": lambda x, y: F.threshold(x, 0.5, -7.0),
    "clamp": lambda x, y: x.clamp(-1, 2),
    "clamp to a tensor": lambda x, y: x.clamp(min=y),
    "where": lambda x, y: torch.where((x > 0) & ~(y > 1) | (x == y), x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -math.inf),
    "nan_to_num": lambda x, y: x.nan_to_num(1.0, 2.0, 3.0),
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=2),
    "halved": lambda x, y: x / 2,
    "indices": lambda x, y: epilogues.row_index(x) * 1000 + epilogues.column_index(x),
}

INTEGER_CASES = {
    **{name: getattr(torch, name) for name in (*_BINARY, "bitwise_and", "bitwise_or", "bitwise_xor")},
    **{name: _of_x(getattr(torch, name)) for name in ("abs", "neg", "sign", "bitwise_not", "relu", "round")},
    "shifts": lambda x, y: (x << 3) + (y >> 2),
    "truncating division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "power": lambda x, y: (x % 7) ** (y % 11),
    "square": lambda x, y: x**2,
    "clamp": lambda x, y: x.clamp(-5, 2**24 + 1),
    "wrap to int16": lambda x, y: x.short(),
}
