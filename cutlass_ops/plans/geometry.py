"""The rules of a convolution's sizes. Shapes here have the channels last; messages give them as the user did."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cutlass_ops.arguments.conv import ConvKind
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.geometry import Geometry
from cutlass_ops.planning.conv_problem import Window

Shape = tuple[int, ...]


class Tensors(NamedTuple):
    image: Shape
    filter: Shape
    output: Shape | None
    """Unknown in fprop."""


def settle(
    kind: ConvKind, tensors: Tensors, geometry: Geometry, is_flipped: bool, order: Sequence[int]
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
