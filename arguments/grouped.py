"""Mirrors of the grouped kernels' `Arguments`, and of the two small kernels that fill their tables."""

from __future__ import annotations

from ctypes import c_int32, c_int64, c_uint64

from cutlass_ops.arguments.gemm import (
    HARDWARE,
    MODE_GROUPED,
    PROBLEM_SIZE,
    PROMOTION_INTERVAL,
    TILE_ORDER,
    in_halves,
    leading,
)
from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, Tuple, struct
from cutlass_ops.arguments.ports import (
    NULL,
    REGION,
    STARTS,
    Port,
    cute_stride,
    pointer,
    setting,
    stride,
    table,
    visitor_arguments,
)
from cutlass_ops.arguments.sources import Constant, Entries, Extent
from cutlass_ops.arguments.views import Layout

SHAPES = "shapes"
"""The table of each group's M, N and K."""

UPLOAD_WORDS = 504
"""With its two other fields, an upload stays within the 4 KiB that any kernel's parameters may take."""
CUTS = TAILS = 4
"""How many operands the offsets kernel can cut, and how many outputs one launch of it can clear."""


def pointers_of(port: str) -> str:
    return f"{port}.pointers"


def strides_of(port: str) -> str:
    return f"{port}.strides"


def _pointers(port: str) -> Field:
    return table(pointers_of(port), pointer(port))


def grouped_2x(layout_a: Layout, layout_b: Layout, ports: tuple[Port, ...]) -> Struct:
    """`GemmGrouped::Arguments`"""
    return struct(
        "GemmGroupedArguments",
        problem_sizes=table(SHAPES, PROBLEM_SIZE),
        problem_count=setting("groups"),
        threadblock_count=setting("blocks"),
        output_op=visitor_arguments(ports),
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


def _operand_3x(slot: str, port: str, layout: Layout, *, halves: bool = False) -> dict[str, Member]:
    strides = Tuple((*cute_stride(port, layout).elements[:2], 0))
    return {
        f"ptr_{slot}": _pointers(port),
        f"d{slot}": table(strides_of(port), in_halves(strides) if halves else strides),
    }


def grouped_3x(layout_a: Layout, layout_b: Layout, ports: tuple[Port, ...], *, halves: bool, promotes: bool) -> Struct:
    """The pointer-array `GemmUniversal::Arguments`, and then its workspace. N counts both halves."""
    mainloop = _operand_3x("A", "A", layout_a) | _operand_3x("B", "B", layout_b, halves=halves)
    if promotes:
        mainloop["mma_promotion_interval"] = PROMOTION_INTERVAL
    slots: dict[str, Member] = {}
    for slot in ("C", "D"):
        port = next((port for port in ports if port.route == slot), None)
        slots |= _operand_3x(slot, port.name, port.layout) if port else {f"ptr_{slot}": NULL, f"d{slot}": NULL}
    return struct(
        "GemmUniversalArguments",
        mode=Field(c_int32, Constant(MODE_GROUPED)),
        problem_shape=struct(
            "GroupProblemShape",
            num_groups=setting("groups"),
            problem_shapes=table(SHAPES, Tuple((setting("m"), setting("n"), setting("k")))),
            host_problem_shapes=NULL,
        ),
        mainloop=struct("Mainloop", **mainloop),
        epilogue=struct("Epilogue", thread=visitor_arguments(ports), **slots),
        hw_info=HARDWARE,
        scheduler=TILE_ORDER,
        workspace=REGION,
    )


UPLOAD_ARGUMENTS = struct(
    "UploadArguments",
    target=pointer("target"),
    count=Field(c_int64, Extent("target", 0)),
    words=Field(c_uint64 * UPLOAD_WORDS, Entries()),
)


def _cut(name: str) -> Struct:
    return struct(
        "Cut",
        data=pointer(name),
        per_group=setting(f"{name}.per_group", c_int64),
        per_index=setting(f"{name}.per_index", c_int64),
        strides=Array(tuple(setting(f"{name}.stride{i}", c_int64) for i in range(2))),
        stride_count=setting(f"{name}.stride_count", c_int64),
        pointer_table=pointer(pointers_of(name)),
        stride_table=pointer(strides_of(name)),
    )


def _tail(name: str) -> Struct:
    lines, size = (setting(f"{name}.{what}", c_int64) for what in ("lines", "bytes"))
    return struct("Tail", data=pointer(name), lines=lines, bytes=size)


OFFSETS_ARGUMENTS = struct(
    "OffsetsArguments",
    ends=pointer("ends"),
    ends_stride=stride("ends", 0),
    groups=setting("groups"),
    axis=setting("axis"),
    extents=Array((setting("m"), setting("n"), setting("k"))),
    blocks=setting("blocks"),
    shape_table=pointer(SHAPES),
    start_table=pointer(STARTS),
    operands=Array(tuple(_cut(f"cut{i}") for i in range(CUTS))),
    tails=Array(tuple(_tail(f"tail{i}") for i in range(TAILS))),
)
