"""From a GEMM problem to its launches."""

from __future__ import annotations

from dataclasses import replace

from cutlass_ops.arguments.dtypes import TF32
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.graph import PARTS
from cutlass_ops.planning import choice_2x, choice_3x
from cutlass_ops.planning.batching import collapse, slices
from cutlass_ops.planning.candidate import Candidate, first_candidate, refusal
from cutlass_ops.planning.fusion import storing_accumulator
from cutlass_ops.planning.gating import in_two, member, unpaired
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices, GemmProblem
from cutlass_ops.planning.reduce import add_reduce
from cutlass_ops.planning.repacking import (
    k_major_copy,
    layout_of,
    with_readable_operands,
    with_zero_operands,
    zero_empty_sums,
)
from cutlass_ops.planning.routing import bind, kernel_workspace, reduction_workspace
from cutlass_ops.planning.schedule import Launch, Schedule

MOST_EXTENT = 2**31 - 2**14
"""Kernels count in int32, and round an extent up to whole tiles, clusters and swizzles."""

_FAMILIES = {3: choice_3x.candidate, 2: choice_2x.candidate}
"""The fastest first."""


def schedule_gemm(problem: GemmProblem, choices: Choices, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    if 0 in (*problem.batch, problem.m, problem.n):
        zero_empty_sums(schedule, problem.fusion, gpu)
        return schedule
    if problem.k == 0:
        problem = with_zero_operands(schedule, problem)
    problem = with_readable_operands(schedule, collapse(problem, MOST_EXTENT), gpu)
    if choices.api == 3 and problem.a.dtype is TF32 and layout_of(problem.a) == layout_of(problem.b) == "column":
        problem = replace(problem, b=k_major_copy(schedule, problem.b, gpu))
    if choices.slices > 1:
        _add_slices(schedule, problem, choices, gpu)
    else:
        _add_gemm(schedule, problem, choices, gpu)
    return schedule


def _add_gemm(schedule: Schedule, problem: GemmProblem, choices: Choices, gpu: Gpu) -> None:
    found = first_candidate(_FAMILIES, problem, choices, gpu)
    if isinstance(found, Candidate):
        _add_launches(schedule, found)
    elif problem.fusion.pairing is not None:
        _add_gated_in_two(schedule, problem, choices, gpu)
    else:
        raise refusal(found, choices)


def _add_launches(schedule: Schedule, candidate: Candidate) -> None:
    kernel, problem = candidate.kernel, candidate.problem
    shared = reduction_workspace(schedule, problem.fusion, kernel.visitor, (kernel.tile.m, kernel.output_n))
    shared = kernel_workspace(schedule, shared, candidate.workspace)
    for first, cut in slices(problem.batch, candidate.most_batches):
        bindings = bind(problem.with_views(cut), shared, first_batch=first, **candidate.settings)
        schedule.launches.append(Launch(kernel, bindings, candidate.alternatives))


def _add_gated_in_two(schedule: Schedule, problem: GemmProblem, choices: Choices, gpu: Gpu) -> None:
    assert problem.fusion.pairing is not None
    if layout_of(member(problem, 0)) == layout_of(problem.b):
        seconds = schedule.reserve_matrices(problem.accumulator, (*problem.batch, problem.m, problem.n // 2))
        first, second = in_two(problem, seconds)
    else:  # Every other column of B is no matrix that a kernel can read, so the first makes the whole product.
        wide = schedule.reserve_matrices(problem.accumulator, (*problem.batch, problem.m, problem.n))
        first = replace(problem, fusion=storing_accumulator(wide))
        left, right = (wide.part(-1, part) for part in PARTS[problem.fusion.pairing])
        second = with_zero_operands(schedule, unpaired(problem, left, right))
    _add_gemm(schedule, first, choices, gpu)
    _add_gemm(schedule, second, choices, gpu)


def _add_slices(schedule: Schedule, problem: GemmProblem, choices: Choices, gpu: Gpu) -> None:
    """Parallel split-K. Equal slices of K are a batch of products, and a short rest is one more launch."""
    # 16 elements keep any operand's alignment, and 128 also its cache lines.
    granule = 128 if problem.k >= 1024 * choices.slices else 16
    count = max(min(choices.slices, problem.k // granule), 1)
    length = problem.k // (count * granule) * granule or problem.k
    rest = problem.k - count * length
    partials = schedule.reserve_matrices(
        problem.accumulator, (count + bool(rest), *problem.batch, problem.m, problem.n)
    )

    for first, parts, extent in [(0, count, length), (count, 1, rest)][: 1 + bool(rest)]:

        def sliced(view: View, first: int = first, parts: int = parts, extent: int = extent) -> View:
            view = view.narrowed(-1, first * length, extent)
            return replace(view, shape=(parts, *view.shape), strides=(length * view.strides[-1], *view.strides))

        fusion = storing_accumulator(partials.narrowed(0, first, parts))
        product = replace(problem, a=sliced(problem.a), b=sliced(problem.b), fusion=fusion)
        _add_gemm(schedule, collapse(product, MOST_EXTENT), choices.for_slices(), gpu)
    add_reduce(schedule, partials, problem.fusion, gpu)
