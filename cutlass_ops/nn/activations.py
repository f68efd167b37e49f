"""Each stock activation with its derivative, both written as epilogues are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.functions import FUNCTIONS, hardsigmoid, softplus, where
from cutlass_ops.epilogues.stock import stock_formula

IDENTITY = "identity"


def _between(x: Any, low: float, high: float, inside: Any, outside: Any = 0.0) -> Any:
    return where((x > low) & (x < high), inside, outside)


def _sigmoid(x: Any) -> Any:
    s = x.sigmoid()
    return s * (1 - s)


def _gating(x: Any, argument: Any, slope: Any) -> Any:
    """Of `x * sigmoid(argument)`, where `slope` is the argument's own derivative."""
    s = argument.sigmoid()
    return s * (1 + x * (1 - s) * slope)


def _gelu(x: Any) -> Any:
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).erf() + x * (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))


def _gelu_tanh(x: Any) -> Any:
    """(1 + tanh(z)) / 2 is sigmoid(2 z), which has a fast form."""
    linear, square = 2 * math.sqrt(2 / math.pi), x * x
    cubic = 0.044715 * linear
    return _gating(x, x * (linear + cubic * square), linear + 3 * cubic * square)


def _mish(x: Any) -> Any:
    t = softplus(x).tanh()
    return t + x * (1 - t * t) * x.sigmoid()


_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "elu": lambda x, alpha=1.0: where(x > 0, 1.0, alpha * x.exp()),
    "gelu": _gelu,
    "gelu_fast": _gelu_tanh,
    "gelu_new": _gelu_tanh,
    "gelu_quick": lambda x: _gating(x, 1.702 * x, 1.702),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda x: _between(x, -3, 3, 1 / 6),
    "hardswish": lambda x: hardsigmoid(x) + _between(x, -3, 3, x * (1 / 6)),
    "hardtanh": lambda x, low=-1.0, high=1.0: _between(x, low, high, 1.0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, 1.0, slope),
    "mish": _mish,
    "relu": lambda x: where(x <= 0, 0.0, 1.0),
    "relu6": lambda x: _between(x, 0, 6, 1.0),
    "sigmoid": _sigmoid,
    "silu": lambda x: _gating(x, x, 1),
    "softplus": lambda x, beta=1.0, threshold=20.0: where(x * beta > threshold, 1.0, (x * beta).sigmoid()),
    "tanh": lambda x: 1 - x.tanh() ** 2,
    "threshold": lambda x, threshold, value=0.0: where(x <= threshold, 0.0, 1.0),
}
"""At a kink they take PyTorch's side."""


class Activation(NamedTuple):
    name: str
    settings: tuple[float, ...]
    is_gated: bool
    """If so it applies to the first half of the columns, and the second half multiplies it."""

    def check(self) -> None:
        stock_formula((self.name, *self.settings) if self.settings else self.name)

    @property
    def is_trivial(self) -> bool:
        return self.name == IDENTITY and not self.is_gated

    @property
    def needs_input(self) -> bool:
        """For its derivative. The ReLUs' is the same at their result, which is stored anyway."""
        return self.is_gated or self.name not in (IDENTITY, "relu", "relu6")

    def _value(self, x: Any) -> Any:
        return x if self.name == IDENTITY else FUNCTIONS[self.name](x, *self.settings)

    def _chained(self, gradient: Any, x: Any) -> Any:
        return gradient if self.name == IDENTITY else gradient * _DERIVATIVES[self.name](x, *self.settings)

    def apply(self, x: Any) -> Any:
        if not self.is_gated:
            return self._value(x)
        gate, up = x.chunk(2, dim=-1)
        return self._value(gate) * up

    def backward(self, gradient: Any, x: Any, up: Any) -> tuple[list[Any], Any]:
        """The gradient of `x` and, if gated, that of `up`; and the forward result again."""
        value = self._value(x)
        if not self.is_gated:
            return [self._chained(gradient, x)], value
        return [self._chained(gradient * up, x), gradient * value], value * up


def read_activation(activation: Any) -> tuple[str, list[float]]:
    """As an operator takes it. torch.compile traces this, so the name is checked later."""
    if activation is None or isinstance(activation, str):
        return IDENTITY if activation is None else activation, []
    if isinstance(activation, (tuple, list)) and len(activation) > 0 and isinstance(activation[0], str):
        settings = activation[1:]
        if all(isinstance(setting, (int, float)) for setting in settings):
            return activation[0], [float(setting) for setting in settings]
    raise EpilogueError(
        f'activation is {activation!r}. Give None, a name such as "gelu", or a name and its numbers such as'
        ' ("leaky_relu", 0.1).'
    )
