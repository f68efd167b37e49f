"""A grouped problem, and what the launches of both of its families share: the offsets, and tables in device memory."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import c_int64, c_uint64
from dataclasses import dataclass, replace
from typing import Literal

from cutlass_ops.arguments.dtypes import I64, U8
from cutlass_ops.arguments.mirror import Array, Field, Struct, Table, ctype_of, struct, tables_of
from cutlass_ops.arguments.operands import (
    PRODUCT_KINDS,
    Grouping,
    KernelOperand,
    pointer,
    setting,
    stride,
)
from cutlass_ops.arguments.packing import Fields
from cutlass_ops.arguments.sources import Encoded, Entries, Entry, Extent, LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div, round_up
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel, GemmKernel, Kernel, Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.families.problem import GemmProblem, Gpu
from cutlass_ops.families.schedule import SCRATCH, Launch, Schedule, gemm_arguments, reduction_workspace

GroupSizes = tuple[float, float, int]
"""M, N and K. A fractional one is a mean over groups whose own are not known."""

_ABSENT = View(SCRATCH, U8, (0,), (1,))
"""Being empty, it is a null pointer."""

OFFSETS = struct(
    "Offsets", ends=pointer("ends"), stride=stride("ends", 0), groups=setting("groups"), length=setting("length")
)

_MAP_WORDS = ctypes.sizeof(Encoded) // I64.bytes
"""Tables and pieces start at multiples of it, so that a TMA descriptor is aligned and lies in one piece."""
_SMALL_PIECE, _LARGE_PIECE = 31 * _MAP_WORDS, 255 * _MAP_WORDS
"""In words. A launch costs more with 32 KiB of parameters than with 4, but less than several do."""


@dataclass(frozen=True)
class Offsets:
    """The problem's one batch axis is the group, and its M or K is that of all groups together."""

    axis: Literal["m", "k"]
    ends: View
    allocated: Sequence[tuple[View, int]] = ()
    """The packed outputs that must be zero past the last group, each with the axis that is M."""
    has_rest: bool = False
    """Whether the epilogue also runs on the rows past the last group, as one more whose product is zero."""

    def dim(self, operand: str) -> int | None:
        """The axis of an operand's view along which it is cut."""
        if self.axis == "k":
            return -1 if operand in ("A", "B") else None
        return None if operand == "B" else -2

    def stride(self, operand: str, view: View) -> int:
        """In bytes."""
        dim = self.dim(operand)
        return 0 if dim is None or view.shape[dim] < 2 else view.strides[dim] * view.dtype.bytes


@dataclass(frozen=True)
class GroupedProblem:
    """Either `offsets` cut one product, or the host knows each of the `groups`."""

    product: GemmProblem
    """It stands for all groups, with the least that they share. A kernel can do it only if it can do them all."""
    sizes: Sequence[GroupSizes]
    """Of each group, as plain numbers."""
    offsets: Offsets | None = None
    groups: Sequence[GemmProblem] = ()

    @property
    def axis(self) -> Literal["m", "k"] | None:
        return None if self.offsets is None else self.offsets.axis

    def example(self) -> GroupedProblem:
        plain = self.product.example()
        return self if plain is self.product else replace(self, product=plain)


def remainder_of(index: int) -> str:
    """The name of an output's view whose rows past the last group must be zero."""
    return f"remainder{index}"


def remainders(count: int) -> Array:
    def remainder(name: str) -> Struct:
        lines, size = (setting(f"{name}.{what}", c_int64) for what in ("lines", "bytes"))
        return struct("Remainder", data=pointer(name), lines=lines, bytes=size)

    return Array(tuple(remainder(remainder_of(index)) for index in range(count)))


def upload(words: int) -> Struct:
    count = Field(c_int64, Extent("target", 0))
    return struct("Upload", target=pointer("target"), count=count, words=Field(c_uint64 * words, Entries()))


@dataclass(frozen=True)
class Upload(DirectKernel):
    words: int

    namespace = "upload"
    threads = 256
    uses_cutlass, waits_for_predecessor = False, True

    @property
    def name(self) -> str:
        return "cutlass_ops_upload"

    def mirror(self) -> Struct:
        return upload(self.words)

    def types(self) -> str:
        return f"using Arguments = Piece<{self.words}>;"

    def body(self) -> str:
        return "upload::write(arguments);"


