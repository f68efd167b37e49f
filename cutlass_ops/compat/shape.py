"""The sizes of matrices, products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.enums import ConvKind, ConvMode, LayoutType, member


@dataclass(frozen=True)
class MatrixCoord:
    row: int
    col: int

    @property
    def column(self) -> int:
        return self.col

    def leading_dimension(self, layout: Any) -> int:
        """Of a packed matrix."""
        if layout not in (LayoutType.RowMajor, LayoutType.ColumnMajor):
            raise ops.OperandError(f"layout is {layout!r}, but a matrix is RowMajor or ColumnMajor.")
        return self.col if layout == LayoutType.RowMajor else self.row


@dataclass(frozen=True)
class GemmCoord:
    m: int
    n: int
    k: int

    mk = property(lambda self: MatrixCoord(self.m, self.k))
    kn = property(lambda self: MatrixCoord(self.k, self.n))
    mn = property(lambda self: MatrixCoord(self.m, self.n))


def _windows(extent: int, taps: int, padding: int, stride: int, dilation: int) -> int:
    if min(stride, dilation) < 1:
        raise ops.OperandError(f"The stride is {stride} and the dilation {dilation}, but both must be positive.")
    return (extent + 2 * padding - (taps - 1) * dilation - 1) // stride + 1


class Conv2DProblemSize:
    """An NHWC input and a KRSC filter, whose output is NPQK. `c_` is the filter's channels, which `groups` implies."""

    def __init__(
        self,
        n: int,
        h: int,
        w: int,
        c: int,
        k: int,
        r: int,
        s: int,
        c_: int,
        pad_h: int,
        pad_w: int,
        stride_h: int,
        stride_w: int,
        dilation_h: int,
        dilation_w: int,
        mode: Any = ConvMode.CrossCorrelation,
        split_k_slices: int = 1,
        groups: int = 1,
    ) -> None:
        self.N, self.H, self.W, self.C, self.K, self.R, self.S = n, h, w, c, k, r, s
        self.pad_h, self.stride_h, self.dilation_h = pad_h, stride_h, dilation_h
        self.pad_w, self.stride_w, self.dilation_w = pad_w, stride_w, dilation_w
        self.mode, self.split_k_slices, self.groups = int(mode), split_k_slices, groups
        self.P = _windows(h, r, pad_h, stride_h, dilation_h)
        self.Q = _windows(w, s, pad_w, stride_w, dilation_w)

    def implicit_gemm_size(self, kind: Any) -> GemmCoord:
        pixels, taps = self.N * self.P * self.Q, self.R * self.S
        return {
            ConvKind.Fprop: GemmCoord(pixels, self.K, taps * self.C // self.groups),
            ConvKind.Dgrad: GemmCoord(self.N * self.H * self.W, self.C, taps * self.K),
            ConvKind.Wgrad: GemmCoord(self.K, taps * self.C, pixels),
        }[member(ConvKind, kind, "kind")]

    @staticmethod
    def from_sizes(input_size: Sequence[int], weight_size: Sequence[int]) -> Conv2DProblemSize:
        """With a stride of 1, and padded by half of the filter."""
        (n, h, w, c), (k, r, s, depth) = input_size, weight_size
        return Conv2DProblemSize(n, h, w, c, k, r, s, depth, r // 2, s // 2, 1, 1, 1, 1)
