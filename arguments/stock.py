"""Mirrors of the `Arguments` of CUTLASS's own 3.x GEMM. Its operands are "A" (batch, M, K) and "B" (batch, N, K)."""

from __future__ import annotations

from ctypes import c_int32, c_uint32

from cutlass_ops.arguments.gemm import BATCHED
from cutlass_ops.arguments.mirror import Field, Member, Struct, Tuple, struct
from cutlass_ops.arguments.ports import (
    NULL,
    REGION,
    ZERO,
    KernelOperand,
    cute_stride,
    pointer,
    setting,
    visitor_arguments,
)
from cutlass_ops.arguments.sources import ConstantValue
from cutlass_ops.arguments.views import Layout

# The values of CUTLASS's DecompositionMode and ReductionMode.
DATA_PARALLEL, SPLIT_K, STREAM_K = 1, 2, 3
IN_ORDER, IN_ANY_ORDER = 0, 1

_NO_CLUSTER = struct("dim3", **{axis: Field(c_uint32, ConstantValue()) for axis in "xyz"})
_HARDWARE = struct(
    "KernelHardwareInfo",
    device_id=setting("device"),
    sm_count=setting("sm_count"),
    max_active_clusters=setting("clusters"),
    cluster_shape=_NO_CLUSTER,
    cluster_shape_fallback=_NO_CLUSTER,
)
_TILE_ORDER = {"max_swizzle_size": setting("swizzle"), "raster_order": setting("raster")}


def _mainloop(layout_a: Layout, layout_b: Layout, converts: bool) -> Struct:
    members: dict[str, Member] = {}
    for operand, layout in (("A", layout_a), ("B", layout_b)):
        members |= {f"ptr_{operand}": pointer(operand), f"d{operand}": cute_stride(operand, layout)}
    if converts:  # Scales belong to the epilogue, so the mainloop has none.
        members |= {
            "ptr_S": NULL,
            "dS": Tuple((1, ZERO, ZERO)),
            "group_size": Field(c_int32, ConstantValue()),
            "ptr_Z": NULL,
        }
    return struct("Mainloop", **members, mma_promotion_interval=Field(c_uint32, ConstantValue(4)))


def _epilogue(operands: tuple[KernelOperand, ...]) -> Struct:
    members: dict[str, Member] = {}
    # The builder gives an unused C the layout of D.
    by_columns = any(operand.kind == "D" and operand.layout == "column" for operand in operands)
    unused = Tuple((1, ZERO, ZERO) if by_columns else (ZERO, 1, ZERO))
    for slot in ("C", "D"):
        operand = next((operand for operand in operands if operand.kind == slot), None)
        members[f"ptr_{slot}"] = pointer(operand.name) if operand else NULL
        members[f"d{slot}"] = cute_stride(operand.name, operand.layout) if operand else unused
    return struct("Epilogue", thread=visitor_arguments(operands), **members)


def universal_3x(layout_a: Layout, layout_b: Layout, operands: tuple[KernelOperand, ...], *, converts: bool) -> Struct:
    """`GemmUniversal::Arguments`"""
    return struct(
        "GemmUniversalArguments",
        mode=BATCHED,
        problem_shape=Tuple(tuple(map(setting, ("m", "n", "k", "batches")))),
        mainloop=_mainloop(layout_a, layout_b, converts),
        epilogue=_epilogue(operands),
        hw_info=_HARDWARE,
        scheduler=struct("Scheduler", **_TILE_ORDER),
    )


def stream_k_3x(universal: Struct) -> Struct:
    """The same under the stream-K scheduler, and then its workspace."""
    modes = {"reduction_mode": setting("reduction"), "decomposition_mode": setting("decomposition")}
    scheduler = struct("StreamKScheduler", splits=setting("splits"), **_TILE_ORDER, **modes)
    return struct(universal.name, **{**dict(universal.members), "scheduler": scheduler}, workspace=REGION)
