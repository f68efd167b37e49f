"""Mirrors of the GEMM kernels' `Arguments`. Their ports are "A" (batch, M, K) and "B" (batch, N, K)."""

from __future__ import annotations

from ctypes import c_int32, c_int64, c_uint32, c_uint64
from typing import Literal

from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, Tuple, struct
from cutlass_ops.arguments.ports import (
    BATCH,
    COLUMN,
    NULL,
    REGION,
    ROW,
    ZERO,
    Port,
    cute_stride,
    pointer,
    setting,
    stride,
    visitor_arguments,
)
from cutlass_ops.arguments.sources import Constant
from cutlass_ops.arguments.views import Layout

# The values of CUTLASS's GemmUniversalMode, RasterOrderOptions, DecompositionMode and ReductionMode.
MODE_GEMM, MODE_BATCHED, MODE_GROUPED = 0, 2, 4
RASTER_ALONG_M, RASTER_ALONG_N = 1, 2
DATA_PARALLEL, SPLIT_K, STREAM_K = 1, 2, 3
IN_ORDER, IN_ANY_ORDER = 0, 1
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
"""`cute::TMA::CacheHintSm90`"""

Producer = Literal["own", "elastic", "stock", "converting"]
"""What loads the operands of a 3.x GEMM."""

PROMOTION_INTERVAL = Field(c_uint32, Constant(4))
_BATCHED = Field(c_int32, Constant(MODE_BATCHED))
_NO_CLUSTER = struct("dim3", **{axis: Field(c_uint32, Constant()) for axis in "xyz"})
HARDWARE = struct(
    "KernelHardwareInfo",
    device_id=setting("device"),
    sm_count=setting("sm_count"),
    max_active_clusters=setting("clusters"),
    cluster_shape=_NO_CLUSTER,
    cluster_shape_fallback=_NO_CLUSTER,
)
TILE_ORDER = struct("Scheduler", max_swizzle_size=setting("swizzle"), raster_order=setting("raster"))


def leading(port: str, layout: Layout) -> Field:
    return stride(port, ROW if layout == "row" else COLUMN)


def coord(*values: Field) -> Struct:
    return struct("Coord", idx=Array(values))


PROBLEM_SIZE = coord(setting("m"), setting("n"), setting("k"))


def _operands_2x(ports: tuple[Port, ...]) -> dict[str, Member]:
    """C and D stay null, because the visitor does all of the epilogue's loads and stores."""
    return {
        "epilogue": visitor_arguments(ports),
        **{"ptr_A": pointer("A"), "ptr_B": pointer("B"), "ptr_C": NULL, "ptr_D": NULL},
        **{"batch_stride_A": stride("A", BATCH), "batch_stride_B": stride("B", BATCH), "batch_stride_C": ZERO},
    }


def _strides_2x(layout_a: Layout, layout_b: Layout) -> dict[str, Member]:
    strides = {"a": leading("A", layout_a), "b": leading("B", layout_b), "c": ZERO, "d": ZERO}
    return {
        **{f"stride_{name}": coord(field) for name, field in strides.items()},
        **{f"ld{name}": field for name, field in strides.items()},
    }


def universal_2x(layout_a: Layout, layout_b: Layout, ports: tuple[Port, ...]) -> Struct:
    """`GemmUniversal::Arguments` of CUTLASS 2.x. "row" means K-major for both operands."""
    return struct(
        "GemmUniversalArguments",
        mode=_BATCHED,
        problem_size=PROBLEM_SIZE,
        batch_count=setting("batches"),
        batch_stride_D=ZERO,
        **_operands_2x(ports),
        **_strides_2x(layout_a, layout_b),
        ptr_gather_A_indices=NULL,
        ptr_gather_B_indices=NULL,
        ptr_scatter_D_indices=NULL,
    )


