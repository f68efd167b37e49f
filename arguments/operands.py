"""The operands of a kernel's epilogue: how each enters or leaves the kernel, and the mirror of its arguments."""

from __future__ import annotations

from ctypes import c_bool, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from cutlass_ops.arguments.dtypes import BOOL, F32, F64, I64, DType
from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, Table, Tuple, struct
from cutlass_ops.arguments.sources import (
    Boxes,
    ConstantValue,
    Encoded,
    Extent,
    IsRead,
    Offset,
    Pointer,
    ScalarValue,
    Setting,
    Stride,
)
from cutlass_ops.arguments.views import Layout

BATCH, ROW, COLUMN = 0, 1, 2
"""The axes of every view that a GEMM launch binds."""

Reduction = Literal[
    "sum",
    "max",
    "min",
    "argmax",  # of values that hold their own positions
    "powers",  # of values that each hold a maximum and a sum of powers, to such a value
    "logsumexp",  # of the same, to a float
    "first",  # of values that are the same along their row
]
ENCODED = ("argmax", "powers", "logsumexp")
"""The reductions whose values are packed into int64s. Even a single value has to go through them."""
OperandKind = Literal[
    "accumulator",  # the product
    "left",  # the first accumulator of a gated pair
    "right",  # the second
    "shifted",  # the accumulator a few columns further on
    "total",  # a reduction of the element's row, in a row kernel
    "term",  # what goes into that
    "number",  # a scalar passed by value
    "index",  # an affine function of the position
    "scalar",  # one element in memory for each batch
    "row",  # one element for each column
    "column",  # one element for each row
    "load",  # a matrix of any strides
    "store",
    "window",  # a store of some of the columns
    "scales",  # a store of the scales with which another operand is quantised
    "tma_load",  # a matrix that TMA moves through shared memory
    "tma_store",
    "line_store",  # through shared memory too, from where the threads store it line by line
    "C",  # the same, in the two slots of a stock kernel's collective
    "D",
    "to_row",  # a reduction over M
    "to_column",  # a reduction over N
    "to_scalar",
]
STAGED_KINDS = ("tma_load", "tma_store", "line_store")
PRODUCT_KINDS = ("accumulator", "left", "right", "shifted")

QuantizedPart = Literal["data", "scale"]

Grouping = Literal["listed", "stacked", "pixels"]
"""How a node finds its rows: by a group's own arguments, as a stretch of one matrix, or by image, line and position."""

STARTS, WORKSPACE = "starts", "workspace"
"""The names of two views: each group's first row, and the memory in which a kernel's blocks share sums."""
PROGRESS = "progress"
"""The name of the view in which those blocks count how far they are. It must start as zeros."""
SWITCHED = "in_C"
"""The operand of the default epilogue's C, which a beta of 0 leaves unread."""

WINDOW_STRIDES = ("head_stride", "column_stride")

NUMBERS: dict[DType, Any] = {BOOL: c_bool, I64: c_int64, F32: c_float, F64: c_double}
NULL = Field(c_void_p, ConstantValue())
ZERO = Field(c_int64, ConstantValue())
REGION = struct("Region", data=Field(c_void_p, Pointer(WORKSPACE)), bytes=Field(c_uint64, Extent(WORKSPACE, 0)))

_DIVISOR_PARTS = {"value": c_int64, "multiplier": c_uint64, "shift": c_int64}


class ColumnRanges(NamedTuple):
    """`heads` stretches of `width` columns of the accumulator, which start at `first` and are `period` apart."""

    first: int
    heads: int
    width: int
    period: int


@dataclass(frozen=True)
class KernelOperand:
    """One op of the epilogue visitor. `name` is a C++ identifier."""

    name: str
    kind: OperandKind
    dtype: DType
    """The type in memory."""
    layout: Layout = "row"
    """Of a matrix that passes through shared memory."""
    reduction: Reduction | None = None
    partial: DType = F32
    """Reductions only: the type that they are carried out in."""
    grouping: Grouping | None = None
    constants: tuple[int, ...] = ()
    """The fields of a `Shift` or of a window's `ColumnRanges`, a cycled load's period, or a term's phase."""
    blocks: Layout | None = None
    """Of a quantised output and of its scales: whether a block lies along a row or along a column."""


def setting(name: str, ctype: Any = c_int32) -> Field:
    return Field(ctype, Setting(name))


def table(name: str, element: Member) -> Field:
    return Field(c_void_p, Table(name, element))


def pointer(operand: str) -> Field:
    return Field(c_void_p, Pointer(operand))


def stride(operand: str, dim: int) -> Field:
    return Field(c_int64, Stride(operand, dim))


