"""Refuses outputs that share memory with each other or with an input, other than exactly in place."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.views import View
from cutlass_ops.planning.fusion import Fusion

_MOST_WORK = 100_000
"""For NumPy's exact solver. Past it, two views count as overlapping."""


def refuse_self_overlap(view: View) -> None:
    reach = 1
    for stride, extent in sorted((abs(s), e) for s, e in zip(view.strides, view.shape, strict=True) if e > 1):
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


def _footprint(view: View) -> tuple[Any, ...]:
    strides = tuple(stride if extent > 1 else 0 for stride, extent in zip(view.strides, view.shape, strict=True))
    return view.dtype.bytes, view.offset, strides


def _is_in_place(fusion: Fusion, output: str, other: str) -> bool:
    """Whether, at equal addresses, every element of `other` is read just where it is written."""
    written = {_footprint(sink.view) for sink in fusion.sinks if sink.view.buffer == output and sink.reduction is None}
    read = {_footprint(s.origin) for s in fusion.sources if isinstance(s.origin, View) and s.origin.buffer == other}
    return bool(read) and read <= written


class OverlapCheck:
    """Made once for a signature. Most calls then cost one comparison for each pair of buffers."""

    def __init__(
        self, views: Mapping[str, View], outputs: Sequence[str], fusion: Fusion, slots: Mapping[str, int]
    ) -> None:
        self._pairs: list[tuple[int, int, int, int, bool, View, View]] = []
        self._cleared: dict[tuple[int, int], int] = {}
        present = {name: view for name, view in views.items() if view.size}
        for index, name in enumerate(outputs):
            for other, view in present.items():
                if name in present and other not in outputs[: index + 1]:
                    (low, high), (other_low, other_high) = present[name].byte_range(), view.byte_range()
                    in_place = _is_in_place(fusion, name, other)
                    self._pairs.append(
                        (slots[name], slots[other], low - other_high, high - other_low, in_place, present[name], view)
                    )

    def check(self, addresses: Sequence[int]) -> None:
        for slot, other_slot, below, above, in_place, view, other in self._pairs:
            distance = addresses[other_slot] - addresses[slot]
            if (
                below < distance < above
                and not (in_place and distance == 0)
                and self._cleared.get((slot, other_slot)) != distance
            ):
                _refuse_shared(view, addresses[slot], other, addresses[other_slot])
                self._cleared[slot, other_slot] = distance


def _refuse_shared(view: View, address: int, other: View, other_address: int) -> None:
    """Their ranges meet, but column blocks of one buffer, for example, still share no element."""
    try:
        if not np.shares_memory(_phantom(view, address), _phantom(other, other_address), max_work=_MOST_WORK):  # type: ignore[arg-type]
            return
    except np.exceptions.TooHardError:
        pass
    raise OperandError(
        f"{view.buffer} (at {address:#x}) shares memory with {other.buffer} (at {other_address:#x}). An output"
        " may only be exactly C or another full-size operand of the epilogue. Pass a separate buffer, or leave it out."
    )
