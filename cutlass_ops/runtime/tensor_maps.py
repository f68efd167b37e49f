"""Has the driver encode TMA descriptors."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char, c_int, c_void_p
from typing import Any

from cutlass_ops.arguments.tensor_maps import Encoded, TensorMap
from cutlass_ops.runtime.driver import Device, entry_point, failure

_SIZE = ctypes.sizeof(Encoded)
_Room = c_char * (_SIZE + Encoded.aligned_to)
_NO_INTERLEAVE, _L2_LINES_OF_128, _ZERO_FILL = 0, 2, 0


@functools.cache
def _function(name: str) -> Any:
    function = ctypes.PYFUNCTYPE(c_int)(entry_point(name))
    function.argtypes = None  # type: ignore[assignment]
    return function


def _array(code: str, values: tuple[int, ...]) -> bytes:
    return array.array(code, values).tobytes()


def encoder(device: Device, shape: TensorMap) -> Callable[[int], bytes]:
    """From an address to the descriptor of a map of this shape."""
    if shape.lower:
        name, boxes = "cuTensorMapEncodeIm2col", [_array("i", shape.lower), _array("i", shape.upper), *shape.box]
    else:
        name, boxes = "cuTensorMapEncodeTiled", [_array("I", shape.box)]
    function, element, rank = _function(name), shape.element, len(shape.extents)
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
