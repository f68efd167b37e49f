"""From a matrix product to its launches. Most take one; the others add copies, a second product or parallel split-K."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import BF16, F16, TF32
from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT
from cutlass_ops.arguments.symbolic import ceil_div, is_dynamic, largest, may_hold, parts_within, round_up, select
from cutlass_ops.arguments.views import View, layout_of
from cutlass_ops.emitter.kernels import HOPPER
from cutlass_ops.epilogues.epilogue import PARTS
from cutlass_ops.families.choosing import Choice, choose, choose_on_hopper, chosen, refusal
from cutlass_ops.families.fusion import adding, main_output, storing_accumulator
from cutlass_ops.families.problem import ANY, Config, GemmProblem, Gpu, branch, in_two, of_branch, unpaired
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.families.sm90.gemm import may_slice
from cutlass_ops.families.sm90.kernels import HopperGemm
from cutlass_ops.families.sm90.rules import tma_objection
from cutlass_ops.lowering.elementwise import add_after_product, add_reduce, aligned_copy
from cutlass_ops.lowering.layouts import (
    collapse,
    k_major_copy,
    with_gathered_copies,
    with_readable_operands,
    with_zero_operands,
    zero_empty_sums,
)
from cutlass_ops.lowering.quantized import can_pair, check_target, with_readable_codes

_MIN_USES, _MIN_PRODUCTS = 256, 2**29
"""The multiplications of each element that is copied to be aligned, and of all."""


def schedule_gemm(problem: GemmProblem, asked: Config, gpu: Gpu) -> Schedule:
    schedule = Schedule()
    add_product(schedule, problem, asked, gpu)
    return schedule


def add_product(schedule: Schedule, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
    if 0 in (*problem.batch, problem.m, problem.n):
        zero_empty_sums(schedule, problem.fusion, gpu)
        return
    has_dynamic_size = any(map(is_dynamic, (*problem.a.shape, *problem.b.shape)))
    problem = collapse(problem, MAX_EXTENT)
    if problem.is_quantized:
        check_target(asked, gpu)
        if not can_pair(problem):
            _add_in_two(schedule, problem, asked, gpu)
            return
        problem = with_readable_codes(schedule, problem, gpu)
    if any(problem.gatherings):
        if problem.k and isinstance(found := choose_on_hopper(problem, asked, gpu), Choice):
            found.add_to(schedule)
            return
        problem = with_gathered_copies(schedule, problem, gpu)
    if problem.addend or problem.fusion.moves_columns or problem.fusion.quantizes:
        _add_on_hopper_or_apart(schedule, problem, asked, gpu)
        return
    if problem.is_quantized:
        if not isinstance(found := choose(problem, replace(asked, api=3), gpu), Choice):
            raise refusal(found, asked)
        found.add_to(schedule)
        return
    if problem.second_b:
        _add_with_two_weights(schedule, problem, asked, gpu)
        return
    if problem.k == 0:  # Only now: merging their broadcast batch into rows would make those overlap.
        problem = with_zero_operands(schedule, problem)
    problem = with_readable_operands(schedule, problem, gpu)
    if asked.api == 3 and problem.a.dtype is TF32 and layout_of(problem.a) == layout_of(problem.b) == "column":
        problem = replace(problem, b=k_major_copy(schedule, problem.b, gpu))
    if asked.api != 2 and _is_worth_transposing(problem.example(), gpu):
        copied = replace(problem, a=k_major_copy(schedule, problem.a, gpu))
    elif (asked.api == 3 or not (asked.api or asked.tile)) and not asked.is_stock:
        copied = _with_aligned_operands(schedule, problem, gpu)
    else:
        copied = problem
    if has_dynamic_size and copied is not problem:  # Other sizes go without the copy.
        _add_alternatives(schedule, lambda other: _add_readable(other, problem, asked, gpu, True))
    _add_readable(schedule, copied, asked, gpu, has_dynamic_size)


def _with_aligned_operands(schedule: Schedule, problem: GemmProblem, gpu: Gpu) -> GemmProblem:
    """A 2.x kernel on unaligned lines takes over twice as long as ours, so a large product pays for copies."""
    if gpu.arch != HOPPER or not problem.a.dtype.bytes == problem.b.dtype.bytes == 2:
        return problem
    plain = problem.example()
    copies_a, copies_b = (bool(tma_objection(view, is_operand=True)) for view in (plain.a, plain.b))
    is_reused = (not copies_a or plain.may_be("n", _MIN_USES)) and (not copies_b or plain.may_be("m", _MIN_USES))
    is_large = plain.dynamic or math.prod(plain.batch) * plain.m * plain.n * plain.k >= _MIN_PRODUCTS
    if not ((copies_a or copies_b) and is_reused and is_large):
        return problem
    a = aligned_copy(schedule, problem.a, gpu) if copies_a else problem.a
    return replace(problem, a=a, b=aligned_copy(schedule, problem.b, gpu) if copies_b else problem.b)


def _add_alternatives(schedule: Schedule, add: Callable[[Schedule], None]) -> None:
    """The kernels that `add` would bring, which other values of a dynamic size may need."""
    with contextlib.suppress(UnsupportedError):
        add(other := Schedule())
        schedule.alternatives += other.alternatives


def _is_worth_transposing(problem: GemmProblem, gpu: Gpu) -> bool:
    """Whether a small A should get a K-major copy, so that it does not slow down the reading of large weights."""

    def may(condition: bool, sizes: str) -> bool:
        return condition or any(size in problem.dynamic for size in sizes)

    m, n, k, main = problem.m, problem.n, problem.k, main_output(problem.fusion)
    if gpu.arch != HOPPER or problem.a.dtype not in (F16, BF16) or not may(k % 8 == 0, "k"):
        return False
    if tma_objection(problem.a, is_operand=True):  # The call would go to a 2.x kernel, which takes over twice as long.
        is_worth = may(8 * m <= n, "mn") and may(n * k >= 2**18, "nk")
    else:  # Every block would load short or unaligned lines, at each step.
        is_ragged = layout_of(problem.a) == "column" and may(m % 64 != 0, "m")
        is_worth = is_ragged and may(16 * m <= n, "mn") and may(n * k >= 2**23, "nk") and may(k >= 1536, "k")
    return is_worth and not tma_objection(problem.b, is_operand=True) and not (main and layout_of(main.view) is None)


def _add_with_two_weights(schedule: Schedule, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
    """Only the Hopper kernel reads both at once, and only where they lie."""
    operands = [view for view in (problem.a, problem.b, problem.second_b) if view]
    needs_copy = any(view.dtype.bytes == 1 for view in operands) and any(layout_of(view) != "row" for view in operands)
    if not (problem.k == 0 or needs_copy or asked.slices > 1) and isinstance(
        found := choose(problem, asked, gpu), Choice
    ):
        found.add_to(schedule)
    else:
        _add_in_two(schedule, problem, asked, gpu)


def _add_in_two(schedule: Schedule, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
    seconds = schedule.reserve_matrices(problem.accumulator, (*problem.batch, *problem.outputs))
    for product in in_two(problem, seconds):
        add_product(schedule, product, asked, gpu)


def _add_on_hopper_or_apart(schedule: Schedule, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
    """Only the Hopper kernel adds two products, moves columns, or quantises."""
    fusion, operands = problem.fusion, (problem.a, problem.b, *problem.addend)
    needs_copy = any(view.dtype.bytes == 1 for view in operands) and any(layout_of(view) != "row" for view in operands)
    is_apart = needs_copy or not all(view.size for view in operands)
    is_apart = is_apart or bool(problem.addend and (fusion.pairing or asked.splits_k))
    if not is_apart and isinstance(found := choose_on_hopper(problem, asked, gpu), Choice):
        found.add_to(schedule)
        return
    margin = round_up(max((abs(source.shift.distance) for source in fusion.inputs if source.shift), default=0), 8)
    wide = schedule.reserve_matrices(problem.accumulator, (*problem.batch, problem.m, problem.n + 2 * margin))
    sums = wide.narrowed(-1, margin, problem.n)
    if problem.second_b:
        for index, half in enumerate(PARTS["halves"]):
            add_product(schedule, of_branch(problem, index, storing_accumulator(sums.part(-1, half))), asked, gpu)
    else:
        add_product(schedule, replace(problem, addend=(), fusion=storing_accumulator(sums)), asked, gpu)
    if not problem.addend:
        add_after_product(schedule, fusion, sums, gpu)
        return
    (a, b), is_after = problem.addend, fusion.moves_columns or fusion.pairing or fusion.quantizes
    second = adding(storing_accumulator(sums) if is_after else fusion, sums)
    add_product(schedule, GemmProblem(a, b, problem.accumulator, second), asked, gpu)
    if is_after:
        add_after_product(schedule, fusion, sums, gpu)


def _add_readable(schedule: Schedule, problem: GemmProblem, asked: Config, gpu: Gpu, has_dynamic_size: bool) -> None:
    if asked.slices > 1:
        _add_slices(schedule, problem, asked, gpu)
        return
    found = choose(problem, asked, gpu)
    if not isinstance(found, Choice):
        if problem.fusion.pairing is None:
            raise refusal(found, asked)
        _add_gated_in_two(schedule, problem, asked, gpu)
        return
    if found.family.api == 3 and (sliced := _sliced_choice(problem, asked, gpu)):
        if has_dynamic_size:
            for config in (replace(each, slices=2) for each in sliced.family.configs()):
                _add_alternatives(schedule, functools.partial(_add_slices, problem=problem, asked=config, gpu=gpu))
        elif sliced.config.slices > 1 and sliced.time < found.time:
            _add_slices(schedule, problem, sliced.config, gpu)
            return
    found.add_to(schedule)


def _sliced_choice(problem: GemmProblem, asked: Config, gpu: Gpu) -> Choice | None:
    """The library's own parallel split-K, with the time of both kernels."""
    if not may_slice(plain := problem.example(), asked):
        return None
    sums = Schedule().reserve_matrices(plain.accumulator, (*plain.batch, plain.m, plain.n))
    config = replace(asked, api=3, scheduler="data_parallel", slices=ANY)
    found = choose(replace(plain, fusion=storing_accumulator(sums)), config, gpu.example())
    return found if isinstance(found, Choice) else None


