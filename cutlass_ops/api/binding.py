"""Ties a function to a call's operands: traces it, checks its shapes, and settles each output's buffer.

The function is an epilogue, which gets its accumulator from the plan, or a whole function, which makes its own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cutlass_ops.api.options import Options
from cutlass_ops.api.overlap import refuse_reading_elsewhere, refuse_self_overlap
from cutlass_ops.arguments.dtypes import BF16, BOOL, F32, I32, I64, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import arguments_in
from cutlass_ops.arguments.expressions import evaluate as evaluate_size
from cutlass_ops.arguments.quantized import ROW_BLOCK, Format, scale_ranks
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.arguments.views import Layout, View, dense, packed
from cutlass_ops.epilogues.epilogue import Epilogue, Output
from cutlass_ops.epilogues.epilogue_function import EpilogueFunction
from cutlass_ops.epilogues.evaluate import evaluate
from cutlass_ops.epilogues.fitting import buffer_shape, check_shapes
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.tracer import NumberOperand, TensorOperand, Trace, filled
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.families.problem import Config
from cutlass_ops.frameworks.reading import read
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.elementwise import schedule_formula
from cutlass_ops.lowering.fusing import fuse, real_type
from cutlass_ops.lowering.operands import Operands, is_output, output_label

_DEFAULTS = {"alpha": 1, "beta": 0}

BindEpilogue = Callable[[Operands, Sequence[str], DType, Sequence[int]], Binding]
"""A plan's way to do it: from the operands, the names of those that make the accumulator, its type and its shape."""


@dataclass(frozen=True)
class Scales:
    """alpha and beta of the default epilogue, which follow BLAS's rules rather than those of a user's numbers."""

    numbers: dict[str, NumberOperand]
    """Those that are not tensors."""
    defaults: dict[str, float]
    """Those that the call leaves out. They are run-time values too, so passing one later compiles nothing."""
    skips_c: bool


def read_scales(operands: Operands, accumulator: DType, options: Options) -> Scales:
    for name in _DEFAULTS.keys() & operands.fixed.keys():
        raise OperandError(f"{name} is {operands.objects[name]!r}, but must be a number or a tensor.")
    names = [name for name in _DEFAULTS if name not in operands.views]
    keys = {name: operands.numbers.get(name) or read(name, _DEFAULTS[name])[1] for name in names}
    skips_c = "beta" in keys and keys["beta"].is_zero
    if "C" not in operands.objects:
        if not skips_c:
            raise OperandError("beta is not 0, but there is no C for it to scale. Pass C, or leave beta out.")
        del keys["beta"]

    # With whole factors an integer product stays exact, although `alpha=1.0` is spelt as a float.
    others = [view.dtype for view in operands.views.values()]
    has_floats = any(dtype.kind == "float" for dtype in (accumulator, options.elements.get("D", I32), *others))
    is_exact = not has_floats and all(key.is_whole for key in keys.values())
    defaults: dict[str, float] = {name: _DEFAULTS[name] for name in keys if name not in operands.numbers}
    numbers = {name: NumberOperand("int", 1) if is_exact else NumberOperand("float", 1.0) for name in keys}
    return Scales(numbers, defaults, skips_c)


def _binding(
    trace: Trace,
    epilogue: Epilogue,
    views: Mapping[str, View],
    outputs: Mapping[str, View],
    fusion: Fusion,
    defaults: Mapping[str, float],
) -> Binding:
    """`views` has what it reads, `outputs` a buffer by each output's name, and `defaults` the numbers left out."""
    labels = {name: view.buffer for name, view in outputs.items()}

    def reference(values: ByLabel) -> ByLabel:
        inputs = {**values, **defaults}
        if not all(each.is_read for each in fusion.inputs):
            inputs["C"] = np.zeros_like(values["C"])
        results = evaluate(epilogue, inputs, {name: view.dtype for name, view in outputs.items()}, fusion.formula.real)
        return {label: results[name] for name, label in labels.items()}

    def named(found: ByLabel) -> dict[str, Any]:
        return {name: found[label] for name, label in labels.items()}

    guards = [(Computed.of(each, views), value) for each, value in trace.guards.items() if arguments_in(each)]
    results: Callable[[ByLabel], Any] = named if epilogue.returns_dict else operator.itemgetter("D")
    return Binding(epilogue, [trace], guards, [fusion], [*outputs.values()], reference, results)


def _default_type(
    output: Output, epilogue: Epilogue, views: Mapping[str, View], like: DType, is_default: bool
) -> DType:
    if output.dtype.kind != "float":
        return output.dtype if output.dtype is BOOL or (output.dtype is I64 and not is_default) else I32
    if output.reduction is not None:
        return real_type(epilogue, views.values())
    if "C" in views and views["C"].dtype is not BOOL:
        return views["C"].dtype.storage
    return like if like.kind == "float" and like.bytes >= 2 else BF16


