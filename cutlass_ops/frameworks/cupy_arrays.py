"""CuPy. This module is imported only once a CuPy array has been seen."""

from __future__ import annotations

from typing import Any

import cupy

from cutlass_ops.arguments.dtypes import U8
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.frameworks.library import Library
from cutlass_ops.runtime import driver


class _Handle:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


def _wrapped(stream: int) -> Any:
    if not stream:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Handle(stream))
    return cupy.cuda.ExternalStream(stream)  # before CuPy 14


class CuPy(Library):
    name = "CuPy"
    counts_bytes = True

    def read(self, tensor: Any) -> tuple[int, tuple[Any, ...]]:
        memory = tensor.data
        return memory.ptr, (self, tensor.dtype, tensor.shape, tensor.strides, memory.device_id, memory.ptr & 15, None)

    def current_stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def empty(self, view: View, device: int, stream: int) -> tuple[Any, int]:
        with cupy.cuda.Device(device), _wrapped(stream):
            memory = cupy.cuda.alloc(view.size * view.dtype.bytes)
            strides = tuple(stride * view.dtype.bytes for stride in view.strides)
            return cupy.ndarray(view.shape, view.dtype.numpy, memory, strides), memory.ptr

    def workspace(self, size: int, device: int, stream: int) -> tuple[Any, int]:
        if driver.device(device).is_capturing(stream):  # CuPy's pool would reuse what the graph still needs.
            return super().workspace(size, device, stream)
        return self.empty(packed("workspace", U8, (size,)), device, stream)

    def from_numpy(self, array: Any, like: Any) -> Any:
        with like.device:
            return cupy.asarray(array)


CUPY = CuPy()
