"""The settings of a Hopper launch that deals out a product's tiles in stripes."""

from __future__ import annotations

from typing import NamedTuple

from cutlass_ops.arguments.divisors import divisor_settings
from cutlass_ops.arguments.gemm import RASTER_ALONG_M
from cutlass_ops.arguments.symbolic import ceil_div, select, smallest
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.emitter.gemm_3x import HopperGemm
from cutlass_ops.planning.hardware import Gpu

Order = tuple[int, int]
"""The swizzle, which is the most clusters across a stripe, and the raster order, which is its direction."""


class Columns(NamedTuple):
    """Of tiles: `wide` of them have `width`, and a `tail` of others has `tail_width`."""

    width: int
    wide: int
    tail_width: int
    tail: int

    @staticmethod
    def even(width: int, n: int) -> Columns:
        return Columns(width, ceil_div(n, width), width, 0)


def box_settings(kernel: HopperGemm, m: int, n: int, columns: Columns) -> dict[str, int]:
    """The lines that one block loads of a K-major operand's tile, and of the last part that has any."""
    (a, _), (width, wide, tail_width, tail) = kernel.sides, columns
    spread = 2 if kernel.pairs == "interleaved" else 1
    wide_box, tail_box = (spread * each // kernel.tile.cluster[0] for each in (width, tail_width))
    last = select(tail >= 1, (n - wide * width) % tail_box, spread * n % wide_box)
    return {
        "A.last_box": m % a.lines,
        "B.wide_box": wide_box,
        "B.tail_box": select(tail >= 1, tail_box, 0),
        "B.last_box": last,
    }


def stripe_settings(
    kernel: HopperGemm, shape: tuple[int, ...], columns: Columns, order: Order, gpu: Gpu
) -> dict[str, int]:
    """For outputs of the shape (batches, M, N). A tail needs a single batch, and one block across a cluster."""
    (batches, m, n), (swizzle, raster), cluster = shape, order, kernel.tile.cluster
    down, across = ceil_div(m, kernel.output_m * cluster[0]), ceil_div(columns.wide, cluster[1])
    length, whole_breadth = (down, across) if raster == RASTER_ALONG_M else (across, down)
    stripes = ceil_div(whole_breadth, swizzle)
    breadth, count = ceil_div(whole_breadth, stripes), down * (across * batches + columns.tail)
    settings = {"m": m, "n": n, "batches": batches, **columns._asdict(), "tiles_n": columns.wide + columns.tail}
    settings |= {"count": count, "striped": down * across * batches, "length": length, "last_stripe": stripes - 1}
    settings |= {"swizzle": swizzle, "raster": raster, "is_along_m": raster == RASTER_ALONG_M}
    divisors = {"batch": down * across, "stripe": breadth * length, "breadth": breadth, "down": down}
    for name, value in (divisors | {"last_breadth": whole_breadth - (stripes - 1) * breadth}).items():
        settings |= divisor_settings(name, value)
    return settings | {BLOCKS: smallest(count * kernel.cluster_size, gpu.resident_blocks(kernel.cluster_size))}
