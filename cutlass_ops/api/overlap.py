"""Refuses outputs that share memory with each other or with an input, other than exactly in place."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.symbolic import example
from cutlass_ops.arguments.views import View
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.lowering.binding import in_place_pairs

_MAX_WORK = 100_000
"""For NumPy's exact solver. Past it, two views count as overlapping."""
_MAX_PAIRS = 256


def refuse_self_overlap(view: View) -> None:
    reach = 1
    axes = [(abs(stride), extent) for stride, extent in zip(view.strides, view.shape, strict=True) if extent > 1]
    for stride, extent in sorted(axes, key=lambda axis: example(axis[0])):
        if stride < reach and view.size:
            raise OperandError(
                f"{view.buffer} has shape {view.shape} and strides {view.strides}, so several results would share one"
                " element. Pass a buffer without overlap, such as a contiguous one."
            )
        reach += stride * (extent - 1)


def _phantom(view: View, address: int) -> Any:
    """An array at a device's address. NumPy only does arithmetic on it."""
    strides = tuple(stride * view.dtype.bytes for stride in view.strides)
    interface = {
        "shape": view.shape,
        "strides": strides,
        "typestr": f"|V{view.dtype.bytes}",
        "data": (address, True),
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def refuse_reading_elsewhere(fusion: Fusion) -> None:
    """For a function that reads and writes one and the same parameter."""
    read = {source.origin.buffer for source in fusion.inputs if isinstance(source.origin, View)} | fusion.fetched
    for name in read.intersection(output.view.buffer for output in fusion.outputs):
        if (name, name) not in in_place_pairs([fusion]):
            raise OperandError(
                f"{name} is written, and also read at other positions, which other threads may have written by then."
                " Write another buffer."
            )


class OverlapCheck:
    """Made once for a signature. Most calls then cost one comparison for each pair of buffers."""

    def __init__(
        self,
        views: Mapping[str, View],
        outputs: Sequence[str],
        in_place: set[tuple[str, str]],
        slots: Mapping[str, int],
    ) -> None:
        self._views = {slots[name]: view for name, view in views.items() if view.size}
        self._ranges = {slot: view.byte_range() for slot, view in self._views.items()}
        self._written = [slots[name] for name in outputs if slots[name] in self._views]
        self._in_place = in_place
        self._cleared: dict[tuple[int, int], int] = {}
        is_few = len(self._written) * len(self._views) <= _MAX_PAIRS
        self._pairs = [
            (slot, other, self._ranges[slot][0] - high, self._ranges[slot][1] - low)
            for index, slot in enumerate(self._written if is_few else ())
            for other, (low, high) in self._ranges.items()
            if other not in self._written[: index + 1]
        ]
        self.check: Callable[[Sequence[int]], None] = self._check_pairs if is_few else self._check_sorted

    def _check_pairs(self, addresses: Sequence[int]) -> None:
        for slot, other, below, above in self._pairs:
            if below < addresses[other] - addresses[slot] < above:
                self._examine(slot, other, addresses)

    def _check_sorted(self, addresses: Sequence[int]) -> None:
        """For long lists of matrices: only neighbours in memory can meet."""
        spans = sorted((addresses[s] + low, addresses[s] + high, s) for s, (low, high) in self._ranges.items())
        written = set(self._written)
        reaching: list[tuple[int, int]] = []
        for low, high, slot in spans:
            reaching = [span for span in reaching if span[0] > low]
            for _, other in reaching:
                if slot in written:
                    self._examine(slot, other, addresses)
                elif other in written:
                    self._examine(other, slot, addresses)
            reaching.append((high, slot))

    def _examine(self, slot: int, other: int, addresses: Sequence[int]) -> None:
        """An output and a buffer whose ranges meet."""
        view, other_view, distance = self._views[slot], self._views[other], addresses[other] - addresses[slot]
        is_in_place = distance == 0 and (view.buffer, other_view.buffer) in self._in_place
        if not is_in_place and self._cleared.get((slot, other)) != distance:
            _refuse_shared(view, addresses[slot], other_view, addresses[other])
            self._cleared[slot, other] = distance


def _refuse_shared(view: View, address: int, other: View, other_address: int) -> None:
    """Their ranges meet, but column blocks of one buffer, for example, still share no element."""
    try:
        if not np.shares_memory(_phantom(view, address), _phantom(other, other_address), max_work=_MAX_WORK):  # type: ignore[arg-type]
            return
    except np.exceptions.TooHardError:
        pass
    raise OperandError(
        f"{view.buffer} (at {address:#x}) shares memory with {other.buffer} (at {other_address:#x}). An output"
        " may only be exactly C, or another operand whose elements are read just where they are written. Pass a"
        " separate buffer, or leave it out."
    )
