"""From a formula over tensors to its one launch."""

from __future__ import annotations

import math
from dataclasses import replace

from cutlass_ops.arguments.divisors import divisor_settings
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.sources import Bindings
from cutlass_ops.arguments.symbolic import example, heuristic
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.elementwise import SIDE, ElementwiseKernel, Way
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.planning.batching import merged_where_possible
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.rounding import ceil_div
from cutlass_ops.planning.routing import bind_ports, direct_visitor, port_views
from cutlass_ops.planning.schedule import Launch, Schedule

_SHARED_BYTES = 48 * 1024
_MOST_ARGUMENT_BYTES = 32764
_LEAST_SIDE = 8
"""With a shorter axis most of a tile would be empty, and the caches serve the strides well enough."""
_MOST_UNROLLED_COST = 256
"""Of all of a thread's copies of the formula. A long one hides the loads' latency without unrolling."""


def _in_memory_order(fusion: Fusion) -> Fusion:
    """The first output's order, with as few axes as the strides allow, but at least two."""
    main = fusion.sinks[0].view
    kept = (dim for dim in range(main.rank) if main.shape[dim] > 1)
    order = sorted(kept, key=lambda dim: -abs(example(main.strides[dim])))
    fusion = fusion.with_views(lambda view: view.arranged(order))
    fusion = merged_where_possible(fusion, len(order))
    return fusion.with_views(lambda view: view.arranged([*[None] * (2 - view.rank), *range(view.rank)]))


@heuristic()
def _crossing_axis(view: View) -> int | None:
    """The long axis that it is contiguous along, if that is not the last."""
    if view.buffer == INDEX_BUFFER or view.strides[-1] in (0, 1) or view.shape[-1] < _LEAST_SIDE:
        return None
    return next((dim for dim in range(view.rank) if view.strides[dim] == 1 and view.shape[dim] >= _LEAST_SIDE), None)


def _ways(views: dict[str, View]) -> dict[str, Way]:
    ways: dict[str, Way] = {}
    room = _SHARED_BYTES
    for name, view in views.items():
        size = SIDE * SIDE * view.dtype.bytes
        if _crossing_axis(view) == view.rank - 2 and size <= room:
            ways[name], room = "Crossing", room - size
        else:
            ways[name] = "Packed" if view.strides[-1] == 1 else "Strided" if view.strides[-1] else "Repeated"
    return ways


def _vector(views: dict[str, View], ways: dict[str, Way]) -> int:
    """The elements in 16 bytes of the widest type, or as many as every contiguous line's start is aligned to."""
    count = MAX_ALIGNMENT // max(view.dtype.bytes for view in views.values())
    for name, view in views.items():
        if ways[name] in ("Packed", "Crossing"):
            lines = view if ways[name] == "Packed" else view.transposed()
            count = min(count, lines.narrowed(-1, 0, MAX_ALIGNMENT).alignment("row") // view.dtype.bytes)
    return count if {"Packed", "Crossing"} & set(ways.values()) else 1


def schedule_elementwise(fusion: Fusion, gpu: Gpu) -> Schedule:
    if fusion.sinks[0].view.size == 0:
        return Schedule()
    fusion = _in_memory_order(fusion)
    rank = fusion.sinks[0].view.rank
    if (axis := next((a for a in map(_crossing_axis, fusion.views) if a is not None), None)) is not None:
        order = [*(dim for dim in range(rank - 1) if dim != axis), axis, rank - 1]
        fusion = fusion.with_views(lambda view: view.arranged(order))

    views = {name: view for name, view in port_views(fusion).items() if view.buffer != INDEX_BUFFER}
    ways = _ways(views)
    vector, is_tiled = _vector(views, ways), "Crossing" in ways.values()
    *outer, rows, columns = fusion.sinks[0].view.shape
    visitor = direct_visitor(fusion)
    inputs = (port if port.name not in views else replace(port, route="load") for port in visitor.inputs)
    kernel = ElementwiseKernel(
        gpu.arch,
        replace(visitor, inputs=tuple(inputs)),
        tuple(ways.get(port.name, "Repeated") for port in visitor.ports),
        rank,
        vector,
        max(min(4 if vector <= 2 else 2, _MOST_UNROLLED_COST // (vector * (fusion.formula.cost + 1))), 1),
        columns % vector != 0 or (is_tiled and rows % vector != 0),
    )

    along = [*outer, ceil_div(rows, SIDE if is_tiled else 1), ceil_div(columns, SIDE if is_tiled else vector)]
    steps = math.prod(along)
    blocks = steps if is_tiled else ceil_div(steps, kernel.threads * kernel.unroll)
    if blocks >= 2**31 or 8 * (rank + 1) * (len(visitor.ports) + 3) > _MOST_ARGUMENT_BYTES:
        raise UnsupportedError(
            f"{len(visitor.ports)} operands of shape {(*outer, rows, columns)} are more than one launch can take. Cut"
            " the function or the tensors in parts."
        )
    settings = {BLOCKS: blocks, "steps": steps, "rows": rows, "columns": columns}
    for dim in range(1, rank):
        settings |= divisor_settings(f"along{dim}", along[dim])
    return Schedule([Launch(kernel, bind_ports(fusion, Bindings(settings, {}), {}))])
