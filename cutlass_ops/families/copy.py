"""The kernel that repacks an operand which no GEMM can read in place."""

from __future__ import annotations

from ctypes import c_int64
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.mirror import Array, Field, Struct, struct
from cutlass_ops.arguments.operands import pointer, stride
from cutlass_ops.arguments.sources import Extent, LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.families.family import Family
from cutlass_ops.families.problem import Config, Gathering
from cutlass_ops.families.schedule import Launch, Schedule, batch_parts

_MAX_BLOCKS = 2**20
"""Of a copy. Past it each takes several tiles."""

COPY_RANK = 3

COPY_TILE = 64
"""`cutlass_ops::copy::kTile`"""


def _tensor(operand: str) -> Struct:
    return struct(
        "CopyTensor",
        data=pointer(operand),
        extents=Array(tuple(Field(c_int64, Extent(operand, dim)) for dim in range(COPY_RANK))),
        strides=Array(tuple(stride(operand, dim) for dim in range(COPY_RANK))),
    )


COPY_ARGUMENTS = struct("CopyArguments", source=_tensor("source"), target=_tensor("target"))
GATHER_ARGUMENTS = struct(
    "GatherArguments",
    source=struct("Gathered", whole=_tensor("source"), positions=_tensor("positions")),
    target=_tensor("target"),
)


@dataclass(frozen=True)
class Copy(DirectKernel):
    source: DType
    target: DType
    gathers: tuple[DType, int] | None = None
    """The type of the positions, and the axis along which they gather the source."""

    namespace = "copy"
    threads = 256
    uses_cutlass = False

    @property
    def name(self) -> str:
        return "cutlass_ops_copy"

    def mirror(self) -> Struct:
        return GATHER_ARGUMENTS if self.gathers else COPY_ARGUMENTS

    def types(self) -> str:
        # Between equal types only the width matters, so many share a kernel.
        names = (
            [f"s{8 * self.source.bytes}"] * 2 if self.source is self.target else [self.source.short, self.target.short]
        )
        types = [f"elementwise::{name}" for name in names]
        if self.gathers:
            types.append(f"Gathered<{types[0]} const, elementwise::{self.gathers[0].short}, {self.gathers[1]}>")
        return f"""\
static_assert(kTile == {COPY_TILE} && kThreads == {self.threads});
using Arguments = Copy<{", ".join(types)}>;"""

    def body(self) -> str:
        return "arguments.run();"


class CopyProblem(NamedTuple):
    """Both are (..., rows, columns), with at least one batch axis. Where `target` is larger it gets zeros."""

    source: View
    target: View
    gathering: Gathering | None = None

    def example(self) -> CopyProblem:
        """There is nothing to choose."""
        return self


class CopyFamily(Family[CopyProblem]):
    def kernel(self, config: Config) -> Copy:
        source, target, gathering = self.problem
        gathers = gathering and (gathering.positions.dtype, COPY_RANK + gathering.axis)
        return Copy(self.gpu.arch, source.dtype.storage, target.dtype.storage, gathers)

    def launches(self, schedule: Schedule, config: Config) -> None:
        source, target, gathering = self.problem
        positions = {"positions": gathering.positions.arranged([None, None, 0])} if gathering else {}
        source = gathering.whole(source) if gathering else source
        for _, cut in batch_parts(target.shape[:-2], target.shape[-3]):
            batches, rows, columns = cut(target).shape
            blocks = smallest(batches * ceil_div(rows, COPY_TILE) * ceil_div(columns, COPY_TILE), _MAX_BLOCKS)
            arguments = LaunchArguments({BLOCKS: blocks}, {"source": cut(source), "target": cut(target), **positions})
            schedule.launches.append(Launch(self.kernel(config), arguments))
