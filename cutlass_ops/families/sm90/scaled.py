"""The family of Hopper GEMMs on quantised operands. Their tiles are cooperative, and have a fixed width."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.families.problem import Config, GemmProblem
from cutlass_ops.families.sm90.copies import MAX_GROUP, Scaling
from cutlass_ops.families.sm90.gemm import HopperGemmFamily
from cutlass_ops.families.sm90.kernels import MAX_PARTS, HopperGemm
from cutlass_ops.families.sm90.rules import oriented, wgmma_kernel

_MIN_STEPS = 4
"""Along K, for each block of a cluster that splits it."""
_MAX_SENT_BYTES = 96 * 1024
"""Of the sums that the first of those blocks has to hold."""


def _tile(m: int, n: int, k: int = MAX_GROUP, cluster: tuple[int, int] = (1, 1)) -> Tile:
    return Tile(m, n, k, None, cluster, "cooperative")


def _long_step(problem: GemmProblem) -> int:
    """Along K. It halves the waits for a stage, where few scales leave the room."""
    scaling = Scaling.of(oriented(problem), 1)
    return 2 * MAX_GROUP if scaling and scaling.group == MAX_GROUP and not problem.fusion.pairing else MAX_GROUP


def short_tiles(problem: GemmProblem) -> list[Tile]:
    """With the weights as the first operand, for a short M."""
    m, k = 256 if problem.fusion.pairing else 128, _long_step(problem) if problem.is_mixed else MAX_GROUP
    return [_tile(m, 16, k), _tile(m, 32, k), _tile(m, 64)]


def large_tiles(problem: GemmProblem) -> list[Tile]:
    """As the product is `oriented`."""
    if problem.is_mixed:
        return [_tile(256, 96) if oriented(problem).second_a else _tile(128, 128)]
    wide = _tile(128, 256, cluster=(2, 1)) if problem.fusion.pairing else _tile(256, 128, cluster=(1, 2))
    # An epilogue that stages several matrices would leave a long step too few stages.
    is_light = len(problem.fusion.views) <= 2 and not problem.fusion.quantizes
    return [wide, _tile(128, 128, _long_step(problem) if is_light else MAX_GROUP, (2, 1))]


class HopperScaledFamily(HopperGemmFamily):
    @staticmethod
    def serves(problem: GemmProblem) -> bool:
        return problem.is_quantized

    def _parts(self, tile: Tile) -> int:
        """As many as leave a short M in one wave."""
        problem = self.problem
        if self.asked.splits > 1 or self.asked.scheduler == "data_parallel" or {*"nk"} & {*problem.dynamic}:
            return self.asked.splits
        most = min(MAX_PARTS, problem.k // (_MIN_STEPS * MAX_GROUP), 1 + _MAX_SENT_BYTES // (4 * tile.m * tile.n))
        tiles = ceil_div(problem.n, tile.m)
        return next((parts for parts in range(most, 1, -1) if tiles * parts <= self.gpu.resident_blocks(parts)), 1)

    def configs(self) -> Iterator[Config]:
        problem, asked = self.problem, self.asked
        can_swap = not (problem.is_mixed or problem.fusion.moves_columns)
        if asked.tile:
            yield replace(asked, swaps=can_swap and self._swaps_asked_tile())
            return
        if can_swap or oriented(problem).a.buffer == problem.b.buffer:
            tiles = short_tiles(problem)[:: 2 if can_swap else 1]
            tiles = [tile for tile in tiles if tile is tiles[-1] or problem.may_be("m", most=tile.n)]
            yield from (replace(self._fixed(tile, can_swap), splits=self._parts(tile)) for tile in tiles)
            if not problem.may_be("m", tiles[-1].n + 1):
                return
        tiles = large_tiles(problem)
        if not problem.is_mixed and asked.splits == 1:  # With one row of tiles, half of each cluster would be idle.
            tiles.append(replace(tiles[-1], cluster=(1, 2)))
        for tile in tiles:
            yield self._fixed(tile if asked.splits == 1 else replace(tile, cluster=(1, 1)))

    def problem_objection(self) -> str | None:
        if self.asked.scheduler == "stream_k" or self.asked.slices > 1 or self.asked.splits > MAX_PARTS:
            return f"quantised operands take neither stream-K nor parallel split-K, and `split_k` up to {MAX_PARTS}"
        return super().problem_objection()

    def kernel(self, config: Config) -> HopperGemm:
        assert config.tile is not None
        seen, visitor = self._seen(config.swaps)
        scaling = Scaling.of(seen, config.tile.n // (2 if seen.second_b else 1))
        own = {"scaling": scaling, "positions": seen.positions, "is_split": config.splits > 1}
        return wgmma_kernel(HopperGemm, seen, visitor, config, **own)
