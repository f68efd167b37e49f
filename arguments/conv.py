"""Mirrors of the convolution kernels' `Arguments`. Their operands "A" and "B" have four axes, with the channels last.

Sizes have CUTLASS's letters: an image is N x H x W x C, a filter K x R x S x C, and an output N x P x Q x K.
"""

from __future__ import annotations

import math
from ctypes import c_bool, c_int32, c_int64
from dataclasses import dataclass
from typing import Literal

from cutlass_ops.arguments.divisors import divisor
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.gemm import coord
from cutlass_ops.arguments.mirror import Field, Struct, struct
from cutlass_ops.arguments.ports import NULL, PROGRESS, WORKSPACE, KernelOperand, pointer, setting, visitor_arguments
from cutlass_ops.arguments.sources import ConstantValue, Extent, LaunchArguments, Pointer
from cutlass_ops.arguments.tensor_maps import Encoded, TensorMap

ConvKind = Literal["fprop", "dgrad", "wgrad"]

LETTERS: dict[ConvKind, tuple[str, str, str]] = {
    "fprop": ("NHWC", "KRSC", "NPQK"),
    "dgrad": ("NPQK", "KRSC", "NHWC"),
    "wgrad": ("NPQK", "NHWC", "KRSC"),
}
"""The axes of A, of B and of the result."""

SERIAL, PARALLEL = 1, 2
"""`cutlass::conv::SplitKMode`"""

_ONE = Field(c_int32, ConstantValue(1))


def stride_setting(operand: str, dim: int) -> str:
    """The name of the setting that holds a stride. Kernels also read those of axes of extent 1."""
    return f"{operand}.step{dim}"


def _tensor_ref(operand: str | None) -> Struct:
    steps = (setting(stride_setting(operand, dim)) if operand else Field(c_int32, ConstantValue()) for dim in (2, 1, 0))
    return struct(
        "TensorRef", ptr_=pointer(operand) if operand else NULL, layout_=struct("NHWC", stride_=coord(*steps))
    )


def implicit_2x(operands: tuple[KernelOperand, ...]) -> Struct:
    """`ImplicitGemmConvolution::Arguments` for one group, and what the others and serial split-K need."""
    window = [f"{what}_{axis}" for what in ("pad", "stride", "dilation") for axis in "hw"]
    size = {name: setting(name) for name in (*"NHWCPQKRS", *window, "mode", "split_k_slices")}
    conv = struct(
        "ImplicitGemmArguments",
        problem_size=struct("Conv2dProblemSize", **size, groups=_ONE),
        ref_A=_tensor_ref("A"),
        ref_B=_tensor_ref("B"),
        ref_C=_tensor_ref(None),
        ref_D=_tensor_ref(None),
        output_op=visitor_arguments(operands),
        split_k_mode=setting("split_k_mode"),
    )
    return struct(
        "ConvArguments",
        conv=conv,
        group_stride_a=setting("A.per_group", c_int64),
        group_stride_b=setting("B.per_group", c_int64),
        groups=setting("groups"),
        sums=pointer(WORKSPACE),
        barriers=pointer(PROGRESS),
    )


def _axes(arguments: LaunchArguments, operand: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The extents, and the strides in bytes of all but the first, from the channels outward."""
    view = arguments.views[operand]
    return view.shape[::-1], tuple(
        arguments.settings[stride_setting(operand, dim)] * view.dtype.bytes for dim in (2, 1, 0)
    )


@dataclass(frozen=True)
class Gathered:
    """The im2col map of an image, whose boxes have so many channels of so many pixels."""

    operand: str
    dtype: DType
    channels: int
    pixels: int

    def read(self, arguments: LaunchArguments) -> TensorMap:
        (extents, strides), settings = _axes(arguments, self.operand), arguments.settings
        lower, steps = (tuple(settings[f"{axis}.{what}"] for axis in "wh") for what in ("first", "stride"))
        upper = tuple(
            first + (settings[f"{axis}.positions.value"] - 1) * step + 1 - extent
            for axis, first, step, extent in zip("wh", lower, steps, extents[1:], strict=False)
        )
        address, box = Pointer(self.operand).read(arguments), (self.channels, self.pixels)
        return TensorMap(address, self.dtype, extents, strides, box, (1, *steps, 1), lower, upper)


@dataclass(frozen=True)
class Taps:
    """The map of a filter, whose boxes have `lines` of `channels` from one tap."""

    operand: str
    dtype: DType
    channels: int
    lines: int

    def read(self, arguments: LaunchArguments) -> TensorMap:
        extents, strides = _axes(arguments, self.operand)
        if (
            self.operand == "A"
        ):  # The output gradient's pixels are evenly spaced, so it passes for a filter with one tap.
            extents, strides = (extents[0], 1, 1, math.prod(extents[1:])), (0, 0, strides[0])
        address, box = Pointer(self.operand).read(arguments), (self.channels, 1, 1, self.lines)
        return TensorMap(address, self.dtype, extents, strides, box, (1, 1, 1, 1))


def im2col_loads(gathered: Gathered, other: Taps) -> Struct:
    def axis(name: str) -> Struct:
        numbers = {what: setting(f"{name}.{what}") for what in ("first", "stride", "taps", "dilation")}
        return struct("Axis", positions=divisor(f"{name}.positions"), **numbers)

    return struct(
        "Im2colLoads",
        gathered=Field(Encoded, gathered),
        other=Field(Encoded, other),
        h=axis("h"),
        w=axis("w"),
        channels=Field(c_int32, Extent(gathered.operand, 3)),
        is_reversed=setting("is_reversed", c_bool),
    )