def cute_stride(operand: str, layout: Layout) -> Tuple:
    """CuTe's (row, column, batch) strides, in which the unit one is static."""
    if layout == "row":
        return Tuple((stride(operand, ROW), 1, stride(operand, BATCH)))
    return Tuple((1, stride(operand, COLUMN), stride(operand, BATCH)))


def partials_of(operand: str) -> str:
    """The name of the view that holds a reduction's results for single tiles."""
    return f"{operand}.partials"


def counters_of(operand: str) -> str:
    """The name of the view that counts a reduction's finished tiles. It must start as zeros."""
    return f"{operand}.counters"


def group_of(operand: str) -> str:
    """The name of the setting that says how many batches go into one result."""
    return f"{operand}.group"


def pitch_of(operand: str) -> str:
    """The name of the setting that says how far apart the stripes of two results start."""
    return f"{operand}.pitch"


def pixels_of(operand: str) -> str:
    """The name of the view that has a convolution's four axes, where the operand's own has lost three of them."""
    return f"{operand}.pixels"


def strides(operand: str) -> Tuple:
    return Tuple(tuple(stride(operand, dim) for dim in (BATCH, ROW, COLUMN)))


def operand_arguments(operand: KernelOperand, boxes: Boxes | None = None) -> Struct:
    """`boxes` is the map of an operand that TMA serves."""
    name = operand.name
    if operand.grouping is not None:
        whole = operand_arguments(replace(operand, grouping=None), boxes)
        if operand.grouping == "listed":
            return struct("Listed", table=table(f"{name}.table", whole))
        if operand.grouping == "pixels":
            view = pixels_of(name)
            lines, positions = (Field(c_int32, Extent(view, dim)) for dim in (1, 2))
            steps = Array(tuple(stride(view, dim) for dim in range(3)))
            return struct("Pixels", whole=whole, strides=steps, lines=lines, positions=positions)
        return struct("Stacked", whole=whole, starts=pointer(STARTS))
    if operand.kind in (*PRODUCT_KINDS, "D"):
        return struct("Empty")
    if operand.kind == "C":
        return struct("FromC", is_read=Field(c_bool, IsRead(name)))
    if operand.kind == "number":
        return struct("Number", value=Field(NUMBERS[operand.dtype], ScalarValue(name)))
    if operand.kind == "index":
        return struct("Index", first=Field(c_int64, Offset(name)), strides=strides(name))
    if operand.kind == "window":
        across = {part: setting(f"{name}.{part}", c_int64) for part in WINDOW_STRIDES}
        return struct("Window", rows=operand_arguments(replace(operand, kind="store")), **across)
    if boxes is not None:
        switch = {"is_read": Field(c_bool, IsRead(name))} if operand.kind == "tma_load" else {}
        return struct("Staged", map=Field(Encoded, boxes), **switch)
    if operand.reduction is not None:
        return struct(
            "Reduce",
            data=pointer(name),
            strides=strides(name),
            partials=pointer(partials_of(name)),
            counters=pointer(counters_of(name)),
            first_batch=setting("first_batch"),
            group=setting(group_of(name)),
            pitch=setting(pitch_of(name)),
        )
    return struct("Strided", data=pointer(name), strides=strides(name))


def visitor_arguments(operands: tuple[KernelOperand, ...]) -> Member:
    """CUTLASS keeps up to four ops in a plain struct, and more in a `cute::tuple`."""
    ops = tuple(operand_arguments(operand) for operand in operands)
    if len(ops) > 4:
        return Tuple(ops)
    return Struct("Visitor", tuple((f"op_{index}", op) for index, op in enumerate(ops)))


def second_of(operand: str) -> str:
    """The name of the view that has the second branches of a gated operand's pairs."""
    return f"{operand}.second"


def own_columns_of(operand: str) -> str:
    """The name of the view that TMA moves of a window or of a cycled matrix, whose own has a column stride of 0."""
    return f"{operand}.columns"


def addend_of(operand: str) -> str:
    """The name of the view that takes an operand's place in the second product of a sum."""
    return f"{operand}.addend"


def divisor(name: str) -> Struct:
    """Mirrors `Divisor`, with which a kernel divides by a run-time number in one multiplication."""
    return struct("Divisor", **{part: setting(f"{name}.{part}", ctype) for part, ctype in _DIVISOR_PARTS.items()})


def divisor_settings(name: str, value: int) -> dict[str, int]:
    """`(2 * n * multiplier) >> (64 + shift)` is `n // value` for any n below 2^63."""
    shift = (value - 1).bit_length()
    return {f"{name}.value": value, f"{name}.multiplier": -(-(1 << 63 + shift) // value), f"{name}.shift": shift}
