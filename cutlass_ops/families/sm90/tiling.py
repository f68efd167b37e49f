"""How a Hopper launch covers a product with tiles: their stripes, their elastic widths and tail, and any split of K."""

from __future__ import annotations

from typing import NamedTuple

from cutlass_ops.arguments.cutlass_structs import RASTER_ALONG_M
from cutlass_ops.arguments.operands import divisor_settings
from cutlass_ops.arguments.symbolic import ceil_div, largest, round_up, select, smallest
from cutlass_ops.emitter.kernels import BLOCKS, CLUSTER_PARTS
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.sm90.kernels import MAX_PARTS, MAX_WIDE_N, HopperGemm

Order = tuple[int, int]
"""The swizzle, which is the most clusters across a stripe, and the raster order, which is its direction."""

_WIDEST = (32, 64, 96, 128, 160, 192, 256, MAX_WIDE_N)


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
    kernel: HopperGemm, shape: tuple[int, ...], columns: Columns, config: Config, gpu: Gpu
) -> dict[str, int]:
    """For outputs of the shape (batches, M, N). A tail needs a single batch, and one block across a cluster."""
    assert config.order is not None
    (batches, m, n), (swizzle, raster), cluster = shape, config.order, kernel.tile.cluster
    down, across = ceil_div(m, kernel.output_m * cluster[0]), ceil_div(columns.wide, cluster[1])
    length, whole_breadth = (down, across) if raster == RASTER_ALONG_M else (across, down)
    stripes = ceil_div(whole_breadth, swizzle)
    breadth, count = ceil_div(whole_breadth, stripes), down * (across * batches + columns.tail)
    settings = {"m": m, "n": n, "batches": batches, **columns._asdict(), "tiles_n": columns.wide + columns.tail}
    settings |= {"count": count, "striped": down * across * batches, "length": length, "last_stripe": stripes - 1}
    settings |= kernel.rings[columns.width if kernel.is_elastic else kernel.tile.n]._asdict()
    settings |= {"swizzle": swizzle, "raster": raster, "is_along_m": raster == RASTER_ALONG_M}
    divisors = {"batch": down * across, "stripe": breadth * length, "breadth": breadth, "down": down}
    for name, value in (divisors | {"last_breadth": whole_breadth - (stripes - 1) * breadth}).items():
        settings |= divisor_settings(name, value)
    if not kernel.is_split:
        return settings | {BLOCKS: smallest(count * kernel.cluster_size, gpu.resident_blocks(kernel.cluster_size))}
    owners = owners_of(kernel, columns.width, config.splits)
    settings |= {CLUSTER_PARTS: config.splits, "owners": owners, "share": columns.width // owners}
    return settings | {"shares": tiles_across(kernel, columns, config, n), BLOCKS: count * config.splits}


def owners_of(kernel: HopperGemm, width: int, splits: int) -> int:
    """How many of the blocks that split a tile's K finish a share of its columns."""
    granules = width // kernel.widths.step if kernel.is_elastic else 1
    return next(count for count in range(splits, 0, -1) if granules % count == 0)


def tiles_across(kernel: HopperGemm, columns: Columns, config: Config, n: int) -> int:
    """As the epilogue counts them."""
    if not kernel.is_split:
        return columns.wide + columns.tail
    return ceil_div(n, columns.width // owners_of(kernel, columns.width, config.splits))


def split_objection(kernel: HopperGemm, width: int, splits: int) -> str | None:
    owners, tile = owners_of(kernel, width, splits), kernel.tile
    sent = (splits - (owners == 1)) * tile.m * width // owners * kernel.accumulator.bytes
    if splits > MAX_PARTS or sent > kernel.ring_bytes:
        return f"a cluster cannot add {splits} parts of a tile of {tile.label}, as their sums have to fit its stages"
    return None


def tiling_objection(kernel: HopperGemm, config: Config) -> str | None:
    """To the width and the splits, as far as the config has them."""
    if kernel.is_elastic and (reason := _width_objection(kernel, config.width)):
        return reason
    if kernel.is_split and config.splits > 1 and config.width >= 0:
        return split_objection(kernel, config.width or kernel.tile.n, config.splits)
    return None


def _width_objection(kernel: HopperGemm, width: int) -> str | None:
    if any(kernel.positions):
        return "an elastic tile cannot gather"
    if kernel.output_n != kernel.tile.n or kernel.tile.n not in _WIDEST:
        return f"an elastic tile needs no pairs along its columns, and an n among {_WIDEST}"
    if width > 0 and width not in kernel.widths:
        return f"this elastic tile's widths are {tuple(kernel.widths)}, not {width}"
    return None


def useful_widths(kernel: HopperGemm, n: int) -> list[int]:
    """For each count of tiles, the narrowest that covers n."""
    return list({-(-n // width): width for width in reversed(kernel.widths)}.values())


def may_have_tail(kernel: HopperGemm, batches: int) -> bool:
    return kernel.is_elastic and not kernel.is_split and kernel.tile.cluster[1] == 1 and batches == 1


def with_tail(kernel: HopperGemm, width: int, m: int, n: int, sm_count: int) -> Columns:
    """Wide tiles fill all waves but the last, and what is left is spread over the remaining places.

    It takes no branch on a size, so that an export cuts every size in the same way.
    """
    tile, widths, columns = kernel.tile, kernel.widths, ceil_div(n, width)
    down, clusters = ceil_div(m, tile.m * tile.cluster[0]), largest(sm_count // tile.cluster[0], 1)
    places = round_up(down * columns, clusters)
    full = (places - clusters) // down
    wide = select(full >= 1, full, columns)
    rest = largest(n - wide * width, 0)
    narrowest = round_up(ceil_div(rest, largest(places // down - wide, 1)), widths.step)
    tail_width = smallest(largest(narrowest, widths.start), width)
    return Columns(width, wide, tail_width, ceil_div(rest, tail_width))
