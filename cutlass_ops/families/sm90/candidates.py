"""The elastic tiles among which the cost model chooses.

Each costs a compile, so a table has only those that made its shapes faster as a whole. `benchmarks/calibration.py`
measures them and their rivals.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.families.problem import ANY, Config

ALONE, DOWN, ACROSS = (1, 1), (2, 1), (1, 2)


class Candidate(NamedTuple):
    m: int
    n: int
    schedule: str
    cluster: tuple[int, int] = ALONE
    swaps: bool = True
    is_split: bool = False
    steps: int = 1
    """Along K, that a stage holds. Longer ones make up for a small tile."""
    layers: tuple[float, float] = (0, math.inf)
    """The least and the most N for which it is worth a compile."""

    def config(self, asked: Config, step: int) -> Config:
        tile = cached_tile(self.m, self.n, self.steps * step, None, self.cluster, self.schedule)
        return replace(asked, tile=tile, swaps=self.swaps, width=asked.width or ANY, splits=ANY if self.is_split else 1)


cached_tile = functools.cache(Tile)
"""A tile checks its numbers, which a new size need not wait for."""


_pingpong = functools.partial(Candidate, schedule="pingpong")
_cooperative = functools.partial(Candidate, schedule="cooperative")

_SHORT = (_pingpong(64, 32, steps=2), _pingpong(64, 64, steps=2))
_SMALL = _cooperative(128, 64, swaps=False, layers=(0, 767))
_WIDE = _cooperative(128, 320, cluster=DOWN, swaps=False)
"""For a product that is a little too large for one wave of 256 columns, or has a side such as 320 or 640."""
ROW_MAJOR = (
    _pingpong(128, 192, cluster=DOWN),  # For many waves
    _pingpong(128, 192, layers=(0, 2048)),
    *(_pingpong(128, 192, cluster=DOWN, swaps=False, layers=each) for each in ((0, 511), (6145, math.inf))),
    _pingpong(128, 192, cluster=ACROSS, layers=(6145, math.inf)),
    _cooperative(128, 256, layers=(768, math.inf)),  # For one
    _cooperative(128, 256, cluster=ACROSS, swaps=False, layers=(0, 767)),
    _cooperative(128, 256, cluster=ACROSS, layers=(768, 2048)),
    _cooperative(128, 256, swaps=False, layers=(2049, math.inf)),
    _cooperative(128, 256, cluster=DOWN, swaps=False, layers=(6145, math.inf)),
    _WIDE._replace(swaps=True, layers=(2049, 6144)),
    _cooperative(128, 160, cluster=(4, 1), layers=(768, 6144)),
    _cooperative(128, 128, layers=(0, 6144)),
    _cooperative(128, 128, swaps=False, layers=(6145, math.inf)),
    _cooperative(128, 128, cluster=ACROSS, layers=(2049, 6144)),
    _pingpong(64, 256, cluster=(4, 1), layers=(768, math.inf)),  # For small ones, which L2 limits
    _pingpong(64, 128, cluster=(4, 1), swaps=False, layers=(0, 767)),
    _pingpong(64, 128, cluster=ACROSS, layers=(768, 6144)),
    _pingpong(64, 128, cluster=(4, 2), layers=(6145, math.inf)),
    _cooperative(128, 128, cluster=(1, 4), swaps=False, layers=(6145, math.inf)),
    _SMALL,
    _cooperative(128, 64, layers=(2049, 6144)),  # For decoding
    *_SHORT,
    _SHORT[0]._replace(is_split=True, layers=(0, 2048)),
    _SHORT[1]._replace(is_split=True, layers=(0, 767)),
    _pingpong(64, 128, is_split=True, layers=(768, 6144)),
    _cooperative(128, 256, is_split=True, layers=(2049, 6144)),
)
"""For an A whose rows are contiguous. The likely winners come first, so that the others are soon ruled out."""
COLUMN_MAJOR = (
    _pingpong(128, 192, cluster=DOWN, swaps=False),
    _pingpong(128, 192, layers=(0, 767)),
    _pingpong(128, 192, swaps=False, layers=(2049, math.inf)),
    _pingpong(128, 192, cluster=DOWN, layers=(2049, math.inf)),
    _pingpong(128, 192, cluster=(4, 2), layers=(2049, 6144)),
    _cooperative(128, 256, cluster=DOWN, swaps=False),
    _cooperative(128, 256, cluster=DOWN, layers=(768, math.inf)),
    _cooperative(128, 256),
    _WIDE._replace(layers=(768, math.inf)),
    _cooperative(128, 160, cluster=DOWN, swaps=False),  # Its lines are half as long, and so aligned at more widths.
    _cooperative(128, 160, cluster=(4, 1), swaps=False, layers=(768, 2048)),
    _pingpong(128, 128, swaps=False, layers=(2049, math.inf)),
    _pingpong(64, 256, cluster=(4, 1), swaps=False, layers=(768, 2048)),
    _pingpong(64, 256, cluster=ACROSS, layers=(768, 2048)),
    _pingpong(64, 128, cluster=(4, 1), swaps=False, layers=(0, 2048)),
    _SMALL,
    *_SHORT,
    _SHORT[1]._replace(is_split=True, layers=(0, 767)),
)
GATED = (_pingpong(128, 192, cluster=DOWN), _pingpong(128, 128), _pingpong(128, 64, is_split=True))
"""Swapped, the branches are a warpgroup's two blocks of rows."""
SLICED = {
    "row": (_cooperative(128, 128, layers=(0, 767)), _pingpong(128, 192, cluster=ACROSS, layers=(768, math.inf))),
    "column": (
        _cooperative(128, 256, layers=(2049, math.inf)),
        _cooperative(128, 256, cluster=(1, 4), layers=(0, 767)),
        _cooperative(128, 160, cluster=(1, 4), layers=(0, 767)),
        _cooperative(128, 160, cluster=(4, 1), swaps=False, layers=(0, 767)),
        _WIDE._replace(layers=(0, 767)),
        _WIDE._replace(swaps=True, layers=(768, 2048)),
        _pingpong(128, 192, cluster=ACROSS, layers=(768, math.inf)),
        _cooperative(128, 128, layers=(0, 767)),
        _cooperative(128, 128, cluster=DOWN, layers=(0, 767)),
        _cooperative(128, 128, cluster=(2, 2), swaps=False, layers=(768, 2048)),
        _cooperative(128, 128, cluster=ACROSS, layers=(2049, math.inf)),
        _pingpong(64, 128, cluster=DOWN, swaps=False, layers=(0, 767)),
    ),
}
"""For parallel split-K, by the layout of A. They serve any epilogue. A weight's gradient needs them most."""

_GATHERING = (
    _pingpong(128, 192),
    _pingpong(128, 192, cluster=DOWN, swaps=False),
    _pingpong(64, 256),
    _pingpong(64, 256, cluster=(4, 1), swaps=False),
    _pingpong(64, 256, cluster=(4, 2)),
    _pingpong(64, 128),
    _cooperative(256, 128, cluster=DOWN, swaps=False),
    _cooperative(128, 256),
    _WIDE,
    _cooperative(128, 128, cluster=(1, 4)),
    _cooperative(128, 256, is_split=True),
)
_WGRAD = (
    _pingpong(128, 192, swaps=False),
    _pingpong(128, 192, cluster=DOWN),
    _pingpong(64, 256, swaps=False),
    _cooperative(128, 128),
    _cooperative(128, 128, cluster=DOWN),
    _cooperative(128, 64),
    _cooperative(256, 128, cluster=DOWN),
    _cooperative(128, 256, swaps=False),
    _cooperative(128, 256, cluster=(1, 4)),
    _WIDE,
    _cooperative(128, 256, is_split=True),
)
CONVOLUTIONS = {"fprop": _GATHERING, "dgrad": _GATHERING, "wgrad": _WGRAD}
