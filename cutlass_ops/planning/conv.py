"""From a convolution to its launches."""

from __future__ import annotations

from dataclasses import replace

from cutlass_ops.arguments.symbolic import ceil_div, example, parts_within
from cutlass_ops.arguments.views import View
from cutlass_ops.planning.batching import MAX_GRID_BATCHES, by_extent
from cutlass_ops.planning.candidate import Candidate, refusal
from cutlass_ops.planning.choice_conv import conv_candidate, resident_blocks
from cutlass_ops.planning.conv_pieces import batch_slices, phases
from cutlass_ops.planning.conv_ports import conv_arguments, fits_one_kernel, implicit
from cutlass_ops.planning.conv_problem import PIXELS, TAPS_AND_CHANNELS, ConvProblem, merged
from cutlass_ops.planning.fusion import Fusion, storing_accumulator
from cutlass_ops.planning.gemm import add_product
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.reduce import add_reduce
from cutlass_ops.planning.repacking import add_copy, zero_empty_sums
from cutlass_ops.planning.routing import kernel_workspace, reduction_workspace
from cutlass_ops.planning.schedule import SCRATCH, Launch, Schedule
from cutlass_ops.planning.timing_3x import blocks_of

_MIN_PIXELS = 512
"""In a slice of wgrad that the library chooses."""


def is_channels_last(view: View) -> bool:
    """Whether the kernels can read it in place."""
    return view.has_layout("row") and all(s >= 0 or e <= 1 for s, e in zip(view.strides, view.shape, strict=True))


