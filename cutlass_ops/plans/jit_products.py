"""The product in a `jit` function's body, as the problem of a `Gemm` or of a `Conv2d`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cutlass_ops.arguments.errors import Error
from cutlass_ops.arguments.geometry import read_geometry
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.epilogue import Epilogue, Factors
from cutlass_ops.epilogues.evaluate import read_load
from cutlass_ops.epilogues.fitting import place
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.products import CHANNELS_FIRST
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.planning.conv import schedule_conv
from cutlass_ops.planning.conv_problem import ConvProblem, Window
from cutlass_ops.planning.gemm import schedule_gemm
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.plans.body_binding import bind_body, results_of
from cutlass_ops.plans.bound import Bound, ByLabel
from cutlass_ops.plans.conv_checks import (
    CHANNELS_LAST,
    ConversionWarning,
    check_conv_options,
    check_types,
    conv_operand,
)
from cutlass_ops.plans.convolving import convolve
from cutlass_ops.plans.geometry import Tensors, settle
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.products import accumulator_type, as_problem, in_product_type, multiply, product_shape


def _factors(product: Factors, views: Mapping[str, View]) -> tuple[View, View]:
    a, b = (place(load, rank, views) for load, rank in (product.a, product.b))
    return (a, b) if product.window is None else (conv_operand(a, CHANNELS_LAST), conv_operand(b, CHANNELS_LAST))


def _settled(product: Factors, a: View, b: View) -> tuple[tuple[int, ...], Window | None]:
    if product.window is None:
        return product_shape(a, b), None
    check_types("fprop", a, b)
    geometry = read_geometry(*product.window, None)  # type: ignore[call-arg]
    return settle("fprop", Tensors(a.shape, b.shape, None), geometry, False, CHANNELS_FIRST)


def bind_product(
    trace: Trace, epilogue: Epilogue, operands: Operands, options: Options, warning: ConversionWarning
) -> Bound:
    product = epilogue.factors
    assert product is not None
    try:
        a, b = _factors(product, operands.views)
        (shape, window), accumulator = (
            _settled(product, a, b),
            accumulator_type(a, b, options, product.window is not None),
        )
    except Error as error:
        raise type(error)(located(str(error), product.line)) from None
    config = replace(options.config, tile=trace.tile or options.config.tile)
    buffers = {name: name for name in trace.written}
    binding = bind_body(trace, epilogue, operands, buffers, packed(ACCUMULATOR, accumulator, shape))
    conv = None
    if product.window is not None and window is not None:
        check_conv_options(options)
        factors = in_product_type(a, b, options)
        conv = ConvProblem("fprop", *factors, shape, product.window[3], window, accumulator, binding.fusion)

    def schedule(config: Config, gpu: Gpu) -> Schedule:
        if conv is None:
            return schedule_gemm(as_problem(a, b, shape[:-2], binding.fusion, options), config, gpu)
        warning.consider(conv, operands)
        return schedule_conv(conv, config, gpu)

    def evaluate(values: ByLabel) -> ByLabel:
        left, right = read_load(*product.a, values), read_load(*product.b, values)
        if conv is None:
            return binding.evaluate(values, multiply(left, right))
        return binding.evaluate(values, convolve(conv, left.transpose(CHANNELS_LAST), right.transpose(CHANNELS_LAST)))

    # Many threads read each element of the factors, so no output may be one, even if the epilogue reads it too.
    apart = frozenset((output.buffer, factor.buffer) for output in binding.outputs.values() for factor in (a, b))
    return replace(Bound.of(binding, schedule, config, evaluate), results=results_of(binding), apart=apart)
