"""ctypes mirrors of `cute::tuple`, under both of the layouts that CUTLASS has given it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_ops.arguments.errors import OperandError

_CTYPES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._Pointer)


class Empty(ctypes.Structure):
    """A C++ class without data: one byte as a struct's member, and nothing inside a tuple."""

    _fields_ = (("_padding", ctypes.c_char),)


class CuteTuple(ctypes.Structure):
    """Base of the classes that `cute_tuple` makes. Instances take and give the stored leaves in order."""

    offsets: ClassVar[list[int]]
    """The byte offset of each stored leaf."""
    leaves: ClassVar[list[tuple[tuple[int, ...], Any]]]
    """The index path and the ctypes type of each stored leaf."""
    spec: ClassVar[tuple[Any, ...]]

    def __init__(self, *values: Any) -> None:
        if values and len(values) != len(self.leaves):
            raise OperandError(f"This tuple stores {len(self.leaves)} values, but got {len(values)}.")
        super().__init__()
        for (path, ctype), value in zip(self.leaves, values, strict=False):
            check_range(ctype, value, f"element {path}")
            setattr(self, leaf_name(path), value)

    @property
    def values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, leaf_name(path)) for path, _ in self.leaves)


def leaf_name(path: tuple[int, ...]) -> str:
    return "item_" + "_".join(map(str, path))


def check_range(ctype: Any, value: Any, what: object) -> None:
    """Refuses an integer that ctypes would wrap in silence."""
    is_integer = isinstance(value, int) and getattr(ctype, "_type_", None) in tuple("bBhHiIlLqQP")
    if is_integer and (ctype(value).value or 0) != value:
        raise OperandError(f"{what} is {value}, which does not fit in {8 * ctypes.sizeof(ctype)} bits.")


def is_empty(spec: Any) -> bool:
    """Whether C++ counts the type as an empty class."""
    if isinstance(spec, tuple):
        return all(is_empty(element) for element in spec)
    return isinstance(spec, int) or issubclass(spec, Empty) or (issubclass(spec, CuteTuple) and not spec.leaves)


@dataclass(frozen=True)
class _Layout:
    size: int
    align: int
    offsets: tuple[int, ...]
    empty_bases: frozenset[tuple[Any, int]] = frozenset()
    """EBO only: the type and the offset of every empty base class, at any depth."""


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _stored(ctype: Any) -> _Layout:
    return _Layout(ctypes.sizeof(ctype), ctypes.alignment(ctype), (0,))


def _eso(spec: tuple[Any, ...]) -> _Layout:
    """Empty elements vanish and the others nest to the right: `struct { first; struct { rest... }; }`."""
    rest = _Layout(0, 1, ())
    for element in reversed(spec):
        if not is_empty(element):
            first = _eso(element) if isinstance(element, tuple) else _stored(element)
            start, align = _round_up(first.size, rest.align), max(first.align, rest.align)
            offsets = (*first.offsets, *(start + offset for offset in rest.offsets))
            rest = _Layout(_round_up(start + rest.size, align), align, offsets)
    return rest


def _ebo(spec: tuple[Any, ...]) -> _Layout:
    """Each element is a base class, and two empty bases of one type may not share an address."""
    end, size, align = 0, 0, 1
    offsets: list[int] = []
    taken: set[tuple[Any, int]] = set()
    for index, element in enumerate(spec):
        if is_empty(element):
            base = (index, element)
            start = end if (base, 0) in taken else 0
            while (base, start) in taken:
                start += 1
            taken.add((base, start))
            size = max(size, start + 1)
            continue
        inner = _ebo(element) if isinstance(element, tuple) else _stored(element)
        start = _round_up(end, inner.align)
        while any((base, start + offset) in taken for base, offset in inner.empty_bases):
            start += inner.align
        taken.update((base, start + offset) for base, offset in inner.empty_bases)
        offsets += [start + offset for offset in inner.offsets]
        end, align = start + inner.size, max(align, inner.align)
    return _Layout(_round_up(max(size, end), align), align, tuple(offsets), frozenset(taken))


def _checked(spec: Any) -> Any:
    if isinstance(spec, tuple | list):
        return tuple(_checked(element) for element in spec)
    if isinstance(spec, int) or (isinstance(spec, type) and issubclass(spec, _CTYPES)):
        return spec
    raise OperandError(f"A tuple's element is {spec!r}. Use a ctypes type, an int (static) or a tuple of them.")


def _leaves(spec: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(spec, tuple):
        for index, element in enumerate(spec):
            yield from _leaves(element, (*path, index))
    elif not is_empty(spec):
        yield path, spec


def cute_tuple(spec: tuple[Any, ...] | list[Any], rule: str = "eso") -> type[CuteTuple]:
    """The ctypes class of a `cute::tuple`.

    `spec` nests tuples of ctypes types (stored) and ints (static). `rule` is "eso", the layout since
    CUTLASS 3.8, or "ebo", the one before.
    """
    if rule not in ("eso", "ebo"):
        raise OperandError(f'rule is {rule!r}. Use "eso" or "ebo".')
    if not isinstance(spec, tuple | list):
        raise OperandError(f"spec is {spec!r}, but must be a tuple.")
    return _build(_checked(spec), rule)


@functools.lru_cache(maxsize=1024)
def _build(spec: tuple[Any, ...], rule: str) -> type[CuteTuple]:
    layout = _eso(spec) if rule == "eso" else _ebo(spec)
    leaves = list(_leaves(spec))
    fields: list[tuple[str, Any]] = []
    end = 0
    for (path, ctype), offset in zip(leaves, layout.offsets, strict=True):
        if offset > end:
            fields.append((f"_padding_{end}", ctypes.c_char * (offset - end)))
        fields.append((leaf_name(path), ctype))
        end = offset + ctypes.sizeof(ctype)
    if max(layout.size, 1) > end:
        fields.append((f"_padding_{end}", ctypes.c_char * (max(layout.size, 1) - end)))
    members = {"_fields_": fields, "offsets": list(layout.offsets), "leaves": leaves, "spec": spec}
    return type("cute_tuple", (CuteTuple,), members)
