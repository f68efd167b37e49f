"""Device memory that belongs to no array library."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.views import TensorSpec, View
from cutlass_ops.frameworks import dlpack
from cutlass_ops.frameworks.library import Library
from cutlass_ops.runtime import driver, memory


@dataclass
class LastWrite:
    handle: int | None = None
    """Of the stream on which a plan last wrote the array."""
    stream: Any = None
    """What the call got as `stream`. An object keeps that stream alive."""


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
    last_write: LastWrite = field(default_factory=LastWrite, repr=False)

    def order_before(self, stream: int) -> None:
        """Makes what comes next on `stream` wait for the kernel that writes it."""
        handle, given = self.last_write.handle, self.last_write.stream
        if handle is None or (handle or driver.LEGACY_STREAM) == (stream or driver.LEGACY_STREAM):
            return
        device = driver.device(self.device)
        if handle and (given is None or isinstance(given, int)):  # Its owner may have destroyed it since.
            device.synchronize_all()
        else:
            device.make_wait(stream, handle)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        strides = tuple(stride * self.dtype.bytes for stride in self.strides)
        handle = self.last_write.handle
        return {
            **{"shape": self.shape, "typestr": self.dtype.numpy.str, "strides": strides, "data": (self.address, False)},
            **{"version": 3, "stream": None if handle is None else handle or driver.LEGACY_STREAM},
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or tuple(dl_device or self.__dlpack_device__()) != self.__dlpack_device__():
            raise BufferError("It can only be shared where it lies. Import it, and copy the result.")
        if stream != dlpack.NO_ORDERING:
            self.order_before(stream or 0)
        return dlpack.capsule_of(self, self.__cuda_array_interface__, self.dtype, self.__dlpack_device__())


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

    def before_launch(self, tensor: Any, device: int, stream: int) -> None:
        """Only `reference` asks. Between two calls of plans, the streams are the caller's to order."""
        tensor.order_before(stream)


POINTERS = Pointers()
