"""Any other library that offers DLPack or `__cuda_array_interface__`, such as JAX or Numba."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy as np

from cutlass_ops.frameworks import dlpack
from cutlass_ops.frameworks.library import HOST
from cutlass_ops.frameworks.pointers import Pointers
from cutlass_ops.runtime import driver


def _from_interface(interface: dict[str, Any], stream: int) -> dlpack.Imported:
    (address, is_read_only), dtype, strides = (
        interface["data"],
        np.dtype(interface["typestr"]),
        interface.get("strides"),
    )
    if interface.get("mask") is not None or any(stride % dtype.itemsize for stride in strides or ()):
        raise BufferError("it has a mask, or strides that are not whole elements")
    device = driver.device_of(address) if address else driver.current_device_index()
    if stream != dlpack.NO_ORDERING and device is not None and interface.get("stream") not in (None, stream):
        driver.device(device).make_wait(stream, interface["stream"])
    strides = None if strides is None else tuple(stride // dtype.itemsize for stride in strides)
    return dlpack.Imported(address, dtype, tuple(interface["shape"]), strides, device, is_read_only)


def _imported(tensor: Any, stream: int) -> dlpack.Imported:
    """Also makes `stream` wait for the tensor's producer."""
    if not hasattr(tensor, "__dlpack__"):
        return _from_interface(tensor.__cuda_array_interface__, stream)
    imported = dlpack.read(tensor, stream)
    with contextlib.suppress(Exception):  # Before 1.0, only the array interface can say so, if there is one.
        return imported._replace(is_read_only=imported.is_read_only or tensor.__cuda_array_interface__["data"][1])
    return imported


class Foreign(Pointers):
    """We cannot know its current stream, so the exchange protocol orders our stream after it."""

    has_streams = True
    needs_hooks = True

    def __init__(self, name: str) -> None:
        self.name = name

    def _view(self, tensor: Any) -> dlpack.Imported:
        return _imported(tensor, dlpack.NO_ORDERING)

    def read(self, tensor: Any) -> tuple[int, tuple[Any, ...]]:
        address, dtype, shape, strides, device, is_read_only = self._view(tensor)
        if isinstance(dtype, np.dtype) and dtype.kind == "V":  # The array interface has no name for bf16 or fp8.
            dtype = getattr(tensor, "dtype", dtype)
        on_host = f"is a {self.name} array that is not on a GPU. Move it there, or pass a NumPy array."
        place, objection = (HOST, on_host) if device is None else (device, None)
        return address, (self, dtype, shape, strides, place, address & 15, objection, None, is_read_only)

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
    def _view(self, tensor: Any) -> dlpack.Imported:
        imported = dlpack.read(tensor.block_until_ready(), driver.LEGACY_STREAM)  # JAX takes -1 for a handle.
        return imported._replace(is_read_only=True)

    def before_launch(self, tensor: Any, device: int, stream: int) -> None:
        return
