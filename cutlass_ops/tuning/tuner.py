"""Builds a short list of candidates, checks them on scratch memory, and times them in turn."""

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
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.compiler.build import jobs_for
from cutlass_ops.compiler.pool import build_until
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.families.problem import Config
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.frameworks.library import Described
from cutlass_ops.frameworks.pointers import Pointers
from cutlass_ops.lowering.binding import Binding, CallSpec, Launcher
from cutlass_ops.lowering.samples import HostTensor, sampled, tolerance, write_reference
from cutlass_ops.runtime import driver, memory
from cutlass_ops.runtime.driver import Device
from cutlass_ops.runtime.loading import for_device
from cutlass_ops.runtime.timing import Stopwatch
from cutlass_ops.tuning.shortlist import is_elastic, shortlist, variations

_ROTATED_BYTES, _MAX_COPIES = 160 * 2**20, 32
"""Timed calls go through so much memory that none finds its operands in L2."""

_COMPILING_SHARE = 0.8
"""Of the budget."""
_MAX_FOR_REFERENCE = 2**20
"""Elements in a tensor. Past it NumPy takes too long, and the untuned kernels' result counts as right."""
_CALLS, _MIN_ROUNDS, _MAX_ROUNDS = 8, 3, 15
_VARIED = 2
"""So many of the best kernels are also tried with other run-time settings."""


