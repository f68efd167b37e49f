"""Between `DataType` and the dtypes and tensors of NumPy, CuPy and PyTorch. A type with no match gives None."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

import numpy as np

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import DType, as_dtype
from cutlass_ops.compat.enums import DataType, LayoutType, MathOperation, data_type, member
from cutlass_ops.compat.tensors import as_tensor, is_cupy, is_number, is_torch, layout_of


def is_numpy_available() -> bool:
    return True


def is_cupy_available() -> bool:
    return find_spec("cupy") is not None


def is_torch_available() -> bool:
    return find_spec("torch") is not None


def is_numpy_tensor(inp: Any) -> bool:
    return isinstance(inp, np.ndarray)


def is_cupy_tensor(inp: Any) -> bool:
    return is_cupy(inp)


def is_torch_tensor(inp: Any) -> bool:
    return is_torch(inp)


def _known(given: Any) -> DType | None:
    try:
        return as_dtype(given)
    except ops.OperandError:
        return None


def numpy_type(inp: Any) -> Any:
    dtype = _known(inp)
    return dtype and dtype.numpy.type


def torch_type(inp: Any) -> Any:
    dtype = _known(inp)
    return dtype and getattr(importlib.import_module("torch"), dtype.storage.name)


def library_type(inp: Any) -> Any:
    """From any library's dtype. This one refuses what it does not know."""
    return inp if isinstance(inp, DataType) else data_type(as_dtype(inp))


def numpy_library_type(inp: Any) -> Any:
    return None if type(inp).__module__ == "torch" or _known(inp) is None else library_type(inp)


def torch_library_type(inp: Any) -> Any:
    return None if type(inp).__module__ != "torch" or _known(inp) is None else library_type(inp)


cupy_type, cupy_library_type = numpy_type, numpy_library_type


def get_datatype_and_layout(tensor: Any) -> tuple[Any, Any]:
    if is_number(tensor):
        return DataType.f32, LayoutType.RowMajor
    is_column_major = layout_of(as_tensor(tensor, "tensor")).is_column_major
    return library_type(tensor.dtype), LayoutType.ColumnMajor if is_column_major else LayoutType.RowMajor


def get_tensor_shape(tensor: Any, op: str = "GEMM") -> tuple[int, ...]:
    """A convolution's is in the order NHWC."""
    shape = (1,) if is_number(tensor) else tuple(as_tensor(tensor, "tensor").shape)
    return (shape[0], *shape[2:], shape[1]) if op == "CONV" and is_torch(tensor) else shape


def backend_math_operation(math_op: Any) -> Any:
    return member(MathOperation, math_op, "math_op")


def getattr_enum(obj: Any, attr_name: str) -> Any:
    """The member of an enum that is spelled, for example, "tensor_op"."""
    return member(obj, attr_name, "attr_name")
