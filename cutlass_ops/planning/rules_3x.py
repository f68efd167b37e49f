"""Which Hopper kernels are legal for a problem."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cutlass_ops.arguments.dtypes import F32, F64, TF32
from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.views import MAX_ALIGNMENT
from cutlass_ops.emitter.gemm import Matrix, Pairs, WgmmaKernel
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.planning.gating import in_halves
from cutlass_ops.planning.hardware import HOPPER, Gpu
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.repacking import layout_of, readable_layout
from cutlass_ops.planning.routing import main_output
from cutlass_ops.planning.tma import tma_objection

Built = TypeVar("Built", bound=WgmmaKernel)

_MAX_ACCUMULATOR_REGISTERS = 208
_MAX_STAGES = 12
_SHARED_BYTES = Gpu.typical(HOPPER).shared_bytes


def _accumulator_registers(kernel: WgmmaKernel) -> int:
    return kernel.tile.m * kernel.tile.n * (1 + kernel.promotes) // kernel.team_threads


@functools.lru_cache(maxsize=1024)
def objection(kernel: WgmmaKernel) -> str | None:
    tile, (cluster_m, cluster_n) = kernel.tile, kernel.tile.cluster
    if kernel.shares_tiles and (tile.schedule != "cooperative" or tile.m < 128):
        nearest = f'Tile({max(tile.m, 128)}, {tile.n}, {tile.k}, schedule="cooperative")'
        return (
            f'stream-K and serial split-K need a cooperative tile, such as {nearest}; split_k=("parallel", n) takes any'
        )
    rows, columns = kernel.team_threads // (1 if kernel.pairs == "rows" else 2), 16 if kernel.output_n == tile.n else 32
    if tile.m not in (64, 128, 256) or tile.m % rows or tile.n % columns or tile.n > 256:
        return (
            f"a {tile.schedule} tile needs an m of {rows} to 256 in powers of two and an n that is a multiple of"
            f" {columns} up to 256, but it is {tile.label}"
        )
    widths = (kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    depths = [k for k in (16, 32, 64, 128, 256) if k * min(widths) >= 64 and k * max(widths) <= 512]
    if tile.k not in depths:
        return f"for these operands the tile's k must be among {tuple(depths)}, but it is {tile.k}"
    if kernel.promotes and tile.k > 128:
        return f"fp8 sums are promoted to f32 every 128 columns, so the tile's k cannot be {tile.k}"
    shares = (
        (kernel.output_m if kernel.a.layout == "row" else tile.k) / cluster_n,
        (kernel.output_n if kernel.b.layout == "row" else tile.k) / cluster_m,
    )
    if not {cluster_m, cluster_n} <= {1, 2, 4} or cluster_m * cluster_n > 8 or any(share % 8 for share in shares):
        return (
            "a cluster has 1, 2 or 4 blocks each way and 8 at most, and they share a tile in eights, which"
            f" {tile.cluster} cannot"
        )
    if (registers := _accumulator_registers(kernel)) > _MAX_ACCUMULATOR_REGISTERS:
        return (
            f"a {tile.schedule} tile of {tile.label} needs {registers} accumulator registers;"
            f" {_MAX_ACCUMULATOR_REGISTERS} fit"
        )
    stages = max(tile.stages or 0, 2)
    if (need := stages * kernel.stage_bytes + kernel.epilogue_bytes) > _SHARED_BYTES:
        return f"{stages} stages of {tile.label} need {need} B of shared memory; {kernel.arch} has {_SHARED_BYTES}"
    if stages != tile.stages or stages > 32:
        return f"the mainloop takes 2 to 32 stages, not {tile.stages}"
    return None


def _completed(kernel: Built) -> Built:
    """Fills in the schedule and the stages where the tile leaves them open."""

    def changed(tile: Tile) -> Built:
        return replace(kernel, tile=tile)

    if kernel.tile.schedule is None:
        fits = _accumulator_registers(changed(replace(kernel.tile, schedule="pingpong"))) <= _MAX_ACCUMULATOR_REGISTERS
        is_pingpong = fits and not kernel.shares_tiles
        kernel = changed(replace(kernel.tile, schedule="pingpong" if is_pingpong else "cooperative"))
    if kernel.tile.stages is None:
        stages = (_SHARED_BYTES - kernel.epilogue_bytes) // kernel.stage_bytes
        kernel = changed(replace(kernel.tile, stages=max(2, min(stages, _MAX_STAGES))))
    return kernel


@dataclass(frozen=True)
class Form:
    """A problem as a 3.x kernel sees it."""

    problem: GemmProblem
    uses_registers: bool
    """Whether the mainloop converts or transposes A, which ties the operands to their sides."""

    @property
    def pairs(self) -> Pairs | None:
        problem = self.problem
        return (
            "rows" if problem.second_a else "columns" if problem.second_b else problem.fusion.pairing and "interleaved"
        )

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(
            Matrix(view.dtype, readable_layout(view), MAX_ALIGNMENT) for view in (self.problem.a, self.problem.b)
        )

    @property
    def can_transpose(self) -> bool:
        return self.pairs != "interleaved" and not self.uses_registers

    def transposed(self) -> Form:
        return Form(self.problem.transposed(), self.uses_registers)


def _oriented(problem: GemmProblem) -> GemmProblem:
    """Only WGMMA's first operand can come through registers, to be converted or transposed there."""
    is_second = problem.b.dtype.bytes < problem.a.dtype.bytes or (
        problem.b.dtype is TF32 and readable_layout(problem.b) == "column"
    )
    return problem.transposed() if is_second else problem


