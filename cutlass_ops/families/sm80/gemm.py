"""The CUTLASS 2.x GEMM, with whole tiles or stream-K: its kernels, their rules, and the choice among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

from cutlass_ops.arguments.cutlass_structs import MODE_BATCHED, MODE_GEMM, stream_k_2x, universal_2x
from cutlass_ops.arguments.dtypes import F32, F64, FP8, I8, TF32
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.symbolic import ceil_div, example, parts_within, select
from cutlass_ops.arguments.views import View, layout_of, readable_layout
from cutlass_ops.emitter.cpp import layout_tag
from cutlass_ops.emitter.kernels import GemmKernel, Matrix, Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.families.family import Family
from cutlass_ops.families.fusion import direct_visitor, main_output
from cutlass_ops.families.problem import Config, GemmProblem, Gpu
from cutlass_ops.families.schedule import MAX_GRID_BATCHES, Schedule, add_gemm_launches
from cutlass_ops.families.stream_k import counting_objection, workspace_bytes

_ASYNC_COPY_BYTES = 4
"""The least that cp.async moves. Below it only the two-stage mainloop works."""

_MAX_SPLIT_BATCHES = 32
"""The stream-K kernel splits only single products. A larger batch runs unsplit in one launch."""
_MIN_STEPS = 64
"""Along K, below which stream-K saves less than clearing its barriers and adding its sums costs."""
_MAX_WAVES = 4
"""Past them, even an empty last wave is a small part of the time."""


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
    {a.dtype.cpp}, {layout_tag(a.layout)}, {a.vector},  // A and its alignment
    {b.dtype.cpp}, {layout_tag(b.layout, transposed=True)}, {b.vector},  // B
    {self.accumulator.cpp},  // accumulator
    cutlass::arch::{core}, cutlass::arch::Sm{89 if a.dtype in FP8 else 80}, cutlass::arch::{self._operator},{note}
    GemmShape<{tile.m}, {tile.n}, {tile.k}>,  // block
    GemmShape<{tile.m // warps_m}, {tile.n // warps_n}, {tile.k}>,  // warp
    GemmShape<{", ".join(map(str, self._instruction))}>,  // instruction
    {tile.stages},  // stages
    {vector}>;  // adjacent elements for each thread of the epilogue
using TileMap = MapOf<StockKernel>;

{self.visitor.types()}

""" + "\n".join(self._launcher())


@dataclass(frozen=True)
class StreamK2x(Gemm2x):
    variant = "StreamK"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/stream_k.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_stream_k"

    def mirror(self) -> Struct:
        return stream_k_2x(self.a.layout, self.b.layout, self.visitor.operands)


Kernel2x = TypeVar("Kernel2x", bound=Gemm2x)


def _matrices(problem: GemmProblem) -> tuple[Matrix, Matrix]:
    """One alignment serves both operands, which keeps the number of kernels down."""
    views: tuple[View, View] = (problem.a, problem.b)
    layouts = [readable_layout(view) for view in views]
    # The exact f32 and f64 mainloops read single elements anyway.
    alignment = 0 if problem.a.dtype in (F32, F64) else min(map(View.alignment, views, layouts))
    if alignment < _ASYNC_COPY_BYTES:
        alignment = problem.a.dtype.bytes
    return Matrix(problem.a.dtype, layouts[0], alignment), Matrix(problem.b.dtype, layouts[1], alignment)


