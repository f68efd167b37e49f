"""The CUTLASS 2.x grouped GEMM, and the small kernel that fills its tables from `offsets`."""

from __future__ import annotations

from ctypes import c_int64
from dataclasses import dataclass, replace

from cutlass_ops.arguments.cutlass_structs import SHAPES, grouped_2x, pointers_of, strides_of
from cutlass_ops.arguments.dtypes import I32
from cutlass_ops.arguments.mirror import Array, Struct, struct
from cutlass_ops.arguments.operands import (
    COLUMN,
    ROW,
    STARTS,
    Grouping,
    pointer,
    setting,
)
from cutlass_ops.arguments.sources import LaunchArguments, Stride
from cutlass_ops.arguments.symbolic import smallest
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel, GemmKernel, Tile
from cutlass_ops.families.family import Family
from cutlass_ops.families.fusion import direct_visitor
from cutlass_ops.families.groups import (
    OFFSETS,
    GroupedProblem,
    Offsets,
    Tables,
    add_listed_launches,
    arguments_with_offsets,
    remainders,
    tiles_of_group,
    with_grouping,
    with_remainders,
)
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import SCRATCH, Launch, Schedule
from cutlass_ops.families.sm80.gemm import (
    Gemm2x,
    kernel_2x,
    kernel_objection,
    pairing_objection,
    resident_blocks,
    tile_configs,
)

_BYTES_FOR_A_BLOCK = 2**16
"""Of the outputs, for each block that may have to zero their last rows."""
_USUAL_OUTPUTS = 4
"""One kernel that fills tables serves any number up to this."""


@dataclass(frozen=True)
class Grouped2x(Gemm2x):
    variant = "Grouped"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/grouped.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_grouped"

    def mirror(self) -> Struct:
        return grouped_2x(self.a.layout, self.b.layout, self.visitor.operands)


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


@dataclass(frozen=True)
class TableFiller(DirectKernel):
    """Fills the tables of a 2.x kernel."""

    remainders: int

    namespace = "tables"
    threads = 256
    uses_cutlass, waits_for_predecessor = False, True

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/tables.hpp",)

    @property
    def name(self) -> str:
        return "cutlass_ops_offsets"

    def mirror(self) -> Struct:
        return tables_2x(self.remainders)

    def types(self) -> str:
        return f"using Arguments = Tables<{self.remainders}>;"

    def body(self) -> str:
        return "arguments.fill();"


def _filling_tables(kernel: GemmKernel, whole: LaunchArguments, offsets: Offsets, gpu: Gpu) -> Launch:
    """`whole` has the kernel's operands as they would be if one group had everything."""
    size = sum(view.size * view.dtype.bytes for view, _ in offsets.allocated)
    settings = {"axis": "mnk".index(offsets.axis), BLOCKS: smallest(1 + size // _BYTES_FOR_A_BLOCK, gpu.sm_count)}
    for operand, matrix in (("A", kernel.a), ("B", kernel.b)):
        view = whole.views[operand]
        settings[f"{operand}.per_group"] = view.strides[0] * view.dtype.bytes
        settings[f"{operand}.per_index"] = offsets.stride(operand, view)
        settings[f"{operand}.pitch"] = Stride(operand, ROW if matrix.layout == "row" else COLUMN).read(whole)
    filler = TableFiller(gpu.arch, max(len(offsets.allocated), _USUAL_OUTPUTS))
    return Launch(
        filler, with_remainders(replace(whole, settings={**whole.settings, **settings}), offsets, filler.remainders)
    )


class Grouped2xFamily(Family[GroupedProblem]):
    api = 2

    def _fills_gpu(self, tile: Tile) -> bool:
        sizes = self.problem.sizes
        rows = sum(m for m, _, _ in sizes) / len(sizes)
        is_full = sum(tiles_of_group(tile, each) for each in sizes) >= self.gpu.sm_count
        return is_full and min(rows, self.problem.product.n) > 64

    def configs(self) -> list[Config]:
        return tile_configs(self.problem.product, self.asked, self._fills_gpu)

    def kernel(self, config: Config) -> Grouped2x:
        product, axis = self.problem.product, self.problem.axis
        grouping: Grouping | None = "listed" if axis is None else "stacked" if axis == "m" else None
        return kernel_2x(Grouped2x, product, with_grouping(direct_visitor(product.fusion), grouping), config, self.gpu)

    def problem_objection(self) -> str | None:
        return pairing_objection(self.problem.product)

    def objection(self, config: Config) -> str | None:
        return kernel_objection(self.kernel(config), self.gpu)

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, product, offsets = self.kernel(config), self.problem.product, self.problem.offsets
        blocks = resident_blocks(kernel, self.gpu)
        if offsets is None:
            add_listed_launches(schedule, kernel, self.problem.groups, self.gpu, blocks=blocks)
            return
        whole = arguments_with_offsets(schedule, kernel, product, offsets.ends, offsets.axis, blocks=blocks)
        (groups,) = product.batch
        tables = {**Tables(schedule, kernel, groups).views, STARTS: schedule.reserve(SCRATCH, I32, (groups,))}
        whole = replace(whole, views={**whole.views, **tables})
        schedule.launches += [_filling_tables(kernel, whole, offsets, self.gpu), Launch(kernel, whole)]
