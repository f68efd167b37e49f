"""Grouped launches for one product whose M or K is cut by running totals that only the device knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cutlass_ops.arguments.dtypes import F16, FP8, I8, I32, U8
from cutlass_ops.arguments.grouped import remainder_of
from cutlass_ops.arguments.ports import COLUMN, ROW, STARTS
from cutlass_ops.arguments.sources import LaunchArguments, Stride
from cutlass_ops.arguments.symbolic import ceil_div, common_divisor, example, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.emitter.gemm import GemmKernel
from cutlass_ops.emitter.grouped import HopperGrouped, Offsets
from cutlass_ops.planning.candidate import Candidate, refusal
from cutlass_ops.planning.choice_grouped import Sizes, grouped_candidate
from cutlass_ops.planning.gating import in_two
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.repacking import (
    add_zeroing,
    k_major_copy,
    layouts_of,
    with_readable_operands,
    with_zero_operands,
    zero_empty_sums,
)
from cutlass_ops.planning.routing import gemm_arguments, reduction_workspace
from cutlass_ops.planning.schedule import SCRATCH, Launch, Schedule
from cutlass_ops.planning.tables import Tables

_BYTES_FOR_A_BLOCK = 2**16
"""Of the outputs, for each block that may have to zero their last rows."""
_USUAL_OUTPUTS = 4
"""One kernel that fills tables serves any number up to this."""
_ABSENT = View(SCRATCH, U8, (0,), (1,))
"""Being empty, it is a null pointer."""


@dataclass(frozen=True)
class Cut:
    """The problem's one batch axis is the group, and its M or K is that of all groups together."""

    axis: Literal["m", "k"]
    ends: View
    allocated: Sequence[tuple[View, int]] = ()
    """The packed outputs that must be zero past the last group, each with the axis that is M."""

    def dim(self, operand: str) -> int | None:
        """The axis of an operand's view along which it is cut."""
        if self.axis == "k":
            return -1 if operand in ("A", "B") else None
        return None if operand == "B" else -2

    def stride(self, operand: str, view: View) -> int:
        """In bytes."""
        dim = self.dim(operand)
        return 0 if dim is None or view.shape[dim] < 2 else view.strides[dim] * view.dtype.bytes


