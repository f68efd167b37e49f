"""Mirrors of the convolution kernels' `Arguments`. Their ports "A" and "B" have four axes, with the channels last.

Sizes have CUTLASS's letters: an image is N x H x W x C, a filter K x R x S x C, and an output N x P x Q x K.
"""

from __future__ import annotations

from ctypes import c_int32, c_int64
from typing import Any, Literal

from cutlass_ops.arguments.gemm import coord
from cutlass_ops.arguments.mirror import Array, Field, Struct, struct
from cutlass_ops.arguments.ports import NULL, WORKSPACE, Port, pointer, setting, visitor_arguments
from cutlass_ops.arguments.sources import Constant

ConvKind = Literal["fprop", "dgrad", "wgrad"]

LETTERS: dict[ConvKind, tuple[str, str, str]] = {
    "fprop": ("NHWC", "KRSC", "NPQK"),
    "dgrad": ("NPQK", "KRSC", "NHWC"),
    "wgrad": ("NPQK", "NHWC", "KRSC"),
}
"""The axes of A, of B and of the result."""

SERIAL, PARALLEL = 1, 2
"""`cutlass::conv::SplitKMode`"""
BARRIERS = "barriers"

_ONE = Field(c_int32, Constant(1))


def step_of(port: str, dim: int) -> str:
    """The name of the setting that holds a stride. Kernels also read those of axes of extent 1."""
    return f"{port}.step{dim}"


def _tensor_ref(port: str | None) -> Struct:
    steps = (setting(step_of(port, dim)) if port else Field(c_int32, Constant()) for dim in (2, 1, 0))
    return struct("TensorRef", ptr_=pointer(port) if port else NULL, layout_=struct("NHWC", stride_=coord(*steps)))


def implicit_2x(ports: tuple[Port, ...]) -> Struct:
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
        output_op=visitor_arguments(ports),
        split_k_mode=setting("split_k_mode"),
    )
    return struct(
        "ConvArguments",
        conv=conv,
        group_stride_a=setting("A.per_group", c_int64),
        group_stride_b=setting("B.per_group", c_int64),
        groups=setting("groups"),
        sums=pointer(WORKSPACE),
        barriers=pointer(BARRIERS),
    )


def _array(names: Any, ctype: Any = c_int32) -> Struct:
    return struct("array", __elems_=Array(tuple(setting(name, ctype) for name in names)))


def im2col_3x(universal: Struct, kind: ConvKind) -> Struct:
    """The GEMM's arguments, with a `ConvProblemShape` and two pointers for a mainloop."""
    a, b, result = LETTERS[kind]
    unused = Field(c_int64, Constant())
    problem = struct(
        "ConvProblemShape",
        mode=setting("mode"),
        shape_A=_array(a),
        stride_A=_array((step_of("A", dim) for dim in range(4)), c_int64),
        shape_B=_array(b),
        stride_B=_array((step_of("B", dim) for dim in range(4)), c_int64),
        shape_C=_array(result),
        stride_C=struct("array", __elems_=Array((unused,) * 4)),  # The epilogue has its own strides.
        lower_padding=_array(("pad_h", "pad_w")),
        upper_padding=_array(("pad_h", "pad_w")),
        traversal_stride=_array(("stride_h", "stride_w")),
        dilation=_array(("dilation_h", "dilation_w")),
        groups=_ONE,
    )
    mainloop = struct("Mainloop", problem=problem, ptr_A=pointer("A"), ptr_B=pointer("B"))
    return struct(universal.name, **{**dict(universal.members), "mainloop": mainloop})
