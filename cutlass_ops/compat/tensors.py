"""The little that this interface does with PyTorch, CuPy and NumPy tensors. None of it copies data."""

from __future__ import annotations

import sys
from numbers import Real
from typing import Any

import numpy as np

import cutlass_ops as ops
from cutlass_ops.compat.layouts import Layout


def _is_of(value: Any, library: str, name: str) -> bool:
    """A library that the program has not imported cannot have made the value."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name))


def is_torch(value: Any) -> bool:
    return _is_of(value, "torch", "Tensor")


def is_cupy(value: Any) -> bool:
    return _is_of(value, "cupy", "ndarray")


def is_number(value: Any) -> bool:
    return isinstance(value, Real | np.generic)


def as_tensor(value: Any, name: str) -> Any:
    if is_torch(value) or isinstance(value, np.ndarray) or is_cupy(value):
        return value
    if value is None:
        raise ops.OperandError(f"{name} is missing. Pass it to `run`, or to the plan's constructor.")
    raise ops.OperandError(f"{name} is a {type(value).__name__}. Pass a PyTorch, CuPy or NumPy tensor.")


def as_scalar(value: Any, name: str) -> Any:
    """A number, or a tensor that the kernel will read."""
    if is_number(value):
        return value
    tensor = as_tensor(value, name)
    is_on_host = isinstance(tensor, np.ndarray) or (is_torch(tensor) and not tensor.is_cuda)
    if not is_on_host or tensor.ndim:
        return tensor
    if is_torch(tensor) and tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ops.OperandError(f"{name} is a CPU tensor that requires a gradient, which would be lost. Detach it.")
    return tensor.item()


def layout_of(tensor: Any) -> Layout:
    if isinstance(tensor, ops.TensorSpec):
        shape = tuple(map(int, tensor.shape))
        return Layout.packed(shape) if tensor.strides is None else Layout(shape, tuple(map(int, tensor.strides)))
    if is_torch(tensor):
        return Layout(tuple(tensor.shape), tensor.stride())
    if any(stride % tensor.itemsize for stride in tensor.strides):
        raise ops.OperandError(f"An array has strides of {tensor.strides} bytes, not whole elements. Pass a copy.")
    return Layout(tensor.shape, tuple(stride // tensor.itemsize for stride in tensor.strides))


def viewed(tensor: Any, layout: Layout) -> Any:
    """The same memory under another layout."""
    if isinstance(tensor, ops.TensorSpec):
        return ops.TensorSpec(layout.shape, tensor.dtype, layout.strides)
    if is_torch(tensor):
        return tensor.as_strided(*layout)
    strides = tuple(stride * tensor.itemsize for stride in layout.strides)
    if isinstance(tensor, np.ndarray):
        # As integers, because NumPy's array interface cannot describe bf16 or fp8.
        bits = tensor.view(f"u{tensor.itemsize}")
        return np.lib.stride_tricks.as_strided(bits, layout.shape, strides).view(tensor.dtype)
    return sys.modules["cupy"].ndarray(layout.shape, tensor.dtype, tensor.data, strides)


def wait_for(tensor: Any) -> None:
    """For all work on its device. A call with a NumPy array has waited already."""
    if is_torch(tensor):
        sys.modules["torch"].cuda.synchronize(tensor.device)
    elif not isinstance(tensor, np.ndarray):
        tensor.device.synchronize()
