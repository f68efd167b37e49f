from cutlass_ops.compat.backend.utils.device import device_cc

__all__ = ["device_cc"]
