"""The layers as functions."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.nn.activations import Given
from cutlass_ops.nn.checks import check_layer, prepared
from cutlass_ops.nn.dispatch import call


def _is_distributed(*tensors: Tensor | None) -> bool:
    """By name, because importing the class takes about a second."""
    return "DTensor" in [type(tensor).__name__ for tensor in tensors]


def _refuse_distributed(*tensors: Tensor | None) -> None:
    if _is_distributed(*tensors):
        raise UnsupportedError(
            "A gated layer takes no DTensors, since sharding its weight would part the gate from the up projection."
            " Give each rank a plain weight with its share of both."
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Given = None) -> Tensor:
    """`activation(F.linear(x, weight, bias))` as one kernel. The tensors may also be DTensors."""
    x, weight, bias = prepared(x, weight, bias)
    check_layer(x, weight, bias, False)
    if _is_distributed(x, weight, bias):
        from cutlass_ops.nn.sharding import sharded_linear

        return sharded_linear(x, weight, bias, activation)
    return call("linear", activation, False, x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Given = "silu") -> Tensor:
    """`activation(gate) * up` as one kernel, where `gate, up = F.linear(x, weight, bias).chunk(2, dim=-1)`."""
    x, weight, bias = prepared(x, weight, bias)
    check_layer(x, weight, bias, True)
    _refuse_distributed(x, weight, bias)
    return call("linear", activation, True, x, weight, bias)


def gated_mlp(x: Tensor, parameters: Sequence[Tensor | None], activation: Given) -> Tensor:
    """With each projection's weight and bias: gate, up and down. Its backward pass is fused across them."""
    x, gate, gate_bias, up, up_bias, down, down_bias = tensors = prepared(x, *parameters)
    check_layer(x, gate, gate_bias, False)
    check_layer(x, up, up_bias, False)
    check_layer(x, down, down_bias, False, gate.shape[0])
    _refuse_distributed(*tensors)
    return call("gated_mlp", activation, True, *tensors)
