"""Makes the operands of a quantised product readable. No copy that it adds dequantises anything."""

from __future__ import annotations

from dataclasses import replace

from cutlass_ops.arguments.dtypes import BF16, F32
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT
from cutlass_ops.arguments.symbolic import round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View, layout_of
from cutlass_ops.emitter.kernels import HOPPER
from cutlass_ops.families.problem import Config, Gathering, GemmProblem, Gpu, Scales
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.families.sm90.rules import tma_objection
from cutlass_ops.lowering.layouts import k_major_copy


def check_target(asked: Config, gpu: Gpu) -> None:
    if gpu.arch != HOPPER:
        raise UnsupportedError(
            f"Quantised operands need a Hopper GPU, and the target is {gpu.arch}. `dequantize` them."
        )
    if asked.api == 2 or asked.is_stock:
        raise UnsupportedError("Only our own Hopper kernel takes quantised operands. Leave out `api` and `stock`.")


def can_pair(problem: GemmProblem) -> bool:
    """Whether one kernel can read both of its weights."""
    first, *others = problem.scales[1] or [None]
    if first is None or not others:
        return True
    kinds = {(each.block, each.zero and each.zero.dtype) for each in (first, *others)}
    return len(kinds) == 1 and not any(each.order for each in (first, *others))


def _with_readable_scales(schedule: Schedule, scales: Scales, gathering: Gathering | None, gpu: Gpu) -> Scales:
    def readable(view: View) -> View:
        dtype = F32 if view.dtype.kind == "float" else view.dtype
        if gathering:
            rows = replace(view, shape=(*view.shape[:-2], *gathering.positions.shape, view.shape[-1]))
            return k_major_copy(schedule, rows, gpu, dtype, gathering=gathering)
        if view.dtype is dtype and -MAX_EXTENT <= view.shape[-2] * view.strides[-2] <= MAX_EXTENT:
            return view
        return k_major_copy(schedule, view.transposed(), gpu, dtype).transposed()

    return scales._replace(scale=readable(scales.scale), zero=scales.zero and readable(scales.zero), order=None)


def with_readable_codes(schedule: Schedule, problem: GemmProblem, gpu: Gpu) -> GemmProblem:
    """Both operands are then K-major, and in one order along K. Without a K, the product is no longer quantised."""
    if problem.k == 0:
        a, b, second = (view and replace(view, dtype=BF16) for view in (problem.a, problem.b, problem.second_b))
        assert a is not None and b is not None
        return GemmProblem(a, b, problem.accumulator, problem.fusion, second_b=second)

    def readable(view: View, side: int) -> tuple[View, Gathering | None]:
        gathering, k = problem.gatherings[side], round_up(view.shape[-1], MAX_ALIGNMENT // view.dtype.bytes)
        order = next((each.order for each in problem.scales[1 - side]), None)
        is_unreadable = layout_of(view) != "row" or tma_objection(view)
        if is_unreadable or (gathering and (order or problem.scales[side] or gathering.axis == -1)):
            view, gathering = k_major_copy(schedule, view, gpu, k=k, gathering=gathering), None
        if order:
            view = view.narrowed(-1, 0, order.shape[0])
            view = k_major_copy(schedule, view, gpu, k=k, gathering=Gathering(order, -1, order.shape[0]))
        return view, gathering

    (a, of_a), (b, of_b) = readable(problem.a, 0), readable(problem.b, 1)
    second = problem.second_b and readable(problem.second_b, 1)[0]
    left, right = (
        tuple(_with_readable_scales(schedule, each, gathering, gpu) for each in side)
        for side, gathering in zip(problem.scales, problem.gatherings, strict=True)
    )
    return replace(problem, a=a, b=b, second_b=second, scales=(left, right), gatherings=(of_a, of_b))