def schedule_cut(problem: GemmProblem, cut: Cut, config: Config, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    if 0 not in (*problem.batch, problem.m, problem.n):
        _add_product(schedule, problem, cut, config, gpu)
    elif cut.axis == "k":
        zero_empty_sums(schedule, problem.fusion, gpu)
    else:  # No group has a row, or every row sum is over nothing.
        for view, _ in cut.allocated:
            add_zeroing(schedule, view, gpu)
        if problem.batch[0]:
            zero_empty_sums(schedule, problem.fusion.with_views(lambda view: view.narrowed(0, 0, 1)), gpu)
    return schedule


def _readable(schedule: Schedule, problem: GemmProblem, cut: Cut, gpu: Gpu) -> GemmProblem:
    """A group can start anywhere, so an operand that is contiguous along the cut would have no alignment."""
    if problem.k == 0:
        problem = with_zero_operands(schedule, problem)
    if cut.axis == "m":
        if "row" not in layouts_of(problem.a):
            problem = replace(problem, a=k_major_copy(schedule, problem.a, gpu))
        return with_readable_operands(schedule, problem, gpu)
    # Tensor cores take 8-bit operands only K-major, and only int8 on its own has a kernel that reads single bytes.
    if problem.a.dtype is problem.b.dtype is I8:
        return with_readable_operands(schedule, problem, gpu)
    dtype = F16 if problem.a.dtype in FP8 else max(problem.a.dtype, problem.b.dtype, key=lambda dtype: dtype.bytes)

    def across(view: View) -> View:
        if view.dtype is dtype and "column" in layouts_of(view):
            return view
        return k_major_copy(schedule, view.transposed(), gpu, dtype).transposed()

    return replace(problem, a=across(problem.a), b=across(problem.b))


def _as_cut(problem: GemmProblem, cut: Cut) -> GemmProblem:
    """With the alignment that every group keeps."""

    def lessened(operand: str, view: View) -> View:
        return replace(view, base_alignment=common_divisor(view.base_alignment, cut.stride(operand, view)))

    fusion = problem.fusion.with_views(lambda view: lessened("", view))
    return replace(problem, a=lessened("A", problem.a), b=lessened("B", problem.b), fusion=fusion)


def _mean_sizes(problem: GemmProblem, cut: Cut) -> list[Sizes]:
    groups, m, n, k = map(example, (*problem.batch, problem.m, problem.n, problem.k))
    return [(m / groups, n, k) if cut.axis == "m" else (m, n, ceil_div(k, groups))] * groups


def _add_product(schedule: Schedule, problem: GemmProblem, cut: Cut, config: Config, gpu: Gpu) -> None:
    problem = _as_cut(_readable(schedule, problem, cut, gpu), cut)
    (groups,), m, n = problem.batch, problem.m, problem.n
    found = grouped_candidate(problem, _mean_sizes(problem, cut), cut.axis, config, gpu)
    if isinstance(found, Candidate):
        _add_launches(schedule, found, cut, gpu)
    elif problem.fusion.pairing is not None:
        seconds = schedule.reserve_matrices(problem.accumulator, (1 if cut.axis == "m" else groups, m, n // 2))
        first, second = in_two(problem, seconds.broadcast((groups, m, n // 2)))
        _add_product(schedule, first, replace(cut, allocated=()), config, gpu)
        _add_product(schedule, second, cut, config, gpu)
    else:
        raise refusal(found, config)


def _with_remainders(arguments: LaunchArguments, cut: Cut, count: int) -> LaunchArguments:
    settings, views = dict(arguments.settings), dict(arguments.views)
    for index, (view, axis) in enumerate([*cut.allocated, *[(_ABSENT, 0)] * (count - len(cut.allocated))]):
        name, pitch = remainder_of(index), view.strides[axis]
        views[name], settings[f"{name}.bytes"] = view, pitch * view.dtype.bytes
        settings[f"{name}.lines"] = view.size // (view.shape[axis] * pitch) if view.size else 0
    return replace(arguments, settings=settings, views=views)


def _add_launches(schedule: Schedule, candidate: Candidate, cut: Cut, gpu: Gpu) -> None:
    schedule.time += candidate.time
    kernel, problem = candidate.kernel, candidate.problem
    (groups,), tile = problem.batch, (kernel.output_m, kernel.output_n)
    shared = reduction_workspace(schedule, problem.fusion, kernel.visitor, tile, is_stacked=cut.axis == "m")
    length = problem.m if cut.axis == "m" else problem.k
    whole = gemm_arguments(problem, shared, first_batch=0, groups=groups, length=length, **candidate.settings)
    whole = replace(whole, views={**whole.views, "ends": cut.ends})
    if isinstance(kernel, HopperGrouped):
        whole = _with_remainders(whole, cut, kernel.remainders)
    else:
        tables = {**Tables(schedule, kernel, groups).views, STARTS: schedule.reserve(SCRATCH, I32, (groups,))}
        whole = replace(whole, views={**whole.views, **tables})
        schedule.launches.append(_filling_tables(kernel, whole, cut, gpu))
    schedule.launches.append(Launch(kernel, whole, candidate.alternatives))


def _filling_tables(kernel: GemmKernel, whole: LaunchArguments, cut: Cut, gpu: Gpu) -> Launch:
    """For a 2.x kernel. `whole` has its operands as they would be if one group had everything."""
    size = sum(view.size * view.dtype.bytes for view, _ in cut.allocated)
    settings = {"axis": "mnk".index(cut.axis), BLOCKS: smallest(1 + size // _BYTES_FOR_A_BLOCK, gpu.sm_count)}
    for operand, matrix in (("A", kernel.a), ("B", kernel.b)):
        view = whole.views[operand]
        settings[f"{operand}.per_group"] = view.strides[0] * view.dtype.bytes
        settings[f"{operand}.per_index"] = cut.stride(operand, view)
        settings[f"{operand}.pitch"] = Stride(operand, ROW if matrix.layout == "row" else COLUMN).read(whole)
    filler = Offsets(gpu.arch, max(len(cut.allocated), _USUAL_OUTPUTS))
    return Launch(
        filler, _with_remainders(replace(whole, settings={**whole.settings, **settings}), cut, filler.remainders)
    )
