"""The kernel that adds rows into those that an index names, as the gradient of an embedding does."""

from __future__ import annotations

from ctypes import c_int64
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import F32, F64, DType
from cutlass_ops.arguments.mirror import Struct, struct
from cutlass_ops.arguments.operands import KernelOperand, setting
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.cpp import template
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.families.elementwise import member_of
from cutlass_ops.families.family import Family
from cutlass_ops.families.problem import Config
from cutlass_ops.families.schedule import Launch, Schedule

_ROWS = 16
"""`cutlass_ops::scatter::kRows`"""


@dataclass(frozen=True)
class Scatter(DirectKernel):
    position: DType
    element: DType
    result: DType

    namespace = "scatter"
    threads = 256
    uses_cutlass = False

    @property
    def name(self) -> str:
        return f"cutlass_ops_scatter_{self.element.short}"

    def mirror(self) -> Struct:
        ranks = {"index": 1, "values": 2, "result": 2}
        tensors = {name: member_of(KernelOperand(name, "load", self.element), rank) for name, rank in ranks.items()}
        return struct("Scatter", **tensors, **{name: setting(name, c_int64) for name in ("count", "height", "width")})

    def types(self) -> str:
        types = self.position, self.element, F64 if F64 in (self.element, self.result) else F32, self.result
        return f"""\
static_assert(kRows == {_ROWS} && kThreads == {self.threads});
using Arguments = {template("Scatter", (f"elementwise::{each.short}" for each in types))};"""

    def body(self) -> str:
        return "arguments.run();"


class ScatterProblem(NamedTuple):
    positions: View
    """(J,)"""
    values: View
    """(J, N)"""
    result: View
    """(M, N). A row that no position names gets zeros, and a position out of range adds nothing."""

    def example(self) -> ScatterProblem:
        """There is nothing to choose."""
        return self


class ScatterFamily(Family[ScatterProblem]):
    def kernel(self, config: Config) -> Scatter:
        return Scatter(self.gpu.arch, *(view.dtype.storage for view in self.problem))

    def launches(self, schedule: Schedule, config: Config) -> None:
        index, values, result = self.problem
        (height, width), views = result.shape, {"index": index, "values": values, "result": result}
        settings = {BLOCKS: ceil_div(height, _ROWS), "count": index.shape[0], "height": height, "width": width}
        schedule.launches.append(Launch(self.kernel(config), LaunchArguments(settings, views)))
