"""The grouped Hopper GEMM. It reads `offsets` itself, and a list of products from a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cutlass_ops.arguments.cutlass_structs import SHAPES
from cutlass_ops.arguments.mirror import Struct, Tuple, struct
from cutlass_ops.arguments.operands import KernelOperand, setting, table
from cutlass_ops.arguments.sources import Boxes
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.emitter.cpp import boolean
from cutlass_ops.emitter.kernels import BLOCKS, Tile
from cutlass_ops.families.family import Estimate, Family
from cutlass_ops.families.fusion import direct_visitor
from cutlass_ops.families.groups import (
    OFFSETS,
    GroupedProblem,
    GroupSizes,
    add_listed_launches,
    arguments_with_offsets,
    remainders,
    tiles_of_group,
    with_grouping,
    with_remainders,
)
from cutlass_ops.families.problem import Config, GemmProblem, in_halves
from cutlass_ops.families.schedule import Launch, Schedule
from cutlass_ops.families.sm90.copies import Scaling
from cutlass_ops.families.sm90.cost import decoding_columns
from cutlass_ops.families.sm90.kernels import EVICT_NORMAL, IS_ALONG_M, SHAPE, BoxKinds, HopperGemm, Side, operand_maps
from cutlass_ops.families.sm90.rules import (
    k_step,
    operands_objection,
    oriented,
    tma_visitor,
    uses_registers,
    wgmma_kernel,
    wgmma_objection,
)
from cutlass_ops.families.sm90.scaled import large_tiles, short_tiles

_SHORT_GROUP = 32
"""The mean rows of groups that get a small tile, as in decoding."""
_REREADING, _UNSHARED = 16, 1.015
"""What a narrow tile loses, in columns, and the slowdown without a cluster."""
_TENSOR_RATE, _READ_RATE = 8192, 4480
"""In a nanosecond: one SM's multiply-adds times the width of an element, and the bytes from memory."""
_CUTS = {"m": "kCutRows", "n": "kCutColumns", "k": "kCutK"}

LISTED_GROUPS = struct(
    "ListedGroups", shapes=table(SHAPES, Tuple(SHAPE)), groups=setting("groups"), is_along_m=IS_ALONG_M
)


def cut_groups(outputs: int) -> Struct:
    return struct(
        "CutGroups", shape=Tuple(SHAPE), is_along_m=IS_ALONG_M, offsets=OFFSETS, remainders=remainders(outputs)
    )


def listed_loads(a: Sequence[Boxes], b: Sequence[Boxes]) -> Struct:
    return struct("ListedLoads", table=table("maps", operand_maps(a, b)))


@dataclass(frozen=True)
class HopperGrouped(HopperGemm):
    cut: Literal["m", "n", "k"] | None
    """The axis that running totals cut. Otherwise the operands are lists."""
    has_rest: bool = False

    variant = "_grouped"

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "sm90/groups.hpp")

    @property
    def remainders(self) -> int:
        """How many outputs it can clear past the last group."""
        return len(self.visitor.outputs) if self.cut in ("m", "n") else 1

    def _box_kinds(self, side: Side) -> BoxKinds:
        return "kRaggedK" if self.cut == "k" else "kWholeBoxes"

    def _map_kind(self, operand: KernelOperand) -> str:
        """A load may run on into the next group's rows, as their results are not used."""
        return (
            "kListedMap"
            if self.cut is None
            else "kRaggedMap"
            if self.cut != "k" and operand.kind == "tma_store"
            else "kPlainMap"
        )

    def _schedule(self) -> tuple[str, Struct]:
        if self.cut is None:
            return "ListedGroups<Tile>", LISTED_GROUPS
        return f"CutGroups<Tile, {_CUTS[self.cut]}, {boolean(self.has_rest)}, {self.remainders}>", cut_groups(
            self.remainders
        )

    def _loads(self) -> tuple[str, Struct]:
        if self.cut is None:
            return "ListedLoads<Tile, A, B>", listed_loads(*map(self._operand_maps, self.sides))
        return super()._loads()


