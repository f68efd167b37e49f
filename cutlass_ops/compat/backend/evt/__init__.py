from cutlass_ops.compat.backend.evt.ir.tensor import Tensor

__all__ = ["Tensor"]
