"""A convolution with its epilogue, and the matrix product that it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutlass_ops.arguments.conv import LETTERS, ConvKind
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.geometry import Pair
from cutlass_ops.arguments.symbolic import common_divisor
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.planning.fusion import Fusion

PIXELS, TAPS_AND_CHANNELS = (0, 1, 2), (1, 2, 3)


@dataclass(frozen=True)
class Window:
    """How the filter moves over the image, for its height and its width."""

    stride: Pair
    padding: Pair
    """Before the image. The output's size says how much there is after it."""
    dilation: Pair
    is_flipped: bool
    """True convolution, rather than cross-correlation."""


def even_stride(view: View, dims: Sequence[int]) -> int | None:
    """The one stride that runs through these axes in turn, if there is one."""
    axes = [(view.shape[dim], view.strides[dim]) for dim in reversed(dims) if view.shape[dim] > 1]
    stride = reach = axes[0][1] if axes else view.strides[dims[-1]]
    for extent, step in axes:
        if step != reach:
            return None
        reach *= extent
    return stride


def merged(view: View, dims: Sequence[int]) -> View | None:
    """With these adjacent axes as one."""
    if (stride := even_stride(view, dims)) is None:
        return None
    first, end = dims[0], dims[-1] + 1
    shape = (*view.shape[:first], math.prod(view.shape[first:end]), *view.shape[end:])
    return replace(view, shape=shape, strides=(*view.strides[:first], stride, *view.strides[end:]))


@dataclass(frozen=True)
class ConvProblem:
    """Every view has four axes, with the channels last. The epilogue's have the result's shape."""

    kind: ConvKind
    a: View
    b: View
    shape: tuple[int, ...]
    """Of the accumulator."""
    groups: int
    window: Window
    accumulator: DType
    fusion: Fusion

    @property
    def sizes(self) -> dict[str, int]:
        """By CUTLASS's letters. C and K are those of one group."""
        sizes: dict[str, int] = {}
        for letters, shape in zip(LETTERS[self.kind], (self.a.shape, self.b.shape, self.shape), strict=True):
            shared = "K" if letters == "KRSC" else letters[3]
            sizes |= {name: n // self.groups if name == shared else n for name, n in zip(letters, shape, strict=True)}
        return sizes

    @property
    def product(self) -> tuple[int, int, int]:
        """M, N and K of one group's matrix product."""
        n, h, w, c, p, q, k, r, s = map(self.sizes.__getitem__, "NHWCPQKRS")
        if self.kind == "wgrad":
            return k, r * s * c, n * p * q
        return (n * p * q, k, r * s * c) if self.kind == "fprop" else (n * h * w, c, r * s * k)

    @property
    def is_pointwise(self) -> bool:
        sizes, window = self.sizes, self.window
        is_one_tap = window.padding == (0, 0) and window.stride == (1, 1) == (sizes["R"], sizes["S"])
        return is_one_tap and (sizes["H"], sizes["W"]) == (sizes["P"], sizes["Q"])

    def first_group(self, operand: str) -> tuple[View, int]:
        """Its part of "A" or of "B", and the distance to the next group's."""
        view = self.a if operand == "A" else self.b
        dim = 0 if LETTERS[self.kind]["AB".index(operand)] == "KRSC" else 3
        extent = view.shape[dim] // self.groups
        return view.narrowed(dim, 0, extent), extent * view.strides[dim] if self.groups > 1 else 0

    @property
    def alignment(self) -> int:
        """In bytes, of every group of both operands."""
        groups = [self.first_group(operand) for operand in "AB"]
        each = (common_divisor(view.alignment("row"), step * view.dtype.bytes) for view, step in groups if view.size)
        return math.gcd(MAX_ALIGNMENT, *each)

    def as_matrices(self, view: View, batches: int) -> View | None:
        """One of the epilogue's views as the product's (batch, M, N), unless its strides are too uneven for that.

        The batches are the groups, once for each slice of parallel split-K.
        """
        flat = merged(view, TAPS_AND_CHANNELS if self.kind == "wgrad" else PIXELS)
        return flat and in_batches(flat, 0 if self.kind == "wgrad" else 1, batches)


def in_batches(matrix: View, dim: int, batches: int) -> View:
    """Cuts one axis into equal parts, which become a first axis."""
    part = matrix.narrowed(dim, 0, matrix.shape[dim] // batches)
    return replace(part, shape=(batches, *part.shape), strides=(part.shape[dim] * part.strides[dim], *part.strides))
