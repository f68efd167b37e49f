"""The GEMM kernels whose blocks share tiles along K. They serve stream-K and serial split-K alike."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.gemm import stream_k_2x, stream_k_3x
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.gemm_2x import Gemm2x
from cutlass_ops.emitter.gemm_3x import Gemm3x


@dataclass(frozen=True)
class StreamK2x(Gemm2x):
    variant = "StreamK"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("stream_k_2x.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_stream_k"

    def mirror(self) -> Struct:
        return stream_k_2x(self.a.layout, self.b.layout, self.visitor.ports)


@dataclass(frozen=True)
class StreamK3x(Gemm3x):
    clears_barriers = True

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "stream_k_3x.hpp")

    @property
    def name(self) -> str:
        return f"{super().name}_stream_k"

    def mirror(self) -> Struct:
        return stream_k_3x(super().mirror())

    def _launcher(self) -> list[str]:
        kernel = self._universal("StreamKScheduler")
        return [self._epilogue(), kernel, "using Launcher = StreamKLauncherOf<Kernel>;"]
