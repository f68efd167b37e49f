"""`ops.quantize`, on traced values and on real ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cutlass_ops.api.jit import jit
from cutlass_ops.arguments.arrays import element_of, is_torch
from cutlass_ops.arguments.codes import group_of
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.quantized import ROW_BLOCK, Quantized, read_block
from cutlass_ops.epilogues.applying import as_traced
from cutlass_ops.epilogues.quantizing import quantize_array, quantize_traced
from cutlass_ops.epilogues.recording import is_tracing
from cutlass_ops.frameworks.callees import is_in_graph

_NAMES = {"e4m3": "e4m3", "float8_e4m3fn": "e4m3", "int8": "int8", "int4": "int4"}


def read_target(dtype: Any) -> str:
    name = _NAMES.get(getattr(dtype, "__name__", str(dtype)).removeprefix("torch."))
    if name is None:
        raise OperandError(f'dtype is {dtype!r}. Use "e4m3", "int8" or "int4".')
    return name


@jit
def _quantize_rows(t: Any) -> Quantized:
    return quantize_traced(t, "e4m3", ROW_BLOCK)


def quantize(t: Any, dtype: Any, block: Sequence[int]) -> Quantized:
    """To "e4m3", "int8" or "int4", with each block of the last two axes scaled by its largest magnitude.

    "e4m3" with `block=(1, 128)` is one kernel on a GPU, and also works inside an epilogue or `@ops.jit`. The result has
    no gradient.
    """
    name, sides, is_traced = read_target(dtype), read_block(block), not is_in_graph() and is_tracing()
    t = as_traced(t) if is_traced else t
    element = t.element if is_traced else None if is_in_graph() else element_of(t, "t")
    if t.ndim < 2 or not (t.is_floating_point() if element is None else element.kind == "float"):
        raise OperandError(f"t is {t.dtype} with {t.ndim} axes, but must be a matrix of floats, or a batch of them.")
    if is_traced:
        return quantize_traced(t, name, sides)
    if name == "int4":
        if sides[0] != 1:
            raise OperandError(f"block is {sides}, but 4-bit weights (N, K) have blocks of one row, such as (1, 128).")
        group_of(t.shape[-1], 0, sides[1])
    if (name, sides) == ("e4m3", ROW_BLOCK) and is_torch(t) and t.is_cuda:
        return _quantize_rows(t.detach())
    if not isinstance(t, np.ndarray):
        return quantize_array(t, name, sides)
    with np.errstate(all="ignore"):
        return quantize_array(t, name, sides)
