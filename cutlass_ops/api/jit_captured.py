"""A `jit` function as a compiled or an exported graph holds it: one trace as text, with no Python behind it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from cutlass_ops.api.conv import ConversionWarning
from cutlass_ops.api.jit_arguments import pointed_at
from cutlass_ops.api.jit_binding import Body
from cutlass_ops.api.jit_gradients import BackwardPlan
from cutlass_ops.api.jit_text import from_text, to_text
from cutlass_ops.api.options import Options
from cutlass_ops.api.plan import Plan
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import Expression, arguments_in, as_python, evaluate
from cutlass_ops.epilogues.differentiation import Passes
from cutlass_ops.epilogues.fitting import shape_of
from cutlass_ops.epilogues.graph import draws
from cutlass_ops.epilogues.tracer import Trace, is_same
from cutlass_ops.frameworks.callees import Allocation, Restorer
from cutlass_ops.lowering.binding import Binding
from cutlass_ops.lowering.operands import Gathered, Operands, read_operands

_MAX_CAPTURED = 1024
"""That are kept ready. Any other is read from its text again."""


def _strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """Packed, with the axes in `order` from the outermost."""
    strides, step = {}, 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides[dim] for dim in range(len(shape)))


class CapturedPlan(Plan):
    """What `frameworks.callees.Captured` describes."""

    _kind = "jit"

    def __init__(
        self,
        trace: Trace,
        passes: Passes | None,
        options: Options,
        declared: Mapping[str, DType],
        pointers: tuple[str, ...],
        orders: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`orders` has the axes of each result that is allocated, from the outermost."""
        super().__init__(options)
        self._trace, self._declared, self._pointers, self._orders = trace, declared, pointers, orders
        self.backward = None if passes is None else BackwardPlan(trace, passes, options, packs_gradients=False)
        self._graph = trace.graph if passes is None else passes.forward
        self._body = Body(trace, verbose=False) if self.backward is None else self.backward.forward
        self.written, self.results, self.draws = trace.written, tuple(trace.graph.results), draws(self._graph.nodes)
        self._warning = ConversionWarning()

    def _check(self, known: Mapping[str, Any]) -> None:
        """On a symbol of torch.compile's, this makes the graph guard on the answer."""
        for guard, value in self._trace.guards.items():
            if not is_same(type(value)(evaluate(guard, known)), value):
                raise OperandError(
                    f"{self._graph.name} was traced where {as_python(guard)} is {value}, but it is not in this call."
                    " Export the model again with such tensors."
                )

    def allocations(self, operands: Mapping[str, Any]) -> dict[str, Allocation]:
        known = {
            name: SimpleNamespace(shape=each.shape, strides=each.stride()) if hasattr(each, "shape") else each
            for name, each in operands.items()
        }
        self._check(known := known | {name: spec.view(name, {}) for name, spec in self._trace.made.items()})
        found = {}
        for name, order in self._orders.items():
            node = self._graph.nodes[self._graph.results[name]]
            found[name] = Allocation(shape := shape_of(node.shape, known), _strides(shape, order), node.dtype)
        return found

    def run(self, operands: dict[str, Any]) -> object:
        return self._run(operands, None)

    def _gather(self, /, **operands: Any) -> Gathered:
        return operands, None

    def _read(self, objects: dict[str, Any], extras: Any) -> Operands:
        operands = read_operands(objects, extras)
        for name in self._pointers:
            operands.views[name] = pointed_at(operands, name, self._trace.made.get(name))
        return operands

    def _bind(self, operands: Operands) -> Binding:
        views = {name: replace(v, dtype=self._declared.get(name, v.dtype)) for name, v in operands.views.items()}
        self._check(views)
        return self._body.bind(replace(operands, views=views), self._options, self._warning)


def captured_text(trace: Trace, answers: Mapping[Expression, Any], passes: Passes | None, *rest: Any) -> str:
    """The `rest` are `CapturedPlan`'s other arguments. A graph's numbers are fixed, so they need no guards."""
    guards = {guard: value for guard, value in {**trace.guards, **answers}.items() if not arguments_in(guard)}
    graph = trace.graph if passes is None else replace(trace.graph, nodes=(), lines=())
    names = {name: name for name in graph.results}
    return to_text(
        (replace(trace, graph=graph, returned=names, guards=guards, aliases=None, check=None), passes, *rest)
    )


@functools.lru_cache(maxsize=_MAX_CAPTURED)
def _restored(text: str) -> CapturedPlan:
    return CapturedPlan(*from_text(text))


Restorer.of_text = _restored
