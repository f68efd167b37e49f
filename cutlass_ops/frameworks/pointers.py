"""Device memory that belongs to no array library."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import View
from cutlass_ops.frameworks.library import Library
from cutlass_ops.runtime import driver, memory

_DLPACK_CUDA = 2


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
        return {
            "shape": self.shape,
            "typestr": self.dtype.numpy.str,
            "strides": strides,
            "data": data,
            "version": 3,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        """It has no stream of its own, so the caller orders its use after whatever writes it."""
        from cuda import core
        from cuda.core.utils import StridedMemoryView

        _, size = View("", self.dtype, self.shape, self.strides).byte_range()
        with driver.device(self.device).current():
            buffer = core.Buffer.from_handle(self.address, size, owner=self)
            view = StridedMemoryView.from_buffer(buffer, self.shape, self.strides, dtype=self.dtype.numpy)
            return view.__dlpack__(**options)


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

    def empty(self, view: View, device: int, stream: int, like: Any) -> tuple[Any, int]:
        buffer = memory.OwnedBuffer(view.size * view.dtype.bytes, driver.device(device))
        return DeviceArray(buffer.address, view.shape, view.dtype, view.strides, device, buffer), buffer.address


POINTERS = Pointers()
