"""The few operations on whole arrays that torch, NumPy and CuPy spell differently. Quantising a weight needs them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import DType, as_dtype
from cutlass_ops.arguments.errors import OperandError


def is_torch(array: Any) -> bool:
    return hasattr(array, "is_contiguous")


def library_of(array: Any) -> Any:
    """NumPy's functions also take CuPy's arrays."""
    return sys.modules["torch"] if is_torch(array) else np


def element_of(array: Any, name: str) -> DType:
    """Refuses anything but an array whose values can be computed with."""
    if not is_torch(array) and not isinstance(
        array, getattr(sys.modules.get("cupy"), "ndarray", np.ndarray) | np.ndarray
    ):
        raise OperandError(f"{name} is a {type(array).__name__}, but must be a torch, NumPy or CuPy tensor.")
    return as_dtype(array.dtype, f"{name}'s dtype")


def cast(array: Any, dtype: str) -> Any:
    """Without a gradient."""
    if is_torch(array):
        return array.detach().to(getattr(library_of(array), dtype))
    return array.astype(as_dtype(dtype).numpy, copy=False)


def contiguous(array: Any) -> Any:
    return array.contiguous() if is_torch(array) else array.copy(order="C")


def padded(array: Any, axis: int, count: int) -> Any:
    """With this many zeros at the end of an axis."""
    if count == 0:
        return array
    shape = [*array.shape]
    shape[axis] = count
    zeros = array.new_zeros(shape) if is_torch(array) else np.zeros_like(array, shape=shape)
    return library_of(array).concatenate([array, zeros], axis)


def counting(count: int, like: Any) -> Any:
    """On the device of another array."""
    return library_of(like).arange(count, **({"device": like.device} if is_torch(like) else {"like": like}))


def stable_order(keys: Any) -> Any:
    return keys.argsort(stable=True) if is_torch(keys) else keys.argsort(kind="stable")


def last_axis_outermost(array: Any) -> Any:
    """The same values. Scales are kept so, since a kernel reads those of many rows for one group at a time."""
    library = library_of(array)
    return library.moveaxis(contiguous(library.moveaxis(array, -1, 0)), 0, -1)
