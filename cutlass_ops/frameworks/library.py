"""What the plans need from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View, packed_strides
from cutlass_ops.runtime import driver, memory

HOST = -1
"""In place of a device's index."""


class Described(NamedTuple):
    """All about a tensor but its address. `Library.read` gives it as a plain tuple, which is quicker to make."""

    library: Library
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    device: int
    misalignment: int
    """The address modulo 16."""
    objection: str | None
    """Why it cannot be launched on, as the end of a sentence that starts with its name."""
    kind: type | None = None
    """Its class, in a library with several that a traced function may tell apart."""
    is_read_only: bool = False

    def view(self, name: str) -> View:
        dtype = as_dtype(self.dtype, f"{name}'s dtype")
        shape = tuple(self.shape)
        strides = packed_strides(shape) if self.strides is None else tuple(self.strides)
        if self.library.counts_bytes and self.strides is not None:
            if any(stride % dtype.bytes for stride, extent in zip(strides, shape, strict=True) if extent > 1):
                raise OperandError(
                    f"{name} has strides of {strides} bytes, which are not whole {dtype} elements. Pass a copy."
                )
            strides = tuple(stride // dtype.bytes for stride in strides)
        alignment = self.misalignment & -self.misalignment or MAX_ALIGNMENT
        if alignment < dtype.bytes and self.device != HOST and 0 not in shape:
            raise OperandError(
                f"{name}'s address is a multiple of only {alignment} bytes, but a {dtype} needs {dtype.bytes}."
            )
        return View(name, dtype, shape, strides, base_alignment=max(alignment, dtype.bytes))


class Library(ABC):
    name: str
    counts_bytes = False
    """In its strides."""
    has_streams = True
    """If not, its tensors take the stream of the other operands."""
    needs_hooks = False
    """Whether `before_launch` and `after_launch` do anything."""

    @abstractmethod
    def read(self, tensor: Any) -> tuple[int, tuple[Any, ...]]:
        """The address, and the fields of `Described`. Every call runs this for every tensor."""

    def current_stream(self, device: int) -> int:
        return 0

    @abstractmethod
    def empty(self, view: View, device: int, stream: int) -> tuple[Any, int]:
        """A new tensor with the view's shape and strides, and its address."""

    def finished(self, result: Any, like: Any) -> Any:
        """What the caller gets for a tensor from `empty`, once the launches are queued."""
        return result

    def workspace(self, size: int, device: int, stream: int) -> tuple[Any, int]:
        """Something to hold while the launches are queued, and its address."""
        buffer = memory.StreamBuffer(size, driver.device(device), stream)
        return buffer, buffer.address

    def before_launch(self, tensor: Any, device: int, stream: int) -> None:
        return

    def after_launch(self, device: int, stream: int) -> None:
        return

    note_written: Callable[[tuple[Any, ...]], None] | None = None
    """Tells the library that these tensors have changed."""

    refuse_recording: Callable[[Mapping[str, Any]], None] | None = None
    """Takes the operands. Raises if the library is recording the caller's operations, and would miss ours."""
    check_memory: Callable[[str, Any, int], None] | None = None
    """Takes a tensor's name, the tensor and the bytes that it spans. Raises if that much is not behind it."""

    def to_numpy(self, tensor: Any, view: View, address: int, device: int) -> Any:
        """A host copy."""
        low, high = view.byte_range()
        span = np.empty(high - low, np.uint8)
        self.before_launch(tensor, device, stream := self.current_stream(device))
        memory.download(span, address + low, driver.device(device), stream)
        strides = [stride * view.dtype.bytes for stride in view.strides]
        return np.ndarray(view.shape, view.dtype.numpy, span, -low, strides if view.size else None)

    def from_numpy(self, array: Any, like: Any) -> Any:
        """What `reference` returns when the first operand is `like`."""
        return array
