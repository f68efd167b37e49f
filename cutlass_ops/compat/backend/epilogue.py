"""The activations, under the second name that programs import them by."""

from cutlass_ops.compat.epilogue.evt_ops import gelu, hardswish, identity, leaky_relu, relu, sigmoid, silu, tanh

__all__ = ["gelu", "hardswish", "identity", "leaky_relu", "relu", "sigmoid", "silu", "tanh"]
