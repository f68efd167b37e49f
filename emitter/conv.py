"""The convolution kernels: each generation's GEMM, with loads that gather the windows of an image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cutlass_ops.arguments.conv import ConvKind, Gathered, Taps, im2col_loads, implicit_2x
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.cpp import boolean, template
from cutlass_ops.emitter.gemm_2x import Gemm2x
from cutlass_ops.emitter.gemm_3x import HopperGemm

Iterators = Literal["Analytic", "Optimized", "FewChannels"]


@dataclass(frozen=True)
class Conv2x(Gemm2x):
    kind: ConvKind
    iterators: Iterators

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/conv.hpp",)

    @property
    def name(self) -> str:
        return f"cutlass_ops_conv_2x_{self.a.dtype.short}_{self.tile.label}_{self.kind}_{self.iterators.lower()}"

    def mirror(self) -> Struct:
        return implicit_2x(self.visitor.operands)

    def _launcher(self) -> list[str]:
        choices = (f"Operator::k{self.kind.capitalize()}", f"IteratorAlgorithm::k{self.iterators}", self.a.vector)
        return [f"using Launcher = {template('ConvLauncherOf', ('StockKernel', 'EpilogueVisitor', *choices))};"]


@dataclass(frozen=True)
class HopperConv(HopperGemm):
    kind: ConvKind
    gathers_b: bool
    """Whether the image is the GEMM's B: in wgrad, and where the product is transposed."""

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "sm90/im2col.hpp")

    @property
    def name(self) -> str:
        return f"cutlass_ops_conv_3x_{self.a.dtype.short}_{self.tile.label}_{self.tile.schedule}_{self.kind}"

    def _loads(self) -> tuple[str, Struct]:
        gathered, other = self.sides[::-1] if self.gathers_b else self.sides
        image, rest = "BA" if self.kind == "wgrad" else "AB"  # The operands keep the convolution's names.
        dtype, line = self.a.dtype, self.tile.k
        maps = Gathered(image, dtype, line, gathered.lines), Taps(rest, dtype, line, other.lines)
        return f"Im2colLoads<Tile, A, B, k{self.kind.capitalize()}, {boolean(self.gathers_b)}>", im2col_loads(*maps)
