"""Parallel split-K: equal slices of K as a batch of products, and when that beats any single kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.symbolic import heuristic, largest, may_hold, parts_within, select
from cutlass_ops.arguments.views import View
from cutlass_ops.planning import choice_3x
from cutlass_ops.planning.candidate import Candidate
from cutlass_ops.planning.fusion import storing_accumulator
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.menu_3x import for_slicing, may_slice
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.rules_3x import form_of
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.planning.timing_3x import blocks_of, reduce_time

_MIN_STEPS = 8
"""Along K, in a slice that the library chooses."""
_MIN_GAIN = 1.04
"""For which a call becomes two kernels."""
_FURTHER_LAUNCH = 2500
"""In nanoseconds."""


class Slices(NamedTuple):
    equal: GemmProblem
    """As a batch."""
    rest: GemmProblem | None
    has_rest: bool
    """In an export, this depends on K."""
    partials: View
    """The (parts, ..., M, N) that they fill."""


def _length(k: int, slices: int) -> int:
    # 16 elements keep any operand's alignment, and 128 also its cache lines.
    granule = select(k >= 1024 * slices, 128, 16)
    return select(k >= granule, largest(k // (slices * granule), 1) * granule, k)


def sliced(schedule: Schedule, problem: GemmProblem, slices: int) -> Slices:
    length = _length(problem.k, slices)
    count = parts_within(slices, problem.k // length)
    rest = problem.k - count * length
    has_rest = rest > 0
    partials = schedule.reserve_matrices(problem.accumulator, (count + has_rest, *problem.batch, problem.m, problem.n))

    def product(first: int, parts: int, extent: int) -> GemmProblem:
        a, b = (view.narrowed(-1, first * length, extent) for view in (problem.a, problem.b))
        a, b = (replace(v, shape=(parts, *v.shape), strides=(length * v.strides[-1], *v.strides)) for v in (a, b))
        return replace(problem, a=a, b=b, fusion=storing_accumulator(partials.narrowed(0, first, parts)))

    last = product(count, 1, select(has_rest, rest, length)) if may_hold(has_rest) else None
    return Slices(product(0, count, length), last, has_rest, partials)


def possible_slicings(
    problem: GemmProblem, config: Config, gpu: Gpu, *, has_dynamic_size: bool = False
) -> Iterator[Config]:
    """As many slices as fill the GPU, and as many as also divide K."""
    if not may_slice(problem, config) or isinstance(form := form_of(problem, gpu), str):
        return
    option = for_slicing(problem, form, config)
    assert option.tile is not None
    seen = replace(problem, a=problem.b, b=problem.a) if option.swaps else problem
    most = gpu.sm_count // (2 if has_dynamic_size else blocks_of(option.tile, seen))
    most = int(min(most, max(problem.k // (_MIN_STEPS * option.tile.k), 2)))
    even = next((n for n in range(most, 1, -1) if problem.k == n * _length(problem.k, n)), most)
    yield from (replace(option, slices=n) for n in dict.fromkeys((even, most)) if n > 1)


@heuristic()
def best_slicing(problem: GemmProblem, config: Config, whole: Candidate, gpu: Gpu) -> Config | None:
    """If one is faster than the kernel for the whole product."""
    best, least = None, whole.time / _MIN_GAIN
    for option in possible_slicings(problem, config, gpu):
        product, _, has_rest, partials = sliced(Schedule(), problem, option.slices)
        found = choice_3x.candidate(product, option.for_slices(), gpu)
        time = found.time if isinstance(found, Candidate) else math.inf
        time += bool(has_rest) * _FURTHER_LAUNCH + reduce_time(partials.size * partials.dtype.bytes)
        if time < least:
            best, least = option, time
    return best
