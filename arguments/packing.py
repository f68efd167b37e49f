"""Fills a mirrored struct once, leaving holes for what changes from call to call."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import arguments_in, as_python
from cutlass_ops.arguments.mirror import Member, ctype_of, placed_fields
from cutlass_ops.arguments.sources import Computed, Deferred, Encoded, Entries, Entry, LaunchArguments, TensorMap
from cutlass_ops.arguments.tuples import check_range

_FORMATS: dict[Any, str] = {
    ctypes.c_void_p: "Q",
    ctypes.c_int32: "i",
    ctypes.c_uint32: "I",
    ctypes.c_int64: "q",
    ctypes.c_uint64: "Q",
    ctypes.c_float: "f",
    ctypes.c_double: "d",
    ctypes.c_bool: "?",
    Encoded: f"{ctypes.sizeof(Encoded)}s",
}

Encoder = Callable[[TensorMap], Callable[[int], bytes]]
"""Gives what encodes a map at any address."""


class Fields:
    """A mirror's, in memory order."""

    def __init__(self, mirror: Member) -> None:
        self.size = ctypes.sizeof(ctype_of(mirror))
        self.placed = [(offset, field.ctype, field.source) for offset, field in placed_fields(mirror)]

    def entries(self, arguments: LaunchArguments, start: int = 0) -> list[Entry]:
        """Their values, if the mirror lies at `start`."""
        entries = [(start + offset, ctype, source.read(arguments)) for offset, ctype, source in self.placed]
        if self.placed and isinstance(self.placed[-1][2], Entries):
            block, _, inner = entries.pop()
            entries += [(block + offset, ctype, value) for offset, ctype, value in inner]
        return entries

    def check_ranges(self, entries: Sequence[Entry]) -> None:
        sources = {offset: source for offset, _, source in self.placed}
        for offset, ctype, value in entries:
            check_range(ctype, value, sources.get(offset, "A size or a stride of a group"))


@functools.lru_cache(maxsize=256)
def _packer(size: int, places: tuple[tuple[int, Any], ...]) -> struct.Struct:
    """Of these types at these offsets, with zeros around them."""
    layout, end = "=", 0
    for offset, ctype in places:
        layout, end = f"{layout}{offset - end}x{_FORMATS[ctype]}", offset + ctypes.sizeof(ctype)
    return struct.Struct(f"{layout}{size - end}x")


class Template:
    """The bytes of one launch's arguments. It is never changed, so threads can share it."""

    def __init__(self, fields: Fields, arguments: LaunchArguments, slots: Mapping[str, int], encoder: Encoder) -> None:
        """`slots` gives the position of each buffer's address, and of each number, in `pack`'s list."""
        holes, places, values = [], [], []
        for entry in (entries := fields.entries(arguments)):
            offset, ctype, value = entry
            if type(value) not in (Deferred, Computed, TensorMap):
                places.append((offset, ctype))
                values.append(_fitted(value, ctype, "A number") if isinstance(value, float) else value)
            elif ctype is not Encoded or not value.is_unused:
                holes.append(entry)
        try:
            fixed = _packer(fields.size, tuple(places)).pack(*values)
        except struct.error:
            fields.check_ranges(entries)
            raise

        # One struct.pack call over the fixed runs and the holes costs less than setting ctypes fields.
        end, layout = 0, "="
        self._parts: list[Any] = []
        self._holes: list[tuple[int, int, int]] = []
        self._computed: list[tuple[int, Computed, dict[str, int]]] = []
        self._maps: list[tuple[int, int, int, Callable[[int], bytes]]] = []
        self._deferred = [(ctype, deferred) for _, ctype, deferred in holes]
        for offset, ctype, deferred in holes:
            layout += f"{offset - end}s{_FORMATS[ctype]}"
            if isinstance(deferred, Deferred):
                self._holes.append((len(self._parts) + 1, slots[deferred.name], deferred.offset))
            elif isinstance(deferred, TensorMap):
                assert isinstance(deferred.address, Deferred)
                self._maps.append(
                    (len(self._parts) + 1, slots[deferred.address.name], deferred.address.offset, encoder(deferred))
                )
            else:
                used = {argument.name: slots[argument.name] for argument in arguments_in(deferred.expression)}
                self._computed.append((len(self._parts) + 1, deferred, used))
            self._parts += [fixed[end:offset], None]
            end = offset + ctypes.sizeof(ctype)
        self._parts.append(fixed[end:])
        self._pack = struct.Struct(f"{layout}{len(fixed) - end}s").pack

    def pack(self, values: Sequence[Any]) -> bytes:
        parts = self._parts.copy()
        for position, slot, offset in self._holes:
            parts[position] = values[slot] + offset if offset else values[slot]
        for position, slot, offset, encode in self._maps:
            parts[position] = encode(values[slot] + offset)
        for position, computed, used in self._computed:
            parts[position] = computed.value({name: values[slot] for name, slot in used.items()})
        try:
            return self._pack(*parts)
        except (OverflowError, struct.error):
            for index, (ctype, deferred) in enumerate(self._deferred):
                if ctype is Encoded:
                    continue
                name = deferred.name if isinstance(deferred, Deferred) else as_python(deferred.expression)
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
