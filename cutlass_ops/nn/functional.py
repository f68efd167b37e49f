"""The layers as functions."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.nn.checks import autocast, check_layer
from cutlass_ops.nn.dispatch import call

ActivationName = str | tuple[Any, ...] | None


def _is_distributed(*tensors: Tensor | None) -> bool:
    """By name, because importing the class takes about a second."""
    return "DTensor" in [type(tensor).__name__ for tensor in tensors]


def _refuse_distributed(*tensors: Tensor | None) -> None:
    if _is_distributed(*tensors):
        raise UnsupportedError(
            "A gated layer takes no DTensors, since sharding its weight would part the gate from the up projection."
            " Give each rank a plain weight with its share of both."
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: ActivationName = None) -> Tensor:
    """`activation(F.linear(x, weight, bias))` as one kernel. The tensors may also be DTensors."""
    x, weight, bias = autocast(x, weight, bias)
    check_layer(x, weight, bias, False)
    if _is_distributed(x, weight, bias):
        from cutlass_ops.nn.sharding import sharded_linear

        return sharded_linear(x, weight, bias, activation)
    return call("linear", activation, False, x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: ActivationName = "silu") -> Tensor:
    """`activation(gate) * up` as one kernel, where `gate, up = F.linear(x, weight, bias).chunk(2, dim=-1)`."""
    x, weight, bias = autocast(x, weight, bias)
    check_layer(x, weight, bias, True)
    _refuse_distributed(x, weight, bias)
    return call("linear", activation, True, x, weight, bias)


def gated_mlp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None,
    activation: ActivationName,
) -> Tensor:
    """`linear(gated_linear(...), down_weight, down_bias)`, with a backward pass that is fused across the two."""
    x, weight, bias, down_weight, down_bias = tensors = autocast(x, weight, bias, down_weight, down_bias)
    check_layer(x, weight, bias, True)
    check_layer(x, down_weight, down_bias, False, weight.shape[0] // 2)
    _refuse_distributed(*tensors)
    return call("gated_mlp", activation, True, *tensors)
