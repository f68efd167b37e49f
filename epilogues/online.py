"""The maximum of some values and the sum of their powers, in one pass. Both travel in the bits of one int64."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutlass_ops.epilogues.operations import Operation


def paired(top: Any, total: Any = 1) -> Any:
    """With NumPy, as `unpaired` is."""
    upper, lower = (np.asarray(each, np.float32).view(np.int32).astype(np.int64) for each in (top, total))
    return upper << 32 | lower & 0xFFFFFFFF


def unpaired(pairs: Any) -> list[Any]:
    return [np.asarray(bits).astype(np.int32).view(np.float32).astype(np.float64) for bits in (pairs >> 32, pairs)]


def powers(pairs: Any, **options: Any) -> tuple[Any, Any]:
    """Of single values."""
    values, _ = unpaired(pairs)
    top = np.max(values, **options)
    return top, np.sum(np.where(values == top, 1, np.exp(values - top)), **options)


PAIRED = Operation("paired", 1, "cutlass_ops::paired(float({0}), 1.f)", paired, cost=12)
TOP = Operation("top", 1, "cutlass_ops::Powers::top({0})", lambda pairs: unpaired(pairs)[0])
TOTAL = Operation("total", 1, "cutlass_ops::Powers::sum({0})", lambda pairs: unpaired(pairs)[1])
