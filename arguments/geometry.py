"""A convolution's stride, padding, dilation and groups, as the user gives them."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.specs import read_sizes

Pair = tuple[int, int]

_MAX_STEP = 2**15
"""For strides, paddings and dilations, so that no coordinate leaves int32."""


class Geometry(NamedTuple):
    """`run`'s keywords."""

    stride: Pair
    padding: Pair | str
    dilation: Pair
    groups: int
    output_shape: tuple[int | str, ...] | None


def _pair(value: Any, name: str, least: int) -> Pair:
    values = (value, value) if not isinstance(value, tuple | list) else (*value, *value) if len(value) == 1 else value
    try:
        height, width = map(operator.index, values)
        if least <= height <= _MAX_STEP and least <= width <= _MAX_STEP:
            return height, width
    except (TypeError, ValueError):
        pass
    words = ', or "same" or "valid"' if name == "padding" else ""
    raise OperandError(f"{name} is {value!r}. Use an integer from {least} to {_MAX_STEP}, or a pair of them{words}.")


def read_geometry(stride: Any, padding: Any, dilation: Any, groups: Any, output_shape: Any) -> Geometry:
    if not hasattr(groups, "__index__") or groups < 1:
        raise OperandError(f"groups is {groups!r}, but must be a positive integer.")
    is_named = isinstance(padding, str) and padding in ("same", "valid")
    return Geometry(
        _pair(stride, "stride", 1),
        padding if is_named else _pair(padding, "padding", 0),
        _pair(dilation, "dilation", 1),
        operator.index(groups),
        None if output_shape is None else read_sizes(output_shape, "output_shape"),
    )
