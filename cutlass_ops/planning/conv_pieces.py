"""Cuts a convolution into pieces that the kernels can take: slices of the batch, and a strided gradient's phases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.limits import MAX_LAUNCHES, check_limit
from cutlass_ops.arguments.symbolic import ceil_div, example, largest, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.planning.conv_problem import ConvProblem, Window

_MAX_BYTES = 2**31 - 1
"""CUTLASS 2.x computes offsets in int32."""
FEW_CHANNELS = 16
"""In bytes. Below it, fprop's iterators run over taps and channels together."""
_MAX_PIXELS = 2**30


def _span(view: View) -> int:
    low, high = view.byte_range()
    return high - low


def images_at_once(problem: ConvProblem) -> int:
    """The most that one launch can take."""
    sizes = problem.sizes
    max_bytes = _MAX_BYTES
    if problem.kind == "fprop" and sizes["C"] * problem.a.dtype.bytes < FEW_CHANNELS:
        max_bytes //= 8  # Those iterators count bits.
    batched = [problem.a, problem.b] if problem.kind == "wgrad" else [problem.a]
    most = _MAX_PIXELS // largest(sizes["H"] * sizes["W"], sizes["P"] * sizes["Q"])
    for view in (problem.a, problem.b):
        one = _span(view.narrowed(0, 0, 1) if view in batched else view)
        if view.size and (one > max_bytes or most < 1):
            raise UnsupportedError(
                f"{view.buffer} takes {one} bytes for one image or filter, but the kernels can address {max_bytes}"
                f" bytes and {_MAX_PIXELS} pixels. Convolve the image in overlapping crops."
            )
        if view in batched and view.size and view.strides[0]:
            most = smallest(most, (max_bytes - one) // (view.strides[0] * view.dtype.bytes) + 1)
    return largest(most, 1)


def batch_slices(problem: ConvProblem) -> list[ConvProblem]:
    """In wgrad each has the whole result's shape, and they have to be added."""
    images, most = problem.sizes["N"], images_at_once(problem)
    if images <= most:
        return [problem]
    count = ceil_div(images, most)
    check_limit(example(count), MAX_LAUNCHES, "launches for its images", "Convolve fewer at a time.")
    return [_images(problem, i * images // count, (i + 1) * images // count) for i in range(count)]


def _images(problem: ConvProblem, start: int, end: int) -> ConvProblem:
    def cut(view: View) -> View:
        return view.narrowed(0, start, end - start)

    if problem.kind == "wgrad":
        return replace(problem, a=cut(problem.a), b=cut(problem.b))
    return replace(
        problem, a=cut(problem.a), shape=(end - start, *problem.shape[1:]), fusion=problem.fusion.with_views(cut)
    )


class _Phase(NamedTuple):
    """Along one axis: every `stride`-th position of the image from `start`, and the taps that reach those."""

    start: int
    positions: int
    first_tap: int
    taps: int
    tap_step: int
    padding: int
    dilation: int


def _phases_along(problem: ConvProblem, axis: int) -> Iterator[_Phase]:
    window, extent, taps = problem.window, problem.shape[1 + axis], problem.b.shape[1 + axis]
    stride, padding, dilation = window.stride[axis], window.padding[axis], window.dilation[axis]
    common = math.gcd(stride, dilation)
    for start in range(min(stride, extent)):
        reaching = [tap for tap in range(taps) if (start + padding - tap * dilation) % stride == 0]
        shift = (start + padding - reaching[0] * dilation) // stride if reaching else 0
        first = 0 if not reaching else taps - 1 - reaching[-1] if window.is_flipped else reaching[0]
        yield _Phase(
            start, ceil_div(extent - start, stride), first, len(reaching), stride // common, shift, dilation // common
        )


def phases(problem: ConvProblem) -> Iterator[ConvProblem]:
    """A strided dgrad is one of stride 1 for each residue of the image's positions, with a part of the filter.

    That wastes no products on zeros, and unlike CUTLASS's strided kernel it allows dilation and split-K.
    """
    if problem.kind != "dgrad" or problem.window.stride == (1, 1):
        yield problem
        return
    count = math.prod(map(min, problem.window.stride, map(example, problem.shape[1:3])))
    check_limit(count, MAX_LAUNCHES, "launches, one for each residue of the stride", "Use a smaller stride.")
    for down, across in itertools.product(_phases_along(problem, 0), _phases_along(problem, 1)):
        b, fusion = problem.b, problem.fusion
        for axis, phase in enumerate((down, across)):
            b = b.narrowed(1 + axis, phase.first_tap, phase.taps, phase.tap_step)
            cut = (1 + axis, phase.start, phase.positions, problem.window.stride[axis])
            fusion = fusion.with_views(lambda view, cut=cut: view.narrowed(*cut))  # type: ignore[misc]
        window = Window(
            (1, 1), (down.padding, across.padding), (down.dilation, across.dilation), problem.window.is_flipped
        )
        shape = (problem.shape[0], down.positions, across.positions, problem.shape[3])
        yield replace(problem, b=b, shape=shape, window=window, fusion=fusion)
