"""Ties a traced whole function to a call's operands, as a product's epilogue or as a kernel of its own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import F32, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.sources import Late
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.epilogues.bodies import Trace, filled
from cutlass_ops.epilogues.fitting import check_shapes
from cutlass_ops.epilogues.promotion import promoted_type
from cutlass_ops.epilogues.sizes import ACCUMULATOR, evaluate_size, shapes_of
from cutlass_ops.epilogues.traces import Operand, RuntimeNumber
from cutlass_ops.planning.elementwise import schedule_elementwise
from cutlass_ops.planning.fusion import fuse
from cutlass_ops.planning.problem import Choices
from cutlass_ops.plans.binding import Binding, output_buffer, reduction_type
from cutlass_ops.plans.bound import Bound, ByLabel
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.overlap import refuse_reading_elsewhere


def traced_operands(operands: Operands) -> dict[str, Operand]:
    numbers = {name: RuntimeNumber(key.kind) for name, key in operands.numbers.items()}
    every: dict[str, Operand] = {**operands.views, **numbers, **operands.fixed}
    return {name: every[name] for name in operands.objects}


def bind_body(
    trace: Trace, operands: Operands, buffers: Mapping[str, str], accumulator: View, seen_as: DType
) -> Binding:
    """`buffers` has the label of each output that the caller gave one. To the function, the product is `seen_as`."""
    graph, views = trace.graph, {**operands.views, ACCUMULATOR: accumulator}
    check_shapes(graph, views)
    seen, outputs = views | {ACCUMULATOR: replace(accumulator, dtype=seen_as)}, {}
    for output in graph.outputs:
        dtype = reduction_type(output, graph, views) or promoted_type(graph.nodes, output.node, seen)
        outputs[output.name] = output_buffer(output, buffers.get(output.name, output.name), graph, views, dtype)
    numbers = {name: Late(name) for name in operands.numbers}
    fusion = fuse(graph, views, numbers, outputs)
    refuse_reading_elsewhere(fusion)
    return Binding(graph, numbers, outputs, frozenset(), fusion)


def results_of(trace: Trace, binding: Binding) -> Callable[[ByLabel], Any]:
    labels = filled(trace.returned, lambda name: binding.outputs[name].buffer)
    if isinstance(labels, str):
        return operator.itemgetter(labels)
    return lambda outputs: filled(labels, outputs.__getitem__)


def bind_elementwise(trace: Trace, operands: Operands, buffers: Mapping[str, str]) -> Bound:
    """The results' shape takes the place of an accumulator's."""
    known = shapes_of(operands.views)
    shapes = {o.name: tuple(evaluate_size(size, known) for size in o.extents) for o in trace.graph.outputs}
    shape, *others = dict.fromkeys(shapes.values())
    if others:
        listed = ", ".join(f"{name} has {each}" for name, each in shapes.items())
        raise OperandError(f"One kernel's results have one shape, but {listed}. Cut the function, or `expand` them.")
    binding = bind_body(trace, operands, buffers, packed(ACCUMULATOR, F32, shape), F32)
    bound = Bound.of(
        binding,
        lambda _, gpu: schedule_elementwise(binding.fusion, gpu),
        Choices(),
        lambda values: binding.evaluate(values, np.broadcast_to(0.0, shape)),
    )
    return replace(bound, results=results_of(trace, binding))
