"""Device memory that belongs to no array library."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import BF16, E4M3, E5M2, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import View
from cutlass_ops.frameworks.library import Library
from cutlass_ops.runtime import driver, memory

_DLPACK_CUDA = 2
_DLPACK_CODES = {BF16: 4, E4M3: 10, E5M2: 12}
"""Types that cuda.core does not export. They go out as integers, and then get their own code."""
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Of `dl_tensor.dtype.code`, by the capsule's name."""


def relabel(capsule: Any, dtype: DType) -> Any:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    open_ = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = open_(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    ctypes.c_uint8.from_address(address + _CODE_OFFSETS[name]).value = _DLPACK_CODES[dtype]
    return capsule


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An address with a shape. Other libraries take it through DLPack or `__cuda_array_interface__`."""

    address: int
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    """In elements."""
    device: int
    owner: Any = field(default=None, repr=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        strides = tuple(stride * self.dtype.bytes for stride in self.strides)
        data = (self.address, False)
        return {"shape": self.shape, "typestr": self.dtype.numpy.str, "strides": strides, "data": data, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        """It has no stream of its own, so the caller orders its use after whatever writes it."""
        from cuda import core
        from cuda.core.utils import StridedMemoryView

        _, size = View("", self.dtype, self.shape, self.strides).byte_range()
        with driver.device(self.device).current():
            buffer = core.Buffer.from_handle(self.address, size, owner=self)
            dtype = np.dtype(f"u{self.dtype.bytes}") if self.dtype in _DLPACK_CODES else self.dtype.numpy
            capsule = StridedMemoryView.from_buffer(buffer, self.shape, self.strides, dtype=dtype).__dlpack__(**options)
        return relabel(capsule, self.dtype) if self.dtype in _DLPACK_CODES else capsule


def from_pointer(
    address: int, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None, device: int = 0
) -> DeviceArray:
    """Wraps device memory that the caller owns. Strides count elements and default to packed row-major."""
    spec = TensorSpec(shape, dtype, strides)
    if spec.names:
        raise OperandError(f"from_pointer needs numbers for its shape and strides, but got the name {spec.names[0]!r}.")
    view = spec.view("", {})
    try:
        address, device = operator.index(address), operator.index(device)
    except TypeError:
        raise OperandError(f"address is {address!r} and device is {device!r}, but both must be integers.") from None
    if not 0 <= address < 2**64 or (address == 0 and view.size) or device < 0:
        raise OperandError(f"address {address:#x} on device {device} cannot hold a tensor of shape {view.shape}.")
    return DeviceArray(address, view.shape, view.dtype, view.strides, device)


class Pointers(Library):
    name = "from_pointer"
    has_streams = False

    def read(self, tensor: Any) -> tuple[int, tuple[Any, ...]]:
        return tensor.address, (
            self,
            tensor.dtype,
            tensor.shape,
            tensor.strides,
            tensor.device,
            tensor.address & 15,
            None,
        )

    def empty(self, view: View, device: int, stream: int) -> tuple[Any, int]:
        buffer = memory.OwnedBuffer(view.size * view.dtype.bytes, driver.device(device))
        return DeviceArray(buffer.address, view.shape, view.dtype, view.strides, device, buffer), buffer.address


POINTERS = Pointers()
