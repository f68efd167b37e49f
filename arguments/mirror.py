"""A kernel's argument struct, stated once as data: each field's type and where its value comes from.

The ctypes class, the packing and the compiler's proof of the layout are all derived from this.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.sources import Encoded, Pointer, Source
from cutlass_ops.arguments.tuples import CuteTuple, Empty, cute_tuple, is_empty, leaf_name

_PADDING = "_padding_"
_MAX_ELEMENTS = 16
"""Of an array, that are named one by one."""


@dataclass(frozen=True)
class Field:
    ctype: Any
    source: Source


@dataclass(frozen=True)
class Table(Pointer):
    """Points to an array in device memory, which has one `element` for each group of a grouped kernel."""

    element: Member


@dataclass(frozen=True)
class Struct:
    name: str
    members: tuple[tuple[str, Member], ...]


@dataclass(frozen=True)
class Tuple:
    """A `cute::tuple`; an int among the elements is static."""

    elements: tuple[Member | int, ...]


@dataclass(frozen=True)
class Array:
    elements: tuple[Field | Struct, ...]


Member = Field | Struct | Tuple | Array


def struct(name: str, /, **members: Member) -> Struct:
    return Struct(name, tuple(members.items()))


@functools.lru_cache(maxsize=4096)
def ctype_of(member: Member) -> Any:
    if isinstance(member, Field):
        return member.ctype
    if isinstance(member, Array):
        return ctype_of(member.elements[0]) * len(member.elements)
    if isinstance(member, Tuple):
        return cute_tuple(_spec(member))
    if not member.members:
        return Empty
    return _structure(member.name, [(name, ctype_of(inner)) for name, inner in member.members])


def alignment_of(ctype: Any) -> int:
    """In C++. A class that ctypes would align less says so in `aligned_to`."""
    if issubclass(ctype, ctypes.Array):
        return alignment_of(ctype._type_)
    return getattr(ctype, "aligned_to", None) or ctypes.alignment(ctype)


def _structure(name: str, members: list[tuple[str, Any]]) -> Any:
    alignment = max(alignment_of(ctype) for _, ctype in members)
    if alignment <= ctypes.alignment(ctypes.c_int64):
        return type(name, (ctypes.Structure,), {"_fields_": members})
    fields, end = [], 0
    for member, ctype in members:
        if gap := -end % alignment_of(ctype):
            fields.append((f"{_PADDING}{end}", ctypes.c_char * gap))
        fields.append((member, ctype))
        end += gap + ctypes.sizeof(ctype)
    if gap := -end % alignment:
        fields.append((f"{_PADDING}{end}", ctypes.c_char * gap))
    return type(name, (ctypes.Structure,), {"_fields_": fields, "aligned_to": alignment})


def _spec(member: Member | int) -> Any:
    if isinstance(member, Tuple):
        return tuple(_spec(element) for element in member.elements)
    return member if isinstance(member, int) else ctype_of(member)


def _stored(member: Tuple, path: tuple[int, ...] = ()) -> Iterator[tuple[str, Member]]:
    for index, element in enumerate(member.elements):
        if isinstance(element, Tuple):
            yield from _stored(element, (*path, index))
        elif not isinstance(element, int) and not is_empty(ctype_of(element)):
            yield leaf_name((*path, index)), element


def placed_fields(member: Member, offset: int = 0) -> Iterator[tuple[int, Field]]:
    """Every field with its byte offset in the ctypes class, in memory order."""
    if isinstance(member, Field):
        yield offset, member
    elif isinstance(member, Array):
        for index, element in enumerate(member.elements):
            yield from placed_fields(element, offset + index * ctypes.sizeof(ctype_of(element)))
    else:
        for name, inner in _stored(member) if isinstance(member, Tuple) else member.members:
            yield from placed_fields(inner, offset + getattr(ctype_of(member), name).offset)


def tables_of(mirror: Struct) -> dict[int, Table]:
    """By the offsets of the fields that point to them."""
    return {offset: field.source for offset, field in placed_fields(mirror) if isinstance(field.source, Table)}


def _eso_designator(spec: tuple[Any, ...], path: tuple[int, ...]) -> str:
    rest = _eso_designator(spec[path[0]], path[1:]) if path[1:] else ""
    return ".rest_" * path[0] + ".first_" + rest


def cpp_members(ctype: Any, designator: str = "", offset: int = 0) -> Iterator[tuple[str, int, Any]]:
    """The C++ designator, the offset and the type of all that a ctypes class holds, at any depth."""
    if designator:
        yield designator.removeprefix("."), offset, ctype
    if issubclass(ctype, CuteTuple):
        for (path, inner), start in zip(ctype.leaves, ctype.offsets, strict=True):
            yield from cpp_members(inner, designator + _eso_designator(ctype.spec, path), offset + start)
    elif issubclass(ctype, ctypes.Structure) and ctype not in (Empty, Encoded):
        for name, inner, *_ in ctype._fields_:
            if not name.startswith(_PADDING):
                yield from cpp_members(inner, f"{designator}.{name}", offset + getattr(ctype, name).offset)
    elif issubclass(ctype, ctypes.Array):
        element: Any = ctype._type_
        for index in range(min(ctypes.sizeof(ctype) // ctypes.sizeof(element), _MAX_ELEMENTS)):
            yield from cpp_members(element, f"{designator}[{index}]", offset + index * ctypes.sizeof(element))
