"""The layers as modules, whose parameters and state dicts are those of their `torch.nn` equivalents."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as every_module

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.nn import migrations
from cutlass_ops.nn.functional import gated_mlp, is_dense, linear
from cutlass_ops.pytorch.activations import IDENTITY, Activation, Given, in_torch, read_activation


def _check(activation: Given, **sizes: Any) -> Activation:
    for label, size in sizes.items():
        if not hasattr(size, "__index__") or size < 0:
            raise OperandError(f"{label} is {size!r}, but must be an integer and not negative.")
    name, settings = read_activation(activation, torch.float32)
    (found := Activation(name, tuple(settings))).check()
    return found


def _is_hooked(module: Any) -> bool:
    return isinstance(module, Module) and bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


class _Layer(Module):  # type: ignore[misc]
    """What a `Linear` does with and without an activation.

    A tool that adapts a `torch.nn.Linear` takes it for affine, as LoRA does when it adds to the result. So with an
    activation a layer has a class that is not one, and changing the activation changes the class.
    """

    def forward(self, input: Tensor) -> Tensor:
        if _is_hooked(self.activation):
            return self.activation(linear(input, self.weight, self.bias))
        return linear(input, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{torch.nn.Linear.extra_repr(self)}, activation={self.activation!r}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            is_affine = _check(value).name == IDENTITY
            if type(self) in (Linear, ActivatedLinear):
                self.__class__ = Linear if is_affine else ActivatedLinear
            elif isinstance(self, torch.nn.Linear) and not is_affine:
                raise UnsupportedError(
                    f"{type(self).__name__} is a `torch.nn.Linear`, which other tools take to have no activation."
                    " Derive it from `ops.nn.ActivatedLinear`."
                )
            self._modules.pop(name, None)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if type(self) is Linear and "activation" in state:  # In 0.1.0 it had this class with any activation.
            self.activation = state["activation"]


class Linear(_Layer, torch.nn.Linear, metaclass=ABCMeta):  # type: ignore[misc]
    """`torch.nn.Linear` and then an activation, as one kernel. With an activation it makes an `ActivatedLinear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Given = None,
    ) -> None:
        _check(activation, in_features=in_features, out_features=out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation


@Linear.register
class ActivatedLinear(_Layer):
    """An `ops.nn.Linear` that is not a `torch.nn.Linear`."""

    reset_parameters = torch.nn.Linear.reset_parameters

    def __init__(self, *args: Any, activation: Given, **kwargs: Any) -> None:
        """It takes `Linear`'s arguments."""
        super().__init__()
        affine = Linear(*args, **kwargs)
        self.in_features, self.out_features, self.weight = affine.in_features, affine.out_features, affine.weight
        self.register_parameter("bias", affine.bias)
        self.activation = activation


_TORCHS_FORWARD = torch.nn.Linear.forward


def is_as_made(projection: Any) -> bool:
    """Whether calling it would do nothing but `F.linear` with its own plain tensors."""
    kind = type(projection)
    return (
        (kind is Linear or (kind is torch.nn.Linear and kind.forward is _TORCHS_FORWARD))
        and "forward" not in projection.__dict__
        and not _is_hooked(projection)
        and is_dense(projection.weight)
        and (projection.bias is None or is_dense(projection.bias))
    )


class GatedMLP(Module):  # type: ignore[misc]
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, Llama's MLP, as two kernels.

    Once a projection has been wrapped, replaced or hooked, it calls all three, as Llama's own does.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Given = "silu",
    ) -> None:
        _check(activation, hidden_size=hidden_size, intermediate_size=intermediate_size)
        super().__init__()
        self.hidden_size, self.intermediate_size, self.activation = hidden_size, intermediate_size, activation
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down, activation = self.gate_proj, self.up_proj, self.down_proj, self.activation
        if is_as_made(gate) and is_as_made(up) and is_as_made(down) and not _is_hooked(activation):
            parameters = gate.weight, gate.bias, up.weight, up.bias, down.weight, down.bias
            if parameters[0].shape == parameters[2].shape:
                return gated_mlp(x, parameters, activation)
        return down(in_torch(activation, gate(x)) * up(x))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrations.split_module(self)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        migrations.split_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)