class Scratch(Pointers):
    """Copies of every tensor, and one workspace. As a library it hands these out, so no call allocates."""

    def __init__(self, spec: CallSpec, binding: Binding, workspace_bytes: int, device: Device, stream: int) -> None:
        self._spec, self._binding, self._device, self._stream = spec, binding, device, stream
        self.views = spec.operands.views | {view.buffer: view for view in binding.outputs}
        size = sum(high - low for low, high in map(View.byte_range, self.views.values()))
        self._buffers = [memory.OwnedBuffer(workspace_bytes, device)]
        count = min(_ROTATED_BYTES // max(size, 1) + 1, _MAX_COPIES)
        self.copies = [{label: self._place(view) for label, view in self.views.items()} for _ in range(count)]
        """Each tensor's address."""
        self._current = self.copies[0]

    def _place(self, view: View) -> int:
        """No better aligned than the caller's."""
        low, high = view.byte_range()
        start = -(low // MAX_ALIGNMENT) * MAX_ALIGNMENT + view.base_alignment % MAX_ALIGNMENT
        self._buffers.append(memory.OwnedBuffer(start + high, self._device))
        return self._buffers[-1].address + start

    def empty(self, view: View, device: int, stream: int) -> tuple[Any, int]:
        return None, self._current[view.buffer]

    def workspace(self, size: int, device: int, stream: int) -> tuple[Any, int]:
        return None, self._buffers[0].address

    def fill(self, held: Mapping[str, HostTensor], copy: int = 0) -> None:
        for label, (values, _) in held.items():
            memory.upload(
                self.copies[copy][label] + self.views[label].byte_range()[0], values, self._device, self._stream
            )

    def read_back(self, label: str) -> Any:
        view = self.views[label]
        low, high = view.byte_range()
        values = np.empty((high - low) // view.dtype.bytes, view.dtype.numpy)
        memory.download(values, self.copies[0][label] + low, self._device, self._stream)
        return values

    def prepare(self, schedule: Schedule) -> Launcher:
        views = self._spec.operands.views
        tensors = {
            n: Described(self, v.dtype, v.shape, v.strides, self._device.index, 0, None) for n, v in views.items()
        }
        operands = replace(self._spec.operands, tensors=tensors)
        return self._spec.plan._launcher(operands, self._binding, schedule, self._device)

    def launch(self, call: Launcher, copy: int = 0) -> None:
        self._current, operands = self.copies[copy % len(self.copies)], self._spec.operands
        values = [self._current.get(label, operands.values[label]) for label in operands.objects]
        call(dict(operands.objects), values, self._stream)

    def release(self) -> None:
        """A remembered launch may keep this object alive."""
        self._buffers.clear()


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


def _right_ones(calls: Mapping[Config, Launcher], spec: CallSpec, binding: Binding, scratch: Scratch) -> list[Config]:
    held, outputs = sampled(spec, scratch.views), [view.buffer for view in binding.outputs]
    before = {label: held[label]._replace(memory=held[label].memory.copy()) for label in outputs}
    scratch.fill(held)

    def results(call: Launcher) -> list[Any]:
        scratch.fill(before)
        scratch.launch(call)
        return [scratch.read_back(label) for label in outputs]

    if max(view.size for view in scratch.views.values()) <= _MAX_FOR_REFERENCE:
        write_reference(spec, held)
        expected = [held[label].memory for label in outputs]
    else:
        expected = results(calls[binding.config])
    allowed = [tolerance(view.dtype, binding.epilogues) for view in binding.outputs]
    return [config for config, call in calls.items() if all(map(_agrees, results(call), expected, allowed))]


def _timing(microseconds: float, config: Config, schedule: Schedule, is_default: bool) -> Timing:
    tiles = (getattr(launch.kernel, "tile", None) for launch in schedule.launches)
    names = tuple(launch.kernel.name for launch in schedule.launches)
    widths = (launch.arguments.settings["width"] for launch in schedule.launches if is_elastic(launch.kernel))
    return Timing(microseconds, next(filter(None, tiles), None), names, config.order, next(widths, None), is_default)


def _built(schedules: Mapping[Config, Schedule], device: driver.Device, deadline: float, bar: Any) -> list[Config]:
    """The first is built in any case."""
    groups = [
        [job for pair in jobs_for(for_device(s.kernels, device)) for job in pair if job] for s in schedules.values()
    ]
    is_built = build_until(groups, deadline, bar.update)
    return [config for config, built in zip(schedules, is_built, strict=True) if built]


def _timed(
    calls: Mapping[Config, Launcher], scratch: Scratch, stopwatch: Stopwatch, has_time: Callable[[], bool]
) -> dict[Config, float]:
    count = len(scratch.copies) * math.ceil(_CALLS / len(scratch.copies))

    def launches(call: Launcher) -> None:
        for copy in range(count):
            scratch.launch(call, copy)

    def goes_on(rounds: int) -> bool:
        return rounds < _MIN_ROUNDS or (rounds < _MAX_ROUNDS and has_time())

    times = stopwatch.in_turn([functools.partial(launches, call) for call in calls.values()], goes_on)
    return dict(sorted(zip(calls, (each / count for each in times), strict=True), key=lambda pair: pair[1]))


def _measure(spec: CallSpec, binding: Binding, budget_s: float, bar: Any) -> dict[Config, float]:
    start, gpu, device = time.monotonic(), spec.gpu, driver.device(spec.gpu.index)
    schedules = shortlist(functools.partial(binding.schedule, gpu), binding.config)
    bar.reset(len(schedules) + 1)
    built = _built(schedules, device, start + _COMPILING_SHARE * budget_s, bar)
    with Stopwatch(device) as stopwatch:
        size = max(sum(schedules[config].workspace.values()) for config in built)
        scratch = Scratch(spec, binding, size, device, stopwatch.stream)
        try:
            calls = {config: scratch.prepare(schedules[config]) for config in built}
            return _best_first(calls, spec, binding, scratch, stopwatch, start + budget_s)
        finally:
            scratch.release()


def _best_first(
    calls: dict[Config, Launcher],
    spec: CallSpec,
    binding: Binding,
    scratch: Scratch,
    stopwatch: Stopwatch,
    deadline: float,
) -> dict[Config, float]:
    def checked(candidates: Sequence[Config]) -> dict[Config, Launcher]:
        right = _right_ones({c: calls[c] for c in (binding.config, *candidates)}, spec, binding, scratch)
        for config in set(candidates) - set(right):
            name = binding.schedule(spec.gpu, config).launches[-1].kernel.name
            warnings.warn(
                f"{name} gave a wrong result and is dropped. Please report this.", RuntimeWarning, stacklevel=1
            )
        held = sampled(spec, scratch.views, is_exact=False)  # The data decides how much power a kernel draws.
        for copy in range(len(scratch.copies)):
            scratch.fill(held, copy)
        return {config: calls[config] for config in candidates if config in right}

    right = checked(list(calls))
    if not right:
        raise DeviceError("No candidate gave the right result, so nothing was tuned. Please report this call.")
    times = _timed(right, scratch, stopwatch, lambda: False)
    plan = functools.partial(binding.schedule, spec.gpu)
    others = {c: each for best in list(times)[:_VARIED] for c, each in variations(plan, best).items()}
    if others and time.monotonic() < deadline:
        calls |= {config: scratch.prepare(schedule) for config, schedule in others.items()}
        right |= checked(list(others))
    return _timed(right, scratch, stopwatch, lambda: time.monotonic() < deadline)


def tune(spec: CallSpec, budget_s: float) -> tuple[list[Timing], CallSpec]:
    """With the spec for the device that it was tuned on."""
    if isinstance(budget_s, bool) or not isinstance(budget_s, Real) or not budget_s > 0:
        raise OperandError(f"budget_s is {budget_s!r}, but must be a positive number of seconds.")
    if spec.operands.dynamic:
        raise OperandError(
            f"The call has the dynamic size {next(iter(spec.operands.dynamic))!r}, but a winner belongs to one"
            " problem. Lower and tune each size that matters."
        )
    device = driver.device(spec.gpu.index if spec.gpu.model else driver.current_device_index())
    spec = replace(spec, gpu=spec.plan._gpu_for(device))
    binding = spec.bind()
    if not binding.schedule(spec.gpu).launches:
        return [], spec
    with tqdm(desc="Tuning", unit="step", disable=None, leave=False) as bar:
        times = _measure(spec, binding, float(budget_s), bar)
        bar.update()
    winner = next(iter(times))
    spec.plan._keep_tuned(spec.operands, binding, spec.gpu, winner, times[winner])
    timings = [_timing(each, c, binding.schedule(spec.gpu, c), c == binding.config) for c, each in times.items()]
    return timings, spec
