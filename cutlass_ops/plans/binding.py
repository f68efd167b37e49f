"""Ties an epilogue to a call's operands: traces it, checks shapes, and settles each output's buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import BF16, BOOL, I32, I64, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import arguments_in
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.arguments.views import Layout, View, dense, packed
from cutlass_ops.epilogues.epilogue import Epilogue, Output
from cutlass_ops.epilogues.evaluate import evaluate
from cutlass_ops.epilogues.fitting import buffer_shape, check_shapes
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.signatures import EpilogueFunction
from cutlass_ops.epilogues.tracer import TensorOperand, Trace
from cutlass_ops.planning.fusion import Fusion, fuse, real_type
from cutlass_ops.plans.factors import read_scales
from cutlass_ops.plans.operands import Operands, is_output, output_label
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.overlap import refuse_self_overlap

Guard = tuple[Computed, Any]
"""Something of a call's numbers that the function turned into a Python value, and that value."""


@dataclass(frozen=True)
class Binding:
    trace: Trace
    epilogue: Epilogue
    views: Mapping[str, View]
    """Of the tensors that it reads, and of the accumulator."""
    outputs: Mapping[str, View]
    """By the outputs' names. A buffer that is not among the operands has to be allocated."""
    fusion: Fusion
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The numbers that the call leaves out."""

    @property
    def guards(self) -> list[Guard]:
        return [(Computed.of(e, self.views), value) for e, value in self.trace.guards.items() if arguments_in(e)]

    def evaluate(self, values: Mapping[str, Any], accumulator: Any) -> dict[str, Any]:
        """Each output by its label, with NumPy. `values` has the operands as arrays and numbers."""
        inputs = {**values, **self.defaults, ACCUMULATOR: accumulator}
        if not all(source.is_read for source in self.fusion.inputs):
            inputs["C"] = np.zeros_like(values["C"])
        dtypes = {name: view.dtype for name, view in self.outputs.items()}
        results = evaluate(self.epilogue, inputs, dtypes, self.fusion.formula.real)
        return {view.buffer: results[name] for name, view in self.outputs.items()}


BindEpilogue = Callable[[Operands, Sequence[str], DType, Sequence[int]], Binding]
"""A plan's way to do it: from the operands, the names of those that make the accumulator, its type and its shape."""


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
    buffers = {label: operands.tensor(label) for label in filter(is_output, operands.objects)}
    inputs = operands.without(buffers)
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
    labels = [output_label(output.name) for output in epilogue.outputs]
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
    return Binding(trace, epilogue, views, outputs, fuse(epilogue, views, outputs, defaults, reads_c), defaults)
