"""The forward and the backward pass of a `jit` function, for one choice of the operands that need gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.api.conv import ConversionWarning
from cutlass_ops.api.jit_binding import Body
from cutlass_ops.api.options import Options
from cutlass_ops.api.plan import Plan
from cutlass_ops.arguments.dtypes import BOOL
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.views import packed
from cutlass_ops.epilogues.differentiation import Passes, differentiate, gradient_of
from cutlass_ops.epilogues.graph import Graph
from cutlass_ops.epilogues.rewrites import BySizes
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.problem import Config
from cutlass_ops.frameworks.callees import SEED_TENSOR, Shapes
from cutlass_ops.lowering.binding import Binding
from cutlass_ops.lowering.operands import Gathered, Operands


def _with_graph(trace: Trace, graph: Graph) -> Trace:
    """It returns every result by its name."""
    return replace(trace, graph=graph, returned={name: name for name in graph.results})


class BackwardPlan(Plan):
    """What `frameworks.callees.Backward` describes."""

    _kind = "jit backward"

    def __init__(self, trace: Trace, passes: Passes, options: Options, packs_gradients: bool) -> None:
        # The user's tile and way to split K suit the function's own products, and not their gradients.
        super().__init__(replace(options, config=Config(api=options.config.api)))
        self.forward, self.forward_graph = Body(_with_graph(trace, passes.forward), verbose=False), passes.forward
        # What the forward pass assumed was checked when that ran, and may have changed since.
        unconditional = replace(trace, guards={}, aliases=None, check=None, tile=None)
        self._body = Body(_with_graph(unconditional, passes.backward), False) if passes.differentiable else None
        self.returned, self.results = trace.returned, tuple(trace.graph.results)
        self.passes, self.wanted, self.differentiable = passes, passes.wanted, passes.differentiable
        incoming = {gradient_of(name) for name in passes.differentiable}
        self.reads = frozenset(passes.backward.parameters) - incoming
        self.gradients = tuple(name for name in trace.graph.parameters if gradient_of(name) in passes.backward.results)
        self._saved, self._packs_gradients = (
            self.reads & passes.forward.results.keys() - {*self.results},
            packs_gradients,
        )

    def run(
        self, operands: dict[str, Any], shapes: Shapes, gradients: Mapping[str, Any], donates: bool
    ) -> dict[str, Any]:
        objects, key = self._gather(operands, shapes, gradients, donates)
        found = self._run(objects, None, key)
        return {name: found[gradient_of(name)] for name in self.gradients}

    def _gather(
        self, /, operands: dict[str, Any], shapes: Shapes, gradients: Mapping[str, Any], donates: bool
    ) -> Gathered:
        objects = {name: each for name, each in operands.items() if name != SEED_TENSOR}
        for name, each in gradients.items():
            objects[gradient_of(name)] = (
                each.contiguous() if self._packs_gradients and hasattr(each, "contiguous") else each
            )
        return objects, (shapes, donates)

    def _bind(self, operands: Operands) -> Binding:
        assert self._body is not None
        shapes, donates = operands.extras
        views = operands.views | {name: packed(name, BOOL, shape) for name, shape in shapes}
        lent = [*sorted(self._saved if donates else ()), *map(gradient_of, self.gradients)]
        binding = self._body.bind(replace(operands, views=views), self._options, ConversionWarning(), lent)
        unread = {name: views[name] for name, _ in shapes}
        return replace(binding, evaluate=lambda values: binding.evaluate({**values, **unread}))


class Differentiable:
    """A traced function whose binding returns its results and saved values by name, and then their backward pass."""

    def __init__(self, trace: Trace, wanted: Collection[str], options: Options, packs_gradients: bool) -> None:
        if trace.gradient_objection:
            raise EpilogueError(trace.gradient_objection)
        if trace.written:
            raise OperandError(
                f"{trace.graph.name} writes {trace.written[0]} in place, which has no derivative here. Return the"
                " value instead, or call it under `torch.no_grad()`."
            )
        self.backward = BySizes(
            lambda extents: BackwardPlan(trace, differentiate(trace.graph, wanted, extents), options, packs_gradients)
        )

    def bind(self, operands: Operands, options: Options, warning: ConversionWarning) -> Binding:
        backward = self.backward.get(operands.views)
        binding = backward.forward.bind(operands, options, warning)
        results = binding.results  # A call keeps this, and the rest of the binding would keep its tensors alive.
        return replace(binding, results=lambda found: (results(found), backward))
