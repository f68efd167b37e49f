"""What a WGMMA kernel can take, be it ours or CUTLASS's: what TMA can address, and which tiles fit an SM."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

from cutlass_ops.arguments.dtypes import BF16, F16, F32, F64, FP8, I8, I32, TF32, U8
from cutlass_ops.arguments.limits import MAX_EXTENT
from cutlass_ops.arguments.operands import SWITCHED, KernelOperand, OperandKind
from cutlass_ops.arguments.quantized import ROW_BLOCK
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View, is_padded, layout_of, readable_layout
from cutlass_ops.emitter.kernels import HOPPER, GemmKernel, Matrix, Tile
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.columns import COLUMN_GRANULE
from cutlass_ops.families.fusion import Fusion, direct_visitor, main_output, operand_views, own_columns
from cutlass_ops.families.problem import Config, GemmProblem, Gpu, in_halves

Pairs = Literal["rows", "columns", "interleaved"]
"""Where a gated tile has the branches of a pair: in the two halves of its rows or columns, or in adjacent columns."""

_LIGHT_KINDS = ("accumulator", "number", "scalar", "row", "column")

_USUAL_WIDTHS = frozenset({16, 32, 64, 96, 128, 192, 256})

_TMA_BUDGET = 16
"""Bytes of staging for each element of a subtile, beyond the first input's and output's. Other matrices bypass TMA."""
_STAGED: dict[OperandKind, tuple[OperandKind, int]] = {
    "load": ("tma_load", 4),
    "store": ("tma_store", 2),
}
"""With the stages of each."""
_SLOTS: dict[OperandKind, OperandKind] = {"load": "C", "store": "D"}
_STAGED_TYPES = (U8, I8, I32, *FP8, F16, BF16, F32, TF32)
"""An epilogue's matrix of any other type is loaded and stored by the threads, without TMA."""

MAX_COLUMNS = 256
"""Of a WGMMA instruction. A TMA box has as many lines at most."""
_MAX_ACCUMULATOR_REGISTERS = 208
_MIN_STAGES, MAX_STAGES = 3, 12
"""A line store gives way if it would leave fewer than the first."""
SHARED_BYTES = Gpu.typical(HOPPER).shared_bytes


def macros_for(widths: Iterable[int]) -> tuple[str, ...]:
    """CuTe has the WGMMA instructions of unusual widths in a further header, which takes a third of a second."""
    return () if _USUAL_WIDTHS.issuperset(widths) else ("CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",)


@dataclass(frozen=True)
class WgmmaKernel(GemmKernel):
    """What our Hopper kernel and CUTLASS's have in common."""

    pairs: Pairs | None
    """The tile's sides count both branches."""

    api = 3
    variant: ClassVar[str] = ""
    """What its name ends in."""
    shares_tiles: ClassVar[bool] = False
    """Whether several blocks may each take a stretch of one tile's K."""

    @property
    def name(self) -> str:
        return f"cutlass_ops_gemm_3x_{self.a.dtype.short}_{self.tile.label}_{self.tile.schedule}{self.variant}"

    @property
    def team_threads(self) -> int:
        """That share one tile."""
        return 256 if self.tile.schedule == "cooperative" else 128

    @property
    def output_m(self) -> int:
        return self.tile.m // 2 if self.pairs == "rows" else self.tile.m

    @property
    def output_n(self) -> int:
        return self.tile.n if self.pairs in (None, "rows") else self.tile.n // 2

    @property
    def subtile_n(self) -> int:
        """The epilogue stores a tile in pieces this wide, with a barrier for each."""
        if self.visitor.blocks == "row":
            return ROW_BLOCK[1]
        main = self.visitor.find("tma_store")
        moves_columns = any(operand.constants for operand in self.visitor.operands)
        if main and not moves_columns and self.output_n % 64 == 0 and self.team_threads == 128 and not self.pairs:
            # Wide pieces need more registers and shared memory, which further matrices and reductions would lack.
            is_light = self.tile.m > 64 and all(p is main or p.kind in _LIGHT_KINDS for p in self.visitor.operands)
            if main.dtype.bytes == 1 or (main.dtype.bytes == 2 and is_light):
                return 64
        return 32 if self.output_n % 32 == 0 else 16

    @property
    def promotes(self) -> bool:
        """Whether the tensor cores' sums are added to a second set, as exact fp8 needs."""
        return self.a.dtype in FP8 and not self.fast_accum

    @property
    def accumulator_registers(self) -> int:
        return self.tile.m * self.tile.n * (1 + self.promotes) // self.team_threads

    @property
    def depths(self) -> tuple[int, ...]:
        """What the tile's k can be."""
        sizes = (self.a.dtype.bytes, self.b.dtype.bytes)
        return tuple(k for k in (16, 32, 64, 128, 256) if k * min(sizes) >= 64 and k * max(sizes) <= 512)

    @property
    def max_n(self) -> int:
        """Of the tile."""
        return MAX_COLUMNS

    def tile_objection(self) -> str | None:
        """Beside those to any WGMMA kernel."""
        return None

    @property
    def stage_bytes(self) -> int:
        return self.tile.k * (self.tile.m * self.a.dtype.bytes + self.tile.n * self.b.dtype.bytes)

    @property
    @abstractmethod
    def epilogue_bytes(self) -> int:
        """An upper bound on the shared memory that is not the stages'."""


