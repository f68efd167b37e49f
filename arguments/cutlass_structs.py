"""Mirrors of the `Arguments` of CUTLASS's own kernels: the 2.x GEMMs and convolution, the 3.x GEMM and the reduction.

A GEMM's operands are "A" (batch, M, K) and "B" (batch, N, K). A convolution's have four axes, with the channels last.
"""

from __future__ import annotations

from ctypes import c_int32, c_int64, c_uint32, c_uint64

from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, Tuple, struct
from cutlass_ops.arguments.operands import (
    BATCH,
    COLUMN,
    NULL,
    PROGRESS,
    REGION,
    ROW,
    WORKSPACE,
    ZERO,
    KernelOperand,
    cute_stride,
    operand_arguments,
    pointer,
    setting,
    stride,
    table,
    visitor_arguments,
)
from cutlass_ops.arguments.sources import ConstantValue
from cutlass_ops.arguments.views import Layout

# The values of CUTLASS's GemmUniversalMode and RasterOrderOptions.
MODE_GEMM, MODE_BATCHED = 0, 2
RASTER_ALONG_M, RASTER_ALONG_N = 1, 2

BATCHED = Field(c_int32, ConstantValue(MODE_BATCHED))

SHAPES = "shapes"
"""The table of each group's M, N and K."""

SERIAL, PARALLEL = 1, 2
"""`cutlass::conv::SplitKMode`"""

_ONE = Field(c_int32, ConstantValue(1))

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


def pointers_of(operand: str) -> str:
    return f"{operand}.pointers"


def strides_of(operand: str) -> str:
    return f"{operand}.strides"


def _pointers(operand: str) -> Field:
    return table(pointers_of(operand), pointer(operand))


def grouped_2x(layout_a: Layout, layout_b: Layout, operands: tuple[KernelOperand, ...]) -> Struct:
    """`GemmGrouped::Arguments`"""
    return struct(
        "GemmGroupedArguments",
        problem_sizes=table(SHAPES, PROBLEM_SIZE),
        problem_count=setting("groups"),
        threadblock_count=setting("blocks"),
        output_op=visitor_arguments(operands),
        ptr_A=_pointers("A"),
        ptr_B=_pointers("B"),
        ptr_C=NULL,
        ptr_D=NULL,
        lda=table(strides_of("A"), leading("A", layout_a)),
        ldb=table(strides_of("B"), leading("B", layout_b)),
        ldc=NULL,
        ldd=NULL,
        host_problem_sizes=NULL,
    )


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


def _matrix_ref(data: Field, pitch: Field) -> Struct:
    return struct("TensorRef", ptr_=data, layout_=struct("RowMajor", stride_=coord(pitch)))


def reduce_split_k(operands: tuple[KernelOperand, ...]) -> Struct:
    """`ReduceSplitK::Params`, and what it has no place for. The operands stand in for its source and destination.

    "partials" is the first of the (batch, M, N) parts.
    """
    params = struct(
        "ReduceSplitKParams",
        problem_size=coord(setting("m"), setting("n")),
        partitions=setting("parts"),
        partition_stride=setting("part_bytes", c_uint64),
        workspace=_matrix_ref(pointer("partials"), stride("partials", ROW)),
        destination=_matrix_ref(NULL, ZERO),
        source=_matrix_ref(NULL, ZERO),
        output=struct("Empty"),
        reduction=struct("Empty"),
    )
    partials = struct(
        "Partials",
        split_k=params,
        batch_stride=stride("partials", BATCH),
        column_stride=stride("partials", COLUMN),
        pair_distance=setting("pair_distance", c_int64),
    )
    return struct(
        "ReduceArguments", partials=partials, **{operand.name: operand_arguments(operand) for operand in operands}
    )
