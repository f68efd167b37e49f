"""Chooses a 3.x tile and the order of its blocks, from a model of waves and of the epilogue's weight."""

from __future__ import annotations

import math

from cutlass_ops.arguments.gemm import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.emitter.family import Matrix
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import GemmProblem


def default_tiles(a: Matrix, b: Matrix, uses_registers: bool) -> list[Tile]:
    k = 128 // max(a.dtype.bytes, b.dtype.bytes)
    if uses_registers:
        return [
            Tile(64, 128, k, schedule="pingpong"),
            Tile(128, 128, k, cluster=(2, 1), schedule="cooperative"),
        ]
    return [
        Tile(64, 128, k, schedule="pingpong"),
        Tile(128, 128, k, cluster=(2, 1)),
        Tile(128, 192, k, cluster=(2, 1), schedule="pingpong"),
    ]


def _grid(tile: Tile, problem: GemmProblem, swizzle: int = 1) -> tuple[int, int]:
    steps = [blocks * swizzle for blocks in tile.cluster]
    return (-(-problem.m // (tile.m * steps[0])) * steps[0], -(-problem.n // (tile.n * steps[1])) * steps[1])


def estimated_cycles(kernel: Gemm3x, problem: GemmProblem, gpu: Gpu) -> float:
    tile = kernel.tile
    waves = -(-math.prod(_grid(tile, problem)) * math.prod(problem.batch) // gpu.sm_count)
    return waves * (tile.m * tile.n + 3000)


def raster(tile: Tile, problem: GemmProblem, gpu: Gpu) -> dict[str, int]:
    swizzle = next(s for s in (4, 2, 1) if _grid(tile, problem, s) == _grid(tile, problem))
    return {"swizzle": swizzle, "raster": RASTER_ALONG_M if problem.n > problem.m else RASTER_ALONG_N}
