"""NumPy arrays, which are copied to the device and back around a call."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutlass_ops.arguments.views import View, dense, packed
from cutlass_ops.frameworks.library import HOST, Library
from cutlass_ops.runtime import memory
from cutlass_ops.runtime.driver import Device


class NumPy(Library):
    name = "NumPy"
    counts_bytes = True
    has_streams = False

    def read(self, tensor: Any) -> tuple[int, tuple[Any, ...]]:
        return tensor.ctypes.data, (self, tensor.dtype, tensor.shape, tensor.strides, HOST, 0, None)

    def empty(self, view: View, device: int, stream: int) -> tuple[Any, int]:
        strides = [stride * view.dtype.bytes for stride in view.strides] if view.size else None
        array: Any = np.ndarray(
            view.shape, view.dtype.numpy, np.empty(view.size * view.dtype.bytes, np.uint8), 0, strides
        )
        return array, array.ctypes.data

    def to_numpy(self, tensor: Any, view: View, address: int, device: int) -> Any:
        return np.asarray(tensor)


NUMPY = NumPy()


def staged_view(view: View) -> View:
    """How a host array will lie on the device: as it does if it has no gaps, and else packed in a like layout."""
    same = dense(view.buffer, view.dtype, view.shape, [-stride for stride in view.strides])
    if all(
        ours == theirs or extent <= 1
        for ours, theirs, extent in zip(same.strides, view.strides, view.shape, strict=True)
    ):
        return same
    is_column_major = view.rank >= 2 and view.has_layout("column") and not view.has_layout("row")
    return packed(view.buffer, view.dtype, view.shape, "column" if is_column_major else "row")


class Staged:
    """The device's copy of one array."""

    def __init__(self, array: Any, view: View, device: Device, stream: int) -> None:
        strides = staged_view(view).strides
        self._array = np.asarray(array).transpose(sorted(range(view.rank), key=lambda dim: -strides[dim]))
        self._dtype, self._device, self._stream = view.dtype.numpy, device, stream
        buffer = memory.StreamBuffer(array.nbytes, device, stream)
        self.address, self.release = buffer.address, buffer.release

    def upload(self) -> None:
        memory.upload(self.address, np.ascontiguousarray(self._array, self._dtype), self._device, self._stream)

    def download(self) -> None:
        landing = np.empty(self._array.shape, self._dtype)
        memory.download(landing, self.address, self._device, self._stream)
        self._array[...] = landing
