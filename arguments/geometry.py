"""The sizes of a convolution: its stride, padding, dilation and groups, and the rules that tie them to its shapes.

Sizes have CUTLASS's letters: an image is N x H x W x C, a filter K x R x S x C, and an output N x P x Q x K.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.views import read_sizes

ConvKind = Literal["fprop", "dgrad", "wgrad"]

LETTERS: dict[ConvKind, tuple[str, str, str]] = {
    "fprop": ("NHWC", "KRSC", "NPQK"),
    "dgrad": ("NPQK", "KRSC", "NHWC"),
    "wgrad": ("NPQK", "NHWC", "KRSC"),
}
"""The axes of A, of B and of the result."""

Pair = tuple[int, int]

_MAX_STEP = 2**15
"""For strides, paddings and dilations, so that no coordinate leaves int32."""

Shape = tuple[int, ...]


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


@dataclass(frozen=True)
class Window:
    """How the filter moves over the image, for its height and its width."""

    stride: Pair
    padding: Pair
    """Before the image. The output's size says how much there is after it."""
    dilation: Pair
    is_flipped: bool
    """True convolution, rather than cross-correlation."""


class ConvShapes(NamedTuple):
    """With the channels last. Messages give them as the user did."""

    image: Shape
    filter: Shape
    output: Shape | None
    """Unknown in fprop."""


def result_and_window(
    kind: ConvKind, tensors: ConvShapes, geometry: Geometry, is_flipped: bool, order: Sequence[int]
) -> tuple[Shape, Window]:
    """The result's shape and the window. `order` turns a shape into the user's."""
    names = {"fprop": ("A", "B", ""), "dgrad": ("the result", "B", "A"), "wgrad": ("B", "the result", "A")}[kind]
    image, weight, gradient = (
        f"the {role} ({name}) has shape {shape and tuple(shape[dim] for dim in order)}"
        for role, name, shape in zip(("input", "weight", "output gradient"), names, tensors, strict=True)
    )
    (images, *extents, channels), (filters, *taps, depth), groups = tensors.image, tensors.filter, geometry.groups
    if channels != depth * groups or filters % groups:
        raise OperandError(
            f"The channels do not fit: {image}, with {channels!r} channels, and {weight}, with {filters!r} filters of"
            f" {depth!r} channels. With groups={groups} the input needs {depth * groups} channels, and the filters"
            f" must be a multiple of {groups}. Check `groups` and `data_format`."
        )
    if geometry.padding == "same" and geometry.stride != (1, 1):
        raise OperandError(f'padding is "same", which needs a stride of 1, not {geometry.stride}. Give it in pixels.')

    windows = tuple((count - 1) * dilation + 1 for count, dilation in zip(taps, geometry.dilation, strict=True))
    if isinstance(geometry.padding, str):
        both = [window - 1 if geometry.padding == "same" else 0 for window in windows]
    else:
        both = [2 * padding for padding in geometry.padding]
    padded = tuple(extent + padding for extent, padding in zip(extents, both, strict=True))
    if 0 in (*taps, *extents) or any(window > extent for window, extent in zip(windows, padded, strict=True)):
        raise OperandError(
            f"The filter does not fit the image: {weight}, which covers {windows} pixels with dilation"
            f" {geometry.dilation}, and {image}, which is {padded} with padding {geometry.padding!r}. Neither may be"
            " empty, and the image must be at least as large."
        )
    height, width = ((e - w) // stride + 1 for e, w, stride in zip(padded, windows, geometry.stride, strict=True))
    output = (images, height, width, filters)
    if tensors.output not in (None, output):
        raise OperandError(
            f"The sizes do not fit: {gradient}, but {image} and {weight}, which make {tuple(output[d] for d in order)}"
            f" with stride {geometry.stride}, padding {geometry.padding!r} and dilation {geometry.dilation}. Pass the"
            " forward call's shapes and keywords."
        )
    window = Window(geometry.stride, (both[0] // 2, both[1] // 2), geometry.dilation, is_flipped)
    return {"fprop": output, "dgrad": tensors.image, "wgrad": tensors.filter}[kind], window