def tma_objection(view: View, is_operand: bool = False) -> str | None:
    """The lines of A and B may end anywhere, as TMA loads zeros past them."""
    layout = layout_of(view)
    if layout is None:
        return "it has no contiguous axis"
    unit, lines = (-1, -2) if layout == "row" else (-2, -1)
    whole = view.narrowed(unit, 0, MAX_ALIGNMENT) if is_operand or is_padded(view) else view
    if (alignment := whole.alignment(layout)) < MAX_ALIGNMENT:
        return f"its address, strides and contiguous extent are multiples of only {alignment} bytes, and TMA needs 16"
    if view.shape[lines] > 1 and view.strides[lines] < view.shape[unit]:
        return "its rows overlap"
    if any(
        stride * view.dtype.bytes >= 2**40
        for stride, extent in zip(view.strides, view.shape, strict=True)
        if extent > 1
    ):
        return "a stride is past TMA's limit of 2^40 bytes"
    return None


def _addressable(fusion: Fusion) -> tuple[Visitor, list[KernelOperand]]:
    """A visitor without TMA, and the operands that could have it. The default epilogue's C is first."""
    visitor, views = direct_visitor(fusion), operand_views(fusion)
    able = (
        replace(operand, layout=readable_layout(views[operand.name]))
        for operand in visitor.operands
        if operand.kind in ("load", "store")
        and operand.dtype in _STAGED_TYPES
        and not tma_objection(views[operand.name])
    )
    return visitor, sorted(able, key=lambda operand: operand.name != SWITCHED)


@functools.lru_cache(maxsize=1024)
def _interned(visitor: Visitor) -> Visitor:
    """Equal ones become one object, which is quick to compare."""
    return visitor


def _with_operands(visitor: Visitor, operands: Iterable[KernelOperand]) -> Visitor:
    named = {operand.name: operand for operand in operands}
    inputs, outputs = (
        tuple(named.get(operand.name, operand) for operand in each) for each in (visitor.inputs, visitor.outputs)
    )
    return _interned(Visitor(inputs, outputs, visitor.formula))


def _has_lines(view: View) -> bool:
    return view.dtype.storage in _STAGED_TYPES and layout_of(view) is not None


def tma_visitor(fusion: Fusion, stores_lines: bool = False) -> Visitor:
    """Moves every matrix that TMA can address onto it, as far as shared memory is to spare.

    With `stores_lines`, a main output that it cannot address passes through shared memory all the same.
    """
    (visitor, able), budget, main = _addressable(fusion), _TMA_BUDGET, main_output(fusion)
    staged: list[KernelOperand] = []
    if stores_lines and main and tma_objection(main.view) and _has_lines(main.view):
        (operand,) = (each for each in visitor.outputs if each.name == main.name)
        staged.append(replace(operand, kind="line_store", layout=readable_layout(main.view)))
    for operand in able:
        kind, stages = _STAGED[operand.kind]
        need = stages * operand.dtype.bytes * any(other.kind == kind for other in staged)
        if need <= budget:
            budget -= need
            staged.append(replace(operand, kind=kind))
    for operand, view in (
        (each, own_columns(fusion).get(each.name)) for each in visitor.outputs if each.kind == "window"
    ):
        first, heads, _, period = operand.constants
        is_aligned = math.gcd(first, period * (heads > 1)) % COLUMN_GRANULE == 0
        if (
            is_aligned
            and view
            and operand.dtype in (F16, BF16, F32)
            and layout_of(view) == "row"
            and not tma_objection(view)
        ):
            staged.append(replace(operand, kind="tma_store"))
    return _with_operands(visitor, staged)


