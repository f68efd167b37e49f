"""Mirror of the copy kernel's `Arguments`."""

from __future__ import annotations

from ctypes import c_int64

from cutlass_ops.arguments.mirror import Array, Field, Struct, struct
from cutlass_ops.arguments.ports import pointer, stride
from cutlass_ops.arguments.sources import Extent

COPY_RANK = 3


def _tensor(operand: str) -> Struct:
    return struct(
        "CopyTensor",
        data=pointer(operand),
        extents=Array(tuple(Field(c_int64, Extent(operand, dim)) for dim in range(COPY_RANK))),
        strides=Array(tuple(stride(operand, dim) for dim in range(COPY_RANK))),
    )


COPY_ARGUMENTS = struct("CopyArguments", source=_tensor("source"), target=_tensor("target"))
