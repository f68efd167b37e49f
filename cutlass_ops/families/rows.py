"""The row kernel: a formula that reduces along the last axis and goes on with the totals, or sums the columns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from ctypes import c_int64
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass_ops.arguments.mirror import Array, Struct, struct
from cutlass_ops.arguments.operands import KernelOperand, divisor, divisor_settings, setting
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div, example, largest, round_up, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.cpp import boolean, template, value_type
from cutlass_ops.emitter.formula import Formula
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.graph import Input, Node
from cutlass_ops.families.elementwise import Pattern, member_of, member_type, node_of, pattern_of, vector_for
from cutlass_ops.families.family import Family
from cutlass_ops.families.fusion import Fusion, FusionInput, FusionOutput, direct_visitor, operand_views, total_of
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import SCRATCH, Launch, Schedule, launch_arguments

_MAX_TEAM, _MAX_VECTOR, _FEW_THREADS = 512, 8, 128
_SUMMING_THREADS = 384
"""On an SM. More of them would leave too few registers for a row's values beside the sums of its columns."""
_IN_FLIGHT = 4
"""Vectors that a thread loads before it uses the first."""
_RESERVED_BYTES, _MAX_STAGED_BYTES = 80, 128 * 1024
"""Of shared memory: what each thread may need for sums, and the most that a block stages."""


class Teams(NamedTuple):
    """How a block's threads share rows. `RowsOf` in rows.hpp explains it."""

    vector: int
    vectors: int
    at_once: int
    team: int
    teams: int
    resident: int
    """The blocks that stay on each SM, and take one turn after another. With 0, a block takes one turn."""
    streams: bool = False

    @property
    def threads(self) -> int:
        return self.team * self.teams

    @property
    def span(self) -> int:
        """The columns that a team holds at a time."""
        return self.vector * self.vectors * self.team


@dataclass(frozen=True)
class RowKernel(DirectKernel):
    visitor: Visitor
    patterns: tuple[tuple[Pattern, str], ...]
    """For each operand, with any class of rows.hpp that wraps its load."""
    rank: int
    walk: Teams
    has_short_vectors: bool
    staged_bytes: int

    namespace = "rows"
    uses_cutlass = False
    waits_for_predecessor = True

    @property
    def threads(self) -> int:
        return self.walk.threads

    @property
    def shared_bytes(self) -> int:
        return self.staged_bytes

    @property
    def resident_blocks(self) -> int:
        return self.walk.resident

    @property
    def name(self) -> str:
        return f"cutlass_ops_rows_{self.walk.teams}_of_{self.walk.span}{'_streaming' * self.walk.streams}"

    @property
    def _passed(self) -> list[KernelOperand]:
        return [operand for operand in self.visitor.operands if operand.kind not in ("total", "term")]

    def mirror(self) -> Struct:
        extents = {name: setting(name, c_int64) for name in ("rows", "columns", "groups")}
        along = Array(tuple(divisor(f"along{axis}") for axis in range(self.rank - 1)))
        space = struct("Rows", **extents, chunks=divisor("chunks"), along=along)
        return struct("RowArguments", space=space, **{each.name: member_of(each, self.rank) for each in self._passed})

    def types(self) -> str:
        outputs, walk = self.visitor.outputs, self.walk
        last = max((operand.constants[0] + 1 for operand in outputs if operand.kind == "term"), default=0)
        has_row_outputs = any(each.kind == "to_column" and each.reduction != "first" for each in outputs)
        flags = map(
            boolean, (walk.streams, walk.resident > 0 and not walk.streams, self.has_short_vectors, has_row_outputs)
        )
        members = "".join(f"  {member_type(operand, self.rank)} {operand.name};\n" for operand in self._passed)
        return f"""\
// Rank, vector, vectors, rows at once, team, teams, last phase,
// and whether it streams, loads early, has short vectors, and stores reductions of rows
using Walk = {template("RowsOf", (self.rank, *walk[:5], last, *flags))};

struct Arguments {{
  Rows<{self.rank}> space;
{members}}};"""

    def device_code(self) -> str:
        return self.visitor.definition()

    def _node(self, number: int, operand: KernelOperand) -> str:
        name, element, partial = operand.name, operand.dtype.short, value_type(operand.partial.kind, operand.partial)
        reducing, tensor = f"Walk, {(operand.reduction or '').capitalize()}, {partial}", f"arguments.{name}"
        if operand.kind == "total":
            return f"Total<Walk, {partial}>{{{{}}, of_{name}}}"
        if operand.kind == "term":
            return f"Term<{reducing}, {operand.constants[0]}, {number}>{{{{}}, of_{name.removesuffix('_term')}}}"
        if operand.reduction == "first":
            return f"PerRow<Walk, {partial}, {element}>{{{{}}, {tensor}}}"
        if operand.kind == "to_column":
            return f"ToColumn<{reducing}, {number}, {element}>{{{{{{}}, of_{name}}}, {tensor}}}"
        if operand.kind == "to_row":
            return f"ToRow<{reducing}, {element}>{{{{}}, {tensor}}}"
        return node_of(operand, self.patterns[number][0], number, self.patterns[number][1])

    def body(self) -> str:
        operands = self.visitor.operands
        totals = "".join(
            f"Totals<Walk, {value_type(each.partial.kind, each.partial)}> of_{each.name};\n  "
            for each in operands
            if each.kind in ("total", "to_column") and each.reduction != "first"
        )
        nodes = "".join(f",\n      {self._node(*each)}" for each in enumerate(operands))
        return f"{totals}Walk::run(arguments.space, [](auto&&... values) {{ formula(values...); }}{nodes});"


