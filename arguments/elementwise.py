"""Mirror of the elementwise kernel's `Arguments`."""

from __future__ import annotations

from ctypes import c_int64

from cutlass_ops.arguments.divisors import divisor
from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, struct
from cutlass_ops.arguments.ports import NUMBERS, Port, pointer, setting, stride
from cutlass_ops.arguments.sources import Offset, Scalar


def _port(port: Port, rank: int) -> Member:
    if port.route == "number":
        return Field(NUMBERS[port.dtype], Scalar(port.name))
    strides = Array(tuple(stride(port.name, dim) for dim in range(rank)))
    if port.route == "index":
        return struct("Counter", first=Field(c_int64, Offset(port.name)), strides=strides)
    return struct("Tensor", data=pointer(port.name), strides=strides)


def elementwise_arguments(ports: tuple[Port, ...], rank: int) -> Struct:
    extents = {name: setting(name, c_int64) for name in ("steps", "rows", "columns")}
    space = struct("Space", **extents, along=Array(tuple(divisor(f"along{axis}") for axis in range(1, rank))))
    return struct("ElementwiseArguments", space=space, **{port.name: _port(port, rank) for port in ports})
