"""Gives each of an epilogue's operands a way into the kernel, and binds those operands for a launch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from cutlass_ops.arguments.dtypes import I32, U8
from cutlass_ops.arguments.ports import (
    PROGRESS,
    WORKSPACE,
    KernelOperand,
    OperandKind,
    counters_of,
    group_of,
    partials_of,
    pitch_of,
)
from cutlass_ops.arguments.sm90 import second_of
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.planning.fusion import Fusion, FusionInput, FusionOutput
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.planning.schedule import SCRATCH, ZEROED, Schedule

_LOADS: dict[tuple[bool, bool], OperandKind] = {
    (False, False): "scalar",
    (False, True): "row",
    (True, False): "column",
    (True, True): "load",
}
_REDUCTIONS: dict[tuple[bool, ...], OperandKind] = {
    (True, False): "to_row",
    (False, True): "to_column",
    (True, True): "to_scalar",
}


def _input(source: FusionInput) -> KernelOperand:
    origin = source.origin
    if not isinstance(origin, View):
        return KernelOperand(source.name, origin if isinstance(origin, str) else "number", source.dtype)
    kind = "index" if origin.buffer == INDEX_BUFFER else _LOADS[bool(origin.strides[-2]), bool(origin.strides[-1])]
    return KernelOperand(source.name, kind, source.dtype)


def _output(output: FusionOutput) -> KernelOperand:
    # Merging a batch of single rows into M can leave nothing to reduce along either axis.
    if output.reduction is None or not any(output.reduced[1:]):
        return KernelOperand(output.name, "store", output.view.dtype.storage)
    return KernelOperand(
        output.name,
        _REDUCTIONS[output.reduced[1:]],
        output.view.dtype.storage,
        reduction=output.reduction,
        partial=output.partial,
    )


def direct_visitor(fusion: Fusion) -> Visitor:
    """With operands that work in either generation, for any strides."""
    return Visitor(tuple(map(_input, fusion.inputs)), tuple(map(_output, fusion.outputs)), fusion.formula)


def operand_views(fusion: Fusion) -> dict[str, View]:
    loads = {source.name: source.origin for source in fusion.inputs if isinstance(source.origin, View)}
    return loads | {output.name: output.view for output in fusion.outputs}


def main_output(fusion: Fusion) -> FusionOutput | None:
    """The first full-size output, whose layout steers the kernel."""
    return next((output for output in fusion.outputs if output.reduction is None), None)


def reduction_workspace(
    schedule: Schedule,
    fusion: Fusion,
    visitor: Visitor,
    tile: tuple[int, int],
    tiles_n: int | None = None,
    *,
    is_stacked: bool = False,
) -> LaunchArguments:
    """What the reductions' operands need, for all of a problem's launches together.

    `tiles_n` is for tiles that are narrowed. With `is_stacked` the batches are groups that share one matrix's
    rows, and each adds at most one stripe.
    """
    settings: dict[str, int] = {}
    views = {}
    reducing = {operand.name for operand in visitor.outputs if operand.reduction}
    for output in fusion.outputs:
        if output.name in reducing:
            batches = math.prod(output.view.shape[:-2])
            tiles = [ceil_div(extent, step) for extent, step in zip(output.view.shape[-2:], tile, strict=True)]
            tiles[1] = tiles[1] if tiles_n is None else tiles_n
            kept = [axis for axis in (0, 1) if not output.reduced[1 + axis]]
            group = batches if output.reduced[0] else 1
            each, length = (tiles[kept[0]], tile[kept[0]]) if kept else (1, 1)
            stripes = each + batches if is_stacked else batches // group * each
            parts = group * math.prod(tiles) // each
            settings |= {group_of(output.name): group, pitch_of(output.name): 1 if is_stacked else each}
            views[partials_of(output.name)] = schedule.reserve(SCRATCH, output.partial, (stripes, parts, length))
            views[counters_of(output.name)] = schedule.reserve(ZEROED, I32, (stripes,))
    return LaunchArguments(settings, views)


def kernel_workspace(schedule: Schedule, arguments: LaunchArguments, size: int, counters: int = 0) -> LaunchArguments:
    """Adds the memory in which a kernel's blocks share sums. Launches on one stream can share it."""
    views = {WORKSPACE: schedule.reserve(SCRATCH, U8, (size,)), PROGRESS: schedule.reserve(ZEROED, I32, (counters,))}
    return replace(arguments, views={**arguments.views, **views})


def launch_arguments(
    fusion: Fusion, shared: LaunchArguments, views: Mapping[str, View], **settings: int
) -> LaunchArguments:
    """For one launch, whose views have a single batch axis. `views` are those that are not the epilogue's."""
    return LaunchArguments(
        settings={**shared.settings, **settings},
        views={**views, **operand_views(fusion), **shared.views},
        scalars={s.name: s.origin for s in fusion.inputs if not isinstance(s.origin, View | str)},
        unread=frozenset(source.name for source in fusion.inputs if not source.is_read),
    )


def gemm_arguments(problem: GemmProblem, shared: LaunchArguments, **settings: int) -> LaunchArguments:
    extents = dict(zip(("m", "n", "k", "batches"), (*problem.outputs, problem.k, problem.batch[0]), strict=True))
    views = {"A": problem.a, "B": problem.b, second_of("A"): problem.second_a, second_of("B"): problem.second_b}
    return launch_arguments(
        problem.fusion, shared, {name: view for name, view in views.items() if view}, **(extents | settings)
    )
