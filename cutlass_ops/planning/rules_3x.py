"""Which CUTLASS 3.x kernels are legal for a problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from cutlass_ops.arguments.dtypes import F32, F64, FP8, TF32
from cutlass_ops.arguments.views import MAX_ALIGNMENT
from cutlass_ops.emitter.gemm import Matrix
from cutlass_ops.emitter.gemm_3x import Gemm3x
from cutlass_ops.emitter.grouped import Grouped3x
from cutlass_ops.emitter.stream_k import StreamK3x
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.epilogue import Pairing
from cutlass_ops.planning.gating import member
from cutlass_ops.planning.hardware import HOPPER, Gpu
from cutlass_ops.planning.problem import Choices, GemmProblem
from cutlass_ops.planning.repacking import readable_layout
from cutlass_ops.planning.rounding import round_up
from cutlass_ops.planning.routing import main_output
from cutlass_ops.planning.tma import tma_objection

Kernel = TypeVar("Kernel", bound=Gemm3x)

_MOST_ACCUMULATOR_REGISTERS = 208
_MOST_STAGES = 12


def _epilogue_bytes(kernel: Gemm3x) -> int:
    """An upper bound on the shared memory that is not the mainloop's."""
    tile, subtile = kernel.tile, kernel.threads // 2 * kernel.subtile_n
    subtiles = tile.m * kernel.output_n // subtile
    c, d = kernel.visitor.port("C"), kernel.visitor.port("D")
    c_bytes, d_bytes = c.dtype.bytes if c else 0, d.dtype.bytes if d else 2
    stores, loads = min(subtiles, 2), min(subtiles, 4)
    shares = isinstance(kernel, Grouped3x) and c_bytes == d_bytes > 1  # The stock epilogue stores D from C's stages.
    if shares:
        loads, shares = max(loads, stores + 1), d is not None
    total = subtile * (loads * c_bytes + (0 if shares else stores * d_bytes))
    for port in kernel.visitor.ports:
        value_bytes = (
            port.partial.bytes if port.reduction else 8 if port.dtype.kind == "int" else max(port.dtype.bytes, 4)
        )
        warps = kernel.threads // 32
        total += {
            "tma_load": loads * subtile * port.dtype.bytes + 1024,
            "tma_store": stores * subtile * port.dtype.bytes + 1024,
            "row": kernel.output_n * value_bytes,
            "column": tile.m * value_bytes,
            "to_row": warps * kernel.output_n * value_bytes + 16,
            "to_column": warps * tile.m * value_bytes + 16,
            "to_scalar": warps * value_bytes + 16,
        }.get(port.route, 0)
    return round_up(total, 1024) + 1024  # The barriers come first, and the buffers are aligned to 1 KiB.


def _stage_bytes(kernel: Gemm3x) -> int:
    return kernel.tile.k * (kernel.tile.m * kernel.a.dtype.bytes + kernel.tile.n * kernel.b.dtype.bytes)


def _accumulator_registers(kernel: Gemm3x) -> int:
    copies = 2 if kernel.a.dtype in FP8 and not kernel.fast_accum else 1  # Exact fp8 sums are promoted to a second set.
    return kernel.tile.m * kernel.tile.n * copies // kernel.threads


def objection(kernel: Gemm3x, gpu: Gpu) -> str | None:
    tile, (cluster_m, cluster_n) = kernel.tile, kernel.tile.cluster
    if isinstance(kernel, StreamK3x) and (tile.schedule != "cooperative" or tile.m < 128):
        nearest = f'Tile({max(tile.m, 128)}, {tile.n}, {tile.k}, schedule="cooperative")'
        return (
            f'stream-K and serial split-K need a cooperative tile, such as {nearest}; split_k=("parallel", n) takes any'
        )
    rows, columns = kernel.threads // 2, 32 if kernel.pairing else 16
    if kernel.pairing == "halves" and kernel.b.layout == "column":
        columns = 128  # Each half must be whole swizzle atoms.
    if tile.m not in (64, 128, 256) or tile.m % rows or tile.n % columns or tile.n > 256:
        return (
            f"a {tile.schedule} tile needs an m of {rows} to 256 in powers of two and an n that is a multiple of"
            f" {columns} up to 256, but it is {tile.label}"
        )
    widths = (kernel.a.dtype.bytes, kernel.b.dtype.bytes)
    depths = [k for k in (16, 32, 64, 128, 256) if k * min(widths) >= 64 and k * max(widths) <= 512]
    if tile.k not in depths:
        return f"for these operands the tile's k must be among {tuple(depths)}, but it is {tile.k}"
    if kernel.a.dtype in FP8 and not kernel.fast_accum and tile.k > 128:
        return f"fp8 sums are promoted to f32 every 128 columns, so the tile's k cannot be {tile.k}"
    if not {cluster_m, cluster_n} <= {1, 2, 4} or cluster_m * cluster_n > 8 or kernel.output_n % (8 * cluster_m):
        return (
            "a cluster has 1, 2 or 4 blocks each way and 8 at most, and they share a tile in eights, which"
            f" {tile.cluster} cannot"
        )
    if (registers := _accumulator_registers(kernel)) > _MOST_ACCUMULATOR_REGISTERS:
        return (
            f"a {tile.schedule} tile of {tile.label} needs {registers} accumulator registers;"
            f" {_MOST_ACCUMULATOR_REGISTERS} fit"
        )
    stages = max(tile.stages or 0, 2)
    if (need := stages * _stage_bytes(kernel) + _epilogue_bytes(kernel)) > gpu.shared_bytes:
        return f"{stages} stages of {tile.label} need {need} B of shared memory; {gpu.arch} has {gpu.shared_bytes}"
    if stages != tile.stages or stages > 32:
        return f"the mainloop takes 2 to 32 stages, not {tile.stages}"
    return None


