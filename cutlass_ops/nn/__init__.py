"""Differentiable PyTorch layers whose forward and backward passes are fused kernels. See docs/pytorch.md."""

from cutlass_ops.nn.explaining import explain
from cutlass_ops.nn.functional import gated_linear, linear, linear_cross_entropy, moe
from cutlass_ops.nn.hugging_face import register_experts
from cutlass_ops.nn.lowering import lower
from cutlass_ops.nn.modules import ActivatedLinear, GatedMLP, Linear
from cutlass_ops.nn.quantized import QuantizedLinear, quantize_

__all__ = [
    "ActivatedLinear",
    "GatedMLP",
    "Linear",
    "QuantizedLinear",
    "explain",
    "gated_linear",
    "linear",
    "linear_cross_entropy",
    "lower",
    "moe",
    "quantize_",
    "register_experts",
]
