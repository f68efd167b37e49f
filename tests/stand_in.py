"""A driver for a machine without a GPU. It takes launches and checks their form, but no kernel runs.

That is enough for all of the host's side: planning, packing, CUTLASS's own checks, threads and memory.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import itertools
import math
import types
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import pytest
from cuda.bindings import driver as real

from cutlass_ops.api import call
from cutlass_ops.api.plan import Plan
from cutlass_ops.arguments.packing import Template
from cutlass_ops.emitter.kernels import fields_of
from cutlass_ops.runtime import driver, launching, loading, memory

CONTEXT, WORKSPACE, SM_COUNT, MODEL = 77, 1 << 46, 132, "Stand-in"
INVALID_VALUE = 1
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
"""By `CUtensorMapDataType`"""
_SIZES, _COUNTS, _CORNERS = POINTER(c_uint64), POINTER(c_uint32), POINTER(c_int)
_MAP = (c_void_p, c_int, c_int, c_uint64, _SIZES, _SIZES)


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint32), ("padding", c_uint32), ("value", c_uint32 * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        *(("grid", c_uint32 * 3), ("block", c_uint32 * 3), ("shared", c_uint32)),
        *(("stream", c_uint64), ("attributes", POINTER(_Attribute)), ("count", c_uint32)),
    )


class Launched(NamedTuple):
    grid: tuple
    threads: int
    cluster: tuple
    shared_bytes: int
    stream: int


def _is_addressable(address, extents, strides):
    """By the rules of `cuTensorMapEncodeTiled`."""
    has_sizes = all(0 < extent <= 2**32 for extent in extents)
    return address % 16 == 0 and has_sizes and all(stride % 16 == 0 and stride < 2**40 for stride in strides)


def _fingerprint(target, *described):
    """In place of a descriptor."""
    assert target % 64 == 0
    ctypes.memmove(target, hashlib.shake_128(repr(described).encode()).digest(128), 128)


class EntryPoints:
    """The C functions that a host library or an export is handed. `calls` has the latest that they got."""

    def __init__(self, context=CONTEXT):
        self.calls, self.encoding_status, self._context = collections.deque(maxlen=4096), 0, context
        self._functions = {
            "cuCtxGetCurrent": CFUNCTYPE(c_int, POINTER(c_uint64))(self._current),
            "cuCtxPushCurrent": CFUNCTYPE(c_int, c_uint64)(lambda context: self._note("push", context)),
            "cuCtxPopCurrent": CFUNCTYPE(c_int, c_void_p)(lambda context: self._note("pop")),
            "cuThreadExchangeStreamCaptureMode": CFUNCTYPE(c_int, c_void_p)(lambda mode: 0),
            "cuMemsetD8Async": CFUNCTYPE(c_int, c_uint64, c_int, c_size_t, c_uint64)(self._fill),
            "cuTensorMapEncodeTiled": CFUNCTYPE(c_int, *_MAP, _COUNTS, _COUNTS, c_int, c_int)(self._tiled),
            "cuLaunchKernelEx": CFUNCTYPE(c_int, POINTER(_Config), c_uint64, POINTER(c_void_p))(self._launch),
            "cuTensorMapEncodeIm2col": CFUNCTYPE(c_int, *_MAP, _CORNERS, _CORNERS, c_int, c_int, _COUNTS)(self._im2col),
        }

    def address(self, name):
        return ctypes.cast(self._functions[name], c_void_p).value

    def taken(self, *kinds):
        """The calls since the last time, or those of these kinds."""
        found = [call for call in self.calls if not kinds or call[0] in kinds]
        self.calls.clear()
        return found

    def on_launch(self, function, parameters):
        """For a test to replace. The second is an address."""

    def _note(self, *call, is_valid=True):
        self.calls.append(call)
        return 0 if is_valid else INVALID_VALUE

    def _current(self, context):
        context[0] = self._context
        return 0

    def _fill(self, address, value, size, stream):
        return self._note("fill", address, size, stream)

    def _tiled(self, target, element, rank, address, extents, strides, box, steps, interleave, swizzle):
        extents, strides, box = extents[:rank], strides[: rank - 1], box[:rank]
        line = box[0] * _ELEMENT_BYTES[element]
        fits = all(0 < side <= 256 for side in box) and line % 16 == 0 and (not swizzle or line <= 16 << swizzle)
        is_valid = fits and _is_addressable(address, extents, strides)
        # Nothing reads the stride of an axis with one element.
        strides = [stride * (extent > 1) for stride, extent in zip(strides, extents[1:], strict=True)]
        _fingerprint(target, element, address, extents, strides, box, steps[:rank], swizzle)
        return self._note("encode", address, extents, strides, box, is_valid=is_valid) or self.encoding_status

    def _im2col(self, target, element, rank, address, extents, strides, lower, upper, channels, pixels, steps):
        extents, strides, corners = extents[:rank], strides[: rank - 1], lower[: rank - 2] + upper[: rank - 2]
        fits = all(-128 <= corner < 128 for corner in corners) and channels <= 256 and pixels <= 1024
        is_valid = fits and all(0 < step <= 8 for step in steps[:rank]) and _is_addressable(address, extents, strides)
        _fingerprint(target, element, address, extents, strides, corners, channels, pixels, steps[:rank])
        return self._note("encode", address, extents, corners, steps[:rank], is_valid=is_valid)

    def _launch(self, config, function, parameters):
        config, dimension = config[0], int(real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        attributes = (config.attributes[index] for index in range(config.count))
        cluster = next((tuple(each.value[:3]) for each in attributes if each.id == dimension), (1, 1, 1))
        launched = Launched(tuple(config.grid), math.prod(config.block), cluster, config.shared, config.stream)
        sides = zip(launched.grid, cluster, (2**31 - 1, 65535, 65535), strict=True)
        is_valid = launched.threads <= 1024 and all(0 < side <= most and side % n == 0 for side, n, most in sides)
        self.on_launch(function, parameters[0])
        return self._note("launch", launched, is_valid=is_valid)


class Bindings:
    """In place of `cuda.bindings.driver`, for one Hopper GPU whose memory is the host's."""

    def __init__(self):
        self.entry_points, self.memory, self.names = EntryPoints(), {}, {}
        self._handles = itertools.count(1000)

    def __getattr__(self, name):
        """Any other function succeeds, and any handle that it makes is new."""
        if not name.startswith("cu") or name == "cuGetErrorString":
            return getattr(real, name) if name.startswith("CU") else lambda status: (1, None)
        return lambda *args: (0, next(self._handles))

    def cuGetProcAddress(self, name, version, flags):
        return 0, self.entry_points.address(name.decode())

    def cuDeviceGetCount(self):
        return 0, 1

    def cuDeviceGetName(self, length, device):
        return 0, MODEL.encode()

    def cuDeviceGetAttribute(self, attribute, device):
        return 0, {"MAJOR": 9, "MINOR": 0, "COUNT": SM_COUNT}[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, CONTEXT

    def cuCtxGetCurrent(self):
        return 0, 0

    def cuStreamIsCapturing(self, stream):
        return 0, 0

    def cuModuleGetFunction(self, module, name):
        self.names[handle := next(self._handles)] = name.decode()
        return 0, handle

    def cuEventElapsedTime(self, start, end):
        return 0, 0.1

    def cuMemAlloc(self, size):
        buffer = ctypes.create_string_buffer(size + 256)
        self.memory[address := -(-ctypes.addressof(buffer) // 256) * 256] = buffer
        return 0, address

    def cuMemFree(self, address):
        del self.memory[address]
        return (0,)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)
        return (0,)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync


def _forget_the_driver():
    for function in (driver.device, loading._driver_table, driver.c_function):
        function.cache_clear()
    call._recent.clear()
    Plan._forget_all_calls()


@contextlib.contextmanager
def installed():
    """Makes the package use it. Every workspace has the same address, and no memory."""
    bindings, workspace = Bindings(), types.SimpleNamespace(address=WORKSPACE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_initialised", lambda: (bindings, ""))
        patch.setattr(loading, "_loaded", {})
        patch.setattr(loading, "_described", {})
        patch.setattr(memory, "StreamBuffer", lambda size, device, stream: workspace)
        _forget_the_driver()
        try:
            yield bindings
        finally:
            _forget_the_driver()


def packed(launch, values):
    """A launch's arguments, for addresses and numbers by their names. The stand-in must be installed."""
    slots, encoder = (
        {name: slot for slot, name in enumerate(values)},
        functools.partial(launching.encoder, driver.device(0)),
    )
    return Template(fields_of(launch.kernel), launch.arguments, slots, encoder).pack(list(values.values()))
