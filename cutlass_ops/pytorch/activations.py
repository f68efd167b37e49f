"""Each built-in activation with its derivative, both written as epilogues are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.epilogue_function import default_epilogue
from cutlass_ops.epilogues.functions import FUNCTIONS, hardsigmoid, softplus, where
from cutlass_ops.frameworks.torch_compile import decode, encode, guard_on
from cutlass_ops.pytorch.recorded import is_recorded, recorded, replay

IDENTITY = "identity"

Given = str | tuple[Any, ...] | Callable[[Any], Any] | None
"""What a user passes as `activation`."""

_IS_FLAT: dict[str, Callable[..., Any]] = {
    "hardsigmoid": lambda x: ~((x > -3) & (x < 3)),
    "hardswish": lambda x: x <= -3,
    "hardtanh": lambda x, low=-1.0, high=1.0: (x <= low) | (x >= high),
    "relu": lambda x: x <= 0,
    "relu6": lambda x: (x <= 0) | (x >= 6),
    "threshold": lambda x, threshold, value=0.0: x <= threshold,
}
"""There the gradient is 0, even if the incoming one is infinite. At a kink they take PyTorch's side."""


def _squared_relu(x: Any) -> Any:
    return x.relu().square()


def _clipped_gelu(x: Any) -> Any:
    return torch.nn.functional.gelu(x).clamp(-10, 10)


def _laplace(x: Any) -> Any:
    return 0.5 + 0.5 * ((x - 0.707107) / (0.282095 * math.sqrt(2))).erf()


_HUGGING_FACE_NAMES: dict[str, Any] = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"),
    **{"gelu_python": "gelu", "quick_gelu": "gelu_quick", "swish": "silu", "linear": IDENTITY},
    **{"relu2": _squared_relu, "gelu_10": _clipped_gelu, "laplace": _laplace},
}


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


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return where(x > 0, 1.0, alpha * x.exp())


def _leaky_relu(x: Any, slope: float = 0.01) -> Any:
    return where(x > 0, 1.0, slope)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return where(x * beta > threshold, 1.0, (x * beta).sigmoid())


def _mish(x: Any) -> Any:
    t = softplus(x).tanh()
    return t + x * (1 - t * t) * x.sigmoid()


_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "elu": _elu,
    "gelu": _gelu,
    "gelu_fast": _gelu_tanh,
    "gelu_new": _gelu_tanh,
    "gelu_quick": lambda x: _gating(x, 1.702 * x, 1.702),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda x: 1 / 6,
    "hardswish": lambda x: hardsigmoid(x) + where(x < 3, x * (1 / 6), 0.0),
    "leaky_relu": _leaky_relu,
    "mish": _mish,
    "sigmoid": _sigmoid,
    "silu": lambda x: _gating(x, x, 1),
    "softplus": _softplus,
    "tanh": lambda x: 1 - x.tanh() ** 2,
}
"""Where they are not flat. The others have a slope of 1 there."""


class Activation(NamedTuple):
    name: str
    """Or the text of a recorded function."""
    settings: tuple[float, ...]
    is_gated: bool
    """If so it applies to the first half of the columns, and the second half multiplies it."""

    def check(self) -> None:
        if not is_recorded(self.name):
            default_epilogue((self.name, *self.settings) if self.settings else self.name)

    @property
    def is_trivial(self) -> bool:
        return self.name == IDENTITY and not self.is_gated

    @property
    def needs_input(self) -> bool:
        """For its derivative. The ReLUs' is the same at their result, which is stored anyway."""
        return self.is_gated or self.name not in (IDENTITY, "relu", "relu6")

    def _value(self, x: Any) -> Any:
        if is_recorded(self.name):
            return replay(self.name, x)
        return x if self.name == IDENTITY else FUNCTIONS[self.name](x, *self.settings)

    def _chained(self, gradient: Any, x: Any) -> Any:
        if is_recorded(self.name):
            return replay(self.name, x, gradient)
        if self.name in _DERIVATIVES:
            gradient = gradient * _DERIVATIVES[self.name](x, *self.settings)
        return where(_IS_FLAT[self.name](x, *self.settings), 0.0, gradient) if self.name in _IS_FLAT else gradient

    def apply(self, x: Any, up: Any = None) -> Any:
        """`up` is the second half, if that is apart."""
        if not self.is_gated:
            return self._value(x)
        gate, up = x.chunk(2, dim=-1) if up is None else (x, up)
        return self._value(gate) * up

    def backward(self, gradient: Any, x: Any, up: Any) -> tuple[list[Any], Any]:
        """The gradient of `x` and, if gated, that of `up`; and the forward result again."""
        value = self._value(x)
        if not self.is_gated:
            return [self._chained(gradient, x)], value
        return [self._chained(gradient * up, x), gradient * value], value * up


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _text_in_graph(function: tuple[Any, ...], dtype: torch.dtype) -> str:
    text, check, _ = recorded(decode(function), dtype)
    if check is not None:
        guard_on(check)
    return text


def _resolved(activation: Given) -> Any:
    """A function, or a name with its settings."""
    if activation is None or isinstance(activation, str):
        activation = IDENTITY if activation is None else _HUGGING_FACE_NAMES.get(activation, activation)
        return activation if callable(activation) else (activation, [])
    if callable(activation) and not isinstance(activation, type):
        return activation
    if isinstance(activation, (tuple, list)) and len(activation) > 0 and isinstance(activation[0], str):
        settings = activation[1:]
        if all(isinstance(setting, (int, float)) for setting in settings):
            return activation[0], [float(setting) for setting in settings]
    raise EpilogueError(
        f'activation is {activation!r}. Give None, a function, a name such as "gelu", or a name and its numbers such as'
        ' ("leaky_relu", 0.1).'
    )


def read_activation(activation: Given, dtype: torch.dtype) -> tuple[str, list[float]]:
    """As an operator takes it. torch.compile traces this, so the name is checked later."""
    found = _resolved(activation)
    if isinstance(found, tuple):
        return found
    is_in_graph = torch.compiler.is_dynamo_compiling()
    return _text_in_graph(encode(found), dtype) if is_in_graph else recorded(found, dtype).text, []


def in_torch(activation: Given, x: torch.Tensor) -> torch.Tensor:
    """By PyTorch's own operations."""
    found = _resolved(activation)
    if not isinstance(found, tuple):
        return found(x)
    name, settings = found
    if name in ("gelu_tanh", "gelu_fast", "gelu_new"):
        return torch.nn.functional.gelu(x, approximate="tanh")
    if name == "gelu_quick":
        return x * (1.702 * x).sigmoid()
    if name == "threshold" and len(settings) == 1:
        settings = [*settings, 0.0]
    return x if name == IDENTITY else getattr(torch.nn.functional, name)(x, *settings)
