"""Any other library that offers DLPack or `__cuda_array_interface__`, such as JAX or Numba."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.frameworks.library import HOST
from cutlass_ops.frameworks.pointers import Pointers
from cutlass_ops.runtime import driver


class _Version3:
    """cuda.core reads only version 3 of the array interface, which is version 2 with an optional stream."""

    def __init__(self, tensor: Any) -> None:
        self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, "version": 3}


def _imported(tensor: Any, stream: int) -> Any:
    """Also makes `stream` wait for the tensor's producer."""
    from cuda.core.utils import StridedMemoryView

    if hasattr(tensor, "__dlpack__"):
        return StridedMemoryView.from_dlpack(tensor, stream_ptr=stream)
    return StridedMemoryView.from_cuda_array_interface(_Version3(tensor), stream_ptr=stream)


class Foreign(Pointers):
    """We cannot know its current stream, so the exchange protocol orders our stream after it."""

    has_streams = True
    needs_hooks = True

    def __init__(self, name: str) -> None:
        self.name = name

    def _view(self, tensor: Any) -> Any:
        return _imported(tensor, -1)  # DLPack's way to ask for no synchronisation

    def read(self, tensor: Any) -> tuple[int, tuple[Any, ...]]:
        view = self._view(tensor)
        try:  # The library's own name for the type covers fp8, which cuda.core does not decode.
            dtype = as_dtype(getattr(tensor, "dtype", None))
        except OperandError:
            dtype = view.dtype
        device = view.device_id if view.is_device_accessible and view.device_id >= 0 else HOST
        objection = (
            None
            if device != HOST
            else f"is a {self.name} array that is not on a GPU. Move it there, or pass a NumPy array."
        )
        return view.ptr, (self, dtype, view.shape, view.strides, device, view.ptr & 15, objection)

    def before_launch(self, tensor: Any, device: int, stream: int) -> None:
        with driver.device(device).current():
            _imported(tensor, stream or driver.LEGACY_STREAM)

    def finished(self, result: Any, like: Any) -> Any:
        module = like.__array_namespace__() if hasattr(like, "__array_namespace__") else sys.modules.get(self.name)
        return module.from_dlpack(result) if module is not None and hasattr(module, "from_dlpack") else result

    def after_launch(self, device: int, stream: int) -> None:
        # Its own streams are not ordered after ours, and it may free or reuse an operand at any time.
        if not driver.device(device).is_capturing(stream):
            driver.device(device).synchronize(stream)

    def to_numpy(self, tensor: Any, view: Any, address: int, device: int) -> Any:
        if device != HOST:
            return super().to_numpy(tensor, view, address, device)
        return np.asarray(tensor) if hasattr(tensor, "__array__") else np.from_dlpack(tensor)


class Jax(Foreign):
    is_writable = False

    def _view(self, tensor: Any) -> Any:
        return _imported(tensor.block_until_ready(), driver.LEGACY_STREAM)  # JAX takes -1 for a handle.

    def before_launch(self, tensor: Any, device: int, stream: int) -> None:
        return
