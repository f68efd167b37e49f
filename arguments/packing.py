"""Fills a mirrored struct once, leaving holes for what changes from call to call."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import Computed, arguments_in, as_python
from cutlass_ops.arguments.mirror import Field, Member, Struct, ctype_of, placed_fields
from cutlass_ops.arguments.sources import Bindings, Entries, Entry, Late
from cutlass_ops.arguments.tuples import check_range

_FORMATS: dict[Any, str] = {
    ctypes.c_void_p: "Q",
    ctypes.c_int64: "q",
    ctypes.c_float: "f",
    ctypes.c_double: "d",
    ctypes.c_bool: "?",
}


@functools.lru_cache(maxsize=256)
def _fields(mirror: Member) -> tuple[tuple[int, Field], ...]:
    return tuple(placed_fields(mirror))


def entries_of(mirror: Member, bindings: Bindings, start: int = 0) -> Iterator[Entry]:
    """The values of a mirror that lies at `start`, in memory order."""
    for offset, field in _fields(mirror):
        if isinstance(field.source, Entries):
            yield from ((start + offset + at, ctype, value) for at, ctype, value in field.source.read(bindings))
        else:
            value = field.source.read(bindings)
            check_range(field.ctype, value, field.source)
            yield start + offset, field.ctype, value


class Template:
    """The bytes of one launch's arguments. It is never changed, so threads can share it."""

    def __init__(self, mirror: Struct, bindings: Bindings, slots: Mapping[str, int]) -> None:
        """`slots` gives the position of each buffer's address, and of each number, in `pack`'s list."""
        arguments, holes = ctype_of(mirror)(), []
        for offset, ctype, value in entries_of(mirror, bindings):
            if isinstance(value, Late | Computed):
                holes.append((offset, ctype, value))
            elif value:
                ctype.from_buffer(arguments, offset).value = value

        # One struct.pack call over the fixed runs and the holes costs less than setting ctypes fields.
        fixed, end, layout = bytes(arguments), 0, "="
        self._parts: list[Any] = []
        self._holes: list[tuple[int, int, int]] = []
        self._computed: list[tuple[int, Computed, dict[str, int]]] = []
        self._late = [(ctype, late) for _, ctype, late in holes]
        for offset, ctype, late in holes:
            layout += f"{offset - end}s{_FORMATS[ctype]}"
            if isinstance(late, Late):
                self._holes.append((len(self._parts) + 1, slots[late.name], late.offset))
            else:
                used = {argument.name: slots[argument.name] for argument in arguments_in(late.expression)}
                self._computed.append((len(self._parts) + 1, late, used))
            self._parts += [fixed[end:offset], None]
            end = offset + ctypes.sizeof(ctype)
        self._parts.append(fixed[end:])
        self._pack = struct.Struct(f"{layout}{len(fixed) - end}s").pack

    def pack(self, values: Sequence[Any]) -> bytes:
        parts = self._parts.copy()
        for position, slot, offset in self._holes:
            parts[position] = values[slot] + offset if offset else values[slot]
        for position, computed, used in self._computed:
            parts[position] = computed.value({name: values[slot] for name, slot in used.items()})
        try:
            return self._pack(*parts)
        except (OverflowError, struct.error):
            for index, (ctype, late) in enumerate(self._late):
                name = late.name if isinstance(late, Late) else as_python(late.expression)
                parts[2 * index + 1] = _fitted(parts[2 * index + 1], ctype, name)
            return self._pack(*parts)


def _fitted(value: Any, ctype: Any, name: str) -> Any:
    """What `struct` refuses: a float too large for f32, a whole float for an integer, or too large an integer."""
    if ctype in (ctypes.c_float, ctypes.c_double):
        try:
            return ctype(value).value
        except OverflowError:
            return math.inf if value > 0 else -math.inf
    if not -(2**63) <= value < 2**63:
        raise OperandError(f"{name} is {value}, which does not fit in the 64 bits of integer arithmetic.")
    return int(value)
