"""Ties a traced whole function to a call's operands, as a product's epilogue or as a kernel of its own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import evaluate
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.fitting import check_shapes
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.tracer import Trace, filled
from cutlass_ops.planning.elementwise import schedule_elementwise
from cutlass_ops.planning.fusion import fuse
from cutlass_ops.planning.problem import Config
from cutlass_ops.plans.binding import Binding, output_buffer
from cutlass_ops.plans.bound import Bound, ByLabel
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.overlap import refuse_reading_elsewhere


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
    return Binding(trace, epilogue, views, outputs, fusion)


def results_of(binding: Binding) -> Callable[[ByLabel], Any]:
    labels = filled(binding.trace.returned, lambda name: binding.outputs[name].buffer)
    if isinstance(labels, str):
        return operator.itemgetter(labels)
    return lambda outputs: filled(labels, outputs.__getitem__)


def bind_elementwise(trace: Trace, epilogue: Epilogue, operands: Operands, buffers: Mapping[str, str]) -> Bound:
    """The results' shape takes the place of an accumulator's."""
    shapes = {o.name: tuple(evaluate(size, operands.views) for size in o.extents) for o in epilogue.outputs}
    shape, *others = dict.fromkeys(shapes.values())
    if others:
        listed = ", ".join(f"{name} has {each}" for name, each in shapes.items())
        raise OperandError(f"One kernel's results have one shape, but {listed}. Cut the function, or `expand` them.")
    binding = bind_body(trace, epilogue, operands, buffers, packed(ACCUMULATOR, F32, shape))
    bound = Bound.of(
        binding,
        lambda _, gpu: schedule_elementwise(binding.fusion, gpu),
        Config(),
        lambda values: binding.evaluate(values, np.broadcast_to(0.0, shape)),
    )
    return replace(bound, results=results_of(binding))
