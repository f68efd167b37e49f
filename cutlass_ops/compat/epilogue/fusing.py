"""Turns a visitor's graph into an ordinary epilogue, whose operands and outputs all have the accumulator's axes.

Plans cannot reshape the accumulator, so the reshapes move into the operands' strides, and the arithmetic that remains
is applied again to the plan's stand-ins.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import cutlass_ops as ops
from cutlass_ops.arguments.expressions import Expression
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.compat.tensors import Layout, Shape, Step, Steps, follow, is_number, prepended, viewed
from cutlass_ops.epilogues.applying import converted
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.graph import ACCUMULATOR, Cast, Constant, Convert, Graph, Input, Node, Op, Product, Scalar
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.epilogues.values import Traced, as_number, expression_of

_TAKEN = ("A", "B", "D", "out", "stream", "workspace", "options")
"""Names that a visitor may give its operands, but `Gemm.run` keeps for itself."""

_CONVENTIONAL_RANK = 3
"""This interface numbers the accumulator's axes as (batch, M, N), even if it has no batch."""

Work = Callable[[Mapping[str, Any], list[Any]], Any]
"""Gives one value, from the epilogue's operands and from the values before it."""


@dataclass(frozen=True)
class Permuted(Op):
    """Fewer indices than axes speak of the last ones, and more add axes."""

    indices: tuple[int, ...]

    def order(self, rank: int) -> tuple[int, ...]:
        """Of all the axes, for a value that has at least as many as there are indices."""
        count = len(self.indices)
        if sorted(index + count * (index < 0) for index in self.indices) != list(range(count)):
            raise ops.EpilogueError(
                f"`permute` got the indices {self.indices}, which are not an order of {count} axes."
            )
        return (*range(rank - count), *(rank - count + index % count for index in self.indices))

    def of(self, x: Traced) -> Traced:
        sizes = (1,) * (len(self.indices) - len(x.sizes)) + x.sizes
        return x.derived(self, tuple(sizes[dim] for dim in self.order(len(sizes))), x.element)


@dataclass(frozen=True)
class Reshaped(Op):
    shape: tuple[int, ...]

    def of(self, x: Traced) -> Traced:
        rest: Any = math.prod(x.shape) // max(-math.prod(self.shape), 1)
        return x.derived(self, tuple(expression_of(rest) if size == -1 else size for size in self.shape), x.element)


@dataclass(frozen=True)
class Reduced(Op):
    """The output's shape says how its `dims` count the axes."""

    method: str
    dims: tuple[int, ...] | None

    def of(self, x: Traced) -> Traced:
        return x.derived(self, (), x.element)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def same_but_for_leading_ones(left: Shape, right: Shape) -> bool:
    return padded(left, len(right)) == padded(right, len(left))


def _permutation(shape: Shape, op: Permuted) -> Steps:
    before = padded(shape, len(op.indices))
    order = op.order(len(before))
    return Step(shape, before), Step(before, tuple(before[dim] for dim in order), order)


