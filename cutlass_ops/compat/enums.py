"""What this interface takes from `cutlass_library`, and the spellings that it accepts for those enums."""

from __future__ import annotations

from typing import Any

from cutlass_library import (  # type: ignore[import-untyped, unused-ignore]
    ConvKind,
    ConvMode,
    DataType,
    DataTypeSize,
    EpilogueScheduleType,
    IteratorAlgorithm,
    KernelScheduleType,
    LayoutType,
    MathInstruction,
    MathOperation,
    OpcodeClass,
    SharedMemPerCC,
    SplitKMode,
    SwizzlingFunctor,
    TileDescription,
    TileSchedulerType,
)

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import DType

__all__ = [
    "ConvKind",
    "ConvMode",
    "DataType",
    "DataTypeSize",
    "EpilogueScheduleType",
    "IteratorAlgorithm",
    "KernelScheduleType",
    "LayoutType",
    "MathInstruction",
    "MathOperation",
    "OpcodeClass",
    "SharedMemPerCC",
    "SplitKMode",
    "SwizzlingFunctor",
    "TileDescription",
    "TileSchedulerType",
    "data_type",
    "member",
]


def member(kind: Any, value: Any, what: str) -> Any:
    """A member of the enum `kind`, given as itself or by a name such as "tensor_op"."""
    if isinstance(value, kind):
        return value
    by_name = {item.name.replace("_", "").lower(): item for item in kind}
    if isinstance(value, str) and (name := value.replace("_", "").lower()) in by_name:
        return by_name[name]
    names = ", ".join(item.name for item in kind)
    raise ops.OperandError(f"{what} is {value!r}. Use a {kind.__name__} or its name: {names}.")


def data_type(dtype: DType | None) -> Any:
    """None is void. The enum has no one-byte bool, so that passes for u8."""
    return DataType.void if dtype is None else DataType.__members__.get(dtype.short, DataType.u8)