def slot_visitor(fusion: Fusion) -> Visitor:
    """For a stock kernel, whose collective moves one input and one output. That output must be the last."""
    visitor, able = _addressable(fusion)
    slots = {_SLOTS[operand.kind]: operand for operand in reversed(able)}
    visitor = _with_operands(visitor, (replace(operand, kind=slot) for slot, operand in slots.items()))
    results = sorted(zip(visitor.outputs, visitor.formula.results, strict=True), key=lambda pair: pair[0].kind == "D")
    outputs, nodes = zip(*results, strict=True)
    return Visitor(visitor.inputs, outputs, replace(visitor.formula, results=nodes))


def k_step(problem: GemmProblem) -> int:
    """The usual tile.k: one line of shared memory."""
    return 128 // max(problem.a.dtype.bytes, problem.b.dtype.bytes)


Wgmma = TypeVar("Wgmma", bound=WgmmaKernel)


@functools.lru_cache(maxsize=1024)
def wgmma_objection(kernel: WgmmaKernel) -> str | None:
    tile, (cluster_m, cluster_n) = kernel.tile, kernel.tile.cluster
    if kernel.shares_tiles and (tile.schedule != "cooperative" or tile.m < 128):
        nearest = f'Tile({max(tile.m, 128)}, {tile.n}, {tile.k}, schedule="cooperative")'
        return (
            f'stream-K and serial split-K need a cooperative tile, such as {nearest}; split_k=("parallel", n) takes any'
        )
    rows, columns = kernel.team_threads // (1 if kernel.pairs == "rows" else 2), 16 if kernel.output_n == tile.n else 32
    if tile.m not in (64, 128, 256) or tile.m % rows or tile.n % columns or tile.n > kernel.max_n:
        return (
            f"a {tile.schedule} tile needs an m of {rows} to 256 in powers of two and an n that is a multiple of"
            f" {columns} up to {kernel.max_n}, but it is {tile.label}"
        )
    if any(not each.constants[1] or tile.n % each.constants[1] for each in kernel.visitor.shifted):
        return f"the epilogue reads columns that a tile of {tile.label} would part"
    if reason := kernel.tile_objection():
        return reason
    if tile.k not in kernel.depths:
        return f"for these operands the tile's k must be among {kernel.depths}, but it is {tile.k}"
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
    if (registers := kernel.accumulator_registers) > _MAX_ACCUMULATOR_REGISTERS:
        return (
            f"a {tile.schedule} tile of {tile.label} needs {registers} accumulator registers;"
            f" {_MAX_ACCUMULATOR_REGISTERS} fit"
        )
    stages = max(tile.stages or 0, 2)
    if (need := stages * kernel.stage_bytes + kernel.epilogue_bytes) > SHARED_BYTES:
        return f"{stages} stages of {tile.label} need {need} B of shared memory; {kernel.arch} has {SHARED_BYTES}"
    if stages != tile.stages or stages > 32:
        return f"the mainloop takes 2 to 32 stages, not {tile.stages}"
    return None


def _completed(kernel: Wgmma) -> Wgmma:
    """Fills in the schedule and the stages where the tile leaves them open."""

    def changed(tile: Tile) -> Wgmma:
        return replace(kernel, tile=tile)

    if kernel.tile.schedule is None:
        fits = changed(replace(kernel.tile, schedule="pingpong")).accumulator_registers <= _MAX_ACCUMULATOR_REGISTERS
        is_pingpong = fits and not kernel.shares_tiles
        kernel = changed(replace(kernel.tile, schedule="pingpong" if is_pingpong else "cooperative"))
    if kernel.tile.stages is None:
        stages = (SHARED_BYTES - kernel.epilogue_bytes) // kernel.stage_bytes
        kernel = changed(replace(kernel.tile, stages=max(2, min(stages, MAX_STAGES))))
    return kernel


@functools.lru_cache(maxsize=1024)
def _kernel(kind: Callable[..., Wgmma], /, *fields: Any, **own: Any) -> Wgmma:
    """A new size then finds the objects of the one before, with all that they have worked out."""
    kernel = _completed(whole := kind(HOPPER, *fields, **own))
    lined, stages = kernel.visitor.find("line_store"), whole.tile.stages or _MIN_STAGES
    if lined and stages * kernel.stage_bytes + kernel.epilogue_bytes > SHARED_BYTES:
        return _completed(
            replace(whole, visitor=_with_operands(whole.visitor, [replace(lined, kind="store", layout="row")]))
        )
    return kernel


def uses_registers(problem: GemmProblem) -> bool:
    """Whether the mainloop converts or transposes A, which ties the operands to their sides."""
    return problem.is_mixed or (problem.a.dtype is TF32 and "column" in map(readable_layout, (problem.a, problem.b)))


def pairs_of(problem: GemmProblem) -> Pairs | None:
    """Of one that has been `oriented`."""
    return "rows" if problem.second_a else "columns" if problem.second_b else problem.fusion.pairing and "interleaved"


