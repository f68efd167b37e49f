"""Builds a short list of candidates, checks them, and times them in turn."""

from __future__ import annotations

import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from tqdm import tqdm

from cutlass_ops.arguments.errors import DeviceError, OperandError
from cutlass_ops.compiler.build import jobs_for
from cutlass_ops.compiler.pool import build_until
from cutlass_ops.emitter.gemm_3x import Elastic3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning.problem import Choices
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.planning.shortlist import shortlist, variations
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.calls import Call
from cutlass_ops.plans.request import Request
from cutlass_ops.plans.samples import sampled, tolerance, write_reference
from cutlass_ops.plans.tuning import records
from cutlass_ops.plans.tuning.scratch import Scratch
from cutlass_ops.runtime import driver
from cutlass_ops.runtime.loading import kernels_for
from cutlass_ops.runtime.timing import Stopwatch

_COMPILING_SHARE = 0.8
"""Of the budget."""
_MOST_FOR_REFERENCE = 2**20
"""Elements in a tensor. Past it NumPy takes too long, and the untuned kernels' result counts as right."""
_CALLS, _FEWEST_ROUNDS, _MOST_ROUNDS = 8, 3, 15
_VARIED = 2
"""So many of the best kernels are also tried with other run-time settings."""


@dataclass(frozen=True)
class Timing:
    """One candidate of `Program.tune`."""

    microseconds: float
    tile: Tile | None
    kernels: tuple[str, ...]
    """The names of those that it launches."""
    order: tuple[int, int] | None
    """Its swizzle and raster order, if those are not the library's choice."""
    width: int | None
    """To which it narrows the tile's n, if the tile is elastic."""
    is_default: bool
    """Whether it is what runs without tuning."""


