"""The kernel that repacks an operand which no GEMM can read in place."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.copy import COPY_ARGUMENTS
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.cpp import ELEMENTS
from cutlass_ops.emitter.family import Description


@dataclass(frozen=True)
class Copy(Description):
    source: DType
    target: DType

    namespace = "copy"

    @property
    def name(self) -> str:
        return "cutlass_ops_copy"

    def mirror(self) -> Struct:
        return COPY_ARGUMENTS

    def types(self) -> str:
        if self.source is self.target:  # Only the width matters, so many types share a kernel.
            return "using Launcher = LauncherOf<uint{0}_t, uint{0}_t>;".format(8 * self.source.bytes)
        return f"using Launcher = LauncherOf<{ELEMENTS[self.source]}, {ELEMENTS[self.target]}>;"
