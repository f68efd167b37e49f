"""CUTLASS's own 3.x GEMM, from its collective builders, with our visitor in its epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from cutlass_ops.arguments.cutlass_structs import (
    DATA_PARALLEL,
    IN_ANY_ORDER,
    IN_ORDER,
    RASTER_ALONG_M,
    RASTER_ALONG_N,
    SPLIT_K,
    STREAM_K,
    stream_k_3x,
    universal_3x,
)
from cutlass_ops.arguments.dtypes import FP8
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.symbolic import ceil_div, select
from cutlass_ops.emitter.cpp import layout_tag
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.emitter.visitor import Team, storage_bytes
from cutlass_ops.families.family import Family
from cutlass_ops.families.problem import Config, GemmProblem
from cutlass_ops.families.schedule import Schedule, add_gemm_launches
from cutlass_ops.families.sm90.rules import (
    WgmmaKernel,
    k_step,
    macros_for,
    operands_objection,
    oriented,
    slot_visitor,
    uses_registers,
    wgmma_kernel,
    wgmma_objection,
)
from cutlass_ops.families.stream_k import counting_objection, sharing_of, workspace_bytes

_MAX_BATCHES = 2**20
"""CUTLASS counts a launch's tiles in an int."""


def _shape(*extents: int) -> str:
    return f"cute::Shape<{', '.join(f'cute::Int<{extent}>' for extent in extents)}>"


