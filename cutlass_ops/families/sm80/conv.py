"""The CUTLASS 2.x convolutions: the GEMM with iterators that gather the windows of an image."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

from cutlass_ops.arguments.cutlass_structs import PARALLEL, SERIAL, implicit_2x
from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.geometry import ConvKind
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.symbolic import ceil_div, largest, parts_within
from cutlass_ops.arguments.views import MAX_ALIGNMENT
from cutlass_ops.emitter.cpp import template
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.families.convolution import (
    FEW_CHANNELS,
    PIXELS,
    ConvProblem,
    ImplicitGemm,
    add_conv_launch,
    even_stride,
)
from cutlass_ops.families.family import Family
from cutlass_ops.families.fusion import direct_visitor
from cutlass_ops.families.problem import Config
from cutlass_ops.families.schedule import MAX_GRID_BATCHES, Schedule
from cutlass_ops.families.sm80.gemm import Gemm2x, kernel_2x, kernel_objection, pairing_objection, tile_configs
from cutlass_ops.families.stream_k import workspace_bytes

Iterators = Literal["Analytic", "Optimized", "FewChannels"]

_MAX_TAPS = 32
"""Along one axis, for the optimized iterators, which keep a bit for each."""


@dataclass(frozen=True)
class Conv2x(Gemm2x):
    kind: ConvKind
    iterators: Iterators

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/conv.hpp",)

    @property
    def name(self) -> str:
        return f"cutlass_ops_conv_2x_{self.a.dtype.short}_{self.tile.label}_{self.kind}_{self.iterators.lower()}"

    def mirror(self) -> Struct:
        return implicit_2x(self.visitor.operands)

    def _launcher(self) -> list[str]:
        choices = (f"Operator::k{self.kind.capitalize()}", f"IteratorAlgorithm::k{self.iterators}", self.a.vector)
        return [f"using Launcher = {template('ConvLauncherOf', ('StockKernel', 'EpilogueVisitor', *choices))};"]


def _iterators(problem: ConvProblem) -> Iterators:
    sizes = problem.sizes
    if problem.product[2] == 0:  # The others divide by the sizes.
        return "Analytic"
    if problem.kind == "fprop" and sizes["C"] * problem.a.dtype.bytes < FEW_CHANNELS:
        return "FewChannels"
    if problem.alignment < MAX_ALIGNMENT and problem.a.dtype is not F32:
        return "Analytic"
    if problem.kind == "wgrad":
        return "Analytic" if even_stride(problem.a, PIXELS) is None else "Optimized"
    is_plain = largest(sizes["R"], sizes["S"]) <= _MAX_TAPS and even_stride(problem.b, (1, 2)) is not None
    return "Optimized" if is_plain else "Analytic"


class Conv2xFamily(Family[ImplicitGemm]):
    api = 2

    def _fills_gpu(self, tile: Tile) -> bool:
        """wgrad has few tiles at any size, and fills the GPU with slices."""
        product = self.problem.product
        is_full = self.problem.conv.kind == "wgrad" or product.blocks(tile) >= self.gpu.sm_count
        return is_full and min(product.m, product.n) > 64

    def configs(self) -> list[Config]:
        return tile_configs(self.problem.product, self.asked, self._fills_gpu)

    def kernel(self, config: Config) -> Conv2x:
        conv, product = self.problem.conv, self.problem.product
        kind = functools.partial(Conv2x, kind=conv.kind, iterators=_iterators(conv))
        return kernel_2x(kind, product, self.problem.fitted(direct_visitor(product.fusion)), config, self.gpu)

    def problem_objection(self) -> str | None:
        if (groups := self.problem.conv.groups) > MAX_GRID_BATCHES:
            return f"a launch has at most {MAX_GRID_BATCHES} groups, not {groups}"
        return pairing_objection(self.problem.product)

    def objection(self, config: Config) -> str | None:
        return kernel_objection(self.kernel(config), self.gpu)

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, product = self.kernel(config), self.problem.product
        splits = parts_within(config.splits, ceil_div(product.k, kernel.tile.k), MAX_GRID_BATCHES)
        workspace = workspace_bytes(kernel, product.blocks(kernel.tile)) if splits > 1 else 0
        slices, mode = largest(splits, config.slices), PARALLEL if config.slices > 1 else SERIAL
        settings = {"split_k_slices": slices, "split_k_mode": mode}
        add_conv_launch(schedule, kernel, self.problem, product, settings, workspace=workspace)
