"""What a launch asks of the driver: TMA descriptors, a cleared workspace, and a kernel without a host library."""

from __future__ import annotations

import array
import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import byref, c_char, c_char_p, c_size_t, c_uint64, c_void_p
from typing import Any

from cutlass_ops.arguments.sources import Encoded, TensorMap
from cutlass_ops.emitter.kernels import DirectKernel
from cutlass_ops.runtime.driver import Device, c_function, call, failure

_SIZE = ctypes.sizeof(Encoded)
_Room = c_char * (_SIZE + Encoded.aligned_to)
_NO_INTERLEAVE, _L2_LINES_OF_128, _ZERO_FILL = 0, 2, 0

_CONFIG = struct.Struct("7I2QI4x")
"""`CUlaunchConfig`: the grid, the block, the shared memory, the stream, and the attributes."""
_ATTRIBUTE = struct.Struct("I4x3I52x")
"""`CUlaunchAttribute`"""
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_WRONG_CONTEXT = (201, 400)
"""`CUDA_ERROR_INVALID_CONTEXT` and `CUDA_ERROR_INVALID_HANDLE`"""


def _array(code: str, values: tuple[int, ...]) -> bytes:
    return array.array(code, values).tobytes()


def encoder(device: Device, shape: TensorMap) -> Callable[[int], bytes]:
    """From an address to the descriptor of a map of this shape."""
    if shape.lower:
        name, boxes = "cuTensorMapEncodeIm2col", [_array("i", shape.lower), _array("i", shape.upper), *shape.box]
    else:
        name, boxes = "cuTensorMapEncodeTiled", [_array("I", shape.box)]
    function, element, rank = c_function(name), shape.element, len(shape.extents)
    sizes = _array("Q", shape.extents), _array("Q", shape.strides), *boxes, _array("I", shape.steps)
    rest = *sizes, _NO_INTERLEAVE, shape.swizzle, _L2_LINES_OF_128, _ZERO_FILL
    latest = -1, b""  # Of a call's tensors, usually only some have moved since the last time.

    def encode(address: int) -> bytes:
        nonlocal latest
        known, descriptor = latest
        if known == address:
            return descriptor
        room = _Room()
        start = -ctypes.addressof(room) % Encoded.aligned_to
        arguments = byref(room, start), element, rank, c_void_p(address), *rest
        if function(*arguments):
            with device.current():  # The thread may have had no context.
                if status := function(*arguments):
                    raise failure(status, name)
        latest = address, (descriptor := room.raw[start : start + _SIZE])
        return descriptor

    return encode


@functools.cache
def _attributes(cluster_size: int, starts_early: bool) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """With their number. They are kept for ever, since a prepared launch has only their address."""
    each = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster_size, 1, 1)] * (cluster_size > 1)
    each += [_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * starts_early
    return ctypes.create_string_buffer(b"".join(each)), len(each)


class _Enqueued:
    """A function of the driver that puts work on a stream of one device."""

    def __init__(self, function: str, doing: str, device: Device) -> None:
        self._enqueue, self._doing, self._device = c_function(function), doing, device
        self._current_context, self._context = c_function("cuCtxGetCurrent"), int(device.context)
        # With one device, the context is wrong only in a thread that has none, where the call fails without harm.
        self.start = self._enqueue if call("cuDeviceGetCount") == 1 else self._start_in_context

    def _start_in_context(self, *prepared: Any) -> int:
        current = c_void_p()
        self._current_context(byref(current))
        if current.value == self._context:
            return self._enqueue(*prepared)
        with self._device.current():
            return self._enqueue(*prepared)

    def recover(self, status: int, prepared: tuple[Any, ...]) -> None:
        if status not in _WRONG_CONTEXT or (status := self._start_in_context(*prepared)):
            raise failure(status, self._doing)


class Clearing(_Enqueued):
    def __init__(self, size: int, device: Device) -> None:
        super().__init__("cuMemsetD8Async", "Clearing a workspace", device)
        self._size = c_size_t(size)

    def __call__(self, address: int, stream: int) -> None:
        prepared = c_uint64(address), 0, self._size, c_void_p(stream)
        if status := self.start(*prepared):
            self.recover(status, prepared)


class DirectLaunch(_Enqueued):
    """A kernel with its grid. It is used as a `LoadedKernel` is."""

    def __init__(self, kernel: DirectKernel, function: int, device: Device, blocks: int, parts: int = 1) -> None:
        super().__init__("cuLaunchKernelEx", f"Launching {kernel.name}", device)
        self._function, self._grid = c_void_p(function), (blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
        attributes, count = _attributes(kernel.cluster_size * parts, kernel.starts_early)
        self._attributes = ctypes.addressof(attributes), count

    def prepare(self, arguments: bytes, stream: int) -> tuple[Any, ...]:
        return _CONFIG.pack(*self._grid, stream, *self._attributes), self._function, byref(c_char_p(arguments)), None
