"""From a GEMM problem to its launches."""

from __future__ import annotations

import math
from dataclasses import replace

from cutlass_ops.arguments.dtypes import TF32
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.graph import PARTS
from cutlass_ops.planning import rules_2x, rules_3x
from cutlass_ops.planning.batching import collapse, slices
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.fusion import Product, storing_accumulator
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices, GemmProblem
from cutlass_ops.planning.repacking import add_copy, k_major_copy, layout_of, with_readable_operands, with_zero_operands
from cutlass_ops.planning.routing import bind, reduction_workspace
from cutlass_ops.planning.schedule import SCRATCH, Launch, Schedule

MOST_EXTENT = 2**31 - 2**14
"""Kernels count in int32, and round an extent up to whole tiles, clusters and swizzles."""

_FAMILIES = {3: rules_3x.candidate, 2: rules_2x.candidate}
"""The fastest first."""


def schedule_gemm(problem: GemmProblem, choices: Choices, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    if 0 in (*problem.batch, problem.m, problem.n):
        _zero_empty_sums(schedule, problem, gpu)
        return schedule
    if problem.k == 0:
        problem = with_zero_operands(schedule, problem)
    problem = with_readable_operands(schedule, collapse(problem, MOST_EXTENT), gpu)
    if choices.api == 3 and problem.a.dtype is TF32 and layout_of(problem.a) == layout_of(problem.b) == "column":
        problem = replace(problem, b=k_major_copy(schedule, problem.b, gpu))
    _add_gemm(schedule, problem, choices, gpu)
    return schedule


def _zero_empty_sums(schedule: Schedule, problem: GemmProblem, gpu: Gpu) -> None:
    for sink in problem.fusion.sinks:
        reduced = (sink.reduced[0],) * len(problem.batch) + sink.reduced[1:]
        shape = tuple(1 if gone else extent for gone, extent in zip(reduced, sink.view.shape, strict=True))
        if math.prod(shape):
            target = replace(sink.view, shape=shape).arranged([None, *range(len(shape))])
            add_copy(schedule, replace(target, shape=(*target.shape[:-1], 0)), target, gpu)


def _add_gemm(schedule: Schedule, problem: GemmProblem, choices: Choices, gpu: Gpu) -> None:
    reasons = []
    for api, offer in _FAMILIES.items():
        if choices.api in (None, api):
            found = offer(problem, choices, gpu)
            if isinstance(found, Candidate):
                _add_launches(schedule, found)
                return
            reasons.append(f"CUTLASS {api}.x: {found}.")
    if problem.fusion.pairing is not None:
        _add_gated_in_two(schedule, problem, choices, gpu)
        return
    given = [f"`{name}`" for name in ("api", "tile") if getattr(choices, name) is not None]
    advice = (
        f"Leave out {' and '.join(given)} to let the library choose."
        if given
        else "Use fewer operands in the epilogue."
    )
    raise UnsupportedError("\n".join(["No kernel fits this call.", *reasons, advice]))


def _add_launches(schedule: Schedule, candidate: Candidate) -> None:
    kernel, problem = candidate.kernel, candidate.problem
    shared = reduction_workspace(schedule, problem, kernel.visitor, (kernel.tile.m, kernel.output_n))
    for first, cut in slices(problem.batch, candidate.most_batches):
        bindings = bind(problem.with_views(cut), shared, first_batch=first, **candidate.settings)
        schedule.launches.append(Launch(kernel, bindings, candidate.alternatives))


def _add_gated_in_two(schedule: Schedule, problem: GemmProblem, choices: Choices, gpu: Gpu) -> None:
    """The first kernel leaves raw accumulators in the workspace, and the second reads them as an operand."""
    fusion = problem.fusion
    assert fusion.pairing is not None
    left, right = PARTS[fusion.pairing]

    def stored(b: View) -> View:
        # Rows are padded to 16 bytes, so that they cost the second kernel no alignment.
        n = b.shape[-2]
        view = schedule.reserve(SCRATCH, problem.accumulator, (*problem.batch, problem.m, -(-n // 8) * 8)).narrowed(
            -1, 0, n
        )
        _add_gemm(schedule, replace(problem, b=b, fusion=storing_accumulator(view)), choices, gpu)
        return view

    origins: dict[object, View | Product]
    second = replace(problem, b=problem.b.part(-2, left))
    if layout_of(second.b) == layout_of(problem.b):
        origins = {"left": "accumulator", "right": stored(problem.b.part(-2, right))}
    else:  # Every other column of B is no matrix that a kernel can read, so the first makes the whole product.
        wide = stored(problem.b)
        origins = {"left": wide.part(-1, left), "right": wide.part(-1, right)}
        second = with_zero_operands(schedule, second)
    sources = (replace(s, origin=origins[s.origin]) if isinstance(s.origin, str) else s for s in fusion.sources)
    _add_gemm(schedule, replace(second, fusion=replace(fusion, sources=tuple(sources), pairing=None)), choices, gpu)
