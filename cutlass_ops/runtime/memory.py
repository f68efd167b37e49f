"""Device memory for operands whose library has no allocator that we can use."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from cutlass_ops.runtime.driver import Device, bindings, call, entry_point

_RELAXED = 2
"""`CU_STREAM_CAPTURE_MODE_RELAXED`"""


class StreamBuffer:
    """Memory that is taken and given back in a stream's order, so neither waits. A CUDA graph captures both."""

    def __init__(self, size: int, device: Device, stream: int) -> None:
        self._device, self._stream = device, stream
        with device.current():
            self.address = int(call("cuMemAllocAsync", max(size, 1), stream))

    def release(self) -> None:
        with self._device.current():
            call("cuMemFreeAsync", self.address, self._stream)


class OwnedBuffer:
    """Memory for a result, which may outlive its stream. Freeing it waits for the device."""

    def __init__(self, size: int, device: Device) -> None:
        with device.current():
            self.address = int(call("cuMemAlloc", max(size, 1)))
        weakref.finalize(self, _free, self.address, device).atexit = False


def _free(address: int, device: Device) -> None:
    """The garbage collector may call it in the middle of a graph's capture, which must survive that."""
    exchange = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(entry_point("cuThreadExchangeStreamCaptureMode"))
    with device.current():
        exchange(ctypes.byref(mode := ctypes.c_int(_RELAXED)))
        bindings().cuMemFree(address)
        exchange(ctypes.byref(mode))


def upload(address: int, array: Any, device: Device, stream: int) -> None:
    """`array` is a contiguous NumPy array. It may be changed as soon as this returns."""
    if array.nbytes:
        with device.current():
            call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)
            call("cuStreamSynchronize", stream)


def download(array: Any, address: int, device: Device, stream: int) -> None:
    """Fills a contiguous NumPy array, and waits."""
    with device.current():
        if array.nbytes:
            call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
        call("cuStreamSynchronize", stream)