def oriented(problem: GemmProblem) -> GemmProblem:
    """As a WGMMA kernel sees it. Only the first operand can come through registers, to be converted or transposed."""
    a, b, pairing = problem.a, problem.b, problem.fusion.pairing
    if problem.is_quantized and pairing:
        return in_halves(problem).transposed() if b.dtype.bytes < a.dtype.bytes else in_halves(problem)
    if b.dtype.bytes < a.dtype.bytes or (b.dtype is TF32 and readable_layout(b) == "column"):
        return problem.transposed()
    if pairing is None or (pairing == "interleaved" and readable_layout(b) == "column"):
        return problem
    return in_halves(problem)


def _gathering_objection(problem: GemmProblem) -> str | None:
    for view, gathering in zip((problem.a, problem.b), problem.gatherings, strict=True):
        if gathering and (
            layout_of(view) != ("row" if gathering.axis == -2 else "column")
            or tma_objection(gathering.whole(view))
            or not (gathering.extent > 0 and view.strides[gathering.axis] * view.dtype.bytes <= MAX_EXTENT)
            or is_padded(view)
        ):
            return f"the gathered rows of {view.buffer} are not contiguous, or not aligned to 16 bytes"
    if problem.a.dtype is TF32 or (problem.gatherings[1] and problem.fusion.pairing):
        return "it gathers neither tf32 nor the weights of a gated epilogue"
    if any(view.dtype.bytes == 1 for view in (problem.a, problem.b)) and "column" in map(
        layout_of, (problem.a, problem.b)
    ):
        return "with 8 bits, both operands have to be contiguous along K"
    return None


def operands_objection(problem: GemmProblem, gpu: Gpu, takes_odd_sizes: bool = False) -> str | None:
    """Why no WGMMA kernel can take the problem, whatever its tile.

    With `takes_odd_sizes`, the lines of A and B may end anywhere, and those of the output may also start anywhere.
    """
    if gpu.arch != HOPPER:
        return f"its kernels need {HOPPER}, and the target is {gpu.arch}"
    if problem.a.dtype in (F32, F64):
        return "WGMMA has no f64, and takes f32 only with allow_tf32=True"
    if any(problem.gatherings) and (reason := _gathering_objection(problem)):
        return reason
    for name, view in {"A": problem.a, "B": problem.b}.items():
        if reason := tma_objection(view, takes_odd_sizes and view.dtype.bytes == 2):
            return f"TMA cannot address {name}: {reason}"
    # A 2.x kernel stores any other output faster, but none takes quantised operands.
    main = None if problem.is_quantized else main_output(problem.fusion)
    if main and not (takes_odd_sizes and _has_lines(main.view)) and (reason := tma_objection(main.view)):
        return f"TMA cannot address {'the product' if main.view.buffer.startswith('<') else main.view.buffer}: {reason}"
    if problem.fusion.pairing and uses_registers(problem) and not problem.is_quantized:
        return "a mainloop that converts or transposes an operand cannot pair columns"
    if problem.fusion.moves_columns and (uses_registers(problem) or problem.accumulator is F16):
        return "a mainloop that converts or transposes an operand, or sums in f16, cannot move columns"
    for view in filter(None, (source.own_columns for source in problem.fusion.inputs)):
        if tma_objection(view) or layout_of(view) != "row":
            return f"TMA cannot address the rows of {view.buffer}"
    for view, first in zip(problem.addend, (problem.a, problem.b), strict=False):
        if tma_objection(view) or layout_of(view) != layout_of(first):
            return "the operands of the two products have different layouts"
    seen = oriented(problem)
    if seen.b.dtype is TF32 and readable_layout(seen.b) == "column":
        return "tf32 needs A or B to be contiguous along K"
    if seen.second_b and (tma_objection(seen.b) or tma_objection(seen.second_b)):
        return "TMA cannot address the two halves of B, because they are not aligned to 16 bytes"
    if seen.second_b and layout_of(seen.b) != layout_of(seen.second_b):
        return "the two weights have different layouts"
    return None


def wgmma_kernel(
    kind: Callable[..., Wgmma], seen: GemmProblem, visitor: Visitor, config: Config, /, **own: Any
) -> Wgmma:
    """For an `oriented` problem. `own` has the fields that only this kind has. It may still meet an objection."""
    a, b = (Matrix(view.dtype, readable_layout(view), MAX_ALIGNMENT) for view in (seen.a, seen.b))
    return _kernel(kind, a, b, seen.accumulator, config.fast_accum, config.tile, visitor, pairs_of(seen), **own)
