"""Mirror of `Divisor`, with which a kernel divides by a run-time number in one multiplication."""

from __future__ import annotations

from ctypes import c_int64, c_uint64

from cutlass_ops.arguments.mirror import Struct, struct
from cutlass_ops.arguments.ports import setting

_TYPES = {"value": c_int64, "multiplier": c_uint64, "shift": c_int64}


def divisor(name: str) -> Struct:
    return struct("Divisor", **{part: setting(f"{name}.{part}", ctype) for part, ctype in _TYPES.items()})


def divisor_settings(name: str, value: int) -> dict[str, int]:
    """`(2 * n * multiplier) >> (64 + shift)` is `n // value` for any n below 2^63."""
    shift = (value - 1).bit_length()
    return {f"{name}.value": value, f"{name}.multiplier": -(-(1 << 63 + shift) // value), f"{name}.shift": shift}
