"""How the blocks of a stream-K kernel share the tiles, and the workspace that they need for it."""

from __future__ import annotations

import math
from typing import NamedTuple

from cutlass_ops.arguments.symbolic import ceil_div, example, largest, select, smallest
from cutlass_ops.emitter.kernels import GemmKernel
from cutlass_ops.families.problem import Config, GemmProblem, Gpu

_MIN_STEPS = 8
"""Along K, that are worth a block of their own."""
_USUAL_PARTS, _MAX_PARTS = 4, 32
_BARRIER_BYTES = 128
"""For each tile. CUTLASS needs at most 8, but rounds the sums before them up to a cache line."""


class Division(NamedTuple):
    splits: int
    """Of every tile. If it is 1, the steps of the shared tiles are spread evenly instead."""
    shared: int
    """The tiles that more than one block may have a part of."""
    blocks: int


def counting_objection(tiles: int, depth: int) -> str | None:
    if tiles * depth >= 2**31:
        return f"stream-K counts all {tiles} x {depth} steps of the product in int32"
    return None


def workspace_bytes(kernel: GemmKernel, tiles: int) -> int:
    return tiles * (kernel.tile.m * kernel.tile.n * kernel.accumulator.bytes + _BARRIER_BYTES)


class Sharing:
    """How to share `tiles` of `depth` steps on Hopper. The tiles count the padding to whole clusters.

    Nothing here branches on the sizes, so that an export can divide any product.
    """

    def __init__(self, kernel: GemmKernel, tiles: int, depth: int, config: Config, gpu: Gpu) -> None:
        self.wave = wave = gpu.resident_blocks(math.prod(kernel.tile.cluster))
        full, last = divmod(tiles, wave)
        is_whole = (last == 0) | (depth < 2 * _MIN_STEPS)
        self._tiles, self._asked = tiles, smallest(config.splits, depth)
        self._most = select(is_whole, 1, smallest(wave // tiles, depth // _MIN_STEPS))
        self._spread = select(is_whole, 0, last + smallest(full, 1) * wave)  # The last wave, and a full one
        self.max_shared = select(self._asked > 1, tiles, smallest(tiles, 2 * wave))
        """In any division of these tiles, or of fewer."""

    def splits_to_try(self) -> range | tuple[int]:
        return range(2, min(example(self._most), _MAX_PARTS) + 1) or (_USUAL_PARTS,)

    def division(self, wanted: int) -> Division:
        splits = select(self._asked > 1, self._asked, largest(smallest(wanted, self._most), 1))
        # A block for each part, in the order in which they wait for each other. Persistent blocks would also
        # wait for later ones, and hang if other work kept those off the GPU.
        is_split = splits > 1
        return Division(
            splits, select(is_split, self._tiles, self._spread), select(is_split, self._tiles * splits, self.wave)
        )


def sharing_of(kernel: GemmKernel, problem: GemmProblem, config: Config, gpu: Gpu) -> Sharing:
    return Sharing(kernel, problem.blocks(kernel.tile), ceil_div(problem.k, kernel.tile.k), config, gpu)