def _depths(a: Matrix, b: Matrix) -> tuple[int, ...]:
    """The tile.k for which CUTLASS has shared-memory layouts, the usual one first."""
    if a.dtype in (F32, F64):
        return (8,) if a.dtype is F32 else (16,)
    return (64,) if a.dtype.bytes != b.dtype.bytes else (64 // a.dtype.bytes, 128 // a.dtype.bytes)


def _shared_bytes(kernel: Gemm2x) -> int:
    tile, (warps_m, warps_n) = kernel.tile, kernel.warps
    mainloop = (tile.stages or 0) * tile.k * (tile.m * kernel.a.dtype.bytes + tile.n * kernel.b.dtype.bytes)
    lines = {"row": 1, "column": 1, "to_row": warps_m * warps_n, "to_column": warps_m * warps_n}
    nodes = sum(lines.get(operand.kind, 0) * max(tile.m, tile.n) * 8 + 80 for operand in kernel.visitor.operands)
    return max(mainloop, nodes + 16 * warps_m * (tile.n + 8) * kernel.accumulator.bytes)


def kernel_objection(kernel: Gemm2x, gpu: Gpu) -> str | None:
    tile, a = kernel.tile, kernel.a
    if tile.cluster != (1, 1) or tile.schedule is not None:
        return "clusters and schedules exist only in 3.x"
    is_narrow = a.alignment < _ASYNC_COPY_BYTES
    sides = (64, 128) if a.dtype in (F32, F64) or a.vector < 4 or is_narrow else (64, 128, 256)
    if tile.m not in sides or tile.n not in sides or tile.m * tile.n > 128 * 256:
        return f"for these operands the tile's m and n must be among {sides} and not both 256, but it is {tile.label}"
    depths = _depths(a, kernel.b)[: 1 if is_narrow else None]
    if tile.k not in depths:
        return f"for these operands the tile's k must be among {depths}, but it is {tile.k}"
    if is_narrow and tile.stages != 2:
        return f"operands aligned to {a.alignment} bytes need exactly 2 stages, not {tile.stages}"
    least = 3 if kernel.a.dtype.bytes != kernel.b.dtype.bytes or (a.dtype.bytes == 1 and a.dtype.kind == "float") else 2
    if (tile.stages or 0) < least:
        return f"the mainloop needs at least {least} stages, not {tile.stages}"
    if (need := _shared_bytes(kernel)) > gpu.shared_bytes:
        arch = gpu.runs_on if gpu.shared_bytes < Gpu.typical(gpu.arch).shared_bytes else gpu.arch
        return f"{tile.stages} stages of {tile.label} need {need} B of shared memory; {arch} has {gpu.shared_bytes}"
    return None


def _with_stages(kernel: Kernel2x, gpu: Gpu) -> Kernel2x:
    if kernel.tile.stages is not None:
        return kernel
    depths = (2,) if kernel.a.alignment < _ASYNC_COPY_BYTES else (4, 3)
    staged = [replace(kernel, tile=replace(kernel.tile, stages=stages)) for stages in depths]
    # Half of the shared memory, so that a second block can hide the first one's epilogue.
    return next((k for k in staged if 2 * _shared_bytes(k) <= gpu.shared_bytes), staged[-1])


def resident_blocks(kernel: Gemm2x, gpu: Gpu) -> int:
    """About how many fit on the GPU at once, if each thread takes all 255 registers."""
    by_registers = 8 // math.prod(kernel.warps)
    return gpu.sm_count * max(min(gpu.shared_bytes // _shared_bytes(kernel), by_registers), 1)


def kernel_2x(
    kind: Callable[..., Kernel2x], problem: GemmProblem, visitor: Visitor, config: Config, gpu: Gpu
) -> Kernel2x:
    """It may still meet a `kernel_objection`."""
    a, b = _matrices(problem)
    return _with_stages(kind(gpu.arch, a, b, problem.accumulator, config.fast_accum, config.tile, visitor), gpu)


def pairing_objection(problem: GemmProblem) -> str | None:
    return "a 2.x kernel cannot pair columns" if problem.fusion.pairing else None


def tile_configs(problem: GemmProblem, asked: Config, prefers: Callable[[Tile], bool]) -> list[Config]:
    """With a small tile and a large one. The large one comes first if the family `prefers` it."""
    if asked.tile:
        return [asked]
    k = _depths(*_matrices(problem))[0]
    small, large = Tile(64, 64, k), Tile(128, 128, k)
    return [replace(asked, tile=tile) for tile in ((large, small) if prefers(large) else (small, large))]


class Gemm2xFamily(Family[GemmProblem]):
    api = 2

    def __init__(self, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
        main = main_output(problem.fusion)
        if not problem.fusion.pairing and main and layout_of(main.view) == "column" and main.view.shape[-1] > 1:
            problem = problem.transposed()  # The epilogue's threads run along rows.
        super().__init__(problem, asked, gpu)

    def _tiles(self, tile: Tile) -> int:
        """Of one batch."""
        return ceil_div(self.problem.m, tile.m) * ceil_div(self.problem.n, tile.n)

    def _fills_gpu(self, tile: Tile) -> bool:
        problem = self.problem
        return math.prod(problem.batch) * self._tiles(tile) >= self.gpu.sm_count and min(problem.m, problem.n) > 64

    def _gains_from_stream_k(self, tile: Tile) -> bool:
        """Whether the last wave would leave most SMs without a tile."""
        waves, last = divmod(self._tiles(tile), self.gpu.sm_count)
        is_long = self.problem.k >= _MIN_STEPS * tile.k
        return (
            math.prod(self.problem.batch) == 1 and is_long and waves < _MAX_WAVES and 0 < 2 * last <= self.gpu.sm_count
        )

    def configs(self) -> Iterator[Config]:
        for whole in tile_configs(self.problem, self.asked, self._fills_gpu):
            assert whole.tile is not None
            if whole.splits_k or whole.scheduler != "auto":
                yield whole
            else:
                streaming = replace(whole, scheduler="stream_k")
                yield from (streaming, whole) if self._gains_from_stream_k(whole.tile) else (whole, streaming)

    def kernel(self, config: Config) -> Gemm2x:
        kind = StreamK2x if config.splits_k else Gemm2x
        return kernel_2x(kind, self.problem, direct_visitor(self.problem.fusion), config, self.gpu)

    def problem_objection(self) -> str | None:
        return pairing_objection(self.problem)

    def objection(self, config: Config) -> str | None:
        kernel = self.kernel(config)
        if (reason := kernel_objection(kernel, self.gpu)) or not config.splits_k:
            return reason
        return counting_objection(self._tiles(kernel.tile), ceil_div(self.problem.k, kernel.tile.k))

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, problem = self.kernel(config), self.problem
        max_batches, settings, workspace = MAX_GRID_BATCHES, {}, 0
        if config.splits_k:
            settings = {"mode": MODE_BATCHED, "blocks": (blocks := resident_blocks(kernel, self.gpu))}
            if example(math.prod(problem.batch)) <= _MAX_SPLIT_BATCHES:
                splits = parts_within(config.splits, ceil_div(problem.k, kernel.tile.k))
                max_batches, settings = 1, settings | {"mode": MODE_GEMM, "batches": splits}
                workspace = workspace_bytes(kernel, select(splits > 1, self._tiles(kernel.tile) * splits, blocks))
        add_gemm_launches(schedule, kernel, problem, max_batches, lambda _: settings, workspace=workspace)
