"""How a Hopper launch covers a product with tiles: their stripes, their elastic widths, and the narrower tail."""

from __future__ import annotations

from typing import NamedTuple

from cutlass_ops.arguments.cutlass_structs import RASTER_ALONG_M
from cutlass_ops.arguments.operands import divisor_settings
from cutlass_ops.arguments.symbolic import ceil_div, largest, round_up, select, smallest
from cutlass_ops.emitter.kernels import BLOCKS
from cutlass_ops.families.problem import Gpu
from cutlass_ops.families.sm90.kernels import HopperElastic, HopperGemm

Order = tuple[int, int]
"""The swizzle, which is the most clusters across a stripe, and the raster order, which is its direction."""

_WIDEST = (64, 96, 128, 192, 256)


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
    blocks = count * kernel.cluster_size  # A cluster that splits K takes only one tile.
    return settings | {
        BLOCKS: blocks if kernel.parts > 1 else smallest(blocks, gpu.resident_blocks(kernel.cluster_size))
    }


def _widths(kernel: HopperElastic) -> range:
    """The blocks of a cluster share a tile in eights."""
    step = max(kernel.widths.step, 8 * kernel.tile.cluster[0])
    return range(round_up(kernel.widths.start, step), kernel.widths.stop, step)


def width_objection(kernel: HopperElastic, width: int) -> str | None:
    """Beside those to any 3.x kernel. A positive `width` is the one that is asked for."""
    if any(kernel.positions):
        return "an elastic tile cannot gather"
    if kernel.output_n != kernel.tile.n or kernel.tile.n not in _WIDEST:
        return f"an elastic tile needs no pairs along its columns, and an n among {_WIDEST}"
    if width > 0 and width not in _widths(kernel):
        return f"this elastic tile's widths are {tuple(_widths(kernel))}, not {width}"
    return None


def useful_widths(kernel: HopperElastic, n: int) -> list[int]:
    """For each count of tiles, the narrowest that covers n."""
    return list({-(-n // width): width for width in reversed(_widths(kernel))}.values())


def may_have_tail(kernel: HopperElastic, batches: int) -> bool:
    return kernel.tile.cluster[1] == 1 and batches == 1


def with_tail(kernel: HopperElastic, width: int, m: int, n: int, sm_count: int) -> Columns:
    """Wide tiles fill all waves but the last, and what is left is spread over the remaining places.

    It takes no branch on a size, so that an export cuts every size in the same way.
    """
    tile, widths, columns = kernel.tile, _widths(kernel), ceil_div(n, width)
    down, clusters = ceil_div(m, tile.m * tile.cluster[0]), largest(sm_count // tile.cluster[0], 1)
    places = round_up(down * columns, clusters)
    full = (places - clusters) // down
    wide = select(full >= 1, full, columns)
    rest = largest(n - wide * width, 0)
    narrowest = round_up(ceil_div(rest, largest(places // down - wide, 1)), widths.step)
    tail_width = smallest(largest(narrowest, widths.start), width)
    return Columns(width, wide, tail_width, ceil_div(rest, tail_width))
