"""Reads and makes DLPack capsules.

`cuda.core` does this too, but its releases refuse to import beside the `cuda-bindings` that a PyTorch has pinned.
"""

from __future__ import annotations

import ctypes
import types
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

import numpy as np

from cutlass_ops.arguments.dtypes import DTYPES, DType

CUDA, NO_ORDERING = 2, -1
"""A device's type, and what a consumer passes in place of its stream."""
_ON_GPU = (CUDA, 13)
"""The second is managed memory."""
_NAMES = {(dtype.dlpack, 8 * dtype.bytes, 1): dtype.storage.name for dtype in DTYPES}
"""By a type's code, bits and lanes."""
_FLAGS_AT, _TENSOR_AT, _READ_ONLY = 24, 32, 1
"""In a `DLManagedTensorVersioned`"""

_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    """`DLTensor`"""

    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class Imported(NamedTuple):
    address: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements."""
    device: int | None
    is_read_only: bool


def _opened(capsule: Any) -> tuple[_Tensor, int]:
    """With its flags. The capsule keeps what it owns."""
    address = _address_in(capsule, name := _name_of(capsule))
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    return _Tensor.from_address(address + _TENSOR_AT), c_uint64.from_address(address + _FLAGS_AT).value


def read(producer: Any, stream: int) -> Imported:
    """Also makes `stream` wait for the producer."""
    ordering = {"stream": stream} if producer.__dlpack_device__()[0] in _ON_GPU else {}
    try:
        capsule = producer.__dlpack__(**ordering, max_version=(1, 0), copy=False)
    except TypeError:  # The protocol's way to tell a producer from before 1.0
        capsule = producer.__dlpack__(**ordering)
    tensor, flags = _opened(capsule)
    kind = tensor.code, tensor.bits, tensor.lanes
    return Imported(
        tensor.data + tensor.byte_offset,
        _NAMES.get(kind) or f"DLPack's type {kind}",
        tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        tensor.device_id if tensor.device_type in _ON_GPU else None,
        bool(flags & _READ_ONLY),
    )


def capsule_of(owner: Any, interface: dict[str, Any], dtype: DType, device: tuple[int, int]) -> Any:
    """NumPy makes it, without touching the memory, and keeps `owner` alive for as long as the consumer needs."""
    described = {key: interface[key] for key in ("shape", "strides", "data", "version")}
    holder = types.SimpleNamespace(owner=owner, __array_interface__=described | {"typestr": f"=u{dtype.bytes}"})
    tensor, _ = _opened(capsule := np.asarray(holder).__dlpack__())
    tensor.data, (tensor.device_type, tensor.device_id) = interface["data"][0], device
    tensor.code = dtype.dlpack
    return capsule
