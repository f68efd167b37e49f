"""Mirrors of the 2.x GEMM kernels' `Arguments`. Their operands are "A" (batch, M, K) and "B" (batch, N, K)."""

from __future__ import annotations

from ctypes import c_int32

from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, struct
from cutlass_ops.arguments.ports import (
    BATCH,
    COLUMN,
    NULL,
    REGION,
    ROW,
    ZERO,
    KernelOperand,
    pointer,
    setting,
    stride,
    visitor_arguments,
)
from cutlass_ops.arguments.sources import ConstantValue
from cutlass_ops.arguments.views import Layout

# The values of CUTLASS's GemmUniversalMode and RasterOrderOptions.
MODE_GEMM, MODE_BATCHED = 0, 2
RASTER_ALONG_M, RASTER_ALONG_N = 1, 2

BATCHED = Field(c_int32, ConstantValue(MODE_BATCHED))


def leading(operand: str, layout: Layout) -> Field:
    return stride(operand, ROW if layout == "row" else COLUMN)


def coord(*values: Field) -> Struct:
    return struct("Coord", idx=Array(values))


PROBLEM_SIZE = coord(setting("m"), setting("n"), setting("k"))


def _operands_2x(operands: tuple[KernelOperand, ...]) -> dict[str, Member]:
    """C and D stay null, because the visitor does all of the epilogue's loads and stores."""
    return {
        "epilogue": visitor_arguments(operands),
        **{"ptr_A": pointer("A"), "ptr_B": pointer("B"), "ptr_C": NULL, "ptr_D": NULL},
        **{"batch_stride_A": stride("A", BATCH), "batch_stride_B": stride("B", BATCH), "batch_stride_C": ZERO},
    }


def _strides_2x(layout_a: Layout, layout_b: Layout) -> dict[str, Member]:
    strides = {"a": leading("A", layout_a), "b": leading("B", layout_b), "c": ZERO, "d": ZERO}
    return {
        **{f"stride_{name}": coord(field) for name, field in strides.items()},
        **{f"ld{name}": field for name, field in strides.items()},
    }


def universal_2x(layout_a: Layout, layout_b: Layout, operands: tuple[KernelOperand, ...]) -> Struct:
    """`GemmUniversal::Arguments` of CUTLASS 2.x. "row" means K-major for both operands."""
    return struct(
        "GemmUniversalArguments",
        mode=BATCHED,
        problem_size=PROBLEM_SIZE,
        batch_count=setting("batches"),
        batch_stride_D=ZERO,
        **_operands_2x(operands),
        **_strides_2x(layout_a, layout_b),
        ptr_gather_A_indices=NULL,
        ptr_gather_B_indices=NULL,
        ptr_scatter_D_indices=NULL,
    )


def stream_k_2x(layout_a: Layout, layout_b: Layout, operands: tuple[KernelOperand, ...]) -> Struct:
    """`GemmUniversalStreamk::Arguments`, and then its workspace. In `MODE_GEMM`, "batches" is the split factor."""
    return struct(
        "GemmUniversalStreamkArguments",
        mode=setting("mode"),
        problem_size=PROBLEM_SIZE,
        batch_count=setting("batches"),
        **_operands_2x(operands),
        batch_stride_D=ZERO,
        **_strides_2x(layout_a, layout_b),
        avail_sms=setting("blocks"),
        workspace=REGION,
    )
