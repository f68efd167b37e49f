"""The plans."""

from cutlass_ops.compat.op.conv import Conv2d, Conv2dDgrad, Conv2dFprop, Conv2dWgrad
from cutlass_ops.compat.op.gemm import Gemm
from cutlass_ops.compat.op.gemm_grouped import GroupedGemm
from cutlass_ops.compat.op.op import OperationBase

__all__ = ["Conv2d", "Conv2dDgrad", "Conv2dFprop", "Conv2dWgrad", "Gemm", "GroupedGemm", "OperationBase"]
