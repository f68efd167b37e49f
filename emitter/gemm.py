"""What the GEMM kernels of both generations are described by."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.views import Layout
from cutlass_ops.emitter.family import Description
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.emitter.visitor import Visitor


@dataclass(frozen=True)
class Matrix:
    """What a GEMM kernel requires of A, an (M, K) matrix, or of B, which it sees as (N, K)."""

    dtype: DType
    layout: Layout
    """So "row" means K-major for both."""
    alignment: int
    """In bytes, of the address, the contiguous extent and every other stride."""

    @property
    def vector(self) -> int:
        return self.alignment // self.dtype.bytes


@dataclass(frozen=True)
class GemmDescription(Description):
    a: Matrix
    b: Matrix
    accumulator: DType
    fast_accum: bool
    tile: Tile
    visitor: Visitor

    @property
    def output_n(self) -> int:
        """The width of the tile that the epilogue sees."""
        return self.tile.n

    def device_code(self) -> str:
        return self.visitor.definition()
