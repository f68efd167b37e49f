"""Ties one step of a `jit` function to a call's operands."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cutlass_ops.api.binding import bind_body, bind_elementwise
from cutlass_ops.api.conv import (
    CHANNELS_LAST,
    ConversionWarning,
    check_conv_options,
    check_types,
    conv_operand,
    convolve,
)
from cutlass_ops.api.factors import (
    Factor,
    accumulator_type,
    as_problem,
    check_alike,
    check_extents,
    check_factors,
    in_product_type,
    multiply,
)
from cutlass_ops.api.offsets import check_offsets, grouped_product, with_groups
from cutlass_ops.api.options import Options
from cutlass_ops.arguments.composites import COLUMNS, ROWS
from cutlass_ops.arguments.dtypes import F32, F64
from cutlass_ops.arguments.errors import Error, OperandError
from cutlass_ops.arguments.geometry import ConvShapes, read_geometry, result_and_window
from cutlass_ops.arguments.views import packed
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.epilogue import Epilogue, Factors, Load, Reshaped, Total
from cutlass_ops.epilogues.evaluate import read_load
from cutlass_ops.epilogues.fitting import check_requirements, place, shape_of
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.products import CHANNELS_FIRST
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.convolution import ConvProblem
from cutlass_ops.families.groups import Offsets
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.routing import CombineProblem
from cutlass_ops.families.scatter import ScatterProblem
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.conv import schedule_conv
from cutlass_ops.lowering.elementwise import schedule_formula, schedule_rows
from cutlass_ops.lowering.gemm import add_product, schedule_gemm
from cutlass_ops.lowering.grouped import schedule_with_offsets
from cutlass_ops.lowering.layouts import with_batch_in_k
from cutlass_ops.lowering.operands import Operands


def reduces(epilogue: Epilogue) -> bool:
    return any(output.reduction for output in epilogue.outputs) or any(type(n.op) is Total for n in epilogue.nodes)


def bind_step(
    trace: Trace, epilogue: Epilogue, operands: Operands, options: Options, warning: ConversionWarning
) -> Binding:
    if epilogue.factors:
        for load, _ in epilogue.factors.loads:
            if any(load.origin == output.name for output in epilogue.outputs):
                raise OperandError(
                    f"{epilogue.name} writes {load.origin}, which its product reads. Write another buffer."
                )
            if isinstance(load.source, Reshaped):
                check_requirements(epilogue, operands.views)
        if epilogue.factors.op.is_of_rows:
            return _bind_rows(trace, epilogue, epilogue.factors, operands)
        options = replace(options, config=replace(options.config, tile=trace.tile or options.config.tile))
        if epilogue.factors.op.window:
            return _bind_conv(trace, epilogue, epilogue.factors, operands, options, warning)
        bind = _bind_grouped if epilogue.factors.op.cut else _bind_product
        return bind(trace, epilogue, epilogue.factors, operands, options)
    if not reduces(epilogue):
        return bind_elementwise(trace, epilogue, operands, {})
    check_requirements(epilogue, operands.views)
    shape = shape_of(epilogue.outputs[0].extents, operands.views)
    check_extents(packed("A value that is reduced", F32, shape))
    binding = bind_body(trace, epilogue, operands, {}, packed(ACCUMULATOR, F32, shape))
    return binding.after(
        partial(schedule_formula, binding.fusion), Config(), lambda values: np.broadcast_to(0.0, shape)
    )


def _bind_rows(trace: Trace, epilogue: Epilogue, product: Factors, operands: Operands) -> Binding:
    positions, rows = (place(load, rank, operands.views) for load, rank in product.loads)
    check_extents(positions)
    accumulator = packed(ACCUMULATOR, F64 if rows.dtype is F64 else F32, shape_of(product.shape, operands.views))
    binding = bind_body(trace, epilogue, operands, {}, accumulator)

    def total(values: ByLabel) -> Any:
        (index, addends), sums = (read_load(*each, values) for each in product.loads), np.zeros(accumulator.shape)
        is_inside = (index >= 0) & (index.astype(np.int64) < len(sums))
        np.add.at(sums, index[is_inside], addends[is_inside].astype(np.float64))
        return sums

    def combined(values: ByLabel) -> Any:
        index, addends = (read_load(*each, values) for each in product.loads)
        padded = np.concatenate([addends.astype(np.float64), np.zeros((1, addends.shape[1]))])
        return padded[np.where((index >= 0) & (index < len(addends)), index, -1)].sum(1)

    kind, value = (CombineProblem, combined) if product.op.combines else (ScatterProblem, total)
    return binding.after(partial(schedule_rows, partial(kind, positions, rows), binding.fusion), Config(), value)


@contextlib.contextmanager
def _at_line_of(product: Factors) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(located(str(error), product.line)) from None


def _by_operand(product: Factors, read: Callable[[Load, int], Any]) -> list[dict[str, Any]]:
    """What `read` gives for the parts of each, by their names. The data's is ""."""
    loads = iter(product.loads)
    return [{name: read(*next(loads)) for name in ("", *names)} for names in product.parts]


