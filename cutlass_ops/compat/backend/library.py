"""Tile descriptions, and how they map to `ops.Tile`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.enums import EpilogueScheduleType, KernelScheduleType, MathInstruction

__all__ = ["MathInstruction", "TensorDescription", "TileDescription", "as_tile", "candidate_tiles", "describe"]

_SCHEDULES = {
    None: (None, None),
    "pingpong": (KernelScheduleType.TmaWarpSpecializedPingpong, EpilogueScheduleType.TmaWarpSpecialized),
    "cooperative": (
        KernelScheduleType.TmaWarpSpecializedCooperative,
        EpilogueScheduleType.TmaWarpSpecializedCooperative,
    ),
}


@dataclass(frozen=True)
class TensorDescription:
    element: Any
    layout: Any
    alignment: int = 1
    """In elements."""


@dataclass
class TileDescription:
    """`warp_count`, `math_instruction` and `epilogue_schedule` are only kept: the kernel derives its own."""

    threadblock_shape: Sequence[int]
    stages: int | None
    warp_count: Sequence[int] | None
    math_instruction: Any = field(compare=False, repr=False)
    cluster_shape: Sequence[int] = field(default_factory=lambda: [1, 1, 1])
    kernel_schedule: Any = None
    epilogue_schedule: Any = None
    tile_scheduler: Any = None

    @property
    def instruction_shape(self) -> Any:
        return self.math_instruction.instruction_shape

    def clone_and_update(self, td: Mapping[str, Any]) -> TileDescription:
        known = [*(item.name for item in fields(self)), "instruction_shape"]
        for key in td.keys() - known:
            raise ops.OperandError(f"A tile description has no {key!r}. Its keys are {', '.join(known)}.")
        changes = dict(td)
        if "instruction_shape" in changes:
            settings = vars(self.math_instruction) | {"instruction_shape": changes.pop("instruction_shape")}
            changes["math_instruction"] = MathInstruction(**settings)
        return replace(self, **changes)

    def procedural_name(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in (self.cluster_shape, self.threadblock_shape))
        return f"{'_'.join(shapes)}_{self.stages or 0}"


def _triple(td: Any, name: str) -> Sequence[int]:
    value = getattr(td, name, None)
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise ops.OperandError(
            f"The tile description's {name} is {value!r}, but must be three integers. Pass one of"
            " `tile_descriptions()`, or a dict of what to change."
        )
    return value


def as_tile(td: Any) -> ops.Tile:
    """Also reads `cutlass_library`'s descriptions, which have no schedule, and in which 0 stages leave them open."""
    (m, n, k), (*cluster, depth) = _triple(td, "threadblock_shape"), _triple(td, "cluster_shape")
    if depth != 1:
        raise ops.OperandError(f"cluster_shape is {td.cluster_shape}, but its last entry must be 1.")
    name = getattr(getattr(td, "kernel_schedule", None), "name", "").lower()
    schedule = next((word for word in _SCHEDULES if word and word in name), None)
    return ops.Tile(m, n, k, td.stages or None, (cluster[0], cluster[1]), schedule)


def describe(tile: ops.Tile, instruction: Any) -> TileDescription:
    warps = [4, 1, 1] if tile.schedule else [max(tile.m // 64, 2), max(tile.n // 64, 2), 1]
    shape, cluster = [tile.m, tile.n, tile.k], [*tile.cluster, 1]
    return TileDescription(shape, tile.stages, warps, instruction, cluster, *_SCHEDULES[tile.schedule])


def candidate_tiles(usual: ops.Tile) -> Iterator[ops.Tile]:
    """Others of the same generation as this one. Not all of them can be built."""
    for m, n in itertools.product((128, 256, 64), repeat=2):
        if usual.schedule is None:
            yield from (ops.Tile(m, n, k, stages) for k in (usual.k, 2 * usual.k) for stages in (3, 4))
        else:
            for cluster, schedule in itertools.product(((1, 1), (2, 1), (1, 2)), ("pingpong", "cooperative")):
                yield ops.Tile(m, n, usual.k, None, cluster, schedule)
