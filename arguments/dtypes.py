"""Element types: their table, the spellings that users give them, and PyTorch's rules for the type of a result."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from cutlass_ops.arguments.errors import OperandError

Kind = Literal["bool", "int", "float"]

KINDS: tuple[Kind, ...] = ("bool", "int", "float")

NUMBER, WITHOUT_AXES, WITH_AXES = range(3)
"""How much say an operand has: a Python number, a tensor of shape (), or any other tensor."""


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One element type. There is one instance of each, so they compare by identity."""

    name: str
    """As NumPy and PyTorch spell it."""
    short: str
    """As `cutlass_library.DataType` spells it."""
    kind: Kind
    numpy: np.dtype[Any]
    cpp: str
    """Its type in a kernel that is built on CUTLASS's headers. The others know it by `short`."""
    dlpack: int
    """Its `DLDataTypeCode`."""
    aliases: tuple[str, ...] = ()

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def storage(self) -> DType:
        """The type in memory: tf32 is only a permission to round f32."""
        return F32 if self is TF32 else U8 if self is U4 else self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


BOOL = DType("bool", "bool", "bool", np.dtype(np.bool_), "bool", 6)
U8 = DType("uint8", "u8", "int", np.dtype(np.uint8), "uint8_t", 1)
I8 = DType("int8", "s8", "int", np.dtype(np.int8), "int8_t", 0, ("i8",))
I16 = DType("int16", "s16", "int", np.dtype(np.int16), "int16_t", 0, ("i16",))
I32 = DType("int32", "s32", "int", np.dtype(np.int32), "int32_t", 0, ("i32",))
I64 = DType("int64", "s64", "int", np.dtype(np.int64), "int64_t", 0, ("i64",))
E4M3 = DType(
    "float8_e4m3fn", "e4m3", "float", np.dtype(ml_dtypes.float8_e4m3fn), "cutlass::float_e4m3_t", 10, ("float8_e4m3",)
)
E5M2 = DType("float8_e5m2", "e5m2", "float", np.dtype(ml_dtypes.float8_e5m2), "cutlass::float_e5m2_t", 12)
F16 = DType("float16", "f16", "float", np.dtype(np.float16), "cutlass::half_t", 2, ("half", "fp16"))
BF16 = DType("bfloat16", "bf16", "float", np.dtype(ml_dtypes.bfloat16), "cutlass::bfloat16_t", 4)
F32 = DType("float32", "f32", "float", np.dtype(np.float32), "float", 2, ("float", "fp32"))
TF32 = DType("tfloat32", "tf32", "float", np.dtype(np.float32), "float", 2)
F64 = DType("float64", "f64", "float", np.dtype(np.float64), "double", 2, ("double", "fp64"))
U4 = DType("uint4", "u4", "int", np.dtype(np.uint8), "uint8_t", 1)
"""A byte of two 4-bit codes. Only a `Quantized` has it, so it is not among the `DTYPES`."""

DTYPES = (BOOL, U8, I8, I16, I32, I64, E4M3, E5M2, F16, BF16, F32, TF32, F64)
FP8 = (E4M3, E5M2)

_BY_NAME = {name: dtype for dtype in DTYPES for name in (dtype.name, dtype.short, *dtype.aliases)}


def arithmetic_type(kind: Kind, real: DType) -> DType:
    """What values of a kind are computed in. `real` is f32 or f64."""
    return {"bool": BOOL, "int": I64, "float": real}[kind]


def rounded(values: Any, dtype: DType) -> Any:
    """What `.to(dtype)` gives in a kernel, as an array of that type."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype.kind == "float" and dtype.bytes < 4:  # By way of f32, as in PyTorch.
            largest = float(ml_dtypes.finfo(dtype.numpy).max) if dtype in FP8 else np.inf
            values = np.clip(values.astype(np.float32), -largest, largest)
        elif dtype.kind == "int" and values.dtype.kind == "f":
            limits, values = np.iinfo(dtype.numpy), np.where(np.isnan(values), 0, values.astype(np.float64))
            inside = np.clip(values, limits.min, np.nextafter(float(limits.max) + 1, 0)).astype(np.int64)
            values = np.where(values >= limits.max, limits.max, inside)
        elif dtype.kind == "int" and dtype.bytes == 1:
            values = np.clip(values.astype(np.int64), np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        return np.asarray(values).astype(dtype.numpy)


def as_dtype(value: Any, what: str = "dtype") -> DType:
    """Reads a torch or NumPy dtype, a `cutlass_library.DataType` or a name. `what` is for the error."""
    if isinstance(value, DType):
        return value
    found = None
    if isinstance(value, enum.Enum):
        found = _BY_NAME.get(value.name)
    elif isinstance(value, str):
        found = _BY_NAME.get(value.lower().removeprefix("torch."))
    elif type(value).__module__ == "torch":
        found = _BY_NAME.get(str(value).removeprefix("torch."))
    elif value is not None:
        try:
            numpy = np.dtype(value).newbyteorder("=")
            # By value and not by name: ml_dtypes' float8_e4m3 is another format than e4m3fn.
            found = next((dtype for dtype in DTYPES if dtype.numpy == numpy), None)
        except (TypeError, ValueError):
            pass
    if found is None:
        names = ", ".join(dtype.name for dtype in DTYPES)
        raise OperandError(f"{what} is {value!r}, which is not a supported type. Use one of: {names}.")
    return found


def promoted_type(a: DType, b: DType) -> DType:
    """As `torch.promote_types`. That refuses fp8, which here gives way to any wider float."""
    if a.kind != b.kind:
        return max(a, b, key=lambda dtype: KINDS.index(dtype.kind))
    if a is b or a.bytes != b.bytes:
        return max(a, b, key=lambda dtype: dtype.bytes)
    return I16 if a.kind == "int" else BF16 if a in FP8 else F32


def holds(wide: DType, narrow: DType) -> bool:
    """Whether two types are of one kind, and the first has every value of the second."""
    return wide.kind == narrow.kind and promoted_type(wide, narrow) is wide


def result_type(operands: Iterable[tuple[int, DType]]) -> DType:
    """From each operand's say and type. One with less say counts only if it is of a higher kind."""
    groups: dict[int, list[DType]] = {}
    for say, dtype in operands:
        groups.setdefault(say, []).append(dtype)
    result = BOOL
    for say in sorted(groups, reverse=True):
        dtype = functools.reduce(promoted_type, groups[say])
        if KINDS.index(dtype.kind) > KINDS.index(result.kind):
            result = dtype
    return result


def computable(dtype: DType) -> DType:
    """PyTorch has no arithmetic on fp8. Here it gives bf16, so that nothing saturates unasked."""
    return BF16 if dtype in FP8 else dtype
