"""Mirrors of the GEMM kernels' `Arguments`. Their ports are "A" (batch, M, K) and "B" (batch, N, K)."""

from __future__ import annotations

from ctypes import c_int32, c_int64, c_uint32

from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, Tuple, struct
from cutlass_ops.arguments.ports import BATCH, COLUMN, NULL, ROW, Port, cute_stride, pointer, stride, visitor_arguments
from cutlass_ops.arguments.sources import Constant, Setting
from cutlass_ops.arguments.views import Layout

RASTER_ALONG_M, RASTER_ALONG_N = 1, 2

_BATCHED = Field(c_int32, Constant(2))  # GemmUniversalMode::kBatched
_ZERO = Field(c_int64, Constant())
_PROMOTION_INTERVAL = Field(c_uint32, Constant(4))


def _setting(name: str) -> Field:
    return Field(c_int32, Setting(name))


def _leading(port: str, layout: Layout) -> Field:
    return stride(port, ROW if layout == "row" else COLUMN)


def _coord(*values: Field) -> Struct:
    return struct("Coord", idx=Array(values))


def universal_2x(layout_a: Layout, layout_b: Layout, ports: tuple[Port, ...]) -> Struct:
    """`GemmUniversal::Arguments` of CUTLASS 2.x. "row" means K-major for both operands.

    C and D stay null, because the visitor does all of the epilogue's loads and stores.
    """
    lda, ldb = _leading("A", layout_a), _leading("B", layout_b)
    return struct(
        "GemmUniversalArguments",
        mode=_BATCHED,
        problem_size=_coord(_setting("m"), _setting("n"), _setting("k")),
        batch_count=_setting("batches"),
        batch_stride_D=_ZERO,
        epilogue=visitor_arguments(ports),
        ptr_A=pointer("A"),
        ptr_B=pointer("B"),
        ptr_C=NULL,
        ptr_D=NULL,
        batch_stride_A=stride("A", BATCH),
        batch_stride_B=stride("B", BATCH),
        batch_stride_C=_ZERO,
        stride_a=_coord(lda),
        stride_b=_coord(ldb),
        stride_c=_coord(_ZERO),
        stride_d=_coord(_ZERO),
        lda=lda,
        ldb=ldb,
        ldc=_ZERO,
        ldd=_ZERO,
        ptr_gather_A_indices=NULL,
        ptr_gather_B_indices=NULL,
        ptr_scatter_D_indices=NULL,
    )


def _mainloop(layout_a: Layout, layout_b: Layout, halves: bool, mixed: bool) -> Struct:
    stride_b = cute_stride("B", layout_b)
    if halves:
        between = Field(c_int64, Setting("half_stride"))
        stride_b = Tuple((Tuple((stride_b.elements[0], between)), *stride_b.elements[1:]))
    members: dict[str, Member] = {
        "ptr_A": pointer("A"),
        "dA": cute_stride("A", layout_a),
        "ptr_B": pointer("B"),
        "dB": stride_b,
    }
    if mixed:  # Scales belong to the epilogue, so the mainloop only converts.
        members |= {
            "ptr_S": NULL,
            "dS": Tuple((1, _ZERO, _ZERO)),
            "group_size": Field(c_int32, Constant()),
            "ptr_Z": NULL,
        }
    return struct("Mainloop", **members, mma_promotion_interval=_PROMOTION_INTERVAL)


def _collective_epilogue(ports: tuple[Port, ...]) -> Struct:
    members: dict[str, Member] = {}
    # The builder gives an unused C the layout of D.
    by_columns = any(port.route == "D" and port.layout == "column" for port in ports)
    unused = Tuple((1, _ZERO, _ZERO) if by_columns else (_ZERO, 1, _ZERO))
    for slot in ("C", "D"):
        port = next((port for port in ports if port.route == slot), None)
        members[f"ptr_{slot}"] = pointer(port.name) if port else NULL
        members[f"d{slot}"] = cute_stride(port.name, port.layout) if port else unused
    return struct("Epilogue", thread=visitor_arguments(ports), **members)


def universal_3x(layout_a: Layout, layout_b: Layout, ports: tuple[Port, ...], *, halves: bool, mixed: bool) -> Struct:
    """`GemmUniversal::Arguments` of CUTLASS 3.x. With `halves`, N is the two-level shape (n, 2)."""
    no_cluster = struct("dim3", **{axis: Field(c_uint32, Constant()) for axis in "xyz"})
    n = Tuple((_setting("n"), 2)) if halves else _setting("n")
    return struct(
        "GemmUniversalArguments",
        mode=_BATCHED,
        problem_shape=Tuple((_setting("m"), n, _setting("k"), _setting("batches"))),
        mainloop=_mainloop(layout_a, layout_b, halves, mixed),
        epilogue=_collective_epilogue(ports),
        hw_info=struct(
            "KernelHardwareInfo",
            device_id=_setting("device"),
            sm_count=_setting("sm_count"),
            max_active_clusters=Field(c_int32, Constant()),
            cluster_shape=no_cluster,
            cluster_shape_fallback=no_cluster,
        ),
        scheduler=struct("Scheduler", max_swizzle_size=_setting("swizzle"), raster_order=_setting("raster")),
    )
