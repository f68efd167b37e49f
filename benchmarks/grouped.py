"""The grouped suites. Shapes are G groups that share T rows unevenly, N and K, with weights stored (G, N, K)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

import cutlass_ops as ops
from benchmarks.layers import Shape
from benchmarks.suites import Suite, compiled_swiglu, swiglu


@dataclass(frozen=True)
class GroupedSuite(Suite):
    def specs(self, shape: Shape) -> dict[str, ops.TensorSpec]:
        groups, t, n, k = shape
        return {
            **super().specs((t, n, k)),
            "B": ops.TensorSpec((groups, k, n), self.dtype, strides=(n * k, 1, k)),
            "offsets": ops.TensorSpec((groups,), torch.int32),
        }

    def shares(self, groups: int) -> torch.Tensor:
        """Of the rows. They are drawn evenly from a half to one and a half times the mean."""
        return torch.rand(groups, dtype=torch.float64) + 0.5

    def operands(self, shape: Shape) -> dict[str, torch.Tensor]:
        shares = self.shares(shape[0]).cumsum(0)
        return {**super().operands(shape), "offsets": (shares / shares[-1] * shape[1]).round().int().cuda()}

    def exact(self, A: torch.Tensor, B: torch.Tensor, D: torch.Tensor, **extras: torch.Tensor) -> torch.Tensor:
        rows = A.tensor_split(extras["offsets"][:-1].tolist())
        return self.expected(torch.cat([a.float() @ b.float() for a, b in zip(rows, B, strict=True)]))


class SkewedSuite(GroupedSuite):
    def shares(self, groups: int) -> torch.Tensor:
        """Log-normal, so that a few groups have most of the rows."""
        return torch.empty(groups, dtype=torch.float64).log_normal_(0, 1.5)


def _grouped_product(A: Any, B: Any, D: Any, offsets: Any) -> Any:
    return torch._grouped_mm(A, B, offsets)


_SHAPES = ((8, 8192, 14336, 4096), (128, 65536, 1536, 2048))

GROUPED_SUITES = {
    "grouped": GroupedSuite(_SHAPES, ops.GroupedGemm(), "torch._grouped_mm", _grouped_product, lambda accum: accum),
    "grouped_skewed": SkewedSuite(
        (*_SHAPES, (32, 32768, 2048, 768), (64, 8192, 2816, 2048), (16, 16384, 4096, 1024)),
        ops.GroupedGemm(),
        "torch._grouped_mm",
        _grouped_product,
        lambda accum: accum,
    ),
    "grouped_swiglu": GroupedSuite(
        _SHAPES,
        ops.GroupedGemm(epilogue=swiglu),
        "torch._grouped_mm + compiled activation",
        lambda **operands: compiled_swiglu()(_grouped_product(**operands)),
        swiglu,
        columns_per_output=2,
    ),
}
