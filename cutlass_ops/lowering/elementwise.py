"""From a formula without a product to its launches: over tensors, or over the sum of partial products."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT
from cutlass_ops.arguments.operands import ColumnRanges
from cutlass_ops.arguments.symbolic import example, round_up
from cutlass_ops.arguments.views import View, layout_of
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.epilogues.slots import FEW_ROWS, LONG_ROW
from cutlass_ops.families.choosing import Choice, choose, chosen
from cutlass_ops.families.fusion import Fusion, FusionInput, FusionOutput, storing_accumulator
from cutlass_ops.families.problem import Config, GemmProblem, Gpu
from cutlass_ops.families.reduce import ReduceProblem
from cutlass_ops.families.rows import RowProblem
from cutlass_ops.families.schedule import SCRATCH, Schedule
from cutlass_ops.lowering.layouts import add_copy, collapse, merged_where_possible, merged_with_next, zero_empty_sums

_L2_LINE = 128
"""In bytes."""


def _in_memory_order(fusion: Fusion) -> Fusion:
    """The first output's order, with as few axes as the strides allow, but at least two."""
    main = fusion.outputs[0].view
    kept = (dim for dim in range(main.rank) if main.shape[dim] > 1)
    order = sorted(kept, key=lambda dim: -abs(example(main.strides[dim])))
    fusion = fusion.with_views(lambda view: view.arranged(order))
    fusion = merged_where_possible(fusion, len(order))
    return fusion.with_views(lambda view: view.arranged([*[None] * (2 - view.rank), *range(view.rank)]))


def schedule_formula(fusion: Fusion, config: Config, gpu: Gpu) -> Schedule:
    add_formula(schedule := Schedule(), fusion, gpu)
    return schedule


