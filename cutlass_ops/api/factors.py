"""The two operands of a product, each with any scales or gathered rows: their checks, their problem and their value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cutlass_ops.api.options import Options
from cutlass_ops.arguments.composites import COLUMNS, FORMAT, PARTS, ROWS, part_of
from cutlass_ops.arguments.dtypes import BF16, E4M3, F16, F32, F64, FP8, I8, I32, I64, TF32, U4, U8, DType
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT, MAX_INT8_TERMS
from cutlass_ops.arguments.quantized import Format, Quantized, check_blocks
from cutlass_ops.arguments.views import View
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.families.problem import MIN_GROUP, Gathering, GemmProblem, Scales
from cutlass_ops.lowering.operands import Operands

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


@dataclass(frozen=True)
class Factor:
    """A or B, as the user gave it."""

    data: View
    format: Format | None = None
    parts: Mapping[str, View] = field(default_factory=dict)
    """By their names among `composites.PARTS`."""

    @staticmethod
    def of(operands: Operands, label: str) -> Factor:
        format = operands.fixed.get(part_of(label, FORMAT))
        names = (name for name in PARTS if name != FORMAT and part_of(label, name) in operands.objects)
        parts = {name: operands.tensor(part_of(label, name)) for name in names}
        return Factor(operands.tensor(label), format.value if format else None, parts)

    @property
    def gathered(self) -> tuple[int, View] | None:
        """The axis, and the positions along it."""
        return next(
            ((axis, self.parts[name]) for axis, name in ((-2, ROWS), (-1, COLUMNS)) if name in self.parts), None
        )

    @property
    def view(self) -> View:
        """With the shape of the matrix that it stands for. Only that and the type are of any use."""
        if not self.parts:
            return self.data
        shape = [*(self.format.shape_of(self.data.shape) if self.format else self.data.shape)]
        if self.gathered:
            axis, positions = self.gathered
            if self.data.rank != 2 or positions.rank != 1 or positions.dtype not in (I32, I64):
                raise OperandError(
                    f"`gather` takes a matrix and a vector of int32 or int64 rows, but got the shape {self.data.shape}"
                    f" and {positions.dtype} of shape {positions.shape}."
                )
            check_extents(self.data)
            shape[axis] = positions.shape[0]
        return replace(
            self.data, shape=tuple(shape), dtype=U4 if self.format and self.format.packed_axis else self.data.dtype
        )

    def with_views(self, change: Callable[[View], View]) -> Factor:
        return Factor(change(self.data), self.format, {name: change(view) for name, view in self.parts.items()})

    def value(self, arrays: Mapping[str, Any]) -> Any:
        """With NumPy. `arrays` has the parts by their names, and the data by ""."""
        matrix = arrays[""]
        if self.format:
            with np.errstate(all="ignore"):
                parts = [np.asarray(arrays[name]) for name in ("", *self.format.parts)]
                matrix = Quantized.of_parts(parts, self.format).dequantize(F64)
        if not self.gathered:
            return matrix
        axis, positions = self.gathered[0], arrays[ROWS if ROWS in self.parts else COLUMNS].ravel()
        zeros = np.zeros_like(matrix, shape=(1, matrix.shape[1]) if axis == -2 else (matrix.shape[0], 1))
        is_inside = (positions >= 0) & (positions < matrix.shape[axis])
        return np.concatenate([matrix, zeros], axis).take(np.where(is_inside, positions, -1), axis)

    def read(self, values: Mapping[str, Any], label: str) -> Any:
        """Its `value`, from a call's operands."""
        return self.value({"": values[label], **{name: values[part_of(label, name)] for name in self.parts}})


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


def _accumulator(allowed: tuple[DType, ...], a: View, b: View, options: Options) -> DType:
    if (wanted := options.accumulator) is not None and wanted not in allowed:
        names = " or ".join(dtype.name for dtype in allowed)
        raise UnsupportedError(
            f"element_accumulator is {wanted}, but {a.dtype} times {b.dtype} accumulates in {names}."
        )
    return wanted or allowed[0]


def accumulator_type(a: View, b: View, options: Options, is_convolution: bool = False) -> DType:
    allowed = _ACCUMULATORS.get((a.dtype.storage, b.dtype.storage))
    if allowed is None:
        raise OperandError(
            f"A is {a.dtype} and B is {b.dtype}. Both must be float16, bfloat16, float32, float64, int8 or"
            " fp8, or one int8 and the other a 16-bit float. Convert one of them."
        )
    accumulator = _accumulator(allowed, a, b, options)
    if accumulator is I32 and (terms := math.prod(b.shape[1:]) if is_convolution else a.shape[-1]) > MAX_INT8_TERMS:
        raise UnsupportedError(
            f"Each result is a sum of {terms} int8 products, but beyond {MAX_INT8_TERMS} that can overflow int32. Cut"
            " the operands along the summed axis, and add the results as int64."
        )
    return accumulator


