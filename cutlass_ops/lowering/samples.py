"""Seeded values for a call that was lowered without any, and how closely two results for them must agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from cutlass_ops.arguments.composites import COLUMNS, ROWS
from cutlass_ops.arguments.dtypes import BF16, F64, DType
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.graph import Cast
from cutlass_ops.lowering.binding import CallSpec

_EXACT = {"float": (-1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1), "int": (1, 2, 3), "bool": (0, 1)}
_POSITIONS = ("order", ROWS, COLUMNS)
_PERIOD = 1_000_003
"""Larger tensors repeat their values. It is prime, so that no two rows or tiles are alike."""


class HostTensor(NamedTuple):
    memory: Any
    """All from the tensor's first element to its last."""
    tensor: Any


def _filled(view: View, random: Any, is_exact: bool) -> HostTensor:
    low, high = view.byte_range()
    count = (high - low) // view.dtype.bytes
    if is_exact or view.dtype.kind != "float":
        values = random.choice(_EXACT[view.dtype.kind], min(count, _PERIOD))
    else:
        values = random.standard_normal(min(count, _PERIOD))
    memory = np.resize(values.astype(view.dtype.numpy), count)
    strides = [stride * view.dtype.bytes for stride in view.strides] if view.size else None
    return HostTensor(memory, np.ndarray(view.shape, view.dtype.numpy, memory.view(np.uint8), -low, strides))


def sampled(spec: CallSpec, views: Mapping[str, View], *, is_exact: bool = True) -> dict[str, HostTensor]:
    """With `is_exact`, sums of products do not depend on their order. Otherwise floats are normally distributed."""
    random = np.random.default_rng(0)
    held = {label: _filled(view, random, is_exact) for label, view in views.items()}
    positions = {
        label: each.tensor for label, each in held.items() if label.rpartition(".")[2] in _POSITIONS and "." in label
    }
    for tensor in positions.values():
        tensor[...] = random.permutation(len(tensor))
    if getattr(spec.operands.extras, "groups", 0) is None:  # Running totals, which leave a few rows to no group.
        ends, length = held["offsets"].tensor, views["A"].shape[views["B"].rank == 2]
        length = next((len(each) for label, each in positions.items() if label in ("A.rows", "A.columns")), length)
        ends[...] = np.arange(1, len(ends) + 1) * (length - length // 32) // max(len(ends), 1)
    return held


def write_reference(spec: CallSpec, held: Mapping[str, HostTensor]) -> None:
    """Into the outputs. `held` also has those that the spec leaves to be allocated."""
    binding, operands = spec.bind(), spec.operands
    unread = set() if binding.keeps_outputs else {view.buffer for view in binding.outputs}
    values = {**operands.values, **{label: held[label].tensor.copy() for label in operands.views}}
    for label, result in binding.evaluate({k: v for k, v in values.items() if k not in unread}).items():
        held[label].tensor[...] = result


def tolerance(dtype: DType, epilogues: Sequence[Epilogue]) -> float:
    """Relative for a float, and absolute for an integer. A rounding on the way may go to either side."""
    floats = [node for epilogue in epilogues for node in epilogue.nodes if node.dtype.kind == "float"]
    if dtype.kind != "float":
        return float(dtype.kind == "int" and bool(floats))
    stored = (
        output.dtype for epilogue in epilogues[:-1] for output in epilogue.outputs if output.dtype.kind == "float"
    )
    rounded = [dtype, *stored, *(node.dtype for node in floats if isinstance(node.op, Cast))]
    rounded += [BF16] * any(output.quantized for epilogue in epilogues for output in epilogue.outputs)
    return max(1e-10 if dtype is F64 else 1e-4, *(2 * float(ml_dtypes.finfo(each.numpy).eps) for each in rounded))