def _agrees(found: Any, expected: Any, allowed: float) -> bool:
    if found.tobytes() == expected.tobytes():
        return True
    is_float, (found, expected) = found.dtype.kind not in "iub", (each.astype(np.float64) for each in (found, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) / 8
    return np.allclose(found, expected, allowed * is_float, allowed * (scale if is_float else 1), equal_nan=True)


def _right_ones(calls: Mapping[Choices, Call], request: Request, bound: Bound, scratch: Scratch) -> list[Choices]:
    held, outputs = sampled(request, scratch.views), [view.buffer for view in bound.outputs]
    before = {label: held[label]._replace(memory=held[label].memory.copy()) for label in outputs}
    scratch.fill(held)

    def results(call: Call) -> list[Any]:
        scratch.fill(before)
        scratch.launch(call)
        return [scratch.read_back(label) for label in outputs]

    if max(view.size for view in scratch.views.values()) <= _MOST_FOR_REFERENCE:
        write_reference(request, held)
        expected = [held[label].memory for label in outputs]
    else:
        expected = results(calls[bound.choices])
    allowed = [tolerance(view.dtype, bound.epilogue) for view in bound.outputs]
    return [choices for choices, call in calls.items() if all(map(_agrees, results(call), expected, allowed))]


def _timing(microseconds: float, choices: Choices, schedule: Schedule, is_default: bool) -> Timing:
    tiles = (getattr(launch.kernel, "tile", None) for launch in schedule.launches)
    names = tuple(launch.kernel.name for launch in schedule.launches)
    widths = (launch.bindings.settings["width"] for launch in schedule.launches if isinstance(launch.kernel, Elastic3x))
    return Timing(microseconds, next(filter(None, tiles), None), names, choices.order, next(widths, None), is_default)


def _built(schedules: Mapping[Choices, Schedule], device: driver.Device, deadline: float, bar: Any) -> list[Choices]:
    """The first is built in any case."""
    groups = [[job for pair in jobs_for(kernels_for(s, device)) for job in pair if job] for s in schedules.values()]
    is_built = build_until(groups, deadline, bar.update)
    return [choices for choices, built in zip(schedules, is_built, strict=True) if built]


def _timed(
    calls: Mapping[Choices, Call], scratch: Scratch, stopwatch: Stopwatch, has_time: Callable[[], bool]
) -> dict[Choices, float]:
    count = len(scratch.copies) * math.ceil(_CALLS / len(scratch.copies))

    def launches(call: Call) -> None:
        for copy in range(count):
            scratch.launch(call, copy)

    def goes_on(rounds: int) -> bool:
        return rounds < _FEWEST_ROUNDS or (rounds < _MOST_ROUNDS and has_time())

    times = stopwatch.in_turn([functools.partial(launches, call) for call in calls.values()], goes_on)
    return dict(sorted(zip(calls, (each / count for each in times), strict=True), key=lambda pair: pair[1]))


def _measure(request: Request, bound: Bound, budget_s: float, bar: Any) -> dict[Choices, float]:
    start, gpu, device = time.monotonic(), request.gpu, driver.device(request.gpu.index)
    schedules = shortlist(functools.partial(bound.schedule, gpu), bound.choices)
    bar.reset(len(schedules) + 1)
    built = _built(schedules, device, start + _COMPILING_SHARE * budget_s, bar)
    with Stopwatch(device) as stopwatch:
        size = max(sum(schedules[choices].workspace.values()) for choices in built)
        scratch = Scratch(request, bound, size, device, stopwatch.stream)
        try:
            calls = {choices: scratch.prepare(schedules[choices]) for choices in built}
            return _best_first(calls, request, bound, scratch, stopwatch, start + budget_s)
        finally:
            scratch.release()


def _best_first(
    calls: dict[Choices, Call],
    request: Request,
    bound: Bound,
    scratch: Scratch,
    stopwatch: Stopwatch,
    deadline: float,
) -> dict[Choices, float]:
    def checked(candidates: Sequence[Choices]) -> dict[Choices, Call]:
        right = _right_ones({c: calls[c] for c in (bound.choices, *candidates)}, request, bound, scratch)
        for choices in set(candidates) - set(right):
            name = bound.schedule(request.gpu, choices).launches[-1].kernel.name
            warnings.warn(
                f"{name} gave a wrong result and is dropped. Please report this.", RuntimeWarning, stacklevel=1
            )
        held = sampled(request, scratch.views, is_exact=False)  # The data decides how much power a kernel draws.
        for copy in range(len(scratch.copies)):
            scratch.fill(held, copy)
        return {choices: calls[choices] for choices in candidates if choices in right}

    right = checked(list(calls))
    if not right:
        raise DeviceError("No candidate gave the right result, so nothing was tuned. Please report this call.")
    times = _timed(right, scratch, stopwatch, lambda: False)
    plan = functools.partial(bound.schedule, request.gpu)
    others = {c: each for best in list(times)[:_VARIED] for c, each in variations(plan, best).items()}
    if others and time.monotonic() < deadline:
        calls |= {choices: scratch.prepare(schedule) for choices, schedule in others.items()}
        right |= checked(list(others))
    return _timed(right, scratch, stopwatch, lambda: time.monotonic() < deadline)


def tune(request: Request, budget_s: float) -> tuple[list[Timing], Request]:
    """With the request for the device that it was tuned on."""
    if isinstance(budget_s, bool) or not isinstance(budget_s, Real) or not budget_s > 0:
        raise OperandError(f"budget_s is {budget_s!r}, but must be a positive number of seconds.")
    if request.operands.dynamic:
        raise OperandError(
            f"The call has the dynamic size {next(iter(request.operands.dynamic))!r}, but a winner belongs to one"
            " problem. Lower and tune each size that matters."
        )
    device = driver.device(request.gpu.index if request.gpu.model else driver.current_device_index())
    request = replace(request, gpu=request.plan._gpu_for(device))
    bound = request.bind()
    if not bound.schedule(request.gpu).launches:
        return [], request
    with tqdm(desc="Tuning", unit="step", disable=None, leave=False) as bar:
        times = _measure(request, bound, float(budget_s), bar)
        bar.update()
    winner = next(iter(times))
    records.keep(request.plan._problem(request.operands, bound, request.gpu), request.gpu, winner, times[winner])
    request.plan._forget_all_calls()
    timings = [_timing(each, c, bound.schedule(request.gpu, c), c == bound.choices) for c, each in times.items()]
    return timings, request
