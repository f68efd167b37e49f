"""The kernel that repacks an operand which no GEMM can read in place."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.copy import COPY_ARGUMENTS
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.family import DirectKernel

COPY_TILE = 64
"""`cutlass_ops::copy::kTile`"""


@dataclass(frozen=True)
class Copy(DirectKernel):
    source: DType
    target: DType

    namespace = "copy"
    threads = 256
    uses_cutlass = False

    @property
    def name(self) -> str:
        return "cutlass_ops_copy"

    def mirror(self) -> Struct:
        return COPY_ARGUMENTS

    def types(self) -> str:
        # Between equal types only the width matters, so many share a kernel.
        names = (
            [f"s{8 * self.source.bytes}"] * 2 if self.source is self.target else [self.source.short, self.target.short]
        )
        return f"""\
static_assert(kTile == {COPY_TILE} && kThreads == {self.threads});
using Arguments = Copy<elementwise::{names[0]}, elementwise::{names[1]}>;"""

    def body(self) -> str:
        return "arguments.run();"
