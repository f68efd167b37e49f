"""Which widths an elastic 3.x kernel can give its tiles, and the settings of a launch at one."""

from __future__ import annotations

import math
from typing import NamedTuple

from cutlass_ops.arguments.limits import MOST_EXTENT
from cutlass_ops.arguments.symbolic import largest, select, smallest
from cutlass_ops.emitter.elastic import Elastic3x
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.planning.rounding import ceil_div, round_up

_ONE_INSTRUCTION = (64, 96, 128, 192, 256)
_MOST_TAIL = 256
"""A tail adds at most one column of tiles for each SM."""


class Cut(NamedTuple):
    """Of N into columns of tiles: `wide` of them have `width`, and a `tail` of others has `tail_width`."""

    width: int
    wide: int
    tail_width: int
    tail: int


def _widths(kernel: Elastic3x) -> range:
    """The blocks of a cluster share a tile in eights."""
    step = max(kernel.widths.step, 8 * kernel.tile.cluster[0])
    return range(round_up(kernel.widths.start, step), kernel.widths.stop, step)


def objection(kernel: Elastic3x) -> str | None:
    """Beside those to any 3.x kernel."""
    has_sums = any(port.reduction for port in kernel.visitor.ports)
    if kernel.producer != "elastic" or kernel.pairing or has_sums or kernel.tile.n not in _ONE_INSTRUCTION:
        return f"an elastic tile needs a plain mainloop, no pairs or reductions, and an n among {_ONE_INSTRUCTION}"
    return None


def width_objection(kernel: Elastic3x, width: int, n: int) -> str | None:
    if width not in (widths := _widths(kernel)):
        return f"this elastic tile's widths are {tuple(widths)}, not {width}"
    if (ceil_div(n, width) + _MOST_TAIL) * kernel.tile.n > MOST_EXTENT:
        return f"{n} columns make more tiles of width {width} than the scheduler can count"
    return None


def useful_widths(kernel: Elastic3x, n: int) -> list[int]:
    """For each count of tiles, the narrowest that covers n."""
    return list({ceil_div(n, width): width for width in reversed(_widths(kernel))}.values())


def may_have_tail(kernel: Elastic3x, problem: GemmProblem) -> bool:
    return kernel.tile.cluster[1] == 1 and math.prod(problem.batch) == 1


def cut_with_tail(kernel: Elastic3x, width: int, m: int, n: int, sm_count: int) -> Cut:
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
    return Cut(width, wide, tail_width, ceil_div(rest, tail_width))


def settings(kernel: Elastic3x, width: int, problem: GemmProblem, gpu: Gpu, has_tail: bool) -> dict[str, int]:
    """The scheduler is shown an N of as many full tiles."""
    n = problem.n
    if has_tail and may_have_tail(kernel, problem):  # An export has to require that too.
        cut = cut_with_tail(kernel, width, problem.m, n, gpu.sm_count)
    else:
        cut = Cut(width, ceil_div(n, width), width, 0)
    return {"columns": n, **cut._asdict(), "n": (cut.wide + cut.tail) * kernel.tile.n}
