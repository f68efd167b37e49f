"""The 3.x GEMM whose tiles have a width that each launch chooses."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.gemm import Producer
from cutlass_ops.arguments.ports import TMA_ROUTES
from cutlass_ops.emitter.gemm_3x import Gemm3x


@dataclass(frozen=True)
class Elastic3x(Gemm3x):
    @property
    def headers(self) -> tuple[str, ...]:
        return ("elastic_3x.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_elastic"

    @property
    def producer(self) -> Producer:
        return "elastic" if super().producer == "own" else super().producer

    @property
    def widths(self) -> range:
        """That a launch can give its tiles.

        A box of 16 columns would be slow along a row-major matrix, and a far narrower tile wastes the stages.
        """
        staged = [port for port in self.visitor.ports if port.route in TMA_ROUTES]
        granule = 32 if any(port.layout == "row" for port in staged) else 16
        return range(max(self.tile.n // 4 // granule, 1) * granule, self.tile.n + 1, granule)

    def _subtile(self) -> str:
        return f"{self.subtile_n}, {self.widths.step}"

    def _mainloop(self) -> str:
        return f"Elastic<Mainloop, {self.widths.start}, {self.widths.step}>"

    def _collective(self, variant: str) -> str:
        return f"ElasticEpilogue<{super()._collective(variant)}>"