def _wave_time(kernel: HopperGemm, k: int) -> float:
    """From one tile's start to the next one's. The groups' sizes are unknown, so a finer model would gain nothing."""
    tile, size = kernel.tile, max(kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    area = max(tile.m * (tile.n + 10), tile.m * decoding_columns(kernel) or 64 * 63)
    mainloop = area * ceil_div(k, tile.k) * tile.k * size / _TENSOR_RATE
    operations = kernel.visitor.formula.cost + len(kernel.visitor.operands)
    epilogue = 400 + 60 * operations + kernel.output_m * kernel.output_n / 128 * (operations + 2)
    if tile.schedule != "pingpong":
        return mainloop + epilogue
    return max(mainloop, epilogue) + 0.15 * min(mainloop, epilogue)  # Even a hidden epilogue takes issue slots.


class HopperGroupedFamily(Family[GroupedProblem]):
    api = 3

    def _tiles(self) -> Iterator[tuple[Tile, bool]]:
        """With whether they are swapped. A cluster along M would pad every group to two tiles."""
        product, k = self.problem.product, k_step(self.problem.product)
        if product.is_quantized:
            yield from ((tile, not product.is_mixed) for tile in short_tiles(product)[::2])
            for tile in large_tiles(product):
                yield tile if product.is_mixed else replace(tile, cluster=(1, 2)), False
            return
        # Blocks gather their own rows, and groups of unequal K spread better over blocks than over clusters.
        is_alone = any(product.gatherings) or self.problem.axis == "k"
        yield Tile(128, 128, k, cluster=(1, 1) if product.gatherings[0] else (1, 2)), False
        # The wide tile leaves no registers for an epilogue that reads several matrices.
        if sum(operand.kind == "load" for operand in direct_visitor(product.fusion).inputs) < 2:
            clusters = [(1, 1)] if is_alone else [(1, 2), (1, 1)]
            yield from ((Tile(128, 192, k, cluster=cluster, schedule="pingpong"), False) for cluster in clusters)
        if product.fusion.quantizes:
            yield Tile(128, 256, k, cluster=(1, 2), schedule="cooperative"), False
        if self.problem.axis == "m" and product.may_be("m", most=_SHORT_GROUP * product.batch[0]):
            yield Tile(64, 64, 2 * k, schedule="pingpong"), False

    def configs(self) -> list[Config]:
        if self.asked.tile:
            can_swap = self.problem.product.is_quantized and not self.problem.product.is_mixed
            return [replace(self.asked, swaps=can_swap and self.asked.swaps)]
        return [replace(self.asked, tile=tile, swaps=swaps) for tile, swaps in self._tiles()]

    def _is_transposed(self, config: Config) -> bool:
        return bool(config.swaps) or self.problem.product.b.dtype.bytes < self.problem.product.a.dtype.bytes

    def _seen(self, config: Config) -> GemmProblem:
        seen = oriented(self.problem.product)
        return seen.transposed() if config.swaps else seen

    def _sizes(self, config: Config) -> list[GroupSizes]:
        sizes = self.problem.sizes
        return [(n, m, k) for m, n, k in sizes] if self._is_transposed(config) else [*sizes]

    def kernel(self, config: Config) -> HopperGrouped:
        assert config.tile is not None
        seen, offsets = self._seen(config), self.problem.offsets
        cut = "n" if self._is_transposed(config) else self.problem.axis
        visitor = with_grouping(tma_visitor(seen.fusion), None if offsets else "listed")
        scaling = Scaling.of(seen, 1 if cut == "n" else config.tile.n // (2 if seen.second_b else 1))
        own = {"has_rest": bool(offsets and offsets.has_rest), "scaling": scaling, "positions": seen.positions}
        return wgmma_kernel(HopperGrouped, seen, visitor, config, cut=cut, **own)

    def problem_objection(self) -> str | None:
        if reason := operands_objection(self.problem.product, self.gpu):
            return reason
        if uses_registers(self.problem.product) and not self.problem.product.is_quantized:
            return (
                "its grouped kernel cannot convert or transpose an operand, as mixed types and such tf32 layouts need"
            )
        return None

    def objection(self, config: Config) -> str | None:
        return wgmma_objection(self.kernel(config))

    def cost(self, config: Config, limit: float) -> Estimate:
        kernel, counts = self.kernel(config), Counter(self._sizes(config))
        waves = {sizes: _wave_time(kernel, sizes[2]) for sizes in counts}
        busy = sum(count * tiles_of_group(kernel.tile, sizes) * waves[sizes] for sizes, count in counts.items())
        busy *= (1 + _REREADING / max(kernel.tile.n, 64)) * (_UNSHARED if kernel.cluster_size == 1 else 1)
        weights = sum(min(m, 1) * n * k for m, n, k in self.problem.sizes) * self.problem.product.b.dtype.bytes
        return Estimate(max(busy / self.gpu.sm_count, weights / _READ_RATE) + max(waves.values()) / 2, config)

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, problem, seen, sizes = self.kernel(config), self.problem, self._seen(config), self._sizes(config)
        settings = {
            # Consecutive blocks walk along the shorter side, so that the other operand is read only once.
            "is_along_m": sum(m for m, _, _ in sizes) <= sum(n for _, n, _ in sizes),
            "hint_A": EVICT_NORMAL,
            "width": kernel.output_n,
            BLOCKS: self.gpu.resident_blocks(kernel.cluster_size),
        }
        if problem.offsets is None:
            groups = [in_halves(group) if seen.second_b else group for group in problem.groups]
            add_listed_launches(schedule, kernel, groups, self.gpu, **settings)
        else:
            assert kernel.cut is not None
            whole = arguments_with_offsets(schedule, kernel, seen, problem.offsets.ends, kernel.cut, **settings)
            schedule.launches.append(Launch(kernel, with_remainders(whole, problem.offsets, kernel.remainders)))
