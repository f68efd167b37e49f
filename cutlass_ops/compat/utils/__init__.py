from cutlass_ops.compat.utils import profiler

__all__ = ["profiler"]
