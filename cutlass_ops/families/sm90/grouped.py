"""The grouped Hopper GEMM. It reads `offsets` itself, and a list of products from a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cutlass_ops.arguments.cutlass_structs import SHAPES
from cutlass_ops.arguments.mirror import Struct, Tuple, struct
from cutlass_ops.arguments.operands import KernelOperand, setting, table
from cutlass_ops.arguments.sources import Boxes
from cutlass_ops.emitter.cpp import boolean
from cutlass_ops.emitter.kernels import BLOCKS, Tile
from cutlass_ops.families.family import Estimate, Family
from cutlass_ops.families.groups import (
    OFFSETS,
    GroupedProblem,
    add_listed_launches,
    arguments_with_offsets,
    remainders,
    tiles_of_group,
    with_grouping,
    with_remainders,
)
from cutlass_ops.families.problem import Config, in_halves
from cutlass_ops.families.schedule import Launch, Schedule
from cutlass_ops.families.sm90.cost import wave_time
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
    cut: Literal["m", "k"] | None
    """The axis that running totals cut. Otherwise the operands are lists."""

    variant = "_grouped"

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "sm90/groups.hpp")

    @property
    def remainders(self) -> int:
        """How many outputs it can clear past the last group."""
        return len(self.visitor.outputs) if self.cut == "m" else 1

    def _box_kinds(self, side: Side) -> BoxKinds:
        return "kRaggedK" if self.cut == "k" else "kWholeBoxes"

    def _map_kind(self, operand: KernelOperand) -> str:
        """A load may run on into the next group's rows, as their results are not used."""
        return (
            "kListedMap"
            if self.cut is None
            else "kRaggedMap"
            if (self.cut, operand.kind) == ("m", "tma_store")
            else "kPlainMap"
        )

    def _schedule(self) -> tuple[str, Struct]:
        if self.cut is None:
            return "ListedGroups<Tile>", LISTED_GROUPS
        return f"CutGroups<Tile, {boolean(self.cut == 'm')}, {self.remainders}>", cut_groups(self.remainders)

    def _loads(self) -> tuple[str, Struct]:
        if self.cut is None:
            return "ListedLoads<Tile, A, B>", listed_loads(*map(self._operand_maps, self.sides))
        return super()._loads()


class HopperGroupedFamily(Family[GroupedProblem]):
    api = 3

    def configs(self) -> list[Config]:
        """Clusters lie along N, because along M they would pad every group to two tiles."""
        k = k_step(self.problem.product)
        usual = [Tile(128, 128, k, cluster=(1, 2)), Tile(128, 192, k, cluster=(1, 2), schedule="pingpong")]
        return [self.asked] if self.asked.tile else [replace(self.asked, tile=tile) for tile in usual]

    def kernel(self, config: Config) -> HopperGrouped:
        seen, axis = oriented(self.problem.product), self.problem.axis
        visitor = with_grouping(tma_visitor(seen.fusion), None if axis else "listed")
        return wgmma_kernel(HopperGrouped, seen, visitor, config, cut=axis)

    def problem_objection(self) -> str | None:
        if reason := operands_objection(self.problem.product, self.gpu):
            return reason
        if uses_registers(self.problem.product):
            return (
                "its grouped kernel cannot convert or transpose an operand, as mixed types and such tf32 layouts need"
            )
        return None

    def objection(self, config: Config) -> str | None:
        return wgmma_objection(self.kernel(config))

    def cost(self, config: Config, limit: float) -> Estimate:
        kernel, sizes = self.kernel(config), self.problem.sizes
        waves = [wave_time(kernel, k) for _, _, k in sizes]
        busy = sum(tiles_of_group(kernel.tile, each) * wave for each, wave in zip(sizes, waves, strict=True))
        return Estimate(busy / self.gpu.sm_count + max(waves) / 2, config)

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, problem, seen = self.kernel(config), self.problem, oriented(self.problem.product)
        settings = {
            # Consecutive blocks walk along the shorter side, so that the other operand is read only once.
            "is_along_m": sum(m for m, _, _ in problem.sizes) <= sum(n for _, n, _ in problem.sizes),
            "hint_A": EVICT_NORMAL,
            "width": kernel.output_n,
            BLOCKS: self.gpu.resident_blocks(kernel.cluster_size),
        }
        if problem.offsets is None:
            groups = [in_halves(group) if seen.second_b else group for group in problem.groups]
            add_listed_launches(schedule, kernel, groups, self.gpu, **settings)
        else:
            whole = arguments_with_offsets(schedule, kernel, seen, problem.offsets, **settings)
            schedule.launches.append(Launch(kernel, with_remainders(whole, problem.offsets, kernel.remainders)))
