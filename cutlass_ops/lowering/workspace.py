"""Finds a place for each value that passes from step to step, and gives it to another once that value is dead."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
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


def _shared_places(views: Mapping[str, View], steps: Sequence[StepAccess], lent: Collection[str]) -> list[list[str]]:
    """Lists of buffers that take turns in one place. One that is `lent` comes first in its list."""
    last = {name: number for number, step in enumerate(steps) for name in (*step.reads, *step.writes)}
    first = {name: number for number, step in reversed([*enumerate(steps)]) for name in step.writes}
    places = [[name] for name in lent if name in last]

    def size(name: str) -> int:
        return _bytes(views[name].example())

    def can_take(place: list[str], name: str, number: int) -> bool:
        owner, latest = place[0], place[-1]
        if owner in lent and (size(owner) < size(name) or last[name] >= first.get(owner, len(steps))):
            return False
        if latest in lent and latest in first:  # A result that is written later
            return True
        return last[latest] < number or (last[latest] == number and (name, latest) in steps[number].in_place)

    def waste(place: list[str], name: str) -> tuple[int, int]:
        """What it would add to the workspace, and then what it would leave unused."""
        room = max(map(size, place))
        return max(size(name) - room, 0), room

    for number, step in enumerate(steps):
        for name in sorted({*step.writes} - {each for place in places for each in place} & views.keys()):
            if free := [place for place in places if can_take(place, name, number)]:
                min(free, key=partial(waste, name=name)).append(name)
            else:
                places.append([name])
    return places


def reserve_places(
    schedule: Schedule, views: Mapping[str, View], steps: Sequence[StepAccess], lent: Collection[str]
) -> dict[str, tuple[str, int]]:
    """The buffer and the byte at which each of the `views` starts.

    Those that are `lent` have memory already, which others may use: an operand's once it is dead, and a result's until
    it is written.
    """
    starts: dict[str, tuple[str, int]] = {}
    for place in _shared_places(views, steps, lent):
        if place[0] in lent:
            starts |= dict.fromkeys(place, (place[0], 0))
        else:
            room = schedule.reserve(SCRATCH, U8, (largest(*(_bytes(views[name]) for name in place)),))
            starts |= dict.fromkeys(place, (SCRATCH, room.offset))
    return starts
