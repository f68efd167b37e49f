"""Operands that are several tensors. A call spreads each out into labelled parts, such as "B" and "B.scale"."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.quantized import Quantized

FORMAT, ROWS, COLUMNS = "format", "rows", "columns"
PARTS = ("scale", "zero", "order", FORMAT, ROWS, COLUMNS)


@dataclass(frozen=True, eq=False)
class Gather:
    """What `ops.gather` returns."""

    matrix: Any
    positions: Any
    axis: str = ROWS

    @property
    def T(self) -> Gather:
        return Gather(self.matrix.T, self.positions, COLUMNS if self.axis == ROWS else ROWS)

    mT = T

    @property
    def shape(self) -> tuple[Any, ...]:
        (count,), (rows, columns) = self.positions.shape, self.matrix.shape
        return (count, columns) if self.axis == ROWS else (rows, count)


_COMPOSITES = frozenset((Quantized, Gather))


def part_of(label: str, part: str) -> str:
    return f"{label}.{part}"


def labels_with_parts(labels: Iterable[str]) -> list[str]:
    """All that operands of these labels can be spread into."""
    return [each for label in labels for each in (label, *(part_of(label, name) for name in PARTS))]


def spread(objects: dict[str, Any]) -> dict[str, Any]:
    """The same dict if it holds none."""
    if _COMPOSITES.isdisjoint(map(type, objects.values())):
        return objects
    parts = {}
    for label, item in objects.items():
        if type(item) is Gather:
            parts[f"{label}.{item.axis}"], item = item.positions, item.matrix
        if type(item) is Quantized:
            parts[label], parts[f"{label}.{FORMAT}"] = item.data, item.format
            for name in item.format.parts:
                parts[f"{label}.{name}"] = getattr(item, name)
        else:
            parts[label] = item
    return parts


def joined(parts: Mapping[str, Any]) -> dict[str, Any]:
    """With each `Quantized` put together again."""
    objects = dict(parts)
    for label in parts:
        if (format := objects.pop(part_of(label, FORMAT), None)) is not None:
            own = (objects.pop(part_of(label, name)) for name in format.parts)
            objects[label] = Quantized.of_parts([objects[label], *own], format)
    return objects