class Tables:
    """The arrays from which a kernel reads each group's sizes, addresses and strides, back to back in the workspace."""

    def __init__(self, schedule: Schedule, kernel: Kernel, groups: int) -> None:
        self.tables: dict[str, Table] = {table.operand: table for table in tables_of(kernel.mirror()).values()}
        self._sizes = {name: ctypes.sizeof(ctype_of(table.element)) for name, table in self.tables.items()}
        words = {name: round_up(ceil_div(groups * size, I64.bytes), _MAP_WORDS) for name, size in self._sizes.items()}
        self._whole = schedule.reserve(SCRATCH, I64, (sum(words.values()),))
        self._starts = dict(zip(words, itertools.accumulate(words.values(), initial=0), strict=False))
        self.views = {name: self._whole.narrowed(0, self._starts[name], count) for name, count in words.items()}

    def upload(self, schedule: Schedule, groups: Sequence[LaunchArguments], gpu: Gpu) -> None:
        """Fills them with what the host knows of each group."""
        words = _SMALL_PIECE if self._whole.size <= 2 * _SMALL_PIECE else _LARGE_PIECE
        pieces: list[list[Entry]] = [[] for _ in range(ceil_div(self._whole.size, words))]
        for name, table in self.tables.items():
            start, fields = self._starts[name] * I64.bytes, Fields(table.element)
            for index, group in enumerate(groups):
                for offset, ctype, value in fields.entries(group, start + index * self._sizes[name]):
                    piece, within = divmod(offset, words * I64.bytes)
                    pieces[piece].append((within, ctype, value))
        for index, entries in enumerate(pieces):
            first = index * words
            target = self._whole.narrowed(0, first, min(words, self._whole.size - first))
            arguments = LaunchArguments({BLOCKS: 1}, {"target": target}, entries=entries)
            schedule.launches.append(Launch(Upload(gpu.arch, words), arguments))


def with_grouping(visitor: Visitor, grouping: Grouping | None) -> Visitor:
    def fitted(operand: KernelOperand) -> KernelOperand:
        is_blind = operand.kind in PRODUCT_KINDS or (operand.kind == "number" and grouping == "stacked")
        return operand if is_blind else replace(operand, grouping=grouping)

    return replace(visitor, inputs=tuple(map(fitted, visitor.inputs)), outputs=tuple(map(fitted, visitor.outputs)))


def tiles_of_group(tile: Tile, sizes: GroupSizes) -> float:
    m, n, _ = sizes
    rows, columns = tile.m * tile.cluster[0], tile.n * tile.cluster[1]

    def tiles(extent: float, side: int) -> float:
        """Of an unknown extent, the last tile is half empty on average."""
        return ceil_div(extent, side) if isinstance(extent, int) else max(extent / side + 0.5, min(extent, 1))

    return tiles(m, rows) * tiles(n, columns) * tile.cluster[0] * tile.cluster[1]


def with_remainders(arguments: LaunchArguments, offsets: Offsets, count: int) -> LaunchArguments:
    settings, views = dict(arguments.settings), dict(arguments.views)
    for index, (view, axis) in enumerate([*offsets.allocated, *[(_ABSENT, 0)] * (count - len(offsets.allocated))]):
        name, pitch = remainder_of(index), view.strides[axis]
        views[name], settings[f"{name}.bytes"] = view, pitch * view.dtype.bytes
        settings[f"{name}.lines"] = view.size // (view.shape[axis] * pitch) if view.size else 0
    return replace(arguments, settings=settings, views=views)


def arguments_with_offsets(
    schedule: Schedule, kernel: GemmKernel, product: GemmProblem, ends: View, cut: str, **settings: int
) -> LaunchArguments:
    """With the operands as they would be if one group had everything. `cut` is "m", "n" or "k"."""
    (groups,), tile = product.batch, (kernel.output_m, kernel.output_n)
    shared = reduction_workspace(schedule, product.fusion, kernel.visitor, tile, is_stacked=cut != "k")
    length = (*product.outputs, product.k)["mnk".index(cut)]
    whole = gemm_arguments(product, shared, first_batch=0, groups=groups, length=length, **settings)
    return replace(whole, views={**whole.views, "ends": ends})


def add_listed_launches(
    schedule: Schedule, kernel: GemmKernel, groups: Sequence[GemmProblem], gpu: Gpu, **settings: int
) -> None:
    """Those that upload the kernel's tables, and then its own."""
    each = []
    for group in groups:
        shared = reduction_workspace(schedule, group.fusion, kernel.visitor, (kernel.tile.m, kernel.output_n))
        each.append(gemm_arguments(group, shared, first_batch=0))
    tables = Tables(schedule, kernel, len(groups))
    tables.upload(schedule, each, gpu)
    arguments = replace(each[0], settings={**settings, "groups": len(groups)}, views=tables.views)
    schedule.launches.append(Launch(kernel, arguments))
