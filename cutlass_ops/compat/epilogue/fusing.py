"""Turns a visitor's graph into an ordinary epilogue, whose operands and outputs all have the accumulator's axes.

Plans cannot reshape the accumulator, so the reshapes move into the operands' strides, and the arithmetic that remains
is applied again to the plan's stand-ins.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import cutlass_ops as ops
from cutlass_ops.arguments.expressions import Expression
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.compat.epilogue.nodes import Permuted, Reduced, Reshaped
from cutlass_ops.compat.epilogue.shapes import Shapes, reduced_shape, same_but_for_leading_ones
from cutlass_ops.compat.layouts import Layout, Route, Shape, Step, follow, prepended
from cutlass_ops.compat.tensors import is_number, viewed
from cutlass_ops.epilogues.applying import converted
from cutlass_ops.epilogues.graph import ACCUMULATOR, Constant, Graph, Input, Node, Product, Scalar
from cutlass_ops.epilogues.values import as_number

_TAKEN = ("A", "B", "D", "out", "stream", "workspace", "options")
"""Names that a visitor may give its operands, but `Gemm.run` keeps for itself."""

Work = Callable[[Mapping[str, Any], list[Any]], Any]
"""Gives one value, from the epilogue's operands and from the values before it."""


def _operand(name: str, node: Node, operands: Mapping[str, Any], values: list[Any]) -> Any:
    value = node.op.value if isinstance(node.op, Constant) and not name else operands[name]
    return converted(operands[ACCUMULATOR].recording, value, node.dtype)


def _applied(node: Node, inputs: list[int], operands: Mapping[str, Any], values: list[Any]) -> Any:
    first, *others = sources = [values[index] for index in inputs]
    return first.derived(node.op, first.recording.broadcast(*(each.sizes for each in sources)), node.dtype, others)