def _uncycled(schedule: Schedule, fusion: Fusion, gpu: Gpu) -> Fusion:
    """With a whole matrix for each input whose columns repeat."""

    def whole(source: FusionInput) -> FusionInput:
        if (table := source.own_columns) is None or not isinstance(source.origin, View):
            return source
        (*rows, columns), period = source.origin.shape, source.cycle[0]
        rounds = table.arranged([*range(len(rows)), None, -1]).broadcast((*rows, columns // period, table.shape[-1]))
        matrix = schedule.reserve(SCRATCH, table.dtype, (*rows, columns // period, period))
        add_copy(schedule, rounds, matrix, gpu)
        return source._replace(origin=merged_with_next(matrix, len(rows)), cycle=())

    return replace(fusion, inputs=tuple(map(whole, fusion.inputs))) if fusion.moves_columns else fusion


def add_formula(schedule: Schedule, fusion: Fusion, gpu: Gpu) -> None:
    """One that reads no accumulator."""
    if not fusion.outputs[0].view.size:
        zero_empty_sums(schedule, fusion, gpu)
        return
    fusion = _uncycled(schedule, fusion, gpu)
    if fusion.quantizes:
        _add_as_epilogue(schedule, fusion, gpu)
    elif not (fusion.totals or any(output.reduction for output in fusion.outputs)):
        if not isinstance(found := choose(_in_memory_order(fusion), Config(), gpu), Choice):
            raise UnsupportedError(f"{found[0]} Cut the function or the tensors in parts.")
        found.add_to(schedule)
    elif (rows := _as_rows(fusion)) is not None:
        chosen(RowProblem(rows), Config(), gpu).add_to(schedule)
    else:
        _add_as_epilogue(schedule, fusion, gpu)


def aligned_copy(schedule: Schedule, view: View, gpu: Gpu) -> View:
    """In the same layout, with lines that start where L2's do. A broadcast batch is copied once."""
    if layout_of(view) == "column":
        return aligned_copy(schedule, view.transposed(), gpu).transposed()
    *batch, lines, length = view.shape
    distinct = (*(1 if stride == 0 else extent for extent, stride in zip(batch, view.strides, strict=False)), lines)
    pitch = round_up(length, _L2_LINE // view.dtype.bytes)
    target = schedule.reserve(SCRATCH, view.dtype, (*distinct, pitch)).narrowed(-1, 0, length)
    copying = storing_accumulator(target)
    source = copying.inputs[0]._replace(origin=replace(view, shape=target.shape))
    add_formula(schedule, replace(copying, inputs=(source,)), gpu)
    return target.broadcast(view.shape)


def _as_rows(fusion: Fusion) -> Fusion | None:
    """With as few axes as the strides allow, if a row kernel takes its reductions and would fill the GPU."""
    *batch, _, _ = fusion.outputs[0].view.shape
    kept = [dim for dim, extent in enumerate(batch) if extent != 1]
    for output in (each for each in fusion.outputs if each.reduction):
        batches, rows, columns = output.reduced
        if output.reduction in ("argmax", "logsumexp") or rows == columns or (kept and batches != rows):
            return None
    fusion = merged_where_possible(fusion.with_views(lambda view: view.arranged([*kept, -2, -1])), len(kept) + 1)
    if fusion.totals:
        return fusion
    matrices = [view.example() for view in fusion.views if all(view.example().strides)]
    if matrices and all(view.rank == 2 and layout_of(view) == "column" for view in matrices):
        fusion = fusion.transposed()
    *outer, length = fusion.outputs[0].view.example().shape
    is_idle = math.prod(outer) < FEW_ROWS and length > LONG_ROW and any(o.reduced[2] for o in fusion.outputs)
    return None if is_idle else fusion


def _add_as_epilogue(schedule: Schedule, fusion: Fusion, gpu: Gpu) -> None:
    """Of a sum of no partial products. That kernel takes any reductions, and quantises."""
    *batch, m, n = fusion.outputs[0].view.shape
    unread = schedule.reserve(SCRATCH, F32, (1, 1))
    a, b = (unread.broadcast((*batch, extent, 1)) for extent in (m, n))
    fusion = collapse(GemmProblem(a, b, F32, fusion), MAX_EXTENT).fusion
    shape = fusion.outputs[0].view.shape
    add_reduce(schedule, View(SCRATCH, F32, (0, *shape), (*[0] * len(shape), 1)), fusion, gpu)


def _in_window(view: View, columns: ColumnRanges) -> View:
    """With an axis for the ranges, and one along each."""
    step, view = view.strides[-1], view.narrowed(-1, columns.first, columns.width)
    shape, strides = (*view.shape[:-1], columns.heads, columns.width), (*view.strides[:-1], columns.period * step, step)
    return replace(view, shape=shape, strides=strides)


def add_after_product(schedule: Schedule, fusion: Fusion, product: View, gpu: Gpu) -> None:
    """An epilogue on a product that lies in memory, with room around its rows for any shifts."""

    def stored(source: FusionInput) -> FusionInput:
        if fusion.pairing:
            return source._replace(origin=product.part(-1, PARTS[fusion.pairing][source.origin == "right"]))
        distance = source.shift.distance if source.shift else 0
        return source._replace(origin=product.narrowed(-1, distance, product.shape[-1]), shift=None)

    fusion = replace(
        fusion,
        inputs=tuple(stored(each) if isinstance(each.origin, str) else each for each in fusion.inputs),
        pairing=None,
    )
    fusion = _uncycled(schedule, fusion, gpu)
    for output in fusion.outputs:  # These come first, as the others may overwrite an operand.
        if output.columns is not None:
            part = fusion.only([output]).with_views(partial(_in_window, columns=output.columns))
            view = replace(part.outputs[0].view, strides=(*output.view.strides[:-1], *output.column_strides))
            add_formula(schedule, replace(part, outputs=(FusionOutput(output.name, view),)), gpu)
    if whole := [output for output in fusion.outputs if output.columns is None]:
        add_formula(schedule, fusion.only(whole), gpu)


def schedule_rows(problem: Callable[[View], object], fusion: Fusion, config: Config, gpu: Gpu) -> Schedule:
    """For a `problem` that adds rows into a matrix. The epilogue takes a kernel of its own, unless it only stores."""
    schedule, (output, *others) = Schedule(), fusion.outputs
    is_stored = not (others or output.reduction or output.columns) and len(fusion.formula.nodes) == 1
    sums = output.view if is_stored else schedule.reserve_matrices(fusion.formula.real, output.view.shape)
    if sums.size:
        chosen(problem(sums), Config(), gpu).add_to(schedule)
    if not is_stored:
        add_after_product(schedule, fusion, sums, gpu)
    return schedule


def add_reduce(schedule: Schedule, partials: View, fusion: Fusion, gpu: Gpu) -> None:
    """`partials` is (parts, ..., M, N), with at least one batch axis, which are those of the epilogue's views."""
    if math.prod(partials.shape[1:]) == 0:
        zero_empty_sums(schedule, fusion, gpu)
    else:
        chosen(ReduceProblem(partials, fusion), Config(), gpu).add_to(schedule)
