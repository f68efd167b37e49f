"""Ties one step of a `jit` function to a call's operands."""

from __future__ import annotations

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
from cutlass_ops.api.gemm import accumulator_type, as_problem, check_extents, in_product_type, multiply, product_shape
from cutlass_ops.api.options import Options
from cutlass_ops.arguments.dtypes import F32, F64
from cutlass_ops.arguments.errors import Error, OperandError
from cutlass_ops.arguments.geometry import ConvShapes, Window, read_geometry, result_and_window
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.epilogue import Epilogue, Factors, Reshaped, Total
from cutlass_ops.epilogues.evaluate import read_load
from cutlass_ops.epilogues.fitting import check_requirements, place, shape_of
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.products import CHANNELS_FIRST
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.convolution import ConvProblem
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.conv import schedule_conv
from cutlass_ops.lowering.elementwise import schedule_formula, schedule_scatter
from cutlass_ops.lowering.gemm import add_product, schedule_gemm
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
        if epilogue.factors.scatters:
            return _bind_scatter(trace, epilogue, epilogue.factors, operands)
        return _bind_product(trace, epilogue, epilogue.factors, operands, options, warning)
    if not reduces(epilogue):
        return bind_elementwise(trace, epilogue, operands, {})
    check_requirements(epilogue, operands.views)
    shape = shape_of(epilogue.outputs[0].extents, operands.views)
    check_extents(packed("A value that is reduced", F32, shape))
    binding = bind_body(trace, epilogue, operands, {}, packed(ACCUMULATOR, F32, shape))
    return binding.after(
        partial(schedule_formula, binding.fusion), Config(), lambda values: np.broadcast_to(0.0, shape)
    )


def _bind_scatter(trace: Trace, epilogue: Epilogue, product: Factors, operands: Operands) -> Binding:
    positions, rows = (place(load, rank, operands.views) for load, rank in product.loads)
    check_extents(positions)
    accumulator = packed(ACCUMULATOR, F64 if rows.dtype is F64 else F32, shape_of(product.shape, operands.views))
    binding = bind_body(trace, epilogue, operands, {}, accumulator)

    def total(values: ByLabel) -> Any:
        (index, addends), sums = (read_load(*each, values) for each in product.loads), np.zeros(accumulator.shape)
        is_inside = (index >= 0) & (index.astype(np.int64) < len(sums))
        np.add.at(sums, index[is_inside], addends[is_inside].astype(np.float64))
        return sums

    return binding.after(partial(schedule_scatter, positions, rows, binding.fusion), Config(), total)


def _settled(product: Factors, a: View, b: View) -> tuple[tuple[int, ...], Window | None]:
    if product.window is None:
        *others, n = product_shape(a, b)[-2 if product.sums_batch else 0 :]
        return (*others, 2 * n if len(product.loads) == 3 else n), None
    check_types("fprop", a, b)
    geometry = read_geometry(*product.window, None)  # type: ignore[call-arg]
    return result_and_window("fprop", ConvShapes(a.shape, b.shape, None), geometry, False, CHANNELS_FIRST)


def _bind_product(
    trace: Trace, epilogue: Epilogue, product: Factors, operands: Operands, options: Options, warning: ConversionWarning
) -> Binding:
    try:
        a, b, *second = (place(load, rank, operands.views) for load, rank in product.loads)
        if product.window is not None:
            a, b = conv_operand(a, CHANNELS_LAST), conv_operand(b, CHANNELS_LAST)
        second, addend = ([], second) if len(second) == 2 else (second, [])
        if addend and product_shape(*addend) != product_shape(a, b):  # As below
            raise OperandError(f"The two products have the shapes {product_shape(a, b)} and {product_shape(*addend)}.")
        if second and second[0].shape != b.shape:  # They are equal here, but an export has to require it.
            raise OperandError(f"The two weights have the shapes {b.shape} and {second[0].shape}. Make them equal.")
        shape, window = _settled(product, a, b)
        accumulator = accumulator_type(a, b, options, product.window is not None)
    except Error as error:
        raise type(error)(located(str(error), product.line)) from None
    config = replace(options.config, tile=trace.tile or options.config.tile)
    binding = bind_body(trace, epilogue, operands, {}, packed(ACCUMULATOR, accumulator, shape))
    conv = None
    if product.window is not None and window is not None:
        check_conv_options(options)
        factors = in_product_type(a, b, options)
        conv = ConvProblem("fprop", *factors, shape, product.window[3], window, accumulator, binding.fusion)

    def schedule(config: Config, gpu: Gpu) -> Schedule:
        if conv is not None:
            warning.consider(conv, operands)
            return schedule_conv(conv, config, gpu)
        if product.sums_batch:
            launches = Schedule()
            left, right = (with_batch_in_k(launches, each, gpu) for each in (a.transposed(), b))
            check_extents(right)
            add_product(launches, as_problem(left.transposed(), right, (), binding.fusion, options), config, gpu)
            return launches
        weights = (replace(each, dtype=b.dtype) for each in (b, *second))
        problem, *other = (as_problem(a, each, shape[:-2], binding.fusion, options) for each in weights)
        if addend:
            added = as_problem(addend[0], addend[1], shape[:-2], binding.fusion, options)
            problem = replace(
                problem, addend=(replace(added.a, dtype=problem.a.dtype), replace(added.b, dtype=problem.b.dtype))
            )
        return schedule_gemm(replace(problem, second_b=other[0].b) if other else problem, config, gpu)

    def total(values: ByLabel) -> Any:
        left, *right = (read_load(*each, values) for each in product.loads)
        if addend:
            return multiply(left, right[0]) + multiply(*right[1:])
        if conv is None:
            products = multiply(left, np.concatenate(right, -1))
            return products.sum(tuple(range(products.ndim - 2))) if product.sums_batch else products
        return convolve(conv, left.transpose(CHANNELS_LAST), right[0].transpose(CHANNELS_LAST))

    return binding.after(schedule, config, total)