@dataclass(frozen=True)
class Stock3x(WgmmaKernel):
    namespace = "stock"
    variant = "_stock"
    scheduler: ClassVar[str] = "Persistent"
    launcher: ClassVar[str] = "LauncherOf"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("stock/gemm.hpp",)

    @property
    def macros(self) -> tuple[str, ...]:
        # Without them CUTLASS makes such a tile from narrow instructions, at two thirds of the speed.
        return macros_for([self.tile.n])

    @property
    def subtile_n(self) -> int:
        return 32 if self.tile.n % 32 == 0 else 16

    @property
    def epilogue_bytes(self) -> int:
        subtile = self.team_threads // 2 * self.subtile_n
        c, d, subtiles = self.visitor.find("C"), self.visitor.find("D"), self.tile.m * self.tile.n // subtile
        c_bytes, d_bytes = c.dtype.bytes if c else 0, d.dtype.bytes if d else 2
        stores, loads = min(subtiles, 2), min(subtiles, 4)
        if c_bytes == d_bytes > 1:  # The collective then stores D from C's stages.
            loads, stores = max(loads, stores + 1), 0
        team = Team(self.tile.m, self.tile.n, self.team_threads // 32)
        total = subtile * (loads * c_bytes + stores * d_bytes) + sum(
            storage_bytes(operand, team) for operand in self.visitor.operands
        )
        return -(-total // 1024) * 1024 + 1024  # The barriers come first, and the buffers are aligned to 1 KiB.

    def mirror(self) -> Struct:
        converts = self.a.dtype.bytes != self.b.dtype.bytes
        return universal_3x(self.a.layout, self.b.layout, self.visitor.operands, converts=converts)

    def _slot(self, kind: str) -> str:
        operand = self.visitor.find(kind)
        return (
            f"{operand.dtype.cpp}, {layout_tag(operand.layout)}, {16 // operand.dtype.bytes}"
            if operand
            else f"void, {layout_tag('row')}, 8"
        )

    def types(self) -> str:
        a, b, tile, is_cooperative = self.a, self.b, self.tile, self.tile.schedule == "cooperative"
        schedule = ("Cooperative" if is_cooperative else "Pingpong") + "FP8FastAccum" * (
            self.fast_accum and a.dtype in FP8
        )
        slots = (self._slot(kind).partition(",")[0] for kind in "CD")
        return f"""\
using TileShape = {_shape(tile.m, tile.n, tile.k)};
using ClusterShape = {_shape(*tile.cluster, 1)};
using TileMap = WgmmaMap<{tile.m}, {tile.n}, {self.team_threads}, {self.subtile_n}>;  // tile, threads, subtile width

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
    {a.dtype.cpp}, {layout_tag(a.layout)}, {a.vector},  // A and its alignment
    {b.dtype.cpp}, {layout_tag(b.layout, transposed=True)}, {b.vector},  // B
    {self.accumulator.cpp}, TileShape, ClusterShape, StageCount<{tile.stages}>,
    cutlass::gemm::KernelTmaWarpSpecialized{schedule}>::CollectiveOp;

{self.visitor.types(*slots)}

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    {_shape(self.team_threads // 2, self.subtile_n)}, {self.accumulator.cpp}, float,
    {self._slot("C")},  // C
    {self._slot("D")},  // D
    cutlass::epilogue::TmaWarpSpecialized{"Cooperative" * is_cooperative}, EpilogueVisitor>::CollectiveOp;

using Kernel = cutlass::gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int, int>, Mainloop, Epilogue, cutlass::gemm::{self.scheduler}Scheduler>;
using Launcher = {self.launcher}<Kernel>;"""


@dataclass(frozen=True)
class StockStreamK3x(Stock3x):
    variant = "_stock_stream_k"
    scheduler, launcher = "StreamK", "StreamKLauncherOf"
    shares_tiles = True

    def mirror(self) -> Struct:
        return stream_k_3x(super().mirror())


class StockFamily(Family[GemmProblem]):
    api, is_stock = 3, True

    def configs(self) -> list[Config]:
        seen, schedule = oriented(self.problem), "cooperative" if uses_registers(self.problem) else None
        tile = self.asked.tile or Tile(128, 128, k_step(seen), cluster=(2, 1), schedule=schedule)
        order = self.asked.order or (1, RASTER_ALONG_M if seen.n > seen.m else RASTER_ALONG_N)
        return [replace(self.asked, tile=tile, order=order)]

    def kernel(self, config: Config) -> Stock3x:
        seen = oriented(self.problem)
        return wgmma_kernel(StockStreamK3x if config.splits_k else Stock3x, seen, slot_visitor(seen.fusion), config)

    def problem_objection(self) -> str | None:
        if self.problem.fusion.pairing:
            return "a stock kernel cannot pair columns"
        return operands_objection(self.problem, self.gpu)

    def objection(self, config: Config) -> str | None:
        kernel, seen = self.kernel(config), oriented(self.problem)
        if (reason := wgmma_objection(kernel)) or not kernel.shares_tiles:
            return reason
        return counting_objection(seen.blocks(kernel.tile), ceil_div(seen.k, kernel.tile.k))

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, seen, gpu = self.kernel(config), oriented(self.problem), self.gpu
        assert config.order is not None
        # Without a count of clusters, CUTLASS estimates one.
        common = {"device": gpu.index, "sm_count": gpu.sm_count, "clusters": 0}
        common |= dict(zip(("swizzle", "raster"), config.order, strict=True))

        def settings_of(part: GemmProblem) -> dict[str, int]:
            if not kernel.shares_tiles:
                return common
            sharing = sharing_of(kernel, part, config, gpu)
            splits, shared, blocks = sharing.division(sharing.splits_to_try()[-1])
            return common | {
                "decomposition": select(splits > 1, SPLIT_K, select(shared == 0, DATA_PARALLEL, STREAM_K)),
                "splits": splits,
                "sm_count": select(splits > 1, blocks, gpu.sm_count),
                "clusters": blocks // math.prod(kernel.tile.cluster),
                "reduction": IN_ORDER if config.is_deterministic else IN_ANY_ORDER,
                **{"swizzle": 1, "raster": RASTER_ALONG_M},
            }

        shared = sharing_of(kernel, seen, config, gpu).max_shared if kernel.shares_tiles else 0
        add_gemm_launches(schedule, kernel, seen, _MAX_BATCHES, settings_of, workspace=workspace_bytes(kernel, shared))
