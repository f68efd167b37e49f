"""PyTorch's rules for the type of a result. They are written out here, because tracing does not need PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from cutlass_ops.arguments.dtypes import BF16, BOOL, F32, FP8, I16, DType, Kind

KINDS: tuple[Kind, ...] = ("bool", "int", "float")

NUMBER, WITHOUT_AXES, WITH_AXES = range(3)
"""How much say an operand has: a Python number, a tensor of shape (), or any other tensor."""


def promoted(a: DType, b: DType) -> DType:
    """As `torch.promote_types`. That refuses fp8, which here gives way to any wider float."""
    if a.kind != b.kind:
        return max(a, b, key=lambda dtype: KINDS.index(dtype.kind))
    if a is b or a.bytes != b.bytes:
        return max(a, b, key=lambda dtype: dtype.bytes)
    return I16 if a.kind == "int" else BF16 if a in FP8 else F32


def holds(wide: DType, narrow: DType) -> bool:
    """Whether two types are of one kind, and the first has every value of the second."""
    return wide.kind == narrow.kind and promoted(wide, narrow) is wide


def result_type(operands: Iterable[tuple[int, DType]]) -> DType:
    """From each operand's say and type. One with less say counts only if it is of a higher kind."""
    groups: dict[int, list[DType]] = {}
    for say, dtype in operands:
        groups.setdefault(say, []).append(dtype)
    result = BOOL
    for say in sorted(groups, reverse=True):
        dtype = functools.reduce(promoted, groups[say])
        if KINDS.index(dtype.kind) > KINDS.index(result.kind):
            result = dtype
    return result


def computable(dtype: DType) -> DType:
    """PyTorch has no arithmetic on fp8. Here it gives bf16, so that nothing saturates unasked."""
    return BF16 if dtype in FP8 else dtype
