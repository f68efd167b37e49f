"""What a layer's `activation` may be, as a text that an operator can carry and as a traced function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.applying import with_derivative
from cutlass_ops.epilogues.epilogue_function import default_epilogue
from cutlass_ops.epilogues.functions import FUNCTIONS
from cutlass_ops.frameworks.torch_compile import decode, encode, guard_on
from cutlass_ops.pytorch.recorded import is_recorded, recorded, replay

IDENTITY = "identity"

Given = str | tuple[Any, ...] | Callable[[Any], Any] | None
"""What a user passes as `activation`."""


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


class Activation(NamedTuple):
    name: str
    """Or the text of a recorded function."""
    settings: tuple[float, ...]

    def check(self) -> None:
        if not is_recorded(self.name):
            default_epilogue((self.name, *self.settings) if self.settings else self.name)

    def apply(self, x: Any) -> Any:
        if is_recorded(self.name):
            return with_derivative(replay(self.name, x), lambda gradient, y, x: [replay(self.name, x, gradient)], x)
        return x if self.name == IDENTITY else FUNCTIONS[self.name](x, *self.settings)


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
