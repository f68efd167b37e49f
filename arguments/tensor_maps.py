"""TMA descriptors, as what the driver needs to encode them. Only the address changes from call to call."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import TF32, DType
from cutlass_ops.arguments.sources import ConstantValue, Deferred, LaunchArguments, Pointer, Setting, Stride
from cutlass_ops.arguments.views import Layout

_UNSIGNED, _ROUNDED_TO_TF32 = {1: 0, 2: 1, 4: 2}, 11
"""`CUtensorMapDataType`"""
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
"""`CUtensorMapSwizzle`, by the bytes of a box's line."""
_FAR = 2**30
"""`Ragged::kFar`"""


class Encoded(ctypes.Structure):
    """`cutlass_ops::TensorMap`"""

    _fields_ = (("bytes", ctypes.c_char * 128),)
    aligned_to = 128


class TensorMap(NamedTuple):
    """The first axis is the contiguous one. A box's lines run along it, and are swizzled in shared memory."""

    address: Deferred | int
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, of all axes but the first."""
    box: tuple[int, ...]
    """For im2col, the channels and the pixels."""
    steps: tuple[int, ...]
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()
    """Only im2col has these corners."""

    @property
    def element(self) -> int:
        return _ROUNDED_TO_TF32 if self.dtype is TF32 else _UNSIGNED[self.dtype.bytes]

    @property
    def swizzle(self) -> int:
        return _SWIZZLES[self.box[0] * self.dtype.bytes]

    @property
    def is_unused(self) -> bool:
        """A kernel never asks for an empty box, or for one of an empty matrix."""
        return not isinstance(self.address, Deferred) or 0 in self.box


@dataclass(frozen=True)
class Boxes:
    """The map of an operand's (batch, rows, columns), whose boxes have `lines` of `line` elements."""

    operand: str
    dtype: DType
    layout: Layout
    line: int
    lines: ConstantValue | Setting
    is_ragged: bool = False
    """`Ragged` in tile.hpp explains such a map. The batches must all be one matrix."""

    def read(self, arguments: LaunchArguments) -> TensorMap:
        shape, (along, across) = arguments.views[self.operand].shape, (2, 1) if self.layout == "row" else (1, 2)
        batch, pitch = (Stride(self.operand, dim).read(arguments) * self.dtype.bytes for dim in (0, across))
        address, lines = Pointer(self.operand).read(arguments), self.lines.read(arguments)
        if self.is_ragged:
            ragged, strides = (shape[along], _FAR, shape[across] + 1, _FAR + 1), (pitch, pitch, 2**64 // _FAR - pitch)
            return TensorMap(address, self.dtype, ragged, strides, (self.line, lines, 1, 1), (1, 1, 1, 1))
        extents = shape[along], shape[across], shape[0]
        return TensorMap(address, self.dtype, extents, (pitch, batch), (self.line, lines, 1), (1, 1, 1))
