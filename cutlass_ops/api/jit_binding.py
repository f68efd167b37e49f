"""Ties the graph of a `jit` function to a call's operands: as one kernel if it fits one, and otherwise in steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cutlass_ops.api.binding import results_of
from cutlass_ops.api.conv import ConversionWarning
from cutlass_ops.api.jit_steps import bind_step, reduces
from cutlass_ops.api.options import Options
from cutlass_ops.arguments.dtypes import U8
from cutlass_ops.arguments.errors import EpilogueError, OperandError, UnsupportedError
from cutlass_ops.arguments.symbolic import may_hold, round_up
from cutlass_ops.arguments.views import PADDED, View, dense, packed
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.evaluate import sliced
from cutlass_ops.epilogues.fitting import check_requirements, positions, shape_of
from cutlass_ops.epilogues.flattening import flatten
from cutlass_ops.epilogues.graph import ACCUMULATOR, Cat, Graph, Input, Node, Product, Reduce, Reshape, Slice
from cutlass_ops.epilogues.partition import Buffer, Step, partition
from cutlass_ops.epilogues.rewrites import BySizes, Extents
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import SCRATCH, Schedule
from cutlass_ops.lowering.binding import Binding, ByLabel, in_place_pairs
from cutlass_ops.lowering.operands import Operands
from cutlass_ops.lowering.workspace import StepAccess, reserve_places


class _Steps(NamedTuple):
    each: list[tuple[Graph, Epilogue]]
    buffers: Mapping[str, Buffer] = {}


class Body:
    """A traced function as kernels."""

    def __init__(self, trace: Trace, verbose: bool) -> None:
        self._trace, self._verbose = trace, verbose
        graph = trace.graph
        self._ways: list[Callable[[Mapping[str, View]], _Steps]] = []
        """To be tried in turn, since what fits depends on the shapes and the strides too."""
        with contextlib.suppress(EpilogueError, OperandError):
            whole = self._announced(_Steps([(graph, flatten(graph, _inputs(graph), trace.returns_dict))]))
            self._ways.append(lambda views: whole)
        moves = any(isinstance(node.op, Reshape | Slice | Cat) for node in graph.nodes)
        self._ways += (BySizes(partial(self._partitioned, is_plain)).get for is_plain in (False, True)[: 1 + moves])

    def _partitioned(self, is_plain: bool, extents: Extents) -> _Steps:
        steps, buffers = partition(self._trace.graph, self._trace.written, extents, is_plain)
        return self._announced(_Steps([(step.graph, _flattened(step)) for step in steps], buffers))

    def _announced(self, steps: _Steps) -> _Steps:
        for _, epilogue in steps.each if self._verbose else ():
            print(f"Specialised {epilogue.name} as {_plan_name(epilogue)} with\n{epilogue}")
        return steps

    def bind(
        self, operands: Operands, options: Options, warning: ConversionWarning, lent: Collection[str] = ()
    ) -> Binding:
        """Values between steps may lie in the `lent` operands, which are overwritten, and in the `lent` results."""
        trace = self._trace
        if (trace.tile or options.config.tile) and not any(isinstance(node.op, Product) for node in trace.graph.nodes):
            raise UnsupportedError(f"{trace.graph.name} has no product, and so no tile. Leave it out.")

        def by(way: Callable[[Mapping[str, View]], _Steps]) -> Binding:
            return _bind_steps(trace, way(operands.views), operands, options, warning, lent)

        try:
            return by(self._ways[0])
        except (EpilogueError, OperandError):
            for way in self._ways[1:]:
                with contextlib.suppress(EpilogueError, OperandError):
                    return by(way)
            raise


def _plan_name(epilogue: Epilogue) -> str:
    if epilogue.factors is None:
        return "Reduce" if reduces(epilogue) else "Elementwise"
    return "Conv2d" if epilogue.factors.op.window else "GroupedGemm" if epilogue.factors.op.cut else "Gemm"


def _inputs(graph: Graph) -> dict[str, Node]:
    return {node.op.name: node for node in graph.nodes if isinstance(node.op, Input)}


def _flattened(step: Step) -> Epilogue:
    """A step that reduces and has no product is an epilogue that leaves its accumulator unread."""
    graph, operands, per_row = step.graph, _inputs(step.graph), None
    reduced = [graph.nodes[node.inputs[0]] for node in graph.nodes if isinstance(node.op, Reduce)]
    if reduced and not any(isinstance(node.op, Product) for node in graph.nodes):
        operands[ACCUMULATOR], per_row = reduced[0], step.per_row
    return flatten(graph, operands, len(graph.results) > 1, per_row=per_row)


def _view_of(name: str, buffers: Mapping[str, Buffer], views: Mapping[str, View]) -> View:
    """One with a home has that one's strides."""
    if name in views:
        return views[name]
    shape, dtype, ranks, home = buffers[name]
    extents = shape_of(shape, views)
    if home is None and name.startswith(PADDED):
        return packed(name, dtype, (*extents[:-1], round_up(extents[-1], 8))).narrowed(-1, 0, extents[-1])
    if home is None:
        return dense(name, dtype, extents, ranks) if ranks else packed(name, dtype, extents)
    whole, op = _view_of(home[0], buffers, views), home[1]
    if isinstance(op, Slice):
        return replace(whole.narrowed(op.dim, *positions(op.part, whole.shape[op.dim], views)), buffer=name)
    if (view := whole.reshaped(extents)) is None:
        raise OperandError(f"{home[0]} has the strides {whole.strides}, but must be contiguous.")
    return replace(view, buffer=name)