def _completed(kernel: Kernel, gpu: Gpu) -> Kernel:
    """Fills in the schedule and the stages where the tile leaves them open."""

    def changed(tile: Tile) -> Kernel:
        return replace(kernel, tile=tile)

    if kernel.tile.schedule is None:
        fits = _accumulator_registers(changed(replace(kernel.tile, schedule="pingpong"))) <= _MOST_ACCUMULATOR_REGISTERS
        is_pingpong = fits and not isinstance(kernel, StreamK3x)
        kernel = changed(replace(kernel.tile, schedule="pingpong" if is_pingpong else "cooperative"))
    if kernel.tile.stages is None:
        stages = (gpu.shared_bytes - _epilogue_bytes(kernel)) // _stage_bytes(kernel)
        kernel = changed(replace(kernel.tile, stages=max(2, min(stages, _MOST_STAGES))))
    return kernel


@dataclass(frozen=True)
class Form:
    """A problem as a 3.x kernel sees it."""

    whole: GemmProblem
    problem: GemmProblem
    """The same, except that of two halves B is only the first."""
    pairing: Pairing | None
    settings: Mapping[str, int]
    uses_registers: bool
    """Whether the mainloop converts or transposes A, which ties the operands to their sides."""

    @property
    def can_transpose(self) -> bool:
        return self.pairing is None and not self.uses_registers

    def transposed(self) -> Form:
        problem = self.whole.transposed()
        return replace(self, whole=problem, problem=problem)


def _oriented(problem: GemmProblem) -> GemmProblem:
    """Only WGMMA's first operand can come through registers, to be converted or transposed there."""
    is_second = problem.b.dtype.bytes < problem.a.dtype.bytes or (
        problem.b.dtype is TF32 and readable_layout(problem.b) == "column"
    )
    return problem.transposed() if is_second else problem


def in_halves(problem: GemmProblem) -> tuple[GemmProblem, dict[str, int]]:
    """B as the first members of the pairs, and the distance to the second."""
    left, right = member(problem, 0), member(problem, 1)
    return replace(problem, b=left), {"half_stride": right.offset - left.offset}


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
        return Form(whole, whole, pairing, {}, uses_registers)
    problem, settings = in_halves(whole)  # Both members are matrices of their own.
    if tma_objection(problem.b) or settings["half_stride"] * problem.b.dtype.bytes % MAX_ALIGNMENT:
        return "TMA cannot address the two halves of B, because they are not aligned to 16 bytes"
    return Form(whole, problem, "halves", settings, uses_registers)


def kernel_for(
    kind: Callable[..., Kernel], form: Form, visitor: Visitor, tile: Tile, choices: Choices, gpu: Gpu
) -> Kernel:
    """It may still meet an `objection`."""
    problem = form.problem
    a, b = (Matrix(view.dtype, readable_layout(view), MAX_ALIGNMENT) for view in (problem.a, problem.b))
    return _completed(kind(gpu.arch, a, b, problem.accumulator, choices.fast_accum, tile, visitor, form.pairing), gpu)


def hardware(gpu: Gpu) -> dict[str, int]:
    """The settings of `KernelHardwareInfo`. Without a count of clusters, CUTLASS estimates one."""
    return {"device": gpu.index, "sm_count": gpu.sm_count, "clusters": 0}
