"""Quantising: a traced value as two nodes, and whole arrays with their own library. Both give the same bits."""

from __future__ import annotations

from typing import Any

from cutlass_ops.arguments.arrays import cast, contiguous, last_axis_outermost, library_of, padded
from cutlass_ops.arguments.codes import USUAL_ZERO
from cutlass_ops.arguments.dtypes import E4M3, F32
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Arithmetic
from cutlass_ops.arguments.quantized import ROW_BLOCK, Format, Quantized, packed_codes
from cutlass_ops.epilogues.graph import Quantize
from cutlass_ops.epilogues.recording import plus
from cutlass_ops.epilogues.values import Traced

LIMITS = {"e4m3": 448, "int8": 127, "int4": 7}
"""What a block's largest magnitude becomes."""
_LEAST_SCALE = 2.0**-126
"""That of a block of zeros. Its reciprocal is finite."""


def quantize_traced(x: Traced, dtype: str, block: tuple[int, int]) -> Quantized:
    if (dtype, block) != ("e4m3", ROW_BLOCK):
        raise EpilogueError(
            f'A traced value can be quantised only to "e4m3" with `block={ROW_BLOCK}`, and not to "{dtype}" with'
            f" {block}. Quantise it outside the function."
        )
    blocks = Arithmetic("floor_divide", plus(x.sizes[-1], block[1] - 1), block[1])
    data, scale = x.derived(Quantize("data"), x.sizes, E4M3), x.derived(Quantize("scale"), (*x.sizes[:-1], blocks), F32)
    return Quantized.of_parts([data, scale], Format(block))


def quantize_array(array: Any, dtype: str, block: tuple[int, int]) -> Quantized:
    library, values, (*batch, m, n) = library_of(array), cast(array, "float32"), array.shape
    height, width = 1 if block[0] == 1 else max(min(block[0], m), 1), max(min(block[1], n), 1)
    down, across = (m + height - 1) // height, (n + width - 1) // width
    values = padded(padded(values, -2, down * height - m), -1, across * width - n)
    values = values.reshape(*batch, down, height, across, width)
    scale = (library.amax(abs(values), (-3, -1)) * (1 / LIMITS[dtype])).clip(_LEAST_SCALE, None)
    values = (values * (1 / scale)[..., None, :, None]).reshape(*batch, down * height, across * width)[..., :m, :n]
    if dtype == "e4m3":
        return Quantized.of_parts(
            [contiguous(cast(values, "float8_e4m3fn")), last_axis_outermost(scale)], Format(block)
        )
    whole = library.nan_to_num(values).round()  # Where that hides a NaN, the scale is not finite.
    if dtype == "int8":
        return Quantized.of_parts([contiguous(cast(whole, "int8")), last_axis_outermost(scale)], Format(block))
    return packed_codes(cast(whole + USUAL_ZERO, "uint8"), scale, block[1])
