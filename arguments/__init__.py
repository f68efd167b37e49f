"""Element types, tensor views, errors, and ctypes mirrors of the kernels' argument structs."""

from cutlass_ops.arguments.tuples import cute_tuple

__all__ = ["cute_tuple"]
