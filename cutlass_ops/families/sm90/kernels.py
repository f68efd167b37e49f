"""Our Hopper kernel as C++, with the mirror of its arguments: TMA and WGMMA, warp-specialised and persistent.

Its operands are "A" (batch, M, K) and "B" (batch, N, K). The settings "m" and "n" count outputs, and so only one branch
of each gated pair.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from ctypes import c_bool, c_int64, c_uint64
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cutlass_ops.arguments.dtypes import F16, I8, TF32, U4, DType
from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.mirror import Array, Field, Struct, Tuple, struct
from cutlass_ops.arguments.operands import (
    PROGRESS,
    WORKSPACE,
    KernelOperand,
    addend_of,
    divisor,
    operand_arguments,
    own_columns_of,
    pointer,
    second_of,
    setting,
)
from cutlass_ops.arguments.quantized import ROW_BLOCK
from cutlass_ops.arguments.sources import Boxes, ConstantValue, Encoded, Setting
from cutlass_ops.arguments.symbolic import round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT
from cutlass_ops.emitter.cpp import boolean, template
from cutlass_ops.emitter.kernels import CLUSTER_PARTS, DirectKernel, Matrix
from cutlass_ops.emitter.visitor import Placement, Staged, Team, alias_of, members_of, running
from cutlass_ops.families.sm90.copies import MAX_GROUP, Scaling, gathered_rows, joined
from cutlass_ops.families.sm90.rules import MAX_COLUMNS, MAX_STAGES, SHARED_BYTES, WgmmaKernel, macros_for

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
"""`cute::TMA::CacheHintSm90`"""

SHAPE = tuple(map(setting, "mnk"))
IS_ALONG_M = setting("is_along_m", c_bool)

STRIPES = struct(
    "Stripes",
    shape=Tuple((*SHAPE, setting("batches"))),
    **{name: setting(name) for name in ("slice", "width", "wide", "tail_width", "tiles_n", "stages")},
    **{name: setting(name, c_int64) for name in ("count", "striped")},
    **{name: divisor(name) for name in ("batch", "stripe", "breadth", "last_breadth", "down")},
    length=setting("length"),
    last_stripe=setting("last_stripe"),
    is_along_m=IS_ALONG_M,
    stage_bytes=setting("stage_bytes"),
)
CLUSTER_SPLIT_K = struct(
    "ClusterSplitK",
    order=STRIPES,
    parts=setting(CLUSTER_PARTS),
    **{name: setting(name) for name in ("owners", "share", "shares")},
)
STREAM_K = struct(
    "StreamK", order=STRIPES, shared=setting("shared_tiles"), sums=pointer(WORKSPACE), progress=pointer(PROGRESS)
)

MAX_PARTS = 8
"""Blocks in a cluster."""

_CONTROL_BYTES, _LINE_BYTES = 1024, 128
_MAX_CHUNK, _DECODED_REGISTERS = 128, 32
_MAX_GATHERING_N = 192
"""Four warpgroups start with 128 registers a thread, and ptxas wants one WGMMA to fit in those."""
MAX_WIDE_N = 320
"""A wider tile gains next to nothing over two of ping-pong."""
_MAX_UNROLLED_COST = 16
"""Of a formula. Unrolling gains up to a tenth where K is short, but next to nothing for a gated one."""
_PAIRS = {None: "kNoPairs", "rows": "kPairedRows", "columns": "kPairedColumns", "interleaved": "kInterleaved"}

BoxKinds = Literal["kWholeBoxes", "kShortLastBox", "kTailBoxes", "kRaggedK", "kNoBoxes"]
"""`Boxes` in operands.hpp"""


def instructions_of(width: int) -> tuple[int, ...]:
    """The columns of each that a tile takes. A second one starts with a line of B in either layout."""
    return (width,) if width <= MAX_COLUMNS else (MAX_COLUMNS // 2, width - MAX_COLUMNS // 2)


def _take_turns(windows: Sequence[KernelOperand]) -> bool:
    """Whether each subtile goes to one of them at most, so that one buffer serves all."""
    spans = sorted((first, first + heads * period) for first, heads, _, period in (each.constants for each in windows))
    is_apart = all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
    return is_apart and len({window.dtype for window in windows}) == 1


def operand_maps(a: Sequence[Boxes], b: Sequence[Boxes]) -> Struct:
    a_maps, b_maps = (Array(tuple(Field(Encoded, boxes) for boxes in each)) for each in (a, b))
    return struct("OperandMaps", a=a_maps, b=b_maps)


def tiled_loads(a: Sequence[Boxes], b: Sequence[Boxes]) -> Struct:
    return struct("TiledLoads", maps=operand_maps(a, b), hint_a=setting("hint_A", c_uint64), width=setting("width"))


class Ring(NamedTuple):
    """`Ring` in tile.hpp"""

    stages: int
    stage_bytes: int


class Side(NamedTuple):
    """One operand's stage."""

    operand: str
    matrix: Matrix
    rows: int
    """Of one branch."""
    branches: int
    depth: int
    sharing: int
    """The blocks of a cluster that each load a part of it."""

    @property
    def is_k_major(self) -> bool:
        return self.matrix.layout == "row"

    @property
    def line(self) -> int:
        """The elements that one has room for in shared memory, which are a power of two."""
        length = 1 << (self.depth - 1).bit_length() if self.is_k_major else self.rows
        return math.gcd(length, _LINE_BYTES // self.matrix.dtype.bytes)

    @property
    def bytes(self) -> int:
        depth = round_up(self.depth, self.line) if self.is_k_major else self.depth
        return self.rows * self.branches * depth * self.matrix.dtype.bytes

    @property
    def lines(self) -> int:
        """That one block loads."""
        return (self.rows if self.is_k_major else self.depth) // self.sharing


@dataclass(frozen=True)
class HopperGemm(WgmmaKernel, DirectKernel):
    """For a product or a batch of them. Its subclasses have other schedules and loads."""

    has_addend: bool = field(default=False, kw_only=True)
    scaling: Scaling | None = field(default=None, kw_only=True)
    positions: tuple[DType | None, ...] = field(default=(None, None), kw_only=True)
    """The type of those that gather A, and B."""
    is_elastic: bool = field(default=False, kw_only=True)
    """Whether each launch chooses the tiles' width."""
    is_split: bool = field(default=False, kw_only=True)
    """Whether the blocks of a cluster each take a stretch of one tile's K. Each launch chooses how many."""

    namespace = "sm90"
    uses_cutlass = waits_for_predecessor = True

    @property
    def name(self) -> str:
        features = {"scaled": self.scaling, "gathering": any(self.positions)}
        features |= {"elastic": self.is_elastic, "split": self.is_split}
        return "_".join([super().name, *(name for name, has in features.items() if has)])

    @property
    def threads(self) -> int:
        return 512 if any(self.positions) else 384

    @property
    def headers(self) -> tuple[str, ...]:
        copies = ["sm90/scaled.hpp"] if self.scaling else ["sm90/copies.hpp"] * any(self.positions)
        return (
            "sm90/gemm.hpp",
            *copies,
            *["sm90/split.hpp"] * self.is_split,
            *["sm90/lines.hpp"] * bool(self.visitor.find("line_store")),
        )

    @property
    def macros(self) -> tuple[str, ...]:
        return macros_for([self._chunk] if self.scaling else itertools.chain(*map(instructions_of, self.widths)))

    @property
    def cluster_size(self) -> int:
        return math.prod(self.tile.cluster)

    @property
    def promotes(self) -> bool:
        return super().promotes and not self.scaling

    @property
    def _chunk(self) -> int:
        """The columns of a scaled mainloop's partial sums."""
        return self.tile.n if self.tile.n <= _MAX_CHUNK else self.tile.n // 2

    @property
    def accumulator_registers(self) -> int:
        decoded = _DECODED_REGISTERS * (self.b.dtype.bytes == 2)
        return super().accumulator_registers + (self._chunk // 2 + decoded if self.scaling else 0)

    @property
    def max_n(self) -> int:
        is_plain = self._multiply == "kFromShared" and not (self.scaling or self.pairs or self.is_split)
        return MAX_WIDE_N if is_plain and self.tile.schedule == "cooperative" else MAX_COLUMNS

    def tile_objection(self) -> str | None:
        tile, blocks = self.tile, self.visitor.blocks
        if self.sides[1].lines > MAX_COLUMNS:
            return f"a block loads {MAX_COLUMNS} columns at most, so a tile of {tile.label} needs a cluster along M"
        if self.scaling and tile.k % MAX_GROUP:
            return f"for quantised operands the tile's k must be 128 or 256, but it is {tile.k}"
        if self.is_split and (tile.cluster != (1, 1) or (self.scaling and tile.schedule != "cooperative")):
            return "to split K in a cluster, a tile needs none of its own, and for quantised operands to be cooperative"
        if blocks and (self.output_n % ROW_BLOCK[1] if blocks == "row" else tile.schedule != "cooperative"):
            return f"the epilogue quantises blocks that a {tile.schedule} tile of {tile.label} would part"
        if any(self.positions) and not self.scaling and tile.n > _MAX_GATHERING_N:
            return f"a kernel that gathers has registers for a tile's n of {_MAX_GATHERING_N}, but it is {tile.n}"
        for side, position in zip(self.sides, self.positions, strict=True):
            if position and (
                side.line * side.matrix.dtype.bytes != _LINE_BYTES or (not side.is_k_major and tile.k > 128)
            ):
                return (
                    f"gathered rows are read {_LINE_BYTES} bytes at a time, which a tile of {tile.label} does not hold"
                )
        return None

    @property
    def _granule(self) -> int:
        """Of an elastic width. A box of 16 columns would be slow along a row-major matrix."""
        is_along = any(
            each.kind in ("tma_load", "tma_store") and each.layout == "row" for each in self.visitor.operands
        )
        return 32 if is_along else 16

    @cached_property
    def widths(self) -> range:
        """That a launch can give its tiles. A far narrower one would waste the stages."""
        if not self.is_elastic:
            return range(self.tile.n, self.tile.n + 1)
        if self.tile.n > MAX_COLUMNS:
            return range(MAX_COLUMNS + self._granule, self.tile.n + 1, self._granule)
        return range(max(self.tile.n // 4 // self._granule, 1) * self._granule, self.tile.n + 1, self._granule)

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        tile, a_branches, b_branches = self.tile, 1 + (self.pairs == "rows"), 1 + (self.pairs == "columns")
        depth = tile.k // 2 if self.a.dtype is U4 else tile.k
        return (
            Side("A", self.a, tile.m // a_branches, a_branches, depth, tile.cluster[1]),
            Side("B", self.b, tile.n // b_branches, b_branches, tile.k, tile.cluster[0]),
        )

    @property
    def _tile_bytes(self) -> int:
        return sum(side.bytes for side in self.sides)

    @property
    def stage_bytes(self) -> int:
        return self._tile_bytes + (self.scaling.stage_bytes(self.tile) if self.scaling else 0)

    @property
    def epilogue_bytes(self) -> int:
        """The scales of all stages are rounded up to a whole KiB."""
        return _CONTROL_BYTES * (2 if self.scaling else 1) + self._placement.bytes

    @cached_property
    def ring_bytes(self) -> int:
        """For all stages. An elastic kernel takes what there is, since narrower ones may fill it."""
        if self.is_elastic:
            return (SHARED_BYTES - self.epilogue_bytes) // _CONTROL_BYTES * _CONTROL_BYTES
        return round_up((self.tile.stages or 0) * self.stage_bytes, _CONTROL_BYTES)

    @cached_property
    def rings(self) -> dict[int, Ring]:
        """For each width. What narrower tiles leave unused at the end of a stage goes to the next."""
        if not self.is_elastic:
            return {self.tile.n: Ring(self.tile.stages or 1, self.stage_bytes)}
        b, rings = self.sides[1], {}
        for width in self.widths:
            unused = (b.rows - width) * b.line if b.is_k_major else (b.rows - round_up(width, b.line)) * b.depth
            size = self.stage_bytes - unused * b.matrix.dtype.bytes
            rings[width] = Ring(min(self.ring_bytes // size, MAX_STAGES), size)
        return rings

    @property
    def shared_bytes(self) -> int:
        """It has the barriers, the stages' tiles, their scales, and the epilogue."""
        return _CONTROL_BYTES + self.ring_bytes + self._placement.bytes

    def _boxes_of(self, side: Side) -> BoxKinds:
        return "kNoBoxes" if self.positions[side.operand == "B"] else self._box_kinds(side)

    def _box_kinds(self, side: Side) -> BoxKinds:
        if not side.is_k_major:
            return "kWholeBoxes"
        return "kTailBoxes" if side.operand == "B" and self.is_elastic else "kShortLastBox"

    def _operand_maps(self, side: Side) -> list[Boxes]:
        kinds, whole = self._boxes_of(side), ConstantValue(side.lines)
        heights: dict[BoxKinds, list[ConstantValue | Setting]] = {
            "kShortLastBox": [whole, Setting(f"{side.operand}.last_box")],
            "kTailBoxes": [Setting(f"{side.operand}.{box}_box") for box in ("wide", "last", "tail")],
            "kNoBoxes": [ConstantValue(0)],
        }
        return [
            Boxes(operand, side.matrix.dtype, side.matrix.layout, side.line, lines, kinds == "kRaggedK")
            for operand in (side.operand, second_of(side.operand))[: side.branches]
            for lines in heights.get(kinds, [whole])
        ]

    def _map_kind(self, operand: KernelOperand) -> str:
        return "kPixelMap" if operand.grouping == "pixels" else "kPlainMap"

    @cached_property
    def _staged_maps(self) -> dict[KernelOperand, Boxes]:
        """A narrowed tile ends with a whole box."""
        rows = self.team_threads // 2
        columns = min(self.widths.step, self.subtile_n) if self.is_elastic else self.subtile_n
        maps = {}
        for operand in self.visitor.operands:
            if operand.kind in ("tma_load", "tma_store"):
                along, lines = (columns, rows) if operand.layout == "row" else (rows, columns)
                line, is_ragged = (
                    min(along, _LINE_BYTES // operand.dtype.bytes),
                    self._map_kind(operand) == "kRaggedMap",
                )
                view = own_columns_of(operand.name) if operand.constants else operand.name
                maps[operand] = Boxes(view, operand.dtype, operand.layout, line, ConstantValue(lines), is_ragged)
        return maps

    @cached_property
    def _placement(self) -> Placement:
        elements, staged = self.team_threads // 2 * self.subtile_n, {}
        subtiles = self.output_m * self.output_n // elements
        if lined := self.visitor.find("line_store"):
            lines, length = (self.output_m, self.output_n)[:: 1 if lined.layout == "row" else -1]
            size = round_up(lines * (length * lined.dtype.bytes + MAX_ALIGNMENT), _CONTROL_BYTES)
            staged[lined.name] = Staged(f"LineStore<TileMap, {{element}}, {boolean(lined.layout == 'row')}>", size)
        windows = [operand for operand in self._staged_maps if operand.kind == "tma_store" and operand.constants]
        for operand, boxes in self._staged_maps.items():
            node, stages = (
                ("TmaLoad", min(subtiles, 4)) if operand.kind == "tma_load" else ("TmaStore", min(subtiles, 2))
            )
            assert isinstance(boxes.lines, ConstantValue)
            box = f"{boolean(operand.layout == 'row')}, {boxes.line}, {boxes.lines.value}, {self._map_kind(operand)}"
            text = f"{node}<TileMap, {{element}}, {box}>"
            wrapper = "Cycled" if operand.kind == "tma_load" else "Windowed"
            staged[operand.name] = Staged(
                f"{wrapper}<{{constants}}, {text}>" if operand.constants else text,
                stages * elements * operand.dtype.bytes,
                windows[0].name if operand in windows[1:] and _take_turns(windows) else None,
            )
        team = Team(self.output_m, self.output_n, self.team_threads // 32, 256 // self.team_threads)
        return Placement(self.visitor, team, staged)

    def _schedule(self) -> tuple[str, Struct]:
        """Its C++ type, and the mirror of its arguments."""
        name, mirror = ("ClusterSplitK", CLUSTER_SPLIT_K) if self.is_split else ("Stripes", STRIPES)
        return f"{name}<Tile, {boolean(self.is_elastic)}>", mirror

    def _loads(self) -> tuple[str, Struct]:
        """Likewise."""
        maps = [*map(self._operand_maps, self.sides)]
        copies = [gathered_rows(name, each) for name, each in zip("AB", self.positions, strict=True) if each]
        copies += self.scaling.copies({side.operand: side.branches for side in self.sides}) if self.scaling else []
        if copies:
            text, mirror = joined(copies)
            return f"AssistedLoads<Tile, A, B, {text}>", struct("Assisted", tiled=tiled_loads(*maps), copies=mirror)
        if not self.has_addend:
            return "TiledLoads<Tile, A, B>", tiled_loads(*maps)
        second = operand_maps(*([replace(boxes, operand=addend_of(boxes.operand)) for boxes in each] for each in maps))
        return "SummedLoads<Tile, A, B>", struct(
            "SummedLoads", first=tiled_loads(*maps), second=second, border=setting("border")
        )

    def _mirror_of(self, operand: KernelOperand) -> Struct:
        return operand_arguments(operand, self._staged_maps.get(operand))

    def mirror(self) -> Struct:
        operands = {operand.name: self._mirror_of(operand) for operand in self.visitor.operands}
        return struct("HopperArguments", schedule=self._schedule()[1], operands=self._loads()[1], **operands)

    @property
    def _multiply(self) -> str:
        if self.a.dtype.bytes < self.b.dtype.bytes:
            return "kToF16" if self.b.dtype is F16 else "kToBf16"
        if self.a.dtype is TF32 and self.a.layout == "column":
            return "kTransposing"
        return "kPromoting" if self.promotes else "kFromShared"

    def _atom(self, width: int) -> str:
        if width > MAX_COLUMNS:
            return template("SideBySide", map(self._atom, instructions_of(width)))
        source = "SS" if self._multiply in ("kFromShared", "kPromoting") else "RS"
        types: list[DType] = [self.accumulator, self.a.dtype if source == "SS" else self.b.dtype, self.b.dtype]
        atom = (
            f"gmma::MMA_64x{width}x{32 // self.b.dtype.bytes}_{''.join(each.short for each in types).upper()}_{source}"
        )
        if self.b.dtype.bytes == 2:
            return template(atom, (f"gmma::Major::{'K' if side.is_k_major else 'MN'}" for side in self.sides))
        return f"{atom}_TN" if self.b.dtype is I8 else f"{atom}_TN<>"

    def _operand(self, side: Side) -> str:
        sizes = (side.rows, side.branches, side.depth, side.line, side.sharing)
        arguments = (side.matrix.dtype.bytes, boolean(side.is_k_major), *sizes, self._boxes_of(side))
        return f"using {side.operand} = {template('Operand', arguments)};  // {side.matrix.dtype}"

    def _mainloop(self) -> str:
        if not self.scaling:
            atoms = map(self._atom, self.widths[::-1])
            return template("MainloopOf", (f"Tile, A, B, {self.accumulator.cpp}, {self._multiply}", *atoms))
        is_decoded = self.b.dtype.bytes == 2
        codes = {U4: "kUint4", I8: "kInt8"}.get(self.a.dtype, "kE4m3" if is_decoded else "kBothE4m3")
        parts = f"Tile, A, B, {self._multiply if is_decoded else 'kToF16'}, {codes}, AScales, Zeros, BScales"
        return template("ScaledMainloop", (parts, self._atom(self._chunk)))

    def types(self) -> str:
        tile, teams = self.tile, 256 // self.team_threads
        unrolls = boolean(self.visitor.formula.cost <= _MAX_UNROLLED_COST and not self.pairs)
        stages = self.rings[self.widths.start].stages
        shape = (tile.m, tile.n, tile.k, stages, *tile.cluster, teams, _PAIRS[self.pairs], self.subtile_n, unrolls)
        shifts = (operand.constants[0] for operand in self.visitor.shifted)
        scales = (
            self.scaling.aliases(tile, _CONTROL_BYTES + (tile.stages or 0) * self._tile_bytes) if self.scaling else ""
        )
        parts = ("Tile, Schedule, Loads, Mainloop, Formula", *map(alias_of, self.visitor.operands))
        return f"""\
// Sides, stages, cluster, teams, pairs, subtile width, whether the epilogue is unrolled, any shifts
using Tile = {template("TileOf", (*shape, *shifts))};
using TileMap = Tile::Map;
// Element bytes, whether it is K-major, rows, branches, depth, line, blocks that share it
{self._operand(self.sides[0])}
{self._operand(self.sides[1])}
{scales}using Schedule = {self._schedule()[0]};
using Loads = {self._loads()[0]};
using Mainloop = {self._mainloop()};

{self._placement.aliases(self.shared_bytes - self._placement.bytes)}

{self.visitor.functor()}

using Kernel = {template("Gemm", parts)};

struct Arguments {{
  Schedule::Arguments schedule;
  Loads::Arguments operands;
{members_of(self.visitor)}}};"""

    def body(self) -> str:
        return running(self.visitor, "schedule", "operands")


@dataclass(frozen=True)
class HopperStreamK(HopperGemm):
    """Its blocks share tiles along K, for stream-K and serial split-K alike."""

    variant = "_stream_k"
    shares_tiles = True

    def _schedule(self) -> tuple[str, Struct]:
        return "StreamK<Tile>", STREAM_K
