"""The forward and the backward pass of a `jit` function, for one choice of the operands that need gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.api.conv import ConversionWarning
from cutlass_ops.api.jit_binding import Body
from cutlass_ops.api.options import Options
from cutlass_ops.api.plan import Plan
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.epilogues.differentiation import Passes, differentiate, gradient_of
from cutlass_ops.epilogues.graph import Graph
from cutlass_ops.epilogues.rewrites import BySizes
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.problem import Config
from cutlass_ops.lowering.binding import Binding
from cutlass_ops.lowering.operands import Gathered, Operands


def _with_graph(trace: Trace, graph: Graph) -> Trace:
    """It returns every result by its name."""
    return replace(trace, graph=graph, returned={name: name for name in graph.results})


class Backward(Plan):
    """What `frameworks.torch_autograd` needs of a backward pass."""

    _kind = "jit backward"

    def __init__(self, trace: Trace, passes: Passes, options: Options) -> None:
        # The user's tile and way to split K suit the function's own products, and not their gradients.
        super().__init__(replace(options, config=Config(api=options.config.api)))
        self.forward = Body(_with_graph(trace, passes.forward), verbose=False)
        # What the forward pass assumed was checked when that ran, and may have changed since.
        unconditional = replace(trace, guards={}, aliases=None, check=None, tile=None)
        self._body = Body(_with_graph(unconditional, passes.backward), False) if passes.differentiable else None
        self.returned, self.results = trace.returned, tuple(trace.graph.results)
        self.differentiable = passes.differentiable
        self.reads = frozenset(passes.backward.parameters)

    def run(self, operands: dict[str, Any], gradients: Mapping[str, Any]) -> dict[str, Any]:
        """From the function's operands with the saved values, and the results' gradients, to the operands' own."""
        found = self._run(operands | {gradient_of(name): each for name, each in gradients.items()}, None)
        return {name: found[gradient_of(name)] for name in operands if gradient_of(name) in found}

    def _gather(self, /, **operands: Any) -> Gathered:
        return operands, None

    def _bind(self, operands: Operands) -> Binding:
        assert self._body is not None
        return self._body.bind(operands, self._options, ConversionWarning())


class Differentiable:
    """A traced function whose binding returns its results and saved values by name, and then their `Backward`."""

    def __init__(self, trace: Trace, wanted: Collection[str], options: Options) -> None:
        if trace.gradient_objection:
            raise EpilogueError(trace.gradient_objection)
        if trace.written:
            raise OperandError(
                f"{trace.graph.name} writes {trace.written[0]} in place, which has no derivative here. Return the"
                " value instead, or call it under `torch.no_grad()`."
            )
        self._backward = BySizes(
            lambda are_equal: Backward(trace, differentiate(trace.graph, wanted, are_equal), options)
        )

    def bind(self, operands: Operands, options: Options, warning: ConversionWarning) -> Binding:
        backward = self._backward.get(operands.views)
        binding = backward.forward.bind(operands, options, warning)
        return replace(binding, results=lambda found: (binding.results(found), backward))
