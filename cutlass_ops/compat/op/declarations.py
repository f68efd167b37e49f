"""Reads the constructors' types, layouts and compute capabilities."""

from __future__ import annotations

import contextlib
from typing import Any

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import DType, as_dtype
from cutlass_ops.compat.enums import DataType, LayoutType
from cutlass_ops.compat.tensors import as_tensor, layout_of

_BEFORE_AMPERE = (50, 60, 61, 70, 72, 75)


def read_capability(value: Any, name: str) -> int:
    if isinstance(value, int):
        with contextlib.suppress(ops.UnsupportedError, ops.OperandError):
            ops.Gemm(arch=None if value in _BEFORE_AMPERE else f"sm_{value}")
            return value
    raise ops.OperandError(f"{name} is {value!r}. Use a compute capability such as 80 or 90, or leave it out.")


def _refuse_both(keyword: str, name: str, tensor: Any, own: Any) -> None:
    if tensor is not None and own is not None:
        raise ops.OperandError(f"Both the tensor {name} and {keyword}_{name} were given. Leave one of them out.")


def read_element(name: str, tensor: Any, own: Any, generic: Any) -> DType | None:
    """None for a void C."""
    _refuse_both("element", name, tensor, own)
    given = as_tensor(tensor, name).dtype if tensor is not None else generic if own is None else own
    if given is None:
        raise ops.OperandError(f"The type of {name} is unknown. Pass `element`, `element_{name}` or the tensor {name}.")
    return None if name == "C" and given is DataType.void else as_dtype(given, f"element_{name}")


def read_layout(name: str, tensor: Any, own: Any, generic: Any) -> Any:
    _refuse_both("layout", name, tensor, own)
    if tensor is not None:
        return LayoutType.ColumnMajor if layout_of(as_tensor(tensor, name)).is_column_major else LayoutType.RowMajor
    given = generic if own is None else own
    if given not in (None, LayoutType.RowMajor, LayoutType.ColumnMajor):
        raise ops.OperandError(f"The layout of {name} is {given!r}. Use LayoutType.RowMajor or LayoutType.ColumnMajor.")
    return given or LayoutType.RowMajor


def read_alignment(name: str, given: Any, dtype: DType) -> int:
    """In elements. The default is the 16 bytes of the widest load."""
    allowed = [count for count in (1, 2, 4, 8, 16) if count * dtype.bytes <= 16]
    if given is not None and given not in allowed:
        raise ops.OperandError(f"alignment_{name} is {given!r}, but for {dtype} must be among {allowed}.")
    return allowed[-1] if given is None else int(given)
