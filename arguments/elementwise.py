"""Mirror of the elementwise kernel's `Arguments`."""

from __future__ import annotations

from ctypes import c_int64

from cutlass_ops.arguments.divisors import divisor
from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, struct
from cutlass_ops.arguments.ports import NUMBERS, KernelOperand, pointer, setting, stride
from cutlass_ops.arguments.sources import Offset, ScalarValue


def _operand(operand: KernelOperand, rank: int) -> Member:
    if operand.kind == "number":
        return Field(NUMBERS[operand.dtype], ScalarValue(operand.name))
    strides = Array(tuple(stride(operand.name, dim) for dim in range(rank)))
    if operand.kind == "index":
        return struct("Counter", first=Field(c_int64, Offset(operand.name)), strides=strides)
    return struct("Tensor", data=pointer(operand.name), strides=strides)


def elementwise_arguments(operands: tuple[KernelOperand, ...], rank: int) -> Struct:
    extents = {name: setting(name, c_int64) for name in ("steps", "rows", "columns")}
    space = struct("Space", **extents, along=Array(tuple(divisor(f"along{axis}") for axis in range(1, rank))))
    return struct(
        "ElementwiseArguments", space=space, **{operand.name: _operand(operand, rank) for operand in operands}
    )
