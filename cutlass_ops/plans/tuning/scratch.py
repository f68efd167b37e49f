"""Device memory that stands in for a call's tensors while it is tuned."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.frameworks.library import Described
from cutlass_ops.frameworks.pointers import Pointers
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.calls import Call
from cutlass_ops.plans.overlap import OverlapCheck
from cutlass_ops.plans.request import CallSpec
from cutlass_ops.plans.samples import Held
from cutlass_ops.runtime import memory
from cutlass_ops.runtime.driver import Device
from cutlass_ops.runtime.loading import load_schedule

_ROTATED_BYTES, _MAX_COPIES = 160 * 2**20, 32
"""Timed calls go through so much memory that none finds its operands in L2."""


class Scratch(Pointers):
    """Copies of every tensor, and one workspace. As a library it hands these out, so no call allocates."""

    def __init__(self, spec: CallSpec, bound: Bound, workspace_bytes: int, device: Device, stream: int) -> None:
        self._spec, self._bound, self._device, self._stream = spec, bound, device, stream
        self.views = spec.operands.views | {view.buffer: view for view in bound.outputs}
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

    def fill(self, held: Mapping[str, Held], copy: int = 0) -> None:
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

    def prepare(self, schedule: Schedule) -> Call:
        views = self._spec.operands.views
        tensors = {
            n: Described(self, v.dtype, v.shape, v.strides, self._device.index, 0, None) for n, v in views.items()
        }
        operands, unchecked = replace(self._spec.operands, tensors=tensors), OverlapCheck({}, [], set(), {})
        return Call(operands, self._bound, unchecked, schedule, load_schedule(schedule, self._device), self._device)

    def launch(self, call: Call, copy: int = 0) -> None:
        self._current, operands = self.copies[copy % len(self.copies)], self._spec.operands
        values = [self._current.get(label, operands.values[label]) for label in operands.objects]
        call.launch(dict(operands.objects), values, self._stream)

    def release(self) -> None:
        """A remembered launch may keep this object alive."""
        self._buffers.clear()