class Fusion:
    """For one set of layouts. Those of numbers are None, and `integers` names the outputs that need rounding."""

    def __init__(
        self, graph: Graph, accumulator: Shape, layouts: Mapping[str, Layout | None], integers: Collection[str]
    ) -> None:
        self._graph, self._accumulator, self._layouts = graph, accumulator, layouts
        self._shapes = Shapes(graph, accumulator, {name: layout.shape for name, layout in layouts.items() if layout})
        self._inputs: dict[tuple[str, Layout], str] = {}
        """`run`'s keyword for each view of an operand."""
        self._numbers: dict[str, Expression] = {}
        self._buffers: dict[str, Layout] = {}
        self._placed: dict[tuple[int, Route], int] = {}
        self._work: list[Work] = []
        results = {name: self._output(name, index, name in integers) for name, index in graph.results.items()}

        def epilogue(accum: Any, /, **operands: Any) -> dict[str, Any]:
            values: list[Any] = []
            for work in self._work:
                values.append(work({ACCUMULATOR: accum, **operands}, values))
            return {name: values[index] for name, index in results.items()}

        self.epilogue, epilogue.__name__ = epilogue, graph.name

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {keyword: viewed(given[name], layout) for (name, layout), keyword in self._inputs.items()}
        known = {name: as_number(item) if is_number(item) else self._layouts[name] for name, item in given.items()}
        known[ACCUMULATOR] = Layout.packed(self._accumulator)
        inputs |= {keyword: Computed(expression).value(known) for keyword, expression in self._numbers.items()}
        return inputs | {"out": {name: viewed(given[name], layout) for name, layout in self._buffers.items()}}

    def _add(self, work: Work) -> int:
        self._work.append(work)
        return len(self._work) - 1

    def _keyword(self, name: str) -> str:
        while name in _TAKEN or name in self._inputs.values() or name in self._numbers:
            name += "_"
        return name

    def _follow(self, name: str, layout: Layout, route: Route) -> Layout:
        if (result := follow(layout, route)) is None:
            raise ops.OperandError(
                f"{name}, of shape {layout.shape} and strides {layout.strides}, cannot be lined up with the accumulator"
                f" {self._accumulator} through `reshape` without a copy. Pass it contiguous and at full size."
            )
        return result

    def _output(self, name: str, index: int, is_integer: bool) -> int:
        if (buffer := self._layouts[name]) is None:
            raise ops.OperandError(f"{name} is an output, so it must be a tensor and not a number.")
        if buffer.collapsed().shape != buffer.shape:
            raise ops.OperandError(f"The output {name} has strides {buffer.strides}, so its elements overlap.")
        op, inputs, _, _ = self._graph.nodes[index]
        source = inputs[0] if isinstance(op, Reduced) else index
        shape, route = self._shapes.of[source], self._shapes.to_accumulator[source]
        if route is None:
            raise ops.EpilogueError(f"The output {name} does not depend on `accum`. Compute it outside the epilogue.")
        if isinstance(op, Reduced):
            kept = reduced_shape(name, op, shape, buffer.shape)
        elif not same_but_for_leading_ones(kept := shape, buffer.shape):
            raise ops.OperandError(f"{name} has shape {buffer.shape}, but the epilogue makes it {shape}.")
        layout = self._follow(name, buffer, (Step(buffer.shape, kept), *prepended([Step(kept, shape)], route)))
        extents = tuple(1 if stride == 0 else extent for extent, stride in zip(*layout, strict=True))
        self._buffers[name] = Layout(extents, layout.strides) if kept != shape else layout

        placed = self._place(source, route)
        # Any axis of extent 1 may count as reduced, which lets a lone row still be a reduction over rows.
        dims = tuple(dim for dim, extent in enumerate(extents) if extent == 1 != self._accumulator[dim])
        if dims and dims[-1] < len(extents) - 2:
            dims += tuple(dim for dim in (-2, -1) if extents[dim] == 1)

        def finish(operands: Mapping[str, Any], values: list[Any]) -> Any:
            # This interface rounds to the nearest integer, where a cast would cut.
            value = values[placed].round() if is_integer else values[placed]
            return getattr(value, op.method)(dims, keepdim=True) if isinstance(op, Reduced) and kept != shape else value

        return self._add(finish)

    def _place(self, index: int, route: Route) -> int:
        """The same arithmetic with no permutation or reshape. `route` leads from its shape to the accumulator's."""
        if (index, route) not in self._placed:
            node = self._graph.nodes[index]
            inputs = [self._place(source, prepended(steps, route)) for source, steps in self._shapes.edges[index]]
            if isinstance(node.op, Permuted | Reshaped):
                return inputs[0]
            work = partial(_applied, node, inputs) if inputs else partial(_operand, self._load(node, route), node)
            self._placed[index, route] = self._add(work)
        return self._placed[index, route]

    def _load(self, node: Node, route: Route) -> str:
        """The name of the epilogue's operand, or "" for a constant."""
        op = node.op
        if isinstance(op, Product):
            packed = Layout.packed(self._accumulator)
            if (moved := follow(packed, route)) is None or moved.squeezed() != packed.squeezed():
                raise ops.EpilogueError(
                    "The epilogue combines the accumulator with a rearranged copy of itself, but a kernel sees one"
                    " element at a time. Return the accumulator, and combine the two outside."
                )
            return ACCUMULATOR
        if isinstance(op, Input) and (given := self._layouts[op.name]):
            key = op.name, self._follow(op.name, given, route).collapsed()
            return self._inputs.get(key) or self._inputs.setdefault(key, self._keyword(op.name))
        if isinstance(op, Constant) and not op.is_passed:
            return ""
        assert isinstance(op, Scalar | Constant)
        expression = op.expression if isinstance(op, Scalar) else op.value
        known = (keyword for keyword, each in self._numbers.items() if isinstance(op, Scalar) and each == expression)
        self._numbers[keyword := next(known, None) or self._keyword(getattr(expression, "name", "number"))] = expression
        return keyword