def _factors(product: Factors, operands: Operands) -> list[Factor]:
    factors, views = [], _by_operand(product, lambda load, rank: place(load, rank, operands.views))
    for parts, format in zip(views, product.formats, strict=True):
        parts |= {name: parts[name].arranged([0]) for name in (ROWS, COLUMNS) if name in parts}
        factors.append(Factor(parts.pop(""), format, parts))
    return factors


def _values(product: Factors, factors: Sequence[Factor], values: ByLabel) -> list[Any]:
    arrays = _by_operand(product, lambda load, rank: read_load(load, rank, values))
    return [factor.value(parts) for factor, parts in zip(factors, arrays, strict=True)]


def _bind_conv(
    trace: Trace, epilogue: Epilogue, product: Factors, operands: Operands, options: Options, warning: ConversionWarning
) -> Binding:
    assert product.op.window is not None
    with _at_line_of(product):
        factors = _factors(product, operands)
        a, b = (conv_operand(each.data, CHANNELS_LAST) for each in factors)
        check_types("fprop", a, b)
        geometry = read_geometry(*product.op.window, None)  # type: ignore[call-arg]
        shape, window = result_and_window("fprop", ConvShapes(a.shape, b.shape, None), geometry, False, CHANNELS_FIRST)
        accumulator = accumulator_type(a, b, options, is_convolution=True)
    binding = bind_body(trace, epilogue, operands, {}, packed(ACCUMULATOR, accumulator, shape))
    check_conv_options(options)
    conv = ConvProblem(
        "fprop", *in_product_type(a, b, options), shape, product.op.window[3], window, accumulator, binding.fusion
    )

    def schedule(config: Config, gpu: Gpu) -> Schedule:
        warning.consider(conv, operands)
        return schedule_conv(conv, config, gpu)

    def total(values: ByLabel) -> Any:
        return convolve(conv, *(each.transpose(CHANNELS_LAST) for each in _values(product, factors, values)))

    return binding.after(schedule, options.config, total)


def _bind_grouped(trace: Trace, epilogue: Epilogue, product: Factors, operands: Operands, options: Options) -> Binding:
    assert product.op.cut is not None
    with _at_line_of(product):
        a, b, ends = factors = _factors(product, operands)
        groups, cuts_rows = check_offsets(a, b, ends.data), product.op.cut == "m"
        (*_, m, n), accumulator = check_factors(a, b, options)
    shape = (m, n) if cuts_rows else (groups, m, n)
    binding = bind_body(trace, epilogue, operands, {}, packed(ACCUMULATOR, accumulator, shape))
    fusion = with_groups(binding.fusion, groups + 1, {}) if cuts_rows else binding.fusion
    problem, offsets = (
        as_problem(a, b, (groups,), fusion, options),
        Offsets(product.op.cut, ends.data, has_rest=cuts_rows),
    )
    config = replace(options.config, scheduler="auto", splits=1, slices=1)  # Those are for the other products.
    planner = partial(schedule_with_offsets, problem, offsets)
    return binding.after(planner, config, lambda values: grouped_product(*_values(product, factors, values)))


def _bind_product(trace: Trace, epilogue: Epilogue, product: Factors, operands: Operands, options: Options) -> Binding:
    with _at_line_of(product):
        a, b, *others = factors = _factors(product, operands)
        second, addend = others[0] if len(others) == 1 else None, others if len(others) == 2 else []
        shape, accumulator = check_factors(a, b, options)
        # These two hold here, but an export has to require them.
        if addend and (added := check_factors(addend[0], addend[1], options)[0]) != shape:
            raise OperandError(f"The two products have the shapes {shape} and {added}.")
        if second:
            check_alike(b, second)
    *batch, m, n = shape[-2 if product.op.sums_batch else 0 :]
    shape = (*batch, m, 2 * n if second else n)
    binding = bind_body(trace, epilogue, operands, {}, packed(ACCUMULATOR, accumulator, shape))

    def schedule(config: Config, gpu: Gpu) -> Schedule:
        if product.op.sums_batch:
            launches = Schedule()
            left, right = (with_batch_in_k(launches, each, gpu) for each in (a.data.transposed(), b.data))
            check_extents(right)
            summed = as_problem(Factor(left.transposed()), Factor(right), (), binding.fusion, options)
            add_product(launches, summed, config, gpu)
            return launches
        problem = as_problem(a, b, shape[:-2], binding.fusion, options, second)
        if addend:
            added = as_problem(addend[0], addend[1], shape[:-2], binding.fusion, options)
            problem = replace(
                problem, addend=(replace(added.a, dtype=problem.a.dtype), replace(added.b, dtype=problem.b.dtype))
            )
        return schedule_gemm(problem, config, gpu)

    def total(values: ByLabel) -> Any:
        left, *right = _values(product, factors, values)
        if addend:
            return multiply(left, right[0]) + multiply(*right[1:])
        products = multiply(left, np.concatenate(right, -1))
        return products.sum(tuple(range(products.ndim - 2))) if product.op.sums_batch else products

    return binding.after(schedule, options.config, total)
