"""The launches that sum partial products and apply an epilogue to the sums."""

from __future__ import annotations

import math

from cutlass_ops.arguments.symbolic import ceil_div, example
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.emitter.reduce import REDUCE_TILE, ReduceSplitK
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.planning.batching import MAX_GRID_BATCHES, slices
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.repacking import layout_of, zero_empty_sums
from cutlass_ops.planning.routing import direct_visitor, launch_arguments, reduction_workspace
from cutlass_ops.planning.schedule import Launch, Schedule
from cutlass_ops.planning.timing_3x import reduce_time


def add_reduce(schedule: Schedule, partials: View, fusion: Fusion, gpu: Gpu) -> None:
    """`partials` is (parts, ..., M, N), with at least one batch axis, which are those of the epilogue's views."""
    first = partials.arranged(range(1, partials.rank))
    if first.size == 0:
        zero_empty_sums(schedule, fusion, gpu)
        return
    distance = 0
    if fusion.pairing is not None:
        first, second = (first.part(-1, part) for part in PARTS[fusion.pairing])
        distance = second.offset - first.offset
    elif layout_of(first) == "column" and first.shape[-1] > 1:  # A warp runs along a row.
        first, fusion = first.transposed(), fusion.transposed()

    schedule.time += reduce_time(example(partials.size) * partials.dtype.bytes)
    kernel = ReduceSplitK(gpu.arch, partials.dtype.storage, direct_visitor(fusion))
    shared = reduction_workspace(schedule, fusion, kernel.visitor, REDUCE_TILE)
    settings = {
        "parts": partials.shape[0],
        "part_bytes": partials.strides[0] * partials.dtype.bytes % 2**64,  # CUTLASS keeps it unsigned.
        "pair_distance": distance,
    }
    for start, cut in slices(first.shape[:-2], MAX_GRID_BATCHES):
        extents = dict(zip(("batches", "m", "n"), cut(first).shape, strict=True))
        extents[BLOCKS] = math.prod(map(ceil_div, cut(first).shape, (1, *REDUCE_TILE)))
        views = {"partials": cut(first)}
        arguments = launch_arguments(fusion.with_views(cut), shared, views, first_batch=start, **extents, **settings)
        schedule.launches.append(Launch(kernel, arguments))
