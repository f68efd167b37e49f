"""The product in a `jit` function's body, as the problem of a `Gemm` or of a `Conv2d`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.dtypes import BF16, DType
from cutlass_ops.arguments.views import Dynamic, View, packed
from cutlass_ops.epilogues.bodies import Trace
from cutlass_ops.epilogues.body_recorder import CHANNELS_FIRST, Product
from cutlass_ops.epilogues.evaluate import read_access
from cutlass_ops.epilogues.fitting import place
from cutlass_ops.epilogues.sizes import ACCUMULATOR
from cutlass_ops.planning.conv import schedule_conv
from cutlass_ops.planning.conv_problem import ConvProblem, Window
from cutlass_ops.planning.fusion import Fusion, Source
from cutlass_ops.planning.gemm import schedule_gemm
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices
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
from cutlass_ops.plans.geometry import Tensors, read_geometry, settle
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.products import accumulator_type, as_problem, in_product_type, multiply, product_shape


def _factors(product: Product, views: Mapping[str, View]) -> tuple[View, View]:
    a, b = (place(access, rank, views) for access, rank in (product.a, product.b))
    return (a, b) if product.window is None else (conv_operand(a, CHANNELS_LAST), conv_operand(b, CHANNELS_LAST))


def _settled(product: Product, a: View, b: View) -> tuple[tuple[int, ...], Window | None]:
    if product.window is None:
        return product_shape(a, b), None
    check_types("fprop", a, b)
    geometry = read_geometry(*product.window, None)  # type: ignore[call-arg]
    return settle("fprop", Tensors(a.shape, b.shape, None), geometry, False, CHANNELS_FIRST)


def _seen_as(a: View, b: View, accumulator: DType) -> DType:
    """The type of the result that PyTorch, or else a plan, would give."""
    wide = (view.dtype.storage for view in (a, b) if view.dtype.kind == "float" and view.dtype.bytes >= 2)
    return accumulator if accumulator.kind == "int" else next(wide, BF16)


def measure(options: Options, product: Product, views: Mapping[str, View]) -> View:
    a, b = _factors(product, views)
    try:
        shape, _ = _settled(product, a, b)
    except ValueError:  # Again with numbers in place of the dynamic sizes' names.
        _settled(product, *(replace(view, shape=tuple(map(int, view.shape))) for view in (a, b)))
        raise
    if product.window is not None:  # The output's sides are as dynamic as the image's.
        sides = (
            Dynamic(n, i.name) if isinstance(i, Dynamic) else n for n, i in zip(shape[:3], a.shape[:3], strict=True)
        )
        shape = (*sides, shape[3])
    return packed(ACCUMULATOR, _seen_as(a, b, accumulator_type(a, b, options)), shape)


def bind_product(trace: Trace, operands: Operands, options: Options, warning: ConversionWarning) -> Bound:
    product = trace.product
    assert product is not None
    a, b = _factors(product, operands.views)
    (shape, window), accumulator = _settled(product, a, b), accumulator_type(a, b, options)
    choices = replace(options.choices, tile=trace.tile or options.choices.tile)
    buffers = {name: name for name in trace.written}
    binding = bind_body(trace, operands, buffers, packed(ACCUMULATOR, accumulator, shape), _seen_as(a, b, accumulator))
    conv = None
    if product.window is not None and window is not None:
        check_conv_options(options)
        factors = in_product_type(a, b, options)
        conv = ConvProblem("fprop", *factors, shape, product.window[3], window, accumulator, binding.fusion)

    def schedule(choices: Choices, gpu: Gpu) -> Schedule:
        if conv is None:
            return schedule_gemm(as_problem(a, b, shape[:-2], binding.fusion, options), choices, gpu)
        warning.consider(conv, operands)
        return schedule_conv(conv, choices, gpu)

    def evaluate(values: ByLabel) -> ByLabel:
        def array(factor: Any) -> Any:
            found = read_access(factor[0], values, {})
            return found.reshape((1,) * (factor[1] - found.ndim) + found.shape)

        left, right = array(product.a), array(product.b)
        if conv is None:
            return binding.evaluate(values, multiply(left, right))
        return binding.evaluate(values, convolve(conv, left.transpose(CHANNELS_LAST), right.transpose(CHANNELS_LAST)))

    # Many threads read each element of the factors, so no output may be one, even if the epilogue reads it too.
    reading = Fusion((Source("A", a.dtype, a), Source("B", b.dtype, b)), (), binding.fusion.formula)
    bound = Bound.of(binding, schedule, choices, evaluate)
    return replace(bound, fusions=[binding.fusion, reading], results=results_of(trace, binding))
