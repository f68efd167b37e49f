"""Mirrors of the grouped kernels' `Arguments`, and of the two small kernels that fill their tables."""

from __future__ import annotations

from ctypes import c_int64, c_uint64

from cutlass_ops.arguments.gemm import PROBLEM_SIZE, leading
from cutlass_ops.arguments.mirror import Array, Field, Struct, struct
from cutlass_ops.arguments.ports import (
    NULL,
    STARTS,
    KernelOperand,
    pointer,
    setting,
    stride,
    table,
    visitor_arguments,
)
from cutlass_ops.arguments.sources import Entries, Extent
from cutlass_ops.arguments.views import Layout

SHAPES = "shapes"
"""The table of each group's M, N and K."""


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


def upload(words: int) -> Struct:
    count = Field(c_int64, Extent("target", 0))
    return struct("Upload", target=pointer("target"), count=count, words=Field(c_uint64 * words, Entries()))


OFFSETS = struct(
    "Offsets", ends=pointer("ends"), stride=stride("ends", 0), groups=setting("groups"), length=setting("length")
)


def remainder_of(index: int) -> str:
    """The name of an output's view whose rows past the last group must be zero."""
    return f"remainder{index}"


def remainders(count: int) -> Array:
    def remainder(name: str) -> Struct:
        lines, size = (setting(f"{name}.{what}", c_int64) for what in ("lines", "bytes"))
        return struct("Remainder", data=pointer(name), lines=lines, bytes=size)

    return Array(tuple(remainder(remainder_of(index)) for index in range(count)))


def _cut(operand: str) -> Struct:
    steps = {what: setting(f"{operand}.{what}", c_int64) for what in ("per_group", "per_index", "pitch")}
    tables = {"pointer_table": pointer(pointers_of(operand)), "pitch_table": pointer(strides_of(operand))}
    return struct("Cut", data=pointer(operand), **steps, **tables)


def tables_2x(outputs: int) -> Struct:
    return struct(
        "Tables",
        offsets=OFFSETS,
        axis=setting("axis"),
        extents=Array(tuple(map(setting, "mnk"))),
        shape_table=pointer(SHAPES),
        start_table=pointer(STARTS),
        operands=Array((_cut("A"), _cut("B"))),
        remainders=remainders(outputs),
    )