def _check_quantized(factor: Factor, format: Format, k_axis: int) -> None:
    """Its tensors may have been replaced or resized since it was made, or have had sizes that were not known."""
    name, data, parts = factor.data.buffer, factor.data, factor.parts
    shape, side = format.shape_of(data.shape), format.block[k_axis]
    types = {"": (U8,) if format.packed_axis else (E4M3, I8), "zero": (I32, F32), "order": (I32,)}
    for part, view in {"": data, **{each: parts[each] for each in format.parts}}.items():
        if view.dtype not in types[part] if part in types else view.dtype.kind != "float":
            raise OperandError(f"{view.buffer} is {view.dtype}, which it cannot be in a `Quantized`. Make that again.")
        if part in ("scale", "zero"):
            check_blocks(view.buffer, view.shape, shape, format.block)
    if format.packed_axis not in (0, k_axis):
        raise OperandError(f"{name} is a 4-bit weight (N, K), whose groups must lie along the sums. Pass `{name}.T`.")
    if "order" in parts and parts["order"].shape != (shape[k_axis],):
        raise OperandError(f"{name}.order has shape {parts['order'].shape}, but must have ({shape[k_axis]},).")
    if side % MIN_GROUP and side < shape[k_axis]:
        raise OperandError(
            f"{name} has blocks of {format.block}, which span {side} of K. That must be a multiple of {MIN_GROUP}, such"
            f" as 128, or all {shape[k_axis]} of it."
        )
    if factor.gathered and (factor.gathered[0] == k_axis or format.block[-3 - k_axis] != 1):
        raise OperandError(
            f"Only rows that have scales of their own can be gathered, but {name}'s block is {format.block}."
        )


def check_factors(a: Factor, b: Factor, options: Options) -> tuple[tuple[int, ...], DType]:
    """The accumulator's shape and type."""
    left, right = a.view, b.view
    shape = product_shape(left, right)
    if not (a.format or b.format):
        return shape, accumulator_type(left, right, options)
    for factor, k_axis in ((a, -1), (b, -2)):
        if factor.format:
            _check_quantized(factor, factor.format, k_axis)
    is_legal = left.dtype is right.dtype is E4M3 if a.format and b.format else {left.dtype, right.dtype} & {F16, BF16}
    if not is_legal:
        kinds = (f"{'Quantized ' * bool(each.format)}{each.view.dtype}" for each in (a, b))
        raise OperandError(
            "A is {} and B is {}. Either both are Quantized float8_e4m3fn, or one is Quantized and the other float16 or"
            " bfloat16.".format(*kinds)
        )
    return shape, _accumulator((F32,), left, right, options)


def check_alike(first: Factor, second: Factor) -> None:
    """The two weights of a gated product."""
    one, other = first.view, second.view
    is_quantized_alike = bool(first.format) == bool(second.format)
    if one.dtype.storage is not other.dtype.storage or one.shape != other.shape or not is_quantized_alike:
        raise OperandError(
            f"B[0] is {one.dtype} of shape {one.shape}, but B[1] is {other.dtype} of shape {other.shape}."
            " The two halves must be alike."
        )
    if first.gathered or second.gathered:
        raise OperandError("The two halves of B cannot be gathered. Index them before the call.")


def in_product_type(a: View, b: View, options: Options) -> tuple[View, View]:
    """As tf32, if they are f32 and that is allowed."""
    if a.dtype.storage is F32 and (options.allow_tf32 or TF32 in (a.dtype, b.dtype)):
        return replace(a, dtype=TF32), replace(b, dtype=TF32)
    return a, b


def _laid(
    factor: Factor, dtype: DType, batch: tuple[int, ...], transposes: bool
) -> tuple[View, tuple[Scales, ...], Gathering | None]:
    """As (..., rows, K)."""

    def laid(view: View) -> View:
        view = view.transposed() if transposes else view
        return view.broadcast((*batch, *view.shape[-2:]))

    view, parts, scales, gathering = replace(factor.data, dtype=dtype), factor.parts, tuple[Scales, ...](), None
    if factor.format:
        rows, columns = factor.format.block[:: -1 if transposes else 1]
        zero = laid(parts["zero"]) if "zero" in parts else None
        scales = (Scales(laid(parts["scale"]), (rows, columns), zero, parts.get("order")),)
    if factor.gathered:
        axis, positions = factor.gathered
        gathering = Gathering(positions, -3 - axis if transposes else axis, view.shape[axis])
        view = replace(
            view, shape=(positions.shape[0], view.shape[1]) if axis == -2 else (view.shape[0], positions.shape[0])
        )
    return laid(view), scales, gathering


def as_problem(
    a: Factor, b: Factor, batch: tuple[int, ...], fusion: Fusion, options: Options, second: Factor | None = None
) -> GemmProblem:
    """The epilogue's views have the `batch` axes already. `second` has the other half of B's columns."""
    _, accumulator = check_factors(a, b, options)
    types = [view.dtype for view in in_product_type(a.view, b.view, options)]
    left, a_scales, a_gathering = _laid(a, types[0], batch, False)
    right, b_scales, b_gathering = _laid(b, types[1], batch, True)
    second_b = None
    if second is not None:
        check_factors(a, second, options)
        second_b, second_scales, _ = _laid(second, types[1], batch, True)
        b_scales += second_scales
    scales, gatherings = (a_scales, b_scales), (a_gathering, b_gathering)
    return GemmProblem(left, right, accumulator, fusion, second_b=second_b, scales=scales, gatherings=gatherings)


def multiply(a: Any, b: Any) -> Any:
    """With NumPy. float64 holds any sum of int8 products exactly, and has the fast BLAS."""
    with np.errstate(all="ignore"):
        return np.matmul(a.astype(np.float64), b.astype(np.float64))