def schedule_conv(problem: ConvProblem, config: Config, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    if 0 in problem.shape:
        zero_empty_sums(schedule, problem.fusion, gpu)
        return schedule
    problem = replace(problem, a=_channels_last(schedule, problem.a, gpu), b=_channels_last(schedule, problem.b, gpu))
    if product := _as_product(problem):
        add_product(schedule, product, config, gpu)
        return schedule

    batches = batch_slices(problem)
    pieces = [piece for images in batches for piece in phases(images)]
    is_split = config.slices > 1
    if problem.kind == "wgrad" and not is_split and config.splits == 1 and config.scheduler == "auto":
        config, is_split = _with_slices(batches[0], config, gpu)
    # Several launches can share an epilogue only if each finishes a part of the result, and none is reduced.
    is_shared = len(pieces) > 1 and (
        problem.kind == "wgrad" or any(output.reduction for output in problem.fusion.outputs)
    )
    if is_split or is_shared or not fits_one_kernel(problem):
        _add_in_two_steps(schedule, problem, config, gpu)
    else:
        for piece in pieces:
            _add_piece(schedule, piece, config, gpu)
    return schedule


def _channels_last(schedule: Schedule, view: View, gpu: Gpu) -> View:
    if is_channels_last(view):
        return view
    target = schedule.reserve(SCRATCH, view.dtype, view.shape)
    source = merged(view, (1, 2)) or view
    add_copy(schedule, source, target if source is view else merged(target, (1, 2)) or target, gpu)
    return target


def _as_product(problem: ConvProblem) -> GemmProblem | None:
    """A 1x1 filter of stride 1 gathers nothing."""
    if not problem.is_pointwise or problem.groups > 1:
        return None
    is_wgrad, fusion = problem.kind == "wgrad", problem.fusion
    a, b = merged(problem.a, PIXELS), merged(problem.b, PIXELS if is_wgrad else TAPS_AND_CHANNELS)
    flat = _flattened(problem, fusion)
    if a is None or b is None or flat is None:
        return None
    a, b = a.transposed() if is_wgrad else a, b if problem.kind == "fprop" else b.transposed()
    return GemmProblem(a.arranged([None, 0, 1]), b.arranged([None, 0, 1]), problem.accumulator, flat)


def _flattened(problem: ConvProblem, fusion: Fusion) -> Fusion | None:
    """The epilogue on one matrix, unless its strides, its reductions or its pairs need the four axes."""
    if not all(problem.as_matrices(view, 1) for view in fusion.views):
        return None
    if problem.kind == "wgrad" and (fusion.pairing or any(output.reduction for output in fusion.outputs)):
        return None
    if any(output.reduced[0] != output.reduced[1] for output in fusion.outputs):
        return None
    return fusion.with_views(lambda view: problem.as_matrices(view, 1) or view)


def _with_slices(problem: ConvProblem, config: Config, gpu: Gpu) -> tuple[Config, bool]:
    """wgrad's result is small and its sums are long, so slices of them are what fills the GPU.

    Whether it takes two steps depends on the filter alone, so that one kernel serves every batch.
    """
    storing = storing_accumulator(Schedule().reserve(SCRATCH, problem.accumulator, problem.shape))
    launch = implicit(replace(problem, fusion=storing), 1)
    found = conv_candidate(launch, config, gpu)
    if not isinstance(found, Candidate):
        raise refusal(found, config)
    room = example(resident_blocks(found.kernel, gpu) // blocks_of(found.kernel.tile, found.problem))
    slices = parts_within(room, ceil_div(problem.product[2], _MIN_PIXELS))
    return replace(config, slices=slices), room > 1


def _add_in_two_steps(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu) -> None:
    """The convolution leaves its sums in the workspace, and the split-K reduction applies the epilogue."""
    shape, dtype = problem.shape, problem.accumulator
    slices = parts_within(config.slices, MAX_GRID_BATCHES, ceil_div(problem.product[2], 16))
    config = replace(config, slices=slices)
    # To the convolution, each slice is one more set of groups along its output channels.
    if problem.kind == "wgrad":
        batches = batch_slices(problem)
        partials = schedule.reserve(SCRATCH, dtype, (len(batches) * slices, *shape))
        targets = [merged(partials.narrowed(0, i * slices, slices), (0, 1)) for i in range(len(batches))]
        pieces = [replace(b, fusion=storing_accumulator(t)) for b, t in zip(batches, targets, strict=True) if t]
    else:
        wide = schedule.reserve(SCRATCH, dtype, (*shape[:3], slices * shape[3]))
        partials = replace(wide, shape=(slices, *shape), strides=(shape[3], *wide.strides))
        batches = batch_slices(replace(problem, fusion=storing_accumulator(wide)))
        pieces = [piece for images in batches for piece in phases(images)]
    for piece in pieces:
        _add_piece(schedule, piece, config, gpu)

    if flat := _flattened(problem, problem.fusion):
        matrix = problem.as_matrices(partials.arranged([1, 2, 3, 4]), 1)
        assert matrix is not None
        stacked = replace(
            matrix, shape=(partials.shape[0], *matrix.shape), strides=(partials.strides[0], *matrix.strides)
        )
        add_reduce(schedule, stacked, flat, gpu)
    else:  # A launch for each index of the shorter batch axis.
        order = [*by_extent(shape[:2]), 2, 3]
        fusion = problem.fusion.with_views(lambda view: view.arranged(order))
        add_reduce(schedule, partials.arranged([0, *(1 + dim for dim in order)]), fusion, gpu)


def _add_piece(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu) -> None:
    launch = implicit(problem, config.slices)
    found = conv_candidate(launch, config, gpu)
    if not isinstance(found, Candidate):
        raise refusal(found, config)
    schedule.time += found.time
    kernel, fusion = found.kernel, found.problem.fusion
    shared = reduction_workspace(schedule, fusion, kernel.visitor, (kernel.tile.m, kernel.output_n))
    barriers = blocks_of(kernel.tile, found.problem) if found.workspace else 0
    shared = kernel_workspace(schedule, shared, found.workspace, barriers)
    schedule.launches.append(
        Launch(kernel, conv_arguments(launch, fusion, shared, **found.settings), found.alternatives)
    )
