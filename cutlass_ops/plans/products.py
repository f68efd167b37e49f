"""The rules of a matrix product's shapes and types, which plain and grouped GEMMs share."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import BF16, F16, F32, F64, FP8, I8, I32, TF32, DType
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT, MAX_INT8_TERMS
from cutlass_ops.arguments.views import View
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.plans.options import Options

_ACCUMULATORS: dict[tuple[DType, ...], tuple[DType, ...]] = {
    (F16, F16): (F32, F16),
    (BF16, BF16): (F32,),
    (F32, F32): (F32,),
    (F64, F64): (F64,),
    (I8, I8): (I32,),
    **dict.fromkeys(itertools.product(FP8, FP8), (F32,)),
    **{pair: (F32,) for half in (F16, BF16) for pair in ((half, I8), (I8, half))},
}
"""For each pair of operand types that can be multiplied. The default comes first."""


def check_extents(view: View) -> None:
    if any(extent > MAX_EXTENT for extent in view.shape):
        raise OperandError(
            f"{view.buffer} has shape {view.shape}, but no extent may pass {MAX_EXTENT}, as kernels count in"
            " int32. Split the call."
        )


def product_shape(a: View, b: View) -> tuple[int, ...]:
    for view in (a, b):
        if view.rank < 2:
            raise OperandError(
                f"{view.buffer} has shape {view.shape}, but must be a matrix or a batch of them. For a vector,"
                " add an axis with `None`."
            )
        check_extents(view)
    if a.shape[-1] != b.shape[-2]:
        hint = (
            "If B is a weight stored as (N, K), pass B.T."
            if b.shape[-1] == a.shape[-1]
            else "A is (..., M, K) and B is (..., K, N)."
        )
        raise OperandError(f"B has shape {b.shape}, but A {a.shape} needs B to have {a.shape[-1]!r} rows.\n{hint}")
    batch: list[int] = []
    for left, right in itertools.zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1):
        if left != right and 1 not in (left, right):
            raise OperandError(
                f"The batch axes of A {a.shape} and B {b.shape} do not broadcast. Each pair must be equal, or one"
                " of them 1."
            )
        batch.insert(0, right if left == 1 else left)
    return (*batch, a.shape[-2], b.shape[-1])


def accumulator_type(a: View, b: View, options: Options, is_convolution: bool = False) -> DType:
    allowed, wanted = _ACCUMULATORS.get((a.dtype.storage, b.dtype.storage)), options.accumulator
    if allowed is None:
        raise OperandError(
            f"A is {a.dtype} and B is {b.dtype}. Both must be float16, bfloat16, float32, float64, int8 or"
            " fp8, or one int8 and the other a 16-bit float. Convert one of them."
        )
    if wanted is not None and wanted not in allowed:
        names = " or ".join(dtype.name for dtype in allowed)
        raise UnsupportedError(
            f"element_accumulator is {wanted}, but {a.dtype} times {b.dtype} accumulates in {names}."
        )
    if allowed[0] is I32 and (terms := math.prod(b.shape[1:]) if is_convolution else a.shape[-1]) > MAX_INT8_TERMS:
        raise UnsupportedError(
            f"Each result is a sum of {terms} int8 products, but beyond {MAX_INT8_TERMS} that can overflow int32. Cut"
            " the operands along the summed axis, and add the results as int64."
        )
    return wanted or allowed[0]


def in_product_type(a: View, b: View, options: Options) -> tuple[View, View]:
    """As tf32, if they are f32 and that is allowed."""
    if a.dtype.storage is F32 and (options.allow_tf32 or TF32 in (a.dtype, b.dtype)):
        return replace(a, dtype=TF32), replace(b, dtype=TF32)
    return a, b


def as_problem(a: View, b: View, batch: tuple[int, ...], fusion: Fusion, options: Options) -> GemmProblem:
    """`a` and `b` are as the user gave them. The epilogue's views have the `batch` axes already."""
    accumulator = accumulator_type(a, b, options)
    a, b = in_product_type(a, b, options)
    a, b = (view.broadcast((*batch, *view.shape[-2:])) for view in (a, b.transposed()))
    return GemmProblem(a, b, accumulator, fusion)


def multiply(a: Any, b: Any) -> Any:
    """With NumPy. float64 holds any sum of int8 products exactly, and has the fast BLAS."""
    with np.errstate(all="ignore"):
        return np.matmul(a.astype(np.float64), b.astype(np.float64))
