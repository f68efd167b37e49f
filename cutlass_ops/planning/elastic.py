"""Which widths an elastic 3.x kernel can give its tiles, and where a launch's tail begins."""

from __future__ import annotations

from cutlass_ops.arguments.symbolic import ceil_div, largest, round_up, select, smallest
from cutlass_ops.emitter.gemm_3x import HopperElastic
from cutlass_ops.planning.stripes import Columns

_WIDEST = (64, 96, 128, 192, 256)


def _widths(kernel: HopperElastic) -> range:
    """The blocks of a cluster share a tile in eights."""
    step = max(kernel.widths.step, 8 * kernel.tile.cluster[0])
    return range(round_up(kernel.widths.start, step), kernel.widths.stop, step)


def objection(kernel: HopperElastic, width: int) -> str | None:
    """Beside those to any 3.x kernel. A positive `width` is the one that is asked for."""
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
