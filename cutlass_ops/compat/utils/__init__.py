from cutlass_ops.compat.utils import datatypes, profiler

__all__ = ["datatypes", "profiler"]
