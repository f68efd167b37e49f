"""PyTorch modules from constructed operations."""

from cutlass_ops.compat.emit.pytorch import pytorch

__all__ = ["pytorch"]
