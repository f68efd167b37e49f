"""The kernels at the two ends of a mixture of experts. One sorts the routes, and one adds up each token's rows."""

from __future__ import annotations

from ctypes import c_int64
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import F32, F64, I32, DType
from cutlass_ops.arguments.mirror import Member, Struct, struct
from cutlass_ops.arguments.operands import KernelOperand, setting
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.cpp import template
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.families.elementwise import member_of
from cutlass_ops.families.family import Family
from cutlass_ops.families.problem import Config
from cutlass_ops.families.schedule import Launch, Schedule


def _tensors(rank: int, *names: str) -> dict[str, Member]:
    return {name: member_of(KernelOperand(name, "load", I32), rank) for name in names}


@dataclass(frozen=True)
class _RoutingKernel(DirectKernel):
    elements: tuple[DType, ...]

    namespace = "routing"
    uses_cutlass, waits_for_predecessor = False, True

    def _alias(self, name: str, *sizes: int) -> str:
        return f"using Arguments = {template(name, [*(f'elementwise::{e.short}' for e in self.elements), *sizes])};"

    def body(self) -> str:
        return "wait_for_predecessor();\n  arguments.run();"


@dataclass(frozen=True)
class Route(_RoutingKernel):
    threads = 1024

    @property
    def name(self) -> str:
        return "cutlass_ops_route"

    def mirror(self) -> Struct:
        sizes = {name: setting(name) for name in ("count", "top", "experts")}
        return struct("Route", **_tensors(1, *RouteProblem._fields[:-1]), **sizes)

    def types(self) -> str:
        return self._alias("Route", self.threads)


@dataclass(frozen=True)
class Combine(_RoutingKernel):
    vector: int

    threads = 256

    @property
    def name(self) -> str:
        return f"cutlass_ops_combine_{self.elements[0].short}"

    def mirror(self) -> Struct:
        sizes = {name: setting(name, c_int64) for name in ("count", "top", "height", "width")}
        return struct("Combine", **_tensors(2, *CombineProblem._fields), **sizes)

    def types(self) -> str:
        return self._alias("Combine", self.vector, self.threads)


class RouteProblem(NamedTuple):
    """All are vectors. The first two are read, and have `top` routes for each token."""

    ids: View
    weights: View
    ends: View
    tokens: View
    rows: View
    by_row: View
    top: int

    def example(self) -> RouteProblem:
        """There is nothing to choose."""
        return self


class RouteFamily(Family[RouteProblem]):
    def kernel(self, config: Config) -> Route:
        problem = self.problem
        return Route(self.gpu.arch, (problem.ids.dtype, problem.weights.dtype.storage, problem.by_row.dtype))

    def launches(self, schedule: Schedule, config: Config) -> None:
        views, (experts,) = self.problem._asdict(), self.problem.ends.shape
        settings = {
            BLOCKS: experts + 1,
            "count": self.problem.ids.shape[0],
            "top": views.pop("top"),
            "experts": experts,
        }
        schedule.launches.append(Launch(self.kernel(config), LaunchArguments(settings, views)))


class CombineProblem(NamedTuple):
    positions: View
    """(T, k) of int32"""
    values: View
    """(R, N)"""
    result: View
    """(T, N)"""

    def example(self) -> CombineProblem:
        """There is nothing to choose."""
        return self


class CombineFamily(Family[CombineProblem]):
    def kernel(self, config: Config) -> Combine:
        _, values, result = self.problem
        element, target = values.dtype.storage, result.dtype.storage
        is_aligned = all(each.has_layout("row") and each.alignment("row") == MAX_ALIGNMENT for each in (values, result))
        vector = MAX_ALIGNMENT // max(element.bytes, target.bytes) if is_aligned else 1
        return Combine(self.gpu.arch, (element, F64 if F64 in (element, target) else F32, target), vector)

    def launches(self, schedule: Schedule, config: Config) -> None:
        (positions, values, result), kernel = self.problem, self.kernel(config)
        height, width = result.shape[0], result.shape[1] // kernel.vector
        settings = {"count": values.shape[0], "top": positions.shape[1], "height": height, "width": width}
        arguments = LaunchArguments(
            {BLOCKS: ceil_div(height * width, kernel.threads), **settings}, self.problem._asdict()
        )
        schedule.launches.append(Launch(kernel, arguments))