def form_of(problem: GemmProblem, gpu: Gpu) -> Form | str:
    """Or why no 3.x kernel can take the problem, whatever its tile."""
    if gpu.arch != HOPPER:
        return f"its kernels need {HOPPER}, and the target is {gpu.arch}"
    if problem.a.dtype in (F32, F64):
        return "WGMMA has no f64, and takes f32 only with allow_tf32=True"
    main, operands = main_output(problem.fusion), {"A": problem.a, "B": problem.b}
    for name, view in (operands | ({main.view.buffer: main.view} if main else {})).items():
        if reason := tma_objection(view):
            return f"TMA cannot address {'the product' if name.startswith('<') else name}: {reason}"
    uses_registers = problem.is_mixed or (
        problem.a.dtype is TF32 and "column" in map(readable_layout, operands.values())
    )
    pairing = problem.fusion.pairing
    if pairing and uses_registers:
        return "a mainloop that converts or transposes an operand cannot pair columns"

    whole = _oriented(problem)
    if whole.b.dtype is TF32 and readable_layout(whole.b) == "column":
        return "tf32 needs A or B to be contiguous along K"
    if pairing is None or (pairing == "interleaved" and readable_layout(whole.b) == "column"):
        return Form(whole, uses_registers)
    halves = in_halves(whole)
    assert halves.second_b is not None
    if tma_objection(halves.b) or tma_objection(halves.second_b):
        return "TMA cannot address the two halves of B, because they are not aligned to 16 bytes"
    if layout_of(halves.b) != layout_of(halves.second_b):
        return "the two weights have different layouts"
    return Form(halves, uses_registers)


@functools.lru_cache(maxsize=1024)
def _kernel(kind: Callable[..., Built], /, *fields: Any, **own: Any) -> Built:
    """A new size then finds the objects of the one before, with all that they have worked out."""
    return _completed(kind(HOPPER, *fields, **own))


def kernel_for(
    kind: Callable[..., Built], form: Form, visitor: Visitor, tile: Tile, config: Config, /, **own: Any
) -> Built:
    """`own` has the fields that only this kind has. It may still meet an `objection`."""
    return _kernel(kind, *form.matrices, form.problem.accumulator, config.fast_accum, tile, visitor, form.pairs, **own)
