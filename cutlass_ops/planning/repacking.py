"""Copies into the workspace what no GEMM kernel can read where it lies."""

from __future__ import annotations

from dataclasses import replace

from cutlass_ops.arguments.dtypes import F16, FP8, I8, DType
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div, heuristic, round_up, smallest
from cutlass_ops.arguments.views import MAX_ALIGNMENT, Layout, View
from cutlass_ops.emitter.copy import COPY_TILE, Copy
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.planning.batching import slices
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.planning.schedule import SCRATCH, ZEROED, Launch, Schedule

_MAX_BLOCKS = 2**20
"""Of a copy. Past it each takes several tiles."""


def layouts_of(view: View) -> list[Layout]:
    """Those that a kernel can read the matrix in. Both fit where an extent is 1."""
    if any(stride < 0 and extent > 1 for stride, extent in zip(view.strides, view.shape, strict=True)):
        return []
    return [layout for layout in ("row", "column") if view.has_layout(layout)]


def layout_of(view: View) -> Layout | None:
    """The best of them, if there is any."""
    if len(layouts := layouts_of(view)) < 2:
        return layouts[0] if layouts else None
    with heuristic():
        return max(layouts, key=view.alignment)


def readable_layout(view: View) -> Layout:
    """For a matrix that is known to have one."""
    layout = layout_of(view)
    assert layout is not None, view
    return layout


def add_copy(schedule: Schedule, source: View, target: View, gpu: Gpu) -> None:
    """Where `target` is larger than `source` it gets zeros."""
    kernel = Copy(gpu.arch, source.dtype.storage, target.dtype.storage)
    for _, cut in slices(target.shape[:-2], target.shape[-3]):
        batches, rows, columns = cut(target).shape
        settings = {BLOCKS: smallest(batches * ceil_div(rows, COPY_TILE) * ceil_div(columns, COPY_TILE), _MAX_BLOCKS)}
        schedule.launches.append(
            Launch(kernel, LaunchArguments(settings, {"source": cut(source), "target": cut(target)}))
        )


def add_zeroing(schedule: Schedule, view: View, gpu: Gpu) -> None:
    if view.size:
        target = view.arranged([*[None] * (3 - view.rank), *range(view.rank)])
        add_copy(schedule, target.narrowed(-1, 0, 0), target, gpu)


def zero_empty_sums(schedule: Schedule, fusion: Fusion, gpu: Gpu) -> None:
    """All that an empty product has to write."""
    for output in fusion.outputs:
        reduced = (output.reduced[0],) * (output.view.rank - 2) + output.reduced[1:]
        shape = tuple(1 if gone else extent for gone, extent in zip(reduced, output.view.shape, strict=True))
        add_zeroing(schedule, replace(output.view, shape=shape), gpu)


def k_major_copy(schedule: Schedule, view: View, gpu: Gpu, dtype: DType | None = None, k: int | None = None) -> View:
    """A packed copy, of type `dtype` and padded to `k`. A broadcast batch is copied once."""
    batch = view.shape[:-2]
    distinct = tuple(1 if stride == 0 else extent for extent, stride in zip(batch, view.strides, strict=False))
    matrix = (view.shape[-2], k or view.shape[-1])
    target = schedule.reserve(SCRATCH, dtype or view.dtype, (*distinct, *matrix))
    add_copy(schedule, replace(view, shape=(*distinct, *view.shape[-2:])), target, gpu)
    return target.broadcast((*batch, *matrix))


def with_zero_operands(schedule: Schedule, problem: GemmProblem) -> GemmProblem:
    """CUTLASS cannot take K = 0, so that product is made from a few columns of zeros."""

    def zeros(view: View) -> View:
        matrix = (view.shape[-2], MAX_ALIGNMENT)
        return schedule.reserve(ZEROED, view.dtype, matrix).broadcast((*problem.batch, *matrix))

    return replace(problem, a=zeros(problem.a), b=zeros(problem.b))


def with_readable_operands(schedule: Schedule, problem: GemmProblem, gpu: Gpu) -> GemmProblem:
    """Leaves A and B as they are wherever a kernel exists for them."""
    operands = [problem.a, problem.b]
    if problem.a.dtype in FP8 and gpu.capability < 89:  # No fp8 tensor cores; f16 holds every fp8 value.
        a, b = (k_major_copy(schedule, view, gpu, F16) for view in operands)
        return replace(problem, a=a, b=b)

    # With an 8-bit operand the tensor cores take both only K-major. Only int8 on its own has a kernel that
    # reads single bytes; the others use cp.async, which moves at least four.
    has_bytes = any(view.dtype.bytes == 1 for view in operands)
    least = 4 if has_bytes and not all(view.dtype is I8 for view in operands) else 1
    k = problem.k if problem.k % least == 0 else round_up(problem.k, MAX_ALIGNMENT)
    for index, view in enumerate(operands):
        layout = layout_of(view)
        if layout is None or k != problem.k or (has_bytes and (layout != "row" or view.alignment(layout) < least)):
            operands[index] = k_major_copy(schedule, view, gpu, k=k)
    return replace(problem, a=operands[0], b=operands[1])
