"""CUTLASS's own 3.x GEMM, from its collective builders, with our visitor in its epilogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from cutlass_ops.arguments.dtypes import FP8
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.stock import stream_k_3x, universal_3x
from cutlass_ops.emitter.cpp import ELEMENTS, layout_tag
from cutlass_ops.emitter.gemm import WgmmaKernel, macros_for
from cutlass_ops.emitter.placing import Team, storage_bytes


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
            f"{ELEMENTS[operand.dtype]}, {layout_tag(operand.layout)}, {16 // operand.dtype.bytes}"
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
    {ELEMENTS[a.dtype]}, {layout_tag(a.layout)}, {a.vector},  // A and its alignment
    {ELEMENTS[b.dtype]}, {layout_tag(b.layout, transposed=True)}, {b.vector},  // B
    {ELEMENTS[self.accumulator]}, TileShape, ClusterShape, StageCount<{tile.stages}>,
    cutlass::gemm::KernelTmaWarpSpecialized{schedule}>::CollectiveOp;

{self.visitor.types(*slots)}

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    {_shape(self.team_threads // 2, self.subtile_n)}, {ELEMENTS[self.accumulator]}, float,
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
