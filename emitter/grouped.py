"""The grouped GEMM kernels, and the two small ones that fill their tables."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import FP8
from cutlass_ops.arguments.grouped import OFFSETS_ARGUMENTS, UPLOAD_ARGUMENTS, UPLOAD_WORDS, grouped_2x, grouped_3x
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.family import Description
from cutlass_ops.emitter.gemm_2x import Gemm2x
from cutlass_ops.emitter.gemm_3x import Gemm3x


@dataclass(frozen=True)
class Grouped2x(Gemm2x):
    variant = "Grouped"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("grouped_2x.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_grouped"

    def mirror(self) -> Struct:
        return grouped_2x(self.a.layout, self.b.layout, self.visitor.ports)


@dataclass(frozen=True)
class Grouped3x(Gemm3x):
    @property
    def headers(self) -> tuple[str, ...]:
        return ("grouped_3x.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_grouped"

    def mirror(self) -> Struct:
        halves, promotes = self.pairing == "halves", self.a.dtype in FP8 and not self.fast_accum
        return grouped_3x(self.a.layout, self.b.layout, self.visitor.ports, halves=halves, promotes=promotes)

    def _schedule(self) -> str:
        return f"PtrArray{super()._schedule()}"

    def _layouts(self) -> tuple[str, str]:
        a, b = super()._layouts()
        return f"{a}*", f"Grouped{b}*" if self.pairing == "halves" else f"{b}*"

    def _launcher(self) -> list[str]:
        mainloop = "Cleared<InHalves<Mainloop>>" if self.pairing == "halves" else "Cleared<Mainloop>"
        return [
            self._epilogue("Grouped"),
            f"using Kernel = cutlass::gemm::kernel::GemmUniversal<GroupShapes, {mainloop}, Epilogue>;",
            "using Launcher = GroupedLauncherOf<Kernel>;",
        ]


@dataclass(frozen=True)
class Offsets(Description):
    namespace = "offsets"

    @property
    def name(self) -> str:
        return "cutlass_ops_offsets"

    def mirror(self) -> Struct:
        return OFFSETS_ARGUMENTS

    def types(self) -> str:
        return f"using Launcher = LauncherOf<{self.starts_early}>;"


@dataclass(frozen=True)
class Upload(Description):
    namespace = "upload"

    @property
    def name(self) -> str:
        return "cutlass_ops_upload"

    def mirror(self) -> Struct:
        return UPLOAD_ARGUMENTS

    def types(self) -> str:
        return f"using Launcher = LauncherOf<{UPLOAD_WORDS}, {self.starts_early}>;"