def output_buffer(
    output: Output,
    label: str,
    epilogue: Epilogue,
    views: Mapping[str, View],
    default: DType,
    declared: DType | None = None,
    layout: Layout = "row",
) -> View:
    """The caller's view of this label, once checked, or else one to allocate."""
    given, shape = views.get(label), buffer_shape(output, views[ACCUMULATOR].shape)
    claims = {
        "the function converts it to": output.dtype if output.is_cast else None,
        f"the buffer {label} is": given.dtype.storage if given else None,
        "the plan declares element_D as": declared.storage if declared else None,
    }
    types = {claim: dtype for claim, dtype in claims.items() if dtype is not None}
    if len(set(types.values())) > 1:
        listed = ", but ".join(f"{claim} {dtype}" for claim, dtype in types.items())
        raise OperandError(
            f"The output {output.name!r} has conflicting types: {listed}. Make them agree, or give only one."
        )
    if given is None:
        dtype = next(iter(types.values()), None) or default
        if epilogue.axes is not None:  # In the accumulator's own order, which is channels-last.
            return dense(label, dtype, shape, [-1 if dim is None else dim for dim in output.dims])
        if output.quantized == "scale":
            return dense(label, dtype, shape, scale_ranks(len(shape)))
        return packed(label, dtype, shape, layout)
    if given.shape != shape:
        raise OperandError(
            f"{label} has shape {given.shape}, but the result has shape {shape}. Pass such a buffer, or leave it out."
        )
    refuse_self_overlap(given)
    return given


def bind_epilogue(
    function: EpilogueFunction,
    is_default: bool,
    operands: Operands,
    accumulator: TensorOperand,
    like: DType,
    options: Options,
) -> Binding:
    """`operands` are the epilogue's alone. `like` is the type of A, which an output may default to."""
    given = [*filter(is_output, operands.objects)]
    formats = {label: operands.objects[label] for label in given if type(operands.objects[label]) is Format}
    buffers, inputs = (
        {label: operands.tensor(label) for label in given if label not in formats},
        operands.without(given),
    )
    inputs.refuse_composites()
    for label in (label for label, format in formats.items() if format != Format(ROW_BLOCK)):
        raise OperandError(
            f"{label.rpartition('.')[0]} is a `Quantized`, which as an output is e4m3 in blocks of {ROW_BLOCK}."
        )
    views, traced = {ACCUMULATOR: accumulator.view, **inputs.views}, {ACCUMULATOR: accumulator, **inputs.traced()}
    defaults, reads_c = {}, None
    if is_default:
        scales = read_scales(operands, accumulator.view.dtype, options)
        if "beta" in operands.numbers:  # Without a C, a beta of 0 has nothing to do.
            del traced["beta"]
        traced |= scales.numbers
        defaults, reads_c = scales.defaults, not scales.skips_c

    trace, epilogue = function.trace(traced, operands.traces)
    check_shapes(epilogue, views)
    results, by_result = trace.outputs(), {result: label for label, result in trace.outputs(output_label).items()}
    labels = [by_result[results[output.name]] for output in epilogue.outputs]
    for label in buffers:
        if label not in labels:
            names = ", ".join(repr(output.name) for output in epilogue.outputs)
            raise OperandError(
                f"{label} was passed, but the epilogue returns only {names}. Pass buffers as `out={{name: tensor}}`."
            )
    outputs, every = {}, views | buffers
    for label, output in zip(labels, epilogue.outputs, strict=True):
        default = _default_type(output, epilogue, every, like, is_default)
        declared, layout = options.elements.get(label), options.layouts.get(label, "row")
        outputs[output.name] = output_buffer(output, label, epilogue, every, default, declared, layout)
    binding = _binding(trace, epilogue, views, outputs, fuse(epilogue, views, outputs, defaults, reads_c), defaults)
    if trace.returns_quantized:
        return replace(binding, results=results_of(trace, by_result))
    return binding


def results_of(trace: Trace, buffers: Mapping[str, str]) -> Callable[[ByLabel], Any]:
    """Puts outputs together as the function returned them. `buffers` has the label of each."""
    labels = filled(trace.returned, buffers.__getitem__)
    if isinstance(labels, str):
        return operator.itemgetter(labels)
    if type(labels) is tuple and not trace.returns_quantized:  # `filled` would take a tenth of a repeated call.
        return lambda found: (*map(found.__getitem__, labels),)
    return lambda found: filled(labels, found.__getitem__)


def bind_body(
    trace: Trace, epilogue: Epilogue, operands: Operands, buffers: Mapping[str, str], accumulator: View
) -> Binding:
    """`buffers` has the label of each output that the caller gave one."""
    views = {**operands.views, ACCUMULATOR: accumulator}
    check_shapes(epilogue, views)
    outputs = {
        output.name: output_buffer(output, buffers.get(output.name, output.name), epilogue, views, output.dtype)
        for output in epilogue.outputs
    }
    fusion = fuse(epilogue, views, outputs)
    refuse_reading_elsewhere(fusion)
    results = results_of(trace, {name: view.buffer for name, view in outputs.items()})
    return replace(_binding(trace, epilogue, views, outputs, fusion, {}), results=results)


def bind_elementwise(trace: Trace, epilogue: Epilogue, operands: Operands, buffers: Mapping[str, str]) -> Binding:
    """The results' shape takes the place of an accumulator's."""
    shapes = {o.name: tuple(evaluate_size(size, operands.views) for size in o.extents) for o in epilogue.outputs}
    shape, *others = dict.fromkeys(shapes.values())
    if others:
        listed = ", ".join(f"{name} has {each}" for name, each in shapes.items())
        raise OperandError(f"One kernel's results have one shape, but {listed}. Cut the function, or `expand` them.")
    binding = bind_body(trace, epilogue, operands, buffers, packed(ACCUMULATOR, F32, shape))
    planner = partial(schedule_formula, binding.fusion)
    return binding.after(planner, Config(), lambda values: np.broadcast_to(0.0, shape))
