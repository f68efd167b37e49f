"""The CUTLASS 2.x GEMM: sm_80 and later, down to one element of alignment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from cutlass_ops.arguments.dtypes import F32, F64, FP8, I8, TF32
from cutlass_ops.arguments.gemm import universal_2x
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.cpp import ELEMENTS, layout_tag
from cutlass_ops.emitter.gemm import GemmKernel


@dataclass(frozen=True)
class Gemm2x(GemmKernel):
    api = 2
    namespace = "gemm_2x"
    variant: ClassVar[str] = ""
    """What the header's kernel and launcher templates start with."""

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/gemm.hpp",)

    @property
    def name(self) -> str:
        return f"cutlass_ops_gemm_2x_{self.a.dtype.short}_{self.tile.label}"

    @property
    def is_simt(self) -> bool:
        """Exact f32 runs on the ordinary cores."""
        return self.a.dtype is F32

    @property
    def warps(self) -> tuple[int, int]:
        """Along M and N. A warp's accumulators must leave it room in 255 registers."""
        m, n = self.tile.m, self.tile.n
        if self.a.dtype in (F32, F64):
            return (4, 2) if m == n == 128 else (2, 2)
        return max(m // 64, 2), max(n // 64, 2)

    @property
    def _instruction(self) -> tuple[int, int, int]:
        if self.a.dtype in (F32, F64):
            return (1, 1, 1) if self.is_simt else (8, 8, 4)
        return 16, 8, 32 // max(self.a.dtype.bytes, self.b.dtype.bytes)

    @property
    def _operator(self) -> str:
        if self.a.dtype.bytes != self.b.dtype.bytes:
            return "OpMultiplyAddMixedInputUpcast"
        if self.a.dtype is I8:
            return "OpMultiplyAddSaturate"
        return "OpMultiplyAddFastAccum" if self.fast_accum and self.a.dtype in FP8 else "OpMultiplyAdd"

    def mirror(self) -> Struct:
        return universal_2x(self.a.layout, self.b.layout, self.visitor.operands)

    def _launcher(self) -> list[str]:
        """The declarations that end in `Launcher`."""
        return [
            f"using Kernel = {self.variant}KernelOf<StockKernel, EpilogueVisitor>;",
            f"using Launcher = {self.variant}LauncherOf<Kernel>;",
        ]

    def types(self) -> str:
        a, b, tile, (warps_m, warps_n) = self.a, self.b, self.tile, self.warps
        vector = 1 if a.dtype in (F32, F64) else 16 // self.accumulator.bytes
        core = "OpClassSimt" if self.is_simt else "OpClassTensorOp"
        note = "  // rounded to tf32" if a.dtype is TF32 else ""
        return f"""\
using StockKernel = Stock<
    {ELEMENTS[a.dtype]}, {layout_tag(a.layout)}, {a.vector},  // A and its alignment
    {ELEMENTS[b.dtype]}, {layout_tag(b.layout, transposed=True)}, {b.vector},  // B
    {ELEMENTS[self.accumulator]},  // accumulator
    cutlass::arch::{core}, cutlass::arch::Sm{89 if a.dtype in FP8 else 80}, cutlass::arch::{self._operator},{note}
    GemmShape<{tile.m}, {tile.n}, {tile.k}>,  // block
    GemmShape<{tile.m // warps_m}, {tile.n // warps_n}, {tile.k}>,  // warp
    GemmShape<{", ".join(map(str, self._instruction))}>,  // instruction
    {tile.stages},  // stages
    {vector}>;  // adjacent elements for each thread of the epilogue
using TileMap = MapOf<StockKernel>;

{self.visitor.types()}

""" + "\n".join(self._launcher())
