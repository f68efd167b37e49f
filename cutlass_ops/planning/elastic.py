"""Which widths an elastic 3.x kernel can give its tiles, and the settings of a launch at one."""

from __future__ import annotations

from cutlass_ops.arguments.limits import MOST_EXTENT
from cutlass_ops.emitter.elastic import Elastic3x
from cutlass_ops.planning.rounding import ceil_div

_ONE_INSTRUCTION = (64, 96, 128, 192, 256)


def _stretched(kernel: Elastic3x, width: int, n: int) -> int:
    """The N that the scheduler is shown."""
    return ceil_div(n, width) * kernel.tile.n


def _widths(kernel: Elastic3x) -> tuple[int, ...]:
    return tuple(width for width in kernel.widths if width % (8 * kernel.tile.cluster[0]) == 0)


def objection(kernel: Elastic3x) -> str | None:
    """Beside those to any 3.x kernel."""
    has_sums = any(port.reduction for port in kernel.visitor.ports)
    if kernel.producer != "elastic" or kernel.pairing or has_sums or kernel.tile.n not in _ONE_INSTRUCTION:
        return f"an elastic tile needs a plain mainloop, no pairs or reductions, and an n among {_ONE_INSTRUCTION}"
    return None


def width_objection(kernel: Elastic3x, width: int, n: int) -> str | None:
    if width not in (widths := _widths(kernel)):
        return f"this elastic tile's widths are {widths}, not {width}"
    if _stretched(kernel, width, n) > MOST_EXTENT:
        return f"{n} columns make more tiles of width {width} than the scheduler can count"
    return None


def useful_widths(kernel: Elastic3x, n: int) -> list[int]:
    """For each count of tiles, the narrowest that covers n."""
    return list({ceil_div(n, width): width for width in reversed(_widths(kernel))}.values())


def settings(kernel: Elastic3x, width: int, n: int) -> dict[str, int]:
    return {"columns": n, "width": width, "n": _stretched(kernel, width, n)}