def _bind_steps(
    trace: Trace,
    steps: _Steps,
    operands: Operands,
    options: Options,
    warning: ConversionWarning,
    lent: Collection[str],
) -> Binding:
    if len(steps.each) > 1 or steps.buffers:
        check_requirements(steps.each[0][1], operands.views)
    views = operands.views | {name: _view_of(name, steps.buffers, operands.views) for name in steps.buffers}
    bindings, silent = list[Binding](), replace(trace, returned=None)
    for graph, epilogue in steps.each:
        binding = bind_step(silent, epilogue, replace(operands, views=dict(views)), options, warning)
        factors = [load.origin for load, _ in epilogue.factors.loads] if epilogue.factors else []
        # Many threads read each element of a factor, so no output may be one, even if the epilogue reads it too.
        apart = frozenset((output.buffer, factor) for output in binding.outputs for factor in map(str, factors))
        bindings.append(replace(binding, lines=_lines(graph), apart=apart))
        views |= {view.buffer: view for view in binding.outputs}
    is_joined = len(bindings) > 1 or steps.buffers
    whole = _joined(bindings, steps, views, trace.graph.results, lent) if is_joined else bindings[0]
    apart = frozenset(
        (output.buffer, factor) for output in whole.outputs for each in bindings for _, factor in each.apart
    )
    results = results_of(trace, {name: name for name in trace.graph.results})
    return replace(whole, results=results, keeps_outputs=True, apart=trace.apart | apart, steps=bindings)


def _lines(graph: Graph) -> list[int]:
    lines = (line for node, line in zip(graph.nodes, graph.lines, strict=True) if node.inputs)
    return sorted({line.number for line in lines if line})


def _assemble(known: dict[str, Any], name: str, buffers: Mapping[str, Buffer], views: Mapping[str, View]) -> None:
    """With NumPy: puts a buffer into its home."""
    while name in buffers and (home := buffers[name].home) is not None:
        part, (name, op) = known[name], home
        if isinstance(op, Reshape):
            known[name] = part.reshape(views[name].shape)
        else:
            known[name] = known[name].copy() if name in known else np.zeros(views[name].shape, part.dtype)
            sliced(known[name], op.dim, op.part, known)[...] = part


def _is_as_allocated(view: View) -> bool:
    return view == packed(view.buffer, view.dtype, view.shape)


def _joined(
    bindings: Sequence[Binding],
    steps: _Steps,
    views: Mapping[str, View],
    results: Collection[str],
    lent: Collection[str],
) -> Binding:
    """What only later steps need goes to the workspace."""
    buffers = steps.buffers

    def root(name: str) -> str:
        return root(home[0]) if name in buffers and (home := buffers[name].home) else name

    def in_place(binding: Binding) -> set[tuple[str, str]]:
        """The pieces of one buffer may together take the place of an input, as two halves' gradients do."""
        wholes = (each.with_views(lambda view: replace(view, buffer=root(view.buffer))) for each in binding.fusions)
        return in_place_pairs([*wholes]) - {(root(output), root(factor)) for output, factor in binding.apart}

    def plan(config: Config, gpu: Gpu) -> Schedule:
        schedule, parts = Schedule(), [binding.schedule(gpu) for binding in bindings]
        own = {name: views[name] for name in buffers if root(name) == name and name not in results}
        accesses = []
        for number, ((graph, _), binding, part) in enumerate(zip(steps.each, bindings, parts, strict=True)):
            if may_hold(size := part.workspace[SCRATCH]):
                own[f"{SCRATCH}{number}"] = packed(SCRATCH, U8, (size,))
            writes = [*map(root, graph.results), f"{SCRATCH}{number}"]
            accesses.append(StepAccess([*map(root, graph.parameters)], writes, in_place(binding)))
        whole = {name: views[name] for name in lent if _is_as_allocated(views[name])}
        starts = reserve_places(schedule, own | whole, accesses, whole)
        places = {name: starts.get(root(name), (root(name), 0)) for name in buffers}
        for number, part in enumerate(parts):
            schedule.extend(part, places | {SCRATCH: starts.get(f"{SCRATCH}{number}", (SCRATCH, 0))})
        return schedule

    def evaluate_all(values: ByLabel) -> ByLabel:
        known = dict(values)
        for binding in bindings:
            known |= (found := binding.evaluate(known))
            for name in found:
                _assemble(known, name, buffers, views)
        return {name: known[name] for name in results}

    fusions, outputs = [fusion for each in bindings for fusion in each.fusions], [views[name] for name in results]
    return replace(bindings[-1], fusions=fusions, outputs=outputs, evaluate=evaluate_all, planner=plan, is_joined=True)
