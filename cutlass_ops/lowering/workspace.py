"""Finds a place for each value that passes from step to step, and gives it to another once that value is dead."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import U8
from cutlass_ops.arguments.symbolic import largest
from cutlass_ops.arguments.views import View, is_padded
from cutlass_ops.families.schedule import SCRATCH, Schedule


class StepAccess(NamedTuple):
    """What one step does with buffers."""

    reads: Collection[str]
    writes: Collection[str]
    in_place: Collection[tuple[str, str]]
    """Each output and input that may be one tensor."""


def _bytes(view: View) -> int:
    return view.shape[0] * view.strides[0] * view.dtype.bytes if is_padded(view) else view.size * view.dtype.bytes


def shared_places(views: Mapping[str, View], uses: Sequence[StepAccess], donated: Collection[str]) -> list[list[str]]:
    """Lists of buffers that take turns in one place. A `donated` operand comes first in its list."""
    last = {name: number for number, use in enumerate(uses) for name in (*use.reads, *use.writes)}
    places = [[name] for name in donated if name in last]

    def size(name: str) -> int:
        return _bytes(views[name].example())

    for number, use in enumerate(uses):
        for name in sorted({*use.writes} - {each for place in places for each in place} & views.keys()):
            dead = [place for place in places if last[place[-1]] < number]
            dying = [place for place in places if last[place[-1]] == number and (name, place[-1]) in use.in_place]
            free = [place for place in dying + dead if place[0] not in donated or size(place[0]) >= size(name)]
            best = min(free, key=lambda place: abs(max(map(size, place)) - size(name)), default=None)
            if best is None:
                places.append([name])
            else:
                best.append(name)
    return places


def reserve_places(
    schedule: Schedule, views: Mapping[str, View], uses: Sequence[StepAccess], donated: Collection[str]
) -> dict[str, tuple[str, int]]:
    """The buffer and the byte at which each of the `views` starts. A `donated` one may be overwritten."""
    starts: dict[str, tuple[str, int]] = {}
    for place in shared_places(views, uses, donated):
        if place[0] in donated:
            starts |= dict.fromkeys(place, (place[0], 0))
        else:
            room = schedule.reserve(SCRATCH, U8, (largest(*(_bytes(views[name]) for name in place)),))
            starts |= dict.fromkeys(place, (SCRATCH, room.offset))
    return starts
