"""Which CUTLASS 2.x kernels are legal for a problem."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from cutlass_ops.arguments.dtypes import F32, F64
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.gemm import Matrix
from cutlass_ops.emitter.gemm_2x import Gemm2x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.repacking import readable_layout

Built = TypeVar("Built", bound=Gemm2x)

_ASYNC_COPY_BYTES = 4
"""The least that cp.async moves. Below it only the two-stage mainloop works."""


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


def objection(kernel: Gemm2x, gpu: Gpu) -> str | None:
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


def _with_stages(kernel: Built, gpu: Gpu) -> Built:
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


def legal_kernels(
    kind: Callable[..., Built], problem: GemmProblem, visitor: Visitor, config: Config, gpu: Gpu
) -> tuple[Built, ...] | str:
    """With the smallest tile first, or else why there is none."""
    if problem.fusion.pairing is not None:
        return "a 2.x kernel cannot pair columns"
    a, b = _matrices(problem)
    k = _depths(a, b)[0]
    tiles = [config.tile] if config.tile else [Tile(64, 64, k), Tile(128, 128, k)]
    kernels = [
        _with_stages(kind(gpu.arch, a, b, problem.accumulator, config.fast_accum, t, visitor), gpu) for t in tiles
    ]
    return tuple(kernel for kernel in kernels if objection(kernel, gpu) is None) or objection(kernels[0], gpu) or ""
