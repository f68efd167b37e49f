"""Mirror of the elementwise kernel's `Arguments`."""

from __future__ import annotations

from ctypes import c_int64, c_uint64

from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, struct
from cutlass_ops.arguments.ports import NUMBERS, Port, pointer, setting, stride
from cutlass_ops.arguments.sources import Offset, Scalar


def divisor_settings(axis: int, value: int) -> dict[str, int]:
    """For the steps along an axis. `(2 * n * multiplier) >> (64 + shift)` is `n // value` for any n below 2^63."""
    shift = (value - 1).bit_length()
    return {f"value{axis}": value, f"multiplier{axis}": -(-(1 << 63 + shift) // value), f"shift{axis}": shift}


def _divisor(axis: int) -> Struct:
    types = {"value": c_int64, "multiplier": c_uint64, "shift": c_int64}
    return struct("Divisor", **{name: setting(f"{name}{axis}", ctype) for name, ctype in types.items()})


def _port(port: Port, rank: int) -> Member:
    if port.route == "number":
        return Field(NUMBERS[port.dtype], Scalar(port.name))
    strides = Array(tuple(stride(port.name, dim) for dim in range(rank)))
    if port.route == "index":
        return struct("Counter", first=Field(c_int64, Offset(port.name)), strides=strides)
    return struct("Tensor", data=pointer(port.name), strides=strides)


def elementwise_arguments(ports: tuple[Port, ...], rank: int) -> Struct:
    extents = {name: setting(name, c_int64) for name in ("steps", "rows", "columns")}
    space = struct("Space", **extents, along=Array(tuple(map(_divisor, range(1, rank)))))
    return struct("ElementwiseArguments", space=space, **{port.name: _port(port, rank) for port in ports})