class RowProblem(NamedTuple):
    fusion: Fusion
    """Each reduction is of the last axis, or of all the others."""
    is_finishing: bool = False
    """Whether it sums another row kernel's partial sums, and so has to give each column to one block."""

    def example(self) -> RowProblem:
        return self if (plain := self.fusion.example()) is self.fusion else RowProblem(plain, self.is_finishing)


def _sums_columns(output: FusionOutput) -> bool:
    return output.reduced[1]


def _down_columns(vector: int, count: int, matrices: int, sums: int, is_finishing: bool) -> Teams:
    """For `count` vectors in a row, none of which is reduced."""
    team = min(1 << (count - 1).bit_length(), 8 if is_finishing else 32)
    if is_finishing:
        return Teams(vector, 1, max(_IN_FLIGHT // matrices, 1), team, _MAX_TEAM // team, 0)
    return Teams(vector, 1, 2 if matrices == 1 else 1, team, _MAX_TEAM // team, 2 if matrices + sums <= 3 else 1)


def _team(count: int, vectors: int) -> int:
    threads = ceil_div(count, vectors)
    return round_up(threads, 32) if threads > 32 else 1 << (threads - 1).bit_length()


def _shares(count: int, most: int, threads: int) -> list[tuple[int, int]]:
    """The vectors of a thread, with its team, that leave the fewest lanes idle."""
    every = [(n, team) for n in range(1, most + 1) if (team := _team(count, n)) <= threads and (n == 1 or team >= 32)]
    return [share for share in every if math.prod(share) == min(map(math.prod, every))]


def _along_rows(vector: int, count: int, matrices: int, sums: int, repeated: int) -> Teams:
    """Few threads to a row save barriers, but each vector of a thread needs registers for every column sum."""
    shares = _shares(count, 3, _SUMMING_THREADS) if sums else _shares(count, 2 if matrices > 2 else 4, _MAX_TEAM)
    if not shares:
        return Teams(vector, 2, 1, _MAX_TEAM, 1, 2, streams=True)
    if sums:
        vectors, team = min(shares, key=lambda share: (share[1] > 32, abs(share[0] - 2)))
        fitting = _SUMMING_THREADS // team
        at_once = max((2 if fitting * team <= 256 else 1) * _IN_FLIGHT // (vectors * matrices), 1)
        return Teams(vector, vectors, at_once, team, *((fitting, 1) if team <= _FEW_THREADS else (1, fitting)))
    # Many small blocks hide each other's waits. Larger ones have to load their next rows early, and so do those that
    # would spend their time on loading the `repeated` rows, such as a layer norm's scale and shift.
    if repeated > 1 and matrices == 1 and count > 256 and (shorter := _shares(count, 3, 256)):
        vectors, team = shorter[-1]
        return Teams(vector, vectors, 1, team, 1, 768 // team)
    vectors, team = shares[-1]
    at_once, resident = max(_IN_FLIGHT // (vectors * matrices), 1), 0 if team <= _FEW_THREADS else _MAX_TEAM // team
    return Teams(vector, vectors, at_once, team, max(_FEW_THREADS // team, 1), resident)


class RowFamily(Family[RowProblem]):
    def __init__(self, problem: RowProblem, asked: Config, gpu: Gpu) -> None:
        super().__init__(problem, asked, gpu)
        fusion = problem.fusion
        self._shape, self._sums = fusion.outputs[0].view.shape, [*filter(_sums_columns, fusion.outputs)]
        self._has_whole_rows = bool(fusion.totals) or any(output.reduced[2] for output in fusion.outputs)
        self._kernel = self._only_kernel()

    def _visitor(self) -> Visitor:
        fusion, visitor = self.problem.fusion, direct_visitor(self.problem.fusion)
        inputs = [each if each.kind in ("number", "index") else replace(each, kind="load") for each in visitor.inputs]
        is_partial = not self.problem.is_finishing
        outputs = [replace(o, dtype=o.partial) if o.kind == "to_row" and is_partial else o for o in visitor.outputs]
        for number, (reduction, dtype, phase) in enumerate(fusion.totals):
            inputs.append(total := KernelOperand(total_of(number), "total", dtype, reduction=reduction, partial=dtype))
            outputs.append(replace(total, name=f"{total.name}_term", kind="term", constants=(phase,)))
        return Visitor(tuple(inputs), tuple(outputs), fusion.formula)

    def _wrappers(self, loaded: Mapping[str, View], walk: Teams) -> tuple[dict[str, str], int]:
        """How each tensor is loaded, and the shared memory that this takes."""
        wrappers, used = {}, 0
        room = min(self.gpu.shared_bytes // max(walk.resident, 1) - _RESERVED_BYTES * walk.threads, _MAX_STAGED_BYTES)
        for name, view in loaded.items():
            word = walk.vector * view.dtype.bytes
            size, is_early = 2 * walk.vectors * walk.at_once * walk.threads * word, walk.resident and not walk.streams
            if not any(view.strides[:-1]):
                wrappers[name] = "Once<Walk, "
            elif is_early and pattern_of(view) == "Repeated":
                wrappers[name] = "Queued<Walk, "
            elif is_early and pattern_of(view) == "Packed" and word >= 4 and used + size <= room:
                wrappers[name], used = f"Staged<Walk, {used}, ", used + size
        return wrappers, used

    def _only_kernel(self) -> RowKernel:
        visitor, every, columns = self._visitor(), operand_views(self.problem.fusion), self._shape[-1]
        views = {each.name: every[each.name] for each in visitor.operands if each.kind in ("load", "store")}
        patterns = {name: pattern_of(view) for name, view in views.items()}
        vector = min(vector_for(views, patterns), _MAX_VECTOR)
        loaded = {each.name: views[each.name] for each in visitor.inputs if each.name in views}
        matrices = sum(bool(view.strides[-1] and any(view.strides[:-1])) for view in loaded.values())
        sizes = vector, ceil_div(example(columns), vector), max(matrices, 1)
        if self._has_whole_rows:
            repeated = sum(bool(view.strides[-1] and not any(view.strides[:-1])) for view in loaded.values())
            walk = _along_rows(*sizes, len(self._sums), repeated)
        else:
            walk = _down_columns(*sizes, len(self._sums), self.problem.is_finishing)
        wrappers, staged = self._wrappers(loaded, walk)
        each = tuple((patterns.get(o.name, "Repeated"), wrappers.get(o.name, "")) for o in visitor.operands)
        return RowKernel(self.gpu.arch, visitor, each, len(self._shape), walk, columns % vector != 0, staged)

    def kernel(self, config: Config) -> RowKernel:
        return self._kernel

    def objection(self, config: Config) -> str | None:
        walk = self._kernel.walk
        if self._has_whole_rows and not walk.streams and self._shape[-1] > walk.span:
            return f"a team holds {walk.span} columns"
        return None

    def _finishing(self, partials: Mapping[str, View]) -> RowProblem:
        inputs = tuple(FusionInput(f"in_{n}", view.dtype, view) for n, view in enumerate(partials.values()))
        nodes = tuple(Node(Input(source.name), (), (), source.dtype) for source in inputs)
        formula = Formula(nodes, tuple(range(len(nodes))), self.problem.fusion.formula.real, is_fast=False)
        outputs = (
            o._replace(name=f"out_{n}", view=o.view.arranged([None, -1]).broadcast(partials[o.name].shape))
            for n, o in enumerate(self._sums)
        )
        return RowProblem(Fusion(inputs, tuple(outputs), formula), is_finishing=True)

    def _in_two(self, schedule: Schedule) -> list[Fusion]:
        """Rows that are too long to hold leave no registers for column sums. Their totals then go through memory."""
        fusion, shape = self.problem.fusion, self._shape
        formula, count = fusion.formula, len(fusion.outputs)
        per_row, others = ([o for o in fusion.outputs if o.reduced[2] == wanted] for wanted in (True, False))
        stores, loads = [], []
        for number, total in enumerate(fusion.totals):
            view = schedule.reserve(SCRATCH, total.partial, (*shape[:-1], 1)).broadcast(shape)
            stores.append(FusionOutput(f"out_{count + number}", view, "first", (False, False, True), total.partial))
            loads.append(FusionInput(total_of(number), total.partial, view))
        plain = replace(fusion, totals=(), formula=replace(formula, results=formula.results[:count]))
        totals = (next(i for i, node in enumerate(formula.nodes) if node.op == Input(each.name)) for each in loads)
        results = (*plain.only(per_row).formula.results, *totals, *formula.results[count:])
        first = replace(fusion, outputs=(*per_row, *stores), formula=replace(formula, results=results))
        return [first, replace(plain.only(others), inputs=(*fusion.inputs, *loads))]

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, (*outer, columns), (fusion, is_finishing) = self._kernel, self._shape, self.problem
        walk, rows = kernel.walk, math.prod(outer)
        if walk.streams and self._sums:
            for each in self._in_two(schedule):
                RowFamily(RowProblem(each), config, self.gpu).launches(schedule, config)
            return
        chunks = 1 if self._has_whole_rows else ceil_div(columns, walk.span)
        most = (
            largest(self.gpu.sm_count * walk.resident // chunks, 1) if walk.resident else 1 if is_finishing else 2**30
        )
        groups = smallest(ceil_div(rows, walk.teams * walk.at_once), most)
        settings = {BLOCKS: groups * chunks, "rows": rows, "columns": columns, "groups": groups}
        settings |= divisor_settings("chunks", chunks)
        for axis, extent in enumerate(outer):
            settings |= divisor_settings(f"along{axis}", extent if axis else 1)
        sums = () if is_finishing else self._sums
        partials = {each.name: schedule.reserve_matrices(each.partial, (groups, columns)) for each in sums}
        views = {name: view.arranged([0, *[None] * (len(outer) - 1), 1]) for name, view in partials.items()}
        schedule.launches.append(Launch(kernel, launch_arguments(fusion, LaunchArguments(settings, views), {})))
        if partials:
            RowFamily(self._finishing(partials), config, self.gpu).launches(schedule, config)
