"""Chooses a grouped kernel. The problem that it looks at stands for all groups, with the least that they share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from cutlass_ops.arguments.ports import PRODUCT_KINDS, Grouping, KernelOperand
from cutlass_ops.arguments.sm90 import EVICT_NORMAL
from cutlass_ops.arguments.symbolic import ceil_div, example
from cutlass_ops.emitter.family import BLOCKS
from cutlass_ops.emitter.gemm import GemmKernel
from cutlass_ops.emitter.grouped import Grouped2x, HopperGrouped
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning import rules_2x, rules_3x
from cutlass_ops.planning.candidate import Candidate, first_candidate
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.menu_3x import k_step
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.routing import direct_visitor
from cutlass_ops.planning.timing_3x import wave_time
from cutlass_ops.planning.tma import tma_visitor

Sizes = tuple[float, int, int]
"""M, N and K. A fractional M is a mean over groups whose own are not known."""

Axis = Literal["m", "k"] | None
"""The one that running totals cut, or None for lists."""


def _grouped(visitor: Visitor, grouping: Grouping | None) -> Visitor:
    def fitted(operand: KernelOperand) -> KernelOperand:
        is_blind = operand.kind in PRODUCT_KINDS or (operand.kind == "number" and grouping == "stacked")
        return operand if is_blind else replace(operand, grouping=grouping)

    return replace(visitor, inputs=tuple(map(fitted, visitor.inputs)), outputs=tuple(map(fitted, visitor.outputs)))


def _tiles(kernel: GemmKernel, sizes: Sizes) -> float:
    (m, n, _), tile = sizes, kernel.tile
    rows, columns = tile.m * tile.cluster[0], tile.n * tile.cluster[1]
    # Of an unknown M, the last tile is half empty on average.
    down = ceil_div(m, rows) if isinstance(m, int) else max(m / rows + 0.5, min(m, 1))
    return down * ceil_div(n, columns) * tile.cluster[0] * tile.cluster[1]


def _default_tiles_3x(problem: GemmProblem) -> list[Tile]:
    """Clusters lie along N, because along M they would pad every group to two tiles."""
    k = k_step(problem)
    return [Tile(128, 128, k, cluster=(1, 2)), Tile(128, 192, k, cluster=(1, 2), schedule="pingpong")]


def _candidate_3x(groups: list[Sizes], cut: Axis, problem: GemmProblem, config: Config, gpu: Gpu) -> Candidate | str:
    form = rules_3x.form_of(problem, gpu)
    if isinstance(form, str):
        return form
    if form.uses_registers:
        return "its grouped kernel cannot convert or transpose an operand, as mixed types and such tf32 layouts need"
    visitor = _grouped(tma_visitor(form.problem.fusion), None if cut else "listed")
    tiles = [config.tile] if config.tile else _default_tiles_3x(problem)
    kernels = [rules_3x.kernel_for(HopperGrouped, form, visitor, tile, config, cut=cut) for tile in tiles]
    legal = tuple(kernel for kernel in kernels if rules_3x.objection(kernel) is None)
    if not legal:
        return rules_3x.objection(kernels[0]) or ""

    def time(kernel: HopperGrouped) -> float:
        each = [wave_time(kernel, sizes[2]) for sizes in groups]
        return (
            sum(_tiles(kernel, sizes) * one for sizes, one in zip(groups, each, strict=True)) / example(gpu.sm_count)
            + max(each) / 2
        )

    # Consecutive blocks walk along the shorter side, so that the other operand is read only once.
    is_along_m = sum(m for m, _, _ in groups) <= sum(n for _, n, _ in groups)
    kernel = min(legal, key=time)
    settings = {"is_along_m": is_along_m, "hint_A": EVICT_NORMAL, "width": kernel.output_n}
    settings[BLOCKS] = gpu.resident_blocks(kernel.cluster_size)
    return Candidate(kernel, form.problem, legal, len(groups), settings, time=time(kernel))


def _candidate_2x(groups: list[Sizes], cut: Axis, problem: GemmProblem, config: Config, gpu: Gpu) -> Candidate | str:
    grouping: Grouping | None = "listed" if cut is None else "stacked" if cut == "m" else None
    legal = rules_2x.legal_kernels(Grouped2x, problem, _grouped(direct_visitor(problem.fusion), grouping), config, gpu)
    if isinstance(legal, str):
        return legal
    rows = sum(m for m, _, _ in groups) / len(groups)
    is_full = sum(_tiles(legal[-1], sizes) for sizes in groups) >= example(gpu.sm_count)
    kernel = legal[-1 if is_full and min(rows, example(problem.n)) > 64 else 0]
    return Candidate(kernel, problem, legal, len(groups), {"blocks": rules_2x.resident_blocks(kernel, gpu)})


def grouped_candidate(
    problem: GemmProblem, groups: list[Sizes], cut: Axis, config: Config, gpu: Gpu
) -> Candidate | list[str]:
    """The kernel to use, or why each generation has none."""
    families: dict[int, Callable[..., Candidate | str]] = {3: _candidate_3x, 2: _candidate_2x}
    offers = {api: functools.partial(offer, groups, cut) for api, offer in families.items()}
    return first_candidate(offers, problem, config, gpu)
