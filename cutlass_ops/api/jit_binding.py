"""Ties the graph of a `jit` function to a call's operands: as one kernel if it fits one, and otherwise in steps."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cutlass_ops.api.binding import bind_body, bind_elementwise, results_of
from cutlass_ops.api.conv import (
    CHANNELS_LAST,
    ConversionWarning,
    check_conv_options,
    check_types,
    conv_operand,
    convolve,
)
from cutlass_ops.api.gemm import (
    accumulator_type,
    as_problem,
    check_extents,
    in_product_type,
    multiply,
    product_shape,
)
from cutlass_ops.api.options import Options
from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.errors import EpilogueError, Error, OperandError, UnsupportedError
from cutlass_ops.arguments.expressions import evaluate
from cutlass_ops.arguments.geometry import ConvShapes, Window, read_geometry, result_and_window
from cutlass_ops.arguments.views import View, dense, packed
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.epilogue import Epilogue, Factors
from cutlass_ops.epilogues.evaluate import read_load
from cutlass_ops.epilogues.fitting import check_requirements, place
from cutlass_ops.epilogues.flattening import flatten
from cutlass_ops.epilogues.graph import ACCUMULATOR, Graph, Input, Node, Product, Reduce
from cutlass_ops.epilogues.partition import Step, is_intermediate, partition
from cutlass_ops.epilogues.products import CHANNELS_FIRST
from cutlass_ops.epilogues.rewrites import BySizes
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.convolution import ConvProblem
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import SCRATCH, Schedule
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.conv import schedule_conv
from cutlass_ops.lowering.elementwise import schedule_reductions
from cutlass_ops.lowering.gemm import add_product, schedule_gemm
from cutlass_ops.lowering.layouts import with_batch_in_k
from cutlass_ops.lowering.operands import Operands

_Steps = list[tuple[Step, Epilogue]]


class Body:
    """A traced function as kernels."""

    def __init__(self, trace: Trace, verbose: bool) -> None:
        self._trace, self._verbose = trace, verbose
        graph, written = trace.graph, trace.written
        self._whole: _Steps = []
        """The function as one kernel, if its graph allows that."""
        with contextlib.suppress(EpilogueError, OperandError):
            self._whole = self._announced([(Step(graph), flatten(graph, _inputs(graph), trace.returns_dict))])
        self._partitioned = BySizes(
            lambda are_equal: self._announced([(s, _flattened(s.graph)) for s in partition(graph, written, are_equal)])
        )

    def _announced(self, steps: _Steps) -> _Steps:
        for _, epilogue in steps if self._verbose else ():
            print(f"Specialised {epilogue.name} as {_plan_name(epilogue)} with\n{epilogue}")
        return steps

    def bind(self, operands: Operands, options: Options, warning: ConversionWarning) -> Binding:
        trace, failure = self._trace, None
        if (trace.tile or options.config.tile) and not any(isinstance(node.op, Product) for node in trace.graph.nodes):
            raise UnsupportedError(f"{trace.graph.name} has no product, and so no tile. Leave it out.")
        if self._whole:
            try:
                return _bind_steps(trace, self._whole, operands, options, warning)
            except (EpilogueError, OperandError) as error:  # Its shapes may still suit several kernels.
                failure = error
        try:
            return _bind_steps(trace, self._partitioned.get(operands.views), operands, options, warning)
        except Error as error:
            raise failure or error from None


def _reduces(epilogue: Epilogue) -> bool:
    return any(output.reduction for output in epilogue.outputs)


def _plan_name(epilogue: Epilogue) -> str:
    if epilogue.factors is None:
        return "Reduce" if _reduces(epilogue) else "Elementwise"
    return "Gemm" if epilogue.factors.window is None else "Conv2d"


def _inputs(graph: Graph) -> dict[str, Node]:
    return {node.op.name: node for node in graph.nodes if isinstance(node.op, Input)}


def _flattened(graph: Graph) -> Epilogue:
    """A step that reduces and has no product is an epilogue that leaves its accumulator unread."""
    operands = _inputs(graph)
    reduced = [graph.nodes[node.inputs[0]] for node in graph.nodes if isinstance(node.op, Reduce)]
    if reduced and not any(isinstance(node.op, Product) for node in graph.nodes):
        operands[ACCUMULATOR] = reduced[0]
    return flatten(graph, operands, len(graph.results) > 1)


def _bind_steps(
    trace: Trace, steps: _Steps, operands: Operands, options: Options, warning: ConversionWarning
) -> Binding:
    views, bindings = dict(operands.views), list[Binding]()
    for step, epilogue in steps:
        for name in filter(is_intermediate, step.channels_last):
            check_requirements(epilogue, views)
            _, _, shape, dtype = step.graph.nodes[step.graph.results[name]]
            views[name] = dense(name, dtype, [evaluate(size, views) for size in shape], CHANNELS_FIRST)
        known, silent = replace(operands, views=dict(views)), replace(trace, returned=None)
        if epilogue.factors:
            binding = _bind_product(silent, epilogue, known, options, warning)
        elif _reduces(epilogue):
            binding = _bind_reductions(silent, epilogue, known)
        else:
            binding = bind_elementwise(silent, epilogue, known, {})
        bindings.append(replace(binding, lines=_lines(step.graph)))
        views |= {view.buffer: view for view in binding.outputs}
    whole = bindings[0] if len(bindings) == 1 else _joined(bindings)
    factors = {load.source for _, each in steps if each.factors for load, _ in each.factors.loads}
    # Many threads read each element of a factor, so no output may be one, even if the epilogue reads it too.
    apart = {(output.buffer, factor) for output in whole.outputs for factor in factors if isinstance(factor, str)}
    results = results_of(trace, {name: name for name in trace.graph.results})
    return replace(whole, results=results, keeps_outputs=True, apart=trace.apart | apart, steps=bindings)


def _lines(graph: Graph) -> list[int]:
    lines = (line for node, line in zip(graph.nodes, graph.lines, strict=True) if node.inputs)
    return sorted({line.number for line in lines if line})


def _joined(steps: Sequence[Binding]) -> Binding:
    """What only later steps need goes to the workspace."""
    every = [view for step in steps for view in step.outputs]
    outputs = [view for view in every if not is_intermediate(view.buffer)]

    def plan(config: Config, gpu: Gpu) -> Schedule:
        schedule = Schedule()
        intermediates = (view for view in every if is_intermediate(view.buffer))
        places = {view.buffer: schedule.reserve(SCRATCH, view.dtype, view.shape) for view in intermediates}
        for step in steps:
            schedule.extend(step.schedule(gpu), places)
        return schedule

    def evaluate_all(values: ByLabel) -> ByLabel:
        known = dict(values)
        for step in steps:
            known |= step.evaluate(known)
        return {view.buffer: known[view.buffer] for view in outputs}

    fusions = [fusion for step in steps for fusion in step.fusions]
    return replace(steps[-1], fusions=fusions, outputs=outputs, evaluate=evaluate_all, planner=plan)


def _bind_reductions(trace: Trace, epilogue: Epilogue, operands: Operands) -> Binding:
    check_requirements(epilogue, operands.views)
    shape = [evaluate(size, operands.views) for size in epilogue.outputs[0].extents]
    check_extents(packed("A value that is reduced", F32, shape))
    binding = bind_body(trace, epilogue, operands, {}, packed(ACCUMULATOR, F32, shape))
    planner = partial(schedule_reductions, binding.fusion)
    return binding.after(planner, Config(), lambda values: np.broadcast_to(0.0, shape))


def _settled(product: Factors, a: View, b: View) -> tuple[tuple[int, ...], Window | None]:
    if product.window is None:
        *others, n = product_shape(a, b)[-2 if product.sums_batch else 0 :]
        return (*others, 2 * n if len(product.loads) > 2 else n), None
    check_types("fprop", a, b)
    geometry = read_geometry(*product.window, None)  # type: ignore[call-arg]
    return result_and_window("fprop", ConvShapes(a.shape, b.shape, None), geometry, False, CHANNELS_FIRST)


def _bind_product(
    trace: Trace, epilogue: Epilogue, operands: Operands, options: Options, warning: ConversionWarning
) -> Binding:
    product = epilogue.factors
    assert product is not None
    for load, _ in product.loads:
        if any(load.source == output.name for output in epilogue.outputs):
            raise OperandError(f"{epilogue.name} writes {load.source}, which its product reads. Write another buffer.")
    try:
        a, b, *second = (place(load, rank, operands.views) for load, rank in product.loads)
        if product.window is not None:
            a, b = conv_operand(a, CHANNELS_LAST), conv_operand(b, CHANNELS_LAST)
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
        return schedule_gemm(replace(problem, second_b=other[0].b) if other else problem, config, gpu)

    def total(values: ByLabel) -> Any:
        left, *right = (read_load(*each, values) for each in product.loads)
        if conv is None:
            products = multiply(left, np.concatenate(right, -1))
            return products.sum(tuple(range(products.ndim - 2))) if product.sums_batch else products
        return convolve(conv, left.transpose(CHANNELS_LAST), right[0].transpose(CHANNELS_LAST))

    return binding.after(schedule, config, total)
