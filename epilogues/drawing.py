"""Draws a graph of boxes as SVG, top to bottom, without needing Graphviz."""

from __future__ import annotations

import html
from collections import defaultdict
from dataclasses import dataclass

_HEIGHT, _ROW, _GAP, _LETTER = 26, 58, 18, 7.4


@dataclass
class Box:
    text: str
    inputs: tuple[int, ...]
    fill: str
    level: int = 0
    x: float = 0

    @property
    def width(self) -> float:
        return len(self.text) * _LETTER + 20

    @property
    def y(self) -> int:
        return _GAP + self.level * _ROW


def _arrange(boxes: list[Box]) -> None:
    """Puts each box one level above its first user, and near the middle of its users."""
    users = defaultdict(list)
    for box in boxes:
        box.level = max((boxes[i].level + 1 for i in box.inputs), default=0)
        for i in box.inputs:
            users[i].append(box)
    levels: dict[int, list[int]] = defaultdict(list)
    for index, box in reversed(list(enumerate(boxes))):
        box.level = min((user.level - 1 for user in users[index]), default=box.level)
        levels[box.level].insert(0, index)
    for level in sorted(levels, reverse=True):
        wanted = {i: sum(user.x for user in users[i]) / max(len(users[i]), 1) for i in levels[level]}
        edge = 0.0
        for index in sorted(wanted, key=wanted.__getitem__):
            box = boxes[index]
            box.x = max(wanted[index], edge + _GAP + box.width / 2)
            edge = box.x + box.width / 2


def as_svg(boxes: list[Box]) -> str:
    _arrange(boxes)
    shapes = []
    for box in boxes:
        for position, index in enumerate(box.inputs):
            source = boxes[index]
            x = box.x + box.width * ((position + 1) / (len(box.inputs) + 1) - 0.5)
            y = source.y + _HEIGHT
            bend = 0 if box.level == source.level + 1 else max(source.width, box.width)  # around what lies between
            path = f"M{source.x:.0f},{y} C{source.x + bend:.0f},{y + 20} {x + bend:.0f},{box.y - 20} {x:.0f},{box.y}"
            shapes.append(f'<path d="{path}" fill="none" stroke="#6b7280"/>')
    for box in boxes:
        shapes.append(
            f'<rect x="{box.x - box.width / 2:.0f}" y="{box.y}" width="{box.width:.0f}" height="{_HEIGHT}" rx="6"'
            f' fill="{box.fill}" stroke="#374151"/>'
            f'<text x="{box.x:.0f}" y="{box.y + 17}" text-anchor="middle" fill="#111827">{html.escape(box.text)}</text>'
        )
    width, height = (max(box.x + box.width for box in boxes) + _GAP, max(box.y for box in boxes) + _HEIGHT + _GAP)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" font-family="monospace"'
        f' font-size="12">{"".join(shapes)}</svg>'
    )