def _reshaping(shape: Shape, wanted: Shape) -> Steps:
    known = math.prod(extent for extent in wanted if extent != -1)
    after = tuple(math.prod(shape) // known if extent == -1 and known else extent for extent in wanted)
    if math.prod(after) != math.prod(shape) or wanted.count(-1) > 1 or any(extent < 0 for extent in after):
        raise ops.OperandError(f"`reshape` cannot turn a value of shape {shape} into {wanted}. Check the sizes.")
    return (Step(shape, after),)


class Shapes:
    def __init__(self, graph: Graph, accumulator: Shape, operands: Mapping[str, Shape]) -> None:
        self._graph = graph
        self.of: list[Shape] = []
        self.edges: list[list[tuple[int, Steps]]] = []
        """For each node its inputs, with the steps from their shapes to its own."""
        self.to_accumulator: list[Steps | None] = []
        """None for a node that does not depend on the accumulator."""
        for index, (op, *_) in enumerate(graph.nodes):
            self.edges.append(edges := self._find_edges(index))
            leaf = accumulator if isinstance(op, Product) else operands[op.name] if isinstance(op, Input) else ()
            self.of.append(edges[0][1][-1].after if edges else leaf)
            self.to_accumulator.append(() if isinstance(op, Product) else self._find_route(edges))

    def _find_edges(self, index: int) -> list[tuple[int, Steps]]:
        nodes = self._graph.nodes
        op, inputs = nodes[index][:2]
        if any(isinstance(nodes[source].op, Reduced) for source in inputs):
            message = (
                "A `sum` or a `max` is complete only when the kernel ends, so it can be returned but not used further."
            )
            raise ops.EpilogueError(located(message, self._graph.lines[index]))
        if isinstance(op, Permuted):
            return [(inputs[0], _permutation(self.of[inputs[0]], op))]
        if isinstance(op, Reshaped):
            return [(inputs[0], _reshaping(self.of[inputs[0]], op.shape))]
        if not isinstance(op, Operation | Cast | Convert | Reduced if inputs else Input | Constant | Scalar | Product):
            message = "A visitor rearranges and reduces only with its own `permute`, `reshape`, `sum` and `max`."
            raise ops.EpilogueError(located(message, self._graph.lines[index]))
        shapes = [self.of[source] for source in inputs]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            names = (each.name if isinstance(each := nodes[source].op, Input) else "a value" for source in inputs)
            listed = " and ".join(f"{name} of shape {shape}" for name, shape in zip(names, shapes, strict=True))
            raise ops.OperandError(
                f"The epilogue combines {listed}, which do not broadcast. A value for each row is (M, 1), and one for"
                " each column (N,)."
            ) from None
        return [(source, (Step(before, shape),)) for source, before in zip(inputs, shapes, strict=True)]

    def _find_route(self, edges: list[tuple[int, Steps]]) -> Steps | None:
        for source, steps in edges:
            if (rest := self.to_accumulator[source]) is None:
                continue
            if steps[0].repeats:
                raise ops.OperandError(
                    f"An operand enlarges the accumulator from {steps[0].before} to {steps[0].after}. Give A or B"
                    " those batch axes."
                )
            return prepended([step.inverse() for step in reversed(steps)], rest)
        return None


def reduced_shape(name: str, value: Reduced, source: Shape, buffer: Shape) -> Shape:
    """The result's shape with the reduced axes kept, by the one reading of `dim` that fits the buffer."""
    rank = max(len(source), len(buffer), _CONVENTIONAL_RANK)
    whole, given, fits = padded(source, rank), padded(buffer, rank), set()
    if value.dims is None and all(extent in (1, full) for extent, full in zip(given, whole, strict=True)):
        fits.add(given)
    for count in {len(source), max(len(source), _CONVENTIONAL_RANK)}:
        if value.dims and all(-count <= dim < count for dim in value.dims):
            over = {dim % count + rank - count for dim in value.dims}
            kept = tuple(1 if dim in over else extent for dim, extent in enumerate(whole))
            dropped = tuple(extent for dim, extent in enumerate(whole) if dim not in over and dim >= rank - len(source))
            if given == kept or buffer == dropped:
                fits.add(kept)
    if len(fits) != 1:
        problem = "could hold either its rows or its columns" if fits else "does not fit that"
        raise ops.OperandError(
            f"{name} reduces a value of shape {source} over dim={value.dims}, but its shape {buffer} {problem}. Give it"
            " the value's shape, with 1 for each reduced axis."
        )
    return fits.pop()[rank - len(source) :]


def _operand(name: str, node: Node, operands: Mapping[str, Any], values: list[Any]) -> Any:
    value = node.op.value if isinstance(node.op, Constant) and not name else operands[name]
    return converted(operands[ACCUMULATOR].recording, value, node.dtype)


def _applied(node: Node, inputs: list[int], operands: Mapping[str, Any], values: list[Any]) -> Any:
    first, *others = sources = [values[index] for index in inputs]
    return first.derived(node.op, first.recording.broadcast(*(each.sizes for each in sources)), node.dtype, others)


class FusedVisitor:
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
        self._placed: dict[tuple[int, Steps], int] = {}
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

    def _follow(self, name: str, layout: Layout, path: Steps) -> Layout:
        if (result := follow(layout, path)) is None:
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
        shape, path = self._shapes.of[source], self._shapes.to_accumulator[source]
        if path is None:
            raise ops.EpilogueError(f"The output {name} does not depend on `accum`. Compute it outside the epilogue.")
        if isinstance(op, Reduced):
            kept = reduced_shape(name, op, shape, buffer.shape)
        elif not same_but_for_leading_ones(kept := shape, buffer.shape):
            raise ops.OperandError(f"{name} has shape {buffer.shape}, but the epilogue makes it {shape}.")
        layout = self._follow(name, buffer, (Step(buffer.shape, kept), *prepended([Step(kept, shape)], path)))
        extents = tuple(1 if stride == 0 else extent for extent, stride in zip(*layout, strict=True))
        self._buffers[name] = Layout(extents, layout.strides) if kept != shape else layout

        placed = self._place(source, path)
        # Any axis of extent 1 may count as reduced, which lets a lone row still be a reduction over rows.
        dims = tuple(dim for dim, extent in enumerate(extents) if extent == 1 != self._accumulator[dim])
        if dims and dims[-1] < len(extents) - 2:
            dims += tuple(dim for dim in (-2, -1) if extents[dim] == 1)

        def finish(operands: Mapping[str, Any], values: list[Any]) -> Any:
            # This interface rounds to the nearest integer, where a cast would cut.
            value = values[placed].round() if is_integer else values[placed]
            return getattr(value, op.method)(dims, keepdim=True) if isinstance(op, Reduced) and kept != shape else value

        return self._add(finish)

    def _place(self, index: int, path: Steps) -> int:
        """The same arithmetic with no permutation or reshape. `path` leads from its shape to the accumulator's."""
        if (index, path) not in self._placed:
            node = self._graph.nodes[index]
            inputs = [self._place(source, prepended(steps, path)) for source, steps in self._shapes.edges[index]]
            if isinstance(node.op, Permuted | Reshaped):
                return inputs[0]
            work = partial(_applied, node, inputs) if inputs else partial(_operand, self._load(node, path), node)
            self._placed[index, path] = self._add(work)
        return self._placed[index, path]

    def _load(self, node: Node, path: Steps) -> str:
        """The name of the epilogue's operand, or "" for a constant."""
        op = node.op
        if isinstance(op, Product):
            packed = Layout.packed(self._accumulator)
            if (moved := follow(packed, path)) is None or moved.squeezed() != packed.squeezed():
                raise ops.EpilogueError(
                    "The epilogue combines the accumulator with a rearranged copy of itself, but a kernel sees one"
                    " element at a time. Return the accumulator, and combine the two outside."
                )
            return ACCUMULATOR
        if isinstance(op, Input) and (given := self._layouts[op.name]):
            key = op.name, self._follow(op.name, given, path).collapsed()
            return self._inputs.get(key) or self._inputs.setdefault(key, self._keyword(op.name))
        if isinstance(op, Constant) and not op.is_passed:
            return ""
        assert isinstance(op, Scalar | Constant)
        expression = op.expression if isinstance(op, Scalar) else op.value
        known = (keyword for keyword, each in self._numbers.items() if isinstance(op, Scalar) and each == expression)
        self._numbers[keyword := next(known, None) or self._keyword(getattr(expression, "name", "number"))] = expression
        return keyword