def stream_k_2x(layout_a: Layout, layout_b: Layout, ports: tuple[Port, ...]) -> Struct:
    """`GemmUniversalStreamk::Arguments`, and then its workspace. In `MODE_GEMM`, "batches" is the split factor."""
    return struct(
        "GemmUniversalStreamkArguments",
        mode=setting("mode"),
        problem_size=PROBLEM_SIZE,
        batch_count=setting("batches"),
        **_operands_2x(ports),
        batch_stride_D=ZERO,
        **_strides_2x(layout_a, layout_b),
        avail_sms=setting("blocks"),
        workspace=REGION,
    )


def in_halves(strides: Tuple) -> Tuple:
    """B's strides when N is the two-level shape (n, 2)."""
    return Tuple((Tuple((strides.elements[0], setting("half_stride", c_int64))), *strides.elements[1:]))


def _columns(producer: Producer) -> dict[str, Member]:
    """An elastic kernel's "n" counts whole tiles, and these are the real N and how it is cut."""
    cut = {name: setting(name) for name in ("width", "wide", "tail_width")}
    return {"columns": struct("Columns", count=setting("columns"), **cut)} if producer == "elastic" else {}


def _stripes(producer: Producer) -> Struct:
    tail = setting("tail") if producer == "elastic" else Field(c_int32, Constant())
    return struct("Stripes", **dict(TILE_ORDER.members), tail=tail)


def _mainloop(layout_a: Layout, layout_b: Layout, producer: Producer, halves: bool) -> Struct:
    stride_b = cute_stride("B", layout_b)
    members: dict[str, Member] = {
        "ptr_A": pointer("A"),
        "dA": cute_stride("A", layout_a),
        "ptr_B": pointer("B"),
        "dB": in_halves(stride_b) if halves else stride_b,
    }
    if producer in ("own", "elastic"):
        hints = {name: setting(name, c_uint64) for name in ("hint_A", "hint_B")}
        return struct("Mainloop", **members, **hints, **_columns(producer))
    if producer == "converting":  # Scales belong to the epilogue, so the mainloop only converts.
        members |= {
            "ptr_S": NULL,
            "dS": Tuple((1, ZERO, ZERO)),
            "group_size": Field(c_int32, Constant()),
            "ptr_Z": NULL,
        }
    return struct("Mainloop", **members, mma_promotion_interval=PROMOTION_INTERVAL)


def _collective_epilogue(ports: tuple[Port, ...], producer: Producer) -> Struct:
    members: dict[str, Member] = {}
    # The builder gives an unused C the layout of D.
    by_columns = any(port.route == "D" and port.layout == "column" for port in ports)
    unused = Tuple((1, ZERO, ZERO) if by_columns else (ZERO, 1, ZERO))
    for slot in ("C", "D"):
        port = next((port for port in ports if port.route == slot), None)
        members[f"ptr_{slot}"] = pointer(port.name) if port else NULL
        members[f"d{slot}"] = cute_stride(port.name, port.layout) if port else unused
    return struct("Epilogue", thread=visitor_arguments(ports), **members, **_columns(producer))


def universal_3x(
    layout_a: Layout, layout_b: Layout, ports: tuple[Port, ...], producer: Producer, halves: bool
) -> Struct:
    """`GemmUniversal::Arguments` of CUTLASS 3.x. With `halves`, N is the two-level shape (n, 2)."""
    n = Tuple((setting("n"), 2)) if halves else setting("n")
    return struct(
        "GemmUniversalArguments",
        mode=_BATCHED,
        problem_shape=Tuple((setting("m"), n, setting("k"), setting("batches"))),
        mainloop=_mainloop(layout_a, layout_b, producer, halves),
        epilogue=_collective_epilogue(ports, producer),
        hw_info=HARDWARE,
        scheduler=_stripes(producer),
    )


def stream_k_3x(universal: Struct) -> Struct:
    """The same under the stream-K scheduler, and then its workspace."""
    scheduler = struct(
        "StreamKScheduler",
        splits=setting("splits"),
        **dict(TILE_ORDER.members),
        reduction_mode=setting("reduction"),
        decomposition_mode=setting("decomposition"),
    )
    return struct(
        universal.name,
        **{**dict(universal.members), "scheduler": scheduler},
        workspace=REGION,
    )
