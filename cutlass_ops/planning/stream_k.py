"""How the blocks of a stream-K kernel share the tiles, and the workspace that they need for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cutlass_ops.arguments.gemm import DATA_PARALLEL, IN_ANY_ORDER, IN_ORDER, RASTER_ALONG_M, SPLIT_K, STREAM_K
from cutlass_ops.arguments.symbolic import example, largest, select, smallest
from cutlass_ops.emitter.gemm import GemmDescription
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices
from cutlass_ops.planning.rounding import ceil_div

_LEAST_STEPS = 8
"""The SM90 scheduler moves a cut that would leave a block fewer steps along K than this."""
_USUAL_PARTS, _MOST_PARTS = 4, 32
_SMS_IN_A_GPC = 18
_BARRIER_BYTES = 128
"""For each tile. CUTLASS needs at most 8, but rounds the sums before them up to a cache line."""


@dataclass(frozen=True)
class Division:
    steps: float
    """Along K, of the busiest block."""
    parts: int
    """The most blocks that share a tile. They add their sums one after another."""
    workspace: int
    settings: Mapping[str, int]


def counting_objection(tiles: int, depth: int) -> str | None:
    if tiles * depth >= 2**31:
        return f"stream-K counts all {tiles} x {depth} steps of the product in int32"
    return None


def workspace_bytes(kernel: GemmDescription, tiles: int) -> int:
    return tiles * (kernel.tile.m * kernel.tile.n * kernel.accumulator.bytes + _BARRIER_BYTES)


def resident_blocks(cluster: int, gpu: Gpu) -> int:
    """A cluster lies within one GPC."""
    whole, rest = divmod(gpu.sm_count, _SMS_IN_A_GPC)
    return largest(whole * (_SMS_IN_A_GPC // cluster) + rest // cluster, 1) * cluster


def divisions_3x(kernel: GemmDescription, tiles: int, depth: int, choices: Choices, gpu: Gpu) -> Iterator[Division]:
    """The ways that are worth comparing. `tiles` counts the padding to whole clusters, and `depth` a tile's steps.

    They do not branch on the sizes, so that an export can divide any product.
    """
    cluster = kernel.tile.cluster[0] * kernel.tile.cluster[1]
    wave = resident_blocks(cluster, gpu)
    full, last = divmod(tiles, wave)
    is_whole = (last == 0) | (depth < 2 * _LEAST_STEPS)
    asked = smallest(choices.splits, depth)
    most = select(is_whole, 1, smallest(wave // tiles, depth // _LEAST_STEPS))
    shared = last + smallest(full, 1) * wave  # Unless K is split, the last wave and a full one are spread evenly.
    order = IN_ORDER if choices.is_deterministic else IN_ANY_ORDER

    for wanted in range(2, min(example(most), _MOST_PARTS) + 1) or (_USUAL_PARTS,):
        splits = select(asked > 1, asked, largest(smallest(wanted, most), 1))
        is_split, is_even = splits > 1, (splits > 1) | is_whole
        # A block for each part, in the order in which they wait for each other. Persistent blocks would also
        # wait for later ones, and hang if other work kept those off the GPU.
        blocks = tiles * splits
        settings = {
            "decomposition": select(is_split, SPLIT_K, select(is_whole, DATA_PARALLEL, STREAM_K)),
            "splits": splits,
            "sm_count": select(is_split, blocks, gpu.sm_count),
            "clusters": select(is_split, blocks, wave) // cluster,
        }
        yield Division(
            example(ceil_div(blocks, wave) * ceil_div(depth, splits)) if is_even else tiles * depth / wave,
            example(splits) if is_even else 2 if full else 3,
            workspace_bytes(kernel, select(is_split, tiles, select(is_whole, 0, shared))),
            {**settings, "swizzle": 1, "raster": RASTER_ALONG_M, "reduction": order},
        )
