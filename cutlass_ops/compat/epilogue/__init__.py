"""Activations, and epilogues traced from a function."""

from cutlass_ops.compat.epilogue.evt_ops import (
    exp,
    gelu,
    get_activations,
    hardswish,
    identity,
    leaky_relu,
    max,
    maximum,
    minimum,
    multiply_add,
    permute,
    relu,
    reshape,
    sigmoid,
    silu,
    sum,
    tanh,
)
from cutlass_ops.compat.epilogue.visitor import trace

__all__ = [
    "exp",
    "gelu",
    "get_activations",
    "hardswish",
    "identity",
    "leaky_relu",
    "max",
    "maximum",
    "minimum",
    "multiply_add",
    "permute",
    "relu",
    "reshape",
    "sigmoid",
    "silu",
    "sum",
    "tanh",
    "trace",
]