def _add_gated_in_two(schedule: Schedule, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
    """As two plain products, for the kernels that cannot pair columns."""
    assert problem.fusion.pairing is not None
    if layout_of(branch(problem, 0)) == layout_of(problem.b):
        seconds = schedule.reserve_matrices(problem.accumulator, (*problem.batch, problem.m, problem.n // 2))
        first, second = in_two(problem, seconds)
    else:  # Every other column of B is no matrix that a kernel can read, so the first makes the whole product.
        wide = schedule.reserve_matrices(problem.accumulator, (*problem.batch, problem.m, problem.n))
        first = replace(problem, fusion=storing_accumulator(wide))
        left, right = (wide.part(-1, part) for part in PARTS[problem.fusion.pairing])
        second = with_zero_operands(schedule, unpaired(problem, left, right))
    for product in (first, second):
        chosen(product, asked, gpu).add_to(schedule)


class _Slices(NamedTuple):
    equal: GemmProblem
    """As a batch."""
    rest: GemmProblem | None
    has_rest: bool
    """In an export, this depends on K."""
    partials: View
    """The (parts, ..., M, N) that they fill."""


def _slice_length(k: int, slices: int) -> int:
    # 16 elements keep any operand's alignment, and 128 also its cache lines.
    granule = select(k >= 1024 * slices, 128, 16)
    return select(k >= granule, largest(k // (slices * granule), 1) * granule, k)


def _sliced(schedule: Schedule, problem: GemmProblem, config: Config) -> _Slices:
    is_ours = config.api == 3 and config.scheduler == "data_parallel" and config.splits == 1 and not config.is_stock
    if is_ours and config.tile and math.prod(problem.batch) == 1:
        length = round_up(ceil_div(problem.k, config.slices), config.tile.k)  # The kernel cuts the last one short.
        shape = (ceil_div(problem.k, length), *problem.batch)
        partials = schedule.reserve_matrices(problem.accumulator, (*shape, problem.m, problem.n))
        a, b = (view.broadcast((*shape, *view.shape[-2:])) for view in (problem.a, problem.b))
        return _Slices(
            replace(problem, a=a, b=b, fusion=storing_accumulator(partials), slice=length), None, False, partials
        )
    slices = config.slices
    length = _slice_length(problem.k, slices)
    count = parts_within(slices, problem.k // length)
    rest = problem.k - count * length
    has_rest = rest > 0
    partials = schedule.reserve_matrices(problem.accumulator, (count + has_rest, *problem.batch, problem.m, problem.n))

    def product(first: int, parts: int, extent: int) -> GemmProblem:
        a, b = (view.narrowed(-1, first * length, extent) for view in (problem.a, problem.b))
        a, b = (replace(v, shape=(parts, *v.shape), strides=(length * v.strides[-1], *v.strides)) for v in (a, b))
        return replace(problem, a=a, b=b, fusion=storing_accumulator(partials.narrowed(0, first, parts)))

    last = product(count, 1, select(has_rest, rest, length)) if may_hold(has_rest) else None
    return _Slices(product(0, count, length), last, has_rest, partials)


def _add_slices(schedule: Schedule, problem: GemmProblem, asked: Config, gpu: Gpu) -> None:
    """Equal slices of K are a batch of products, and one more takes any rest."""
    equal, rest, has_rest, partials = _sliced(schedule, problem, asked)
    config = asked.for_slices()
    (found := chosen(collapse(equal, MAX_EXTENT), config, gpu)).add_to(schedule)
    if rest is not None:
        if isinstance(kernel := found.kernel, HopperGemm):  # The rest would get its own tile, and so another compile.
            width = ANY if kernel.is_elastic else 0
            config = replace(config, tile=kernel.tile, swaps=found.config.swaps, width=width)
        count = len(schedule.launches)
        chosen(collapse(rest, MAX_EXTENT), config, gpu).add_to(schedule)
        schedule.launches[count:] = [replace(launch, is_needed=has_rest) for launch in schedule.launches[count:]]
    add_reduce(schedule, partials, problem.fusion, gpu)
