"""The 2.x GEMM whose blocks share tiles along K. It serves stream-K and serial split-K alike."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.gemm import stream_k_2x
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.gemm_2x import Gemm2x


@dataclass(frozen=True)
class StreamK2x(Gemm2x):
    variant = "StreamK"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/stream_k.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_stream_k"

    def mirror(self) -> Struct:
        return stream_k_2x(self.a.layout, self.b.layout, self.visitor.operands)
