"""The table of families, and how one of their configs is chosen."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.emitter.kernels import Kernel
from cutlass_ops.families.convolution import ConvProblem, ImplicitGemm
from cutlass_ops.families.copy import CopyFamily, CopyProblem
from cutlass_ops.families.depthwise import DepthwiseFamily
from cutlass_ops.families.elementwise import ElementwiseFamily
from cutlass_ops.families.family import Family
from cutlass_ops.families.fold import FoldFamily, FoldProblem
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.families.groups import GroupedProblem
from cutlass_ops.families.problem import Config, GemmProblem, Gpu
from cutlass_ops.families.reduce import ReduceFamily, ReduceProblem
from cutlass_ops.families.routing import CombineFamily, CombineProblem, RouteFamily, RouteProblem
from cutlass_ops.families.rows import RowFamily, RowProblem
from cutlass_ops.families.scatter import ScatterFamily, ScatterProblem
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.families.sm80.conv import Conv2xFamily
from cutlass_ops.families.sm80.gemm import Gemm2xFamily
from cutlass_ops.families.sm80.grouped import Grouped2xFamily
from cutlass_ops.families.sm90.conv import HopperConvFamily
from cutlass_ops.families.sm90.gemm import HopperGemmFamily
from cutlass_ops.families.sm90.grouped import HopperGroupedFamily
from cutlass_ops.families.sm90.scaled import HopperScaledFamily
from cutlass_ops.families.stock import StockFamily

FAMILIES: dict[type, tuple[type[Family[Any]], ...]] = {
    GemmProblem: (HopperGemmFamily, HopperScaledFamily, StockFamily, Gemm2xFamily),
    GroupedProblem: (HopperGroupedFamily, Grouped2xFamily),
    ImplicitGemm: (HopperConvFamily, Conv2xFamily),
    ConvProblem: (DepthwiseFamily,),
    FoldProblem: (FoldFamily,),
    ReduceProblem: (ReduceFamily,),
    RowProblem: (RowFamily,),
    ScatterProblem: (ScatterFamily,),
    RouteProblem: (RouteFamily,),
    CombineProblem: (CombineFamily,),
    CopyProblem: (CopyFamily,),
    Fusion: (ElementwiseFamily,),
}
"""For each type of problem. The first family that has a legal config takes it."""


class Choice(NamedTuple):
    family: Family[Any]
    config: Config
    time: float
    alternatives: list[Kernel]
    """What the family would choose from at other sizes."""

    @property
    def kernel(self) -> Any:
        return self.family.kernel(self.config)

    def add_to(self, schedule: Schedule) -> None:
        schedule.time += self.time
        schedule.alternatives += self.alternatives
        self.family.launches(schedule, self.config)


def _cheapest(family: Family[Any]) -> Choice | str:
    if reason := family.problem_objection():
        return reason
    best, reasons, alternatives = None, [], []
    for config in family.configs():
        if reason := family.objection(config):
            reasons.append(reason)
            continue
        alternatives.append(family.kernel(config))
        estimate = family.cost(config, best.time if best else math.inf)
        if estimate.time < (best.time if best else math.inf):
            best = estimate
    reasons.append("its tiles are too many, or too short along K, for clusters to split them")
    return reasons[0] if best is None else Choice(family, best.config, best.time, alternatives)


def choose(problem: Any, asked: Config, gpu: Gpu) -> Choice | list[str]:
    """Or else why each family that `asked` allows has no config for the problem."""
    plain, plain_gpu, reasons = problem.example(), gpu.example(), []
    for kind in FAMILIES[type(problem)]:
        is_asked = kind.api is None or (asked.api in (None, kind.api) and asked.is_stock == kind.is_stock)
        if not (is_asked and kind.serves(plain)):
            continue
        found = _cheapest(kind(plain, asked, plain_gpu))
        if isinstance(found, Choice) and (plain is not problem or plain_gpu is not gpu):
            # An export has to require the winner's rules of its symbolic sizes, and those of no other config.
            family = kind(problem, asked, gpu)
            found = family.problem_objection() or family.objection(found.config) or found._replace(family=family)
        if isinstance(found, Choice):
            return found
        reasons.append(f"CUTLASS {kind.api}.x: {found}." if kind.api else f"{found}.")
    return reasons


def choose_on_hopper(problem: Any, asked: Config, gpu: Gpu) -> Choice | list[str]:
    """For a problem that only our own Hopper kernel can take."""
    if asked.api == 2 or asked.is_stock or asked.slices > 1:
        return ["Only our own Hopper kernel can do this, and not with parallel split-K."]
    return choose(problem, replace(asked, api=3), gpu)


def refusal(reasons: list[str], asked: Config) -> UnsupportedError:
    given = {"stock": True, "tile": asked.tile} if asked.is_stock else {"api": asked.api, "tile": asked.tile}
    names = [f"`{name}`" for name, value in given.items() if value is not None]
    if not names and asked.splits_k:
        names = ["`scheduler`", "`split_k`"]
    advice = (
        f"Leave out {' and '.join(names)} to let the library choose."
        if names
        else "Use fewer operands in the epilogue."
    )
    return UnsupportedError("\n".join(["No kernel fits this call.", *reasons, advice]))


def chosen(problem: Any, asked: Config, gpu: Gpu) -> Choice:
    """As `choose`, but it refuses a problem that no family takes."""
    if not isinstance(found := choose(problem, asked, gpu), Choice):
        raise refusal(found, asked)
    return found
