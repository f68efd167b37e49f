"""From a GEMM problem to its launches."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from cutlass_ops.arguments.dtypes import TF32
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT
from cutlass_ops.arguments.symbolic import is_dynamic
from cutlass_ops.emitter.family import Kernel
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.planning import choice_2x, choice_3x, choice_stock
from cutlass_ops.planning.aligning import is_worth_aligning
from cutlass_ops.planning.batching import collapse, slices
from cutlass_ops.planning.candidate import Candidate, first_candidate, refusal
from cutlass_ops.planning.fusion import storing_accumulator
from cutlass_ops.planning.gating import branch, in_two, unpaired
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.reduce import add_reduce
from cutlass_ops.planning.repacking import (
    k_major_copy,
    layout_of,
    with_readable_operands,
    with_zero_operands,
    zero_empty_sums,
)
from cutlass_ops.planning.routing import gemm_arguments, kernel_workspace, reduction_workspace
from cutlass_ops.planning.schedule import Launch, Schedule
from cutlass_ops.planning.slicing import best_slicing, possible_slicings, sliced


def _first_candidate(problem: GemmProblem, config: Config, gpu: Gpu) -> Candidate | list[str]:
    hopper = choice_stock if config.is_stock else choice_3x
    return first_candidate({3: hopper.candidate, 2: choice_2x.candidate}, problem, config, gpu)


def schedule_gemm(problem: GemmProblem, config: Config, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    add_product(schedule, problem, config, gpu)
    return schedule


def add_product(schedule: Schedule, problem: GemmProblem, config: Config, gpu: Gpu) -> None:
    if 0 in (*problem.batch, problem.m, problem.n):
        zero_empty_sums(schedule, problem.fusion, gpu)
        return
    has_dynamic_size = any(is_dynamic(extent) for extent in (*problem.a.shape, *problem.b.shape))
    problem = collapse(problem, MAX_EXTENT)
    if problem.second_b:
        _add_with_two_weights(schedule, problem, config, gpu)
        return
    if problem.k == 0:  # Only now: merging their broadcast batch into rows would make those overlap.
        problem = with_zero_operands(schedule, problem)
    problem = with_readable_operands(schedule, problem, gpu)
    if config.api == 3 and problem.a.dtype is TF32 and layout_of(problem.a) == layout_of(problem.b) == "column":
        problem = replace(problem, b=k_major_copy(schedule, problem.b, gpu))
    if config.api != 2 and is_worth_aligning(problem, gpu):
        aligned = Schedule() if has_dynamic_size else schedule
        copied = replace(problem, a=k_major_copy(aligned, problem.a, gpu))
        _add_readable(aligned, copied, config, gpu, has_dynamic_size)
        if not has_dynamic_size:
            return
        schedule.spares += aligned.selectable()
    _add_readable(schedule, problem, config, gpu, has_dynamic_size)


def _add_with_two_weights(schedule: Schedule, problem: GemmProblem, config: Config, gpu: Gpu) -> None:
    """Only the Hopper kernel reads both at once, and only where they lie."""
    operands = [view for view in (problem.a, problem.b, problem.second_b) if view]
    needs_copy = any(view.dtype.bytes == 1 for view in operands) and any(layout_of(view) != "row" for view in operands)
    if not (problem.k == 0 or needs_copy or config.api == 2 or config.is_stock or config.slices > 1):
        found = choice_3x.candidate(problem, config, gpu)
        if isinstance(found, Candidate):
            _add_launches(schedule, found)
            return
    seconds = schedule.reserve_matrices(problem.accumulator, (*problem.batch, *problem.outputs))
    for product in in_two(problem, seconds):
        add_product(schedule, product, config, gpu)


def _add_readable(schedule: Schedule, problem: GemmProblem, config: Config, gpu: Gpu, has_dynamic_size: bool) -> None:
    if config.slices > 1:
        _add_slices(schedule, problem, config, gpu)
        return
    found = _first_candidate(problem, config, gpu)
    if isinstance(found, Candidate) and found.kernel.api == 3:
        if has_dynamic_size:
            schedule.spares += _kernels_for_slices(problem, config, gpu)
        elif slicing := best_slicing(problem, config, found, gpu):
            _add_slices(schedule, problem, slicing, gpu)
            return
    _add_found(schedule, found, problem, config, gpu)


def _add_gemm(schedule: Schedule, problem: GemmProblem, config: Config, gpu: Gpu) -> None:
    _add_found(schedule, _first_candidate(problem, config, gpu), problem, config, gpu)


def _add_found(
    schedule: Schedule, found: Candidate | list[str], problem: GemmProblem, config: Config, gpu: Gpu
) -> None:
    if isinstance(found, Candidate):
        _add_launches(schedule, found)
    elif problem.fusion.pairing is not None:
        _add_gated_in_two(schedule, problem, config, gpu)
    else:
        raise refusal(found, config)


def _add_launches(schedule: Schedule, candidate: Candidate) -> None:
    kernel, problem = candidate.kernel, candidate.problem
    shared = reduction_workspace(
        schedule, problem.fusion, kernel.visitor, (kernel.output_m, kernel.output_n), candidate.tiles_n
    )
    shared = kernel_workspace(schedule, shared, candidate.workspace, candidate.counters)
    schedule.time += candidate.time
    for first, cut in slices(problem.batch, candidate.max_batches):
        part = problem.with_views(cut)
        arguments = gemm_arguments(
            part, shared, first_batch=first, **{**candidate.settings, **candidate.launch_settings(part)}
        )
        schedule.launches.append(Launch(kernel, arguments, candidate.alternatives))


def _add_gated_in_two(schedule: Schedule, problem: GemmProblem, config: Config, gpu: Gpu) -> None:
    assert problem.fusion.pairing is not None
    if layout_of(branch(problem, 0)) == layout_of(problem.b):
        seconds = schedule.reserve_matrices(problem.accumulator, (*problem.batch, problem.m, problem.n // 2))
        first, second = in_two(problem, seconds)
    else:  # Every other column of B is no matrix that a kernel can read, so the first makes the whole product.
        wide = schedule.reserve_matrices(problem.accumulator, (*problem.batch, problem.m, problem.n))
        first = replace(problem, fusion=storing_accumulator(wide))
        left, right = (wide.part(-1, part) for part in PARTS[problem.fusion.pairing])
        second = with_zero_operands(schedule, unpaired(problem, left, right))
    _add_gemm(schedule, first, config, gpu)
    _add_gemm(schedule, second, config, gpu)


def _add_slices(schedule: Schedule, problem: GemmProblem, config: Config, gpu: Gpu) -> None:
    equal, rest, has_rest, partials = sliced(schedule, problem, config.slices)
    equal, config = collapse(equal, MAX_EXTENT), config.for_slices()
    found = _first_candidate(equal, config, gpu)
    _add_found(schedule, found, equal, config, gpu)
    if rest is not None:
        count = len(schedule.launches)
        if isinstance(found, Candidate):  # The rest would get a tile of its own, and so another compile.
            config = found.pinned or config
        _add_gemm(schedule, collapse(rest, MAX_EXTENT), config, gpu)
        schedule.launches[count:] = [replace(launch, is_needed=has_rest) for launch in schedule.launches[count:]]
    add_reduce(schedule, partials, problem.fusion, gpu)


def _kernels_for_slices(problem: GemmProblem, config: Config, gpu: Gpu) -> list[Kernel]:
    """What the same problem may launch at other sizes, where parallel split-K is faster."""
    other = Schedule()
    for option in possible_slicings(problem, config, gpu, has_dynamic_size=True):
        with contextlib.suppress(UnsupportedError):
            _add_slices(other, problem, option, gpu)
    return [launch.kernel for launch in other.launches]
