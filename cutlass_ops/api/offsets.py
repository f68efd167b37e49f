"""Running totals that cut one product into groups: their checks, and what they do to its epilogue and its value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.api.factors import Factor, check_extents, multiply
from cutlass_ops.arguments.dtypes import I32
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.limits import check_groups
from cutlass_ops.arguments.views import View
from cutlass_ops.families.fusion import Fusion


def check_offsets(left: Factor, right: Factor, ends: View) -> int:
    """Returns the number of groups."""
    a, b = left.view, right.view
    if ends.rank != 1 or ends.dtype is not I32:
        raise OperandError(
            f"offsets has shape {ends.shape} and is {ends.dtype}, but must be a vector of int32 running totals, such as"
            " `sizes.cumsum(0, dtype=torch.int32)`."
        )
    check_extents(ends)
    (groups,) = ends.shape
    check_groups(groups)
    if a.rank != 2 or b.rank not in (2, 3):
        raise OperandError(
            f"A has shape {a.shape} and B has shape {b.shape}. With `offsets` they are (T, K) and (G, K, N) to cut the"
            " rows, or (M, T) and (T, N) to cut the shared dimension."
        )
    if b.rank == 3 and b.shape[0] != groups:
        raise OperandError(
            f"offsets has {groups!r} entries, but B {b.shape} has {b.shape[0]!r} groups. Give where each group ends,"
            " without a leading 0."
        )
    if b.rank == 2 and (left.format or right.format):
        raise UnsupportedError("`offsets` cannot cut the shared dimension of a `Quantized`. `dequantize` it.")
    return groups


def with_groups(fusion: Fusion, groups: int, strides: Mapping[str, int]) -> Fusion:
    """For rows that are cut: to the kernel, the group is the batch. `strides` has the operands that vary with it."""

    def batched(view: View) -> View:
        return replace(view, shape=(groups, *view.shape), strides=(strides.get(view.buffer, 0), *view.strides))

    fusion = fusion.with_views(batched)
    return replace(fusion, outputs=tuple(each._replace(reduced=(False, *each.reduced[1:])) for each in fusion.outputs))


def spans(offsets: Any, length: int) -> list[slice]:
    ends = np.maximum.accumulate(np.clip(offsets, 0, length)).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def grouped_product(a: Any, b: Any, offsets: Any) -> Any:
    """With NumPy. Rows past the last group are zero."""
    if b.ndim == 2:
        products = [multiply(a[:, span], b[span]) for span in spans(offsets, len(b))]
        return np.reshape(products, (len(offsets), len(a), b.shape[1]))
    product = np.zeros((len(a), b.shape[2]))
    for group, span in enumerate(spans(offsets, len(a))):
        product[span] = multiply(a[span], b[group])
    return product
