"""Differentiable PyTorch layers whose forward and backward passes are fused kernels. See docs/pytorch.md."""

from cutlass_ops.nn.explaining import explain
from cutlass_ops.nn.functional import gated_linear, linear, linear_cross_entropy
from cutlass_ops.nn.lowering import lower
from cutlass_ops.nn.modules import ActivatedLinear, GatedMLP, Linear

__all__ = [
    "ActivatedLinear",
    "GatedMLP",
    "Linear",
    "explain",
    "gated_linear",
    "linear",
    "linear_cross_entropy",
    "lower",
]
