"""Convolutions with so few channels that a tap would fill little of a line of the Hopper kernel, as a stem's do.

The rows of each window are folded into the channels of a copy of the image. A window is then one contiguous stretch,
and the filter has one tap. Every element that this adds is a zero in both operands, so none turns an infinity into NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.geometry import Window
from cutlass_ops.arguments.symbolic import is_dynamic, round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.families.choosing import chosen
from cutlass_ops.families.convolution import ConvProblem, Sweep, turned
from cutlass_ops.families.fold import FoldProblem
from cutlass_ops.families.fusion import storing_accumulator
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import SCRATCH, Schedule
from cutlass_ops.families.sm90.conv import LINE, MIN_CHANNEL_BYTES
from cutlass_ops.lowering.elementwise import add_after_product

Adding = Callable[[Schedule, ConvProblem, Config, Gpu], None]

_MAX_WIDTH = 128
"""Of a folded pixel, which one thread holds."""
_MAX_GROWTH = 64
"""The elements of the folded image for each pixel of the given one."""
_ONE_TAP = Window((1, 1), (0, 0), (1, 1), False)


def _width(problem: ConvProblem) -> int:
    """The least with which every window starts and ends aligned, and in dgrad every tap."""
    sizes, vector = problem.sizes, MAX_ALIGNMENT // problem.a.dtype.bytes
    common = 1 if problem.kind == "dgrad" else math.gcd(vector, problem.window.stride[1], int(sizes["S"]))
    return round_up(int(sizes["R"]) * int(sizes["C"]), vector // common)


def is_worth_folding(problem: ConvProblem) -> bool:
    if any(is_dynamic(problem.sizes[name]) for name in "RSC"):  # The kernel that folds is compiled for them.
        return False
    problem = problem.example()
    channels, window = problem.sizes["C"] * problem.a.dtype.bytes, problem.window
    if window.dilation[1] > 1 or channels >= MIN_CHANNEL_BYTES or problem.accumulator is not F32:
        return False
    is_enough = problem.kind == "dgrad" or problem.sizes["R"] * problem.sizes["S"] == 1
    is_needless = is_enough and channels % MAX_ALIGNMENT == 0
    return not is_needless and _width(problem) <= min(_MAX_WIDTH, _MAX_GROWTH * window.stride[0])


def _folded_filter(schedule: Schedule, problem: ConvProblem, width: int, gpu: Gpu) -> View:
    (filters, rows, columns, _), weight = problem.b.shape, problem.b
    folded = schedule.reserve(SCRATCH, weight.dtype, (filters, 1, columns, width))
    weight = turned(weight, (1, 2)) if problem.window.is_flipped else weight
    chosen(FoldProblem(weight, folded, Sweep(0, 1, rows, 1, 1, rows), 0), Config(), gpu).add_to(schedule)
    return folded


def add_folded(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu, add_conv: Adding) -> None:
    """`add_conv` adds what is left. The gradients leave their sums in the workspace, for an elementwise kernel."""
    (down, across), width, sizes = problem.forward_sweeps, _width(problem), problem.sizes
    shape = (sizes["N"], down.positions, (across.positions - 1) * across.stride + across.taps, width)
    if problem.kind == "dgrad":
        weight = _folded_filter(schedule, problem, round_up(width, LINE), gpu)  # Whole lines start aligned.
        window = replace(_ONE_TAP, stride=(1, across.stride))
        folded, sums = (schedule.reserve(SCRATCH, F32, each) for each in (shape, problem.shape))
        add_conv(
            schedule,
            replace(problem, b=weight, shape=shape, window=window, fusion=storing_accumulator(folded)),
            config,
            gpu,
        )
        chosen(FoldProblem(sums, folded, down, across.first, is_transposed=True), Config(), gpu).add_to(schedule)
        add_after_product(schedule, problem.fusion, sums, gpu)
        return

    image, channels = problem.b if problem.kind == "wgrad" else problem.a, across.taps * width
    folded, filters = schedule.reserve(SCRATCH, image.dtype, shape), (sizes["K"], 1, 1, channels)
    chosen(FoldProblem(image, folded, down, across.first), Config(), gpu).add_to(schedule)
    strides = (*folded.strides[:2], across.stride * width, 1)
    windows = replace(folded, shape=(*shape[:2], across.positions, channels), strides=strides)
    if problem.kind == "fprop":
        weight = replace(_folded_filter(schedule, problem, width, gpu), shape=filters)
        add_conv(schedule, replace(problem, a=windows, b=weight, window=_ONE_TAP), config, gpu)
        return
    sums = schedule.reserve(SCRATCH, F32, filters)
    add_conv(
        schedule,
        replace(problem, b=windows, shape=filters, window=_ONE_TAP, fusion=storing_accumulator(sums)),
        config,
        gpu,
    )
    sums = replace(sums, shape=problem.shape, strides=(channels, sizes["C"], width, 1))
    add_after_product(schedule, problem.fusion, turned(sums, (1, 2)) if problem.window.is_flipped else sums, gpu)
