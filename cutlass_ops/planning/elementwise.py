"""From a formula over tensors to its one launch."""

from __future__ import annotations

import math
from dataclasses import replace

from cutlass_ops.arguments.divisors import divisor_settings
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div, example, heuristic
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.elementwise import SIDE, ElementwiseKernel, Pattern
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.planning.batching import merged_where_possible
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.routing import direct_visitor, launch_arguments, operand_views
from cutlass_ops.planning.schedule import Launch, Schedule

_SHARED_BYTES = 48 * 1024
_MAX_ARGUMENT_BYTES = 32764
_MIN_SIDE = 8
"""With a shorter axis most of a tile would be empty, and the caches serve the strides well enough."""
_MAX_UNROLLED_COST = 256
"""Of all of a thread's copies of the formula. A long one hides the loads' latency without unrolling."""


def _in_memory_order(fusion: Fusion) -> Fusion:
    """The first output's order, with as few axes as the strides allow, but at least two."""
    main = fusion.outputs[0].view
    kept = (dim for dim in range(main.rank) if main.shape[dim] > 1)
    order = sorted(kept, key=lambda dim: -abs(example(main.strides[dim])))
    fusion = fusion.with_views(lambda view: view.arranged(order))
    fusion = merged_where_possible(fusion, len(order))
    return fusion.with_views(lambda view: view.arranged([*[None] * (2 - view.rank), *range(view.rank)]))


@heuristic()
def _crossing_axis(view: View) -> int | None:
    """The long axis that it is contiguous along, if that is not the last."""
    if view.buffer == INDEX_BUFFER or view.strides[-1] in (0, 1) or view.shape[-1] < _MIN_SIDE:
        return None
    return next((dim for dim in range(view.rank) if view.strides[dim] == 1 and view.shape[dim] >= _MIN_SIDE), None)


def _patterns(views: dict[str, View]) -> dict[str, Pattern]:
    patterns: dict[str, Pattern] = {}
    room = _SHARED_BYTES
    for name, view in views.items():
        size = SIDE * SIDE * view.dtype.bytes
        if _crossing_axis(view) == view.rank - 2 and size <= room:
            patterns[name], room = "Crossing", room - size
        else:
            patterns[name] = "Packed" if view.strides[-1] == 1 else "Strided" if view.strides[-1] else "Repeated"
    return patterns


def _vector(views: dict[str, View], patterns: dict[str, Pattern]) -> int:
    """The elements in 16 bytes of the widest type, or as many as every contiguous line's start is aligned to."""
    count = MAX_ALIGNMENT // max(view.dtype.bytes for view in views.values())
    for name, view in views.items():
        if patterns[name] in ("Packed", "Crossing"):
            lines = view if patterns[name] == "Packed" else view.transposed()
            count = min(count, lines.narrowed(-1, 0, MAX_ALIGNMENT).alignment("row") // view.dtype.bytes)
    return count if {"Packed", "Crossing"} & set(patterns.values()) else 1


def schedule_elementwise(fusion: Fusion, gpu: Gpu) -> Schedule:
    if fusion.outputs[0].view.size == 0:
        return Schedule()
    fusion = _in_memory_order(fusion)
    rank = fusion.outputs[0].view.rank
    if (axis := next((a for a in map(_crossing_axis, fusion.views) if a is not None), None)) is not None:
        order = [*(dim for dim in range(rank - 1) if dim != axis), axis, rank - 1]
        fusion = fusion.with_views(lambda view: view.arranged(order))

    views = {name: view for name, view in operand_views(fusion).items() if view.buffer != INDEX_BUFFER}
    patterns = _patterns(views)
    vector, is_tiled = _vector(views, patterns), "Crossing" in patterns.values()
    *outer, rows, columns = fusion.outputs[0].view.shape
    visitor = direct_visitor(fusion)
    inputs = (operand if operand.name not in views else replace(operand, kind="load") for operand in visitor.inputs)
    kernel = ElementwiseKernel(
        gpu.arch,
        replace(visitor, inputs=tuple(inputs)),
        tuple(patterns.get(operand.name, "Repeated") for operand in visitor.operands),
        rank,
        vector,
        max(min(4 if vector <= 2 else 2, _MAX_UNROLLED_COST // (vector * (fusion.formula.cost + 1))), 1),
        columns % vector != 0 or (is_tiled and rows % vector != 0),
    )

    along = [*outer, ceil_div(rows, SIDE if is_tiled else 1), ceil_div(columns, SIDE if is_tiled else vector)]
    steps = math.prod(along)
    blocks = steps if is_tiled else ceil_div(steps, kernel.threads * kernel.unroll)
    if blocks >= 2**31 or 8 * (rank + 1) * (len(visitor.operands) + 3) > _MAX_ARGUMENT_BYTES:
        raise UnsupportedError(
            f"{len(visitor.operands)} operands of shape {(*outer, rows, columns)} are more than one launch can take."
            " Cut the function or the tensors in parts."
        )
    settings = {BLOCKS: blocks, "steps": steps, "rows": rows, "columns": columns}
    for dim in range(1, rank):
        settings |= divisor_settings(f"along{dim}", along[dim])
    return Schedule([Launch(kernel, launch_arguments(fusion, LaunchArguments(settings, {}), {}))])
