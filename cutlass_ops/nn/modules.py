"""The layers as modules, whose state dicts are those of their `torch.nn` equivalents."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.nn.activations import Activation, read_activation
from cutlass_ops.nn.functional import ActivationName, gated_mlp, linear

_STORED_AS = {
    "gate_up_weight": ("gate_proj.weight", "up_proj.weight"),
    "gate_up_bias": ("gate_proj.bias", "up_proj.bias"),
    "down_weight": ("down_proj.weight",),
    "down_bias": ("down_proj.bias",),
}
"""Each parameter of a `GatedMLP` is these entries of its state dict, one below the other."""


def _check(activation: ActivationName, **sizes: Any) -> None:
    name, settings = read_activation(activation)
    Activation(name, tuple(settings), False).check()
    for label, size in sizes.items():
        if not hasattr(size, "__index__") or size < 0:
            raise OperandError(f"{label} is {size!r}, but must be an integer and not negative.")


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` and then an activation, as one kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: ActivationName = None,
    ) -> None:
        _check(activation, in_features=in_features, out_features=out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class GatedMLP(torch.nn.Module):  # type: ignore[misc]
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, Llama's MLP, as two kernels.

    One kernel reads both the gate's and the up projection's weights, so they are one parameter.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: ActivationName = "silu",
    ) -> None:
        _check(activation, hidden_size=hidden_size, intermediate_size=intermediate_size)
        super().__init__()
        self.hidden_size, self.intermediate_size, self.activation = hidden_size, intermediate_size, activation

        def parameter(*shape: int) -> Tensor:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.gate_up_weight = parameter(2 * intermediate_size, hidden_size)
        self.register_parameter("gate_up_bias", parameter(2 * intermediate_size) if bias else None)
        self.down_weight = parameter(hidden_size, intermediate_size)
        self.register_parameter("down_bias", parameter(hidden_size) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """From the distribution that `torch.nn.Linear` uses."""
        for name, parameter in self.named_parameters(recurse=False):
            inputs = self.intermediate_size if name.startswith("down") else self.hidden_size
            bound = 1 / math.sqrt(max(inputs, 1))
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return gated_mlp(x, self.gate_up_weight, self.gate_up_bias, self.down_weight, self.down_bias, self.activation)

    def extra_repr(self) -> str:
        has_bias = self.down_bias is not None
        return f"{self.hidden_size}, {self.intermediate_size}, bias={has_bias}, activation={self.activation!r}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, keys in _STORED_AS.items():
            if (whole := destination.pop(prefix + name, None)) is not None:
                parts = whole.chunk(len(keys)) if len(keys) > 1 else [whole]
                destination.update({prefix + key: part for key, part in zip(keys, parts, strict=True)})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """`state` is torch's own copy. As for any module, what is missing or does not fit keeps its values."""
        _, _, missing, _, errors = rest
        for name, keys in _STORED_AS.items():
            if (parameter := self._parameters.get(name)) is None or prefix + name in state:
                continue
            parts, found = list(parameter.detach().chunk(len(keys))), None
            for index, key in enumerate(prefix + key for key in keys):
                if (part := state.pop(key, None)) is None:
                    missing.append(key)
                elif (shape := getattr(part, "shape", None)) != parts[index].shape:
                    errors.append(f"size mismatch for {key}: it has shape {shape}, but needs {parts[index].shape}.")
                else:
                    parts[index] = found = part
            state[prefix + name] = parameter if found is None else _joined(parts, found)
        super()._load_from_state_dict(state, prefix, *rest)


def _joined(parts: list[Tensor], given: Tensor) -> Tensor:
    """On the device of a part that was given. One that was not may still be on the meta device."""
    if len(parts) == 1:
        return given
    return torch.cat([torch.empty_like(given) if part.is_meta else part.detach().to(given.device) for part in parts])
