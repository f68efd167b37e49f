"""Turns recorded values into an ordinary epilogue, whose operands and outputs all have the accumulator's axes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.epilogue.shapes import Shapes, reduced_shape, same_but_for_leading_ones
from cutlass_ops.compat.epilogue.values import ACCUMULATOR, Applied, Operand, Reduced, Value
from cutlass_ops.compat.layouts import Layout, Route, Shape, Step, follow, prepended
from cutlass_ops.compat.tensors import viewed

_TAKEN = ("A", "B", "D", "out", "stream", "workspace", "options")
"""Names that a visitor may give its operands, but `Gemm.run` keeps for itself."""


class Fusion:
    """For one set of layouts. Those of numbers are None, and `integers` names the outputs that need rounding."""

    def __init__(
        self,
        name: str,
        outputs: Mapping[str, Any],
        accumulator: Shape,
        layouts: Mapping[str, Layout | None],
        integers: Collection[str],
    ) -> None:
        self._accumulator, self._layouts = accumulator, layouts
        shapes = {name: layout.shape if layout else () for name, layout in layouts.items()}
        self._shapes = Shapes(shapes | {ACCUMULATOR: accumulator})
        self._inputs: dict[tuple[str, Layout | None], str] = {}
        """`run`'s keyword for each view of an operand."""
        self._buffers: dict[str, Layout] = {}
        self._placed: dict[tuple[Value, Route], Any] = {}
        results = {name: self._output(name, value, name in integers) for name, value in outputs.items()}
        self.epilogue = _replaying(name, results)

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {
            keyword: viewed(given[name], layout) if layout else given[name]
            for (name, layout), keyword in self._inputs.items()
        }
        return inputs | {"out": {name: viewed(given[name], layout) for name, layout in self._buffers.items()}}

    def _follow(self, name: str, layout: Layout, route: Route) -> Layout:
        if (result := follow(layout, route)) is None:
            raise ops.OperandError(
                f"{name}, of shape {layout.shape} and strides {layout.strides}, cannot be lined up with the accumulator"
                f" {self._accumulator} through `reshape` without a copy. Pass it contiguous and at full size."
            )
        return result

    def _output(self, name: str, value: Any, is_integer: bool) -> Any:
        if (buffer := self._layouts[name]) is None:
            raise ops.OperandError(f"{name} is an output, so it must be a tensor and not a number.")
        if buffer.collapsed().shape != buffer.shape:
            raise ops.OperandError(f"The output {name} has strides {buffer.strides}, so its elements overlap.")
        source = value.source if isinstance(value, Reduced) else value
        shape, route = self._shapes.of(source), self._shapes.to_accumulator(source)
        if route is None:
            raise ops.EpilogueError(f"The output {name} does not depend on `accum`. Compute it outside the epilogue.")
        if isinstance(value, Reduced):
            kept = reduced_shape(name, value, shape, buffer.shape)
        elif not same_but_for_leading_ones(kept := shape, buffer.shape):
            raise ops.OperandError(f"{name} has shape {buffer.shape}, but the epilogue makes it {shape}.")
        layout = self._follow(name, buffer, (Step(buffer.shape, kept), *prepended([Step(kept, shape)], route)))
        extents = tuple(1 if stride == 0 else extent for extent, stride in zip(*layout, strict=True))
        self._buffers[name] = Layout(extents, layout.strides) if kept != shape else layout

        result = self._place(source, route)
        if is_integer:  # This interface rounds to the nearest integer, where a cast would cut.
            result = Applied(ops.epilogues.round, (result,))
        if not isinstance(value, Reduced) or kept == shape:
            return result
        # Any axis of extent 1 may count as reduced, which lets a lone row still be a reduction over rows.
        dims = tuple(dim for dim, extent in enumerate(extents) if extent == 1 != self._accumulator[dim])
        if dims[-1] < len(extents) - 2:
            dims += tuple(dim for dim in (-2, -1) if extents[dim] == 1)
        return Applied(lambda x: getattr(x, value.method)(dims, keepdim=True), (result,))

    def _place(self, value: Any, route: Route) -> Any:
        """The same arithmetic with no permutation or reshape. `route` leads from its shape to the accumulator's."""
        if not isinstance(value, Value):
            return value
        if (value, route) not in self._placed:
            if isinstance(value, Operand):
                placed: Any = self._load(value.name, route)
            else:
                inputs = [self._place(item, prepended(steps, route)) for item, steps in self._shapes.edges(value)]
                placed = Applied(value.function, tuple(inputs)) if isinstance(value, Applied) else inputs[0]
            self._placed[value, route] = placed
        return self._placed[value, route]

    def _load(self, name: str, route: Route) -> Operand:
        if name == ACCUMULATOR:
            packed = Layout.packed(self._accumulator)
            if (moved := follow(packed, route)) is None or moved.squeezed() != packed.squeezed():
                raise ops.EpilogueError(
                    "The epilogue combines the accumulator with a rearranged copy of itself, but a kernel sees one"
                    " element at a time. Return the accumulator, and combine the two outside."
                )
            return Operand(name)
        given = self._layouts[name]
        key = name, given and self._follow(name, given, route).collapsed()
        keyword = name
        while key not in self._inputs:
            if keyword not in _TAKEN and keyword not in self._inputs.values():
                self._inputs[key] = keyword
            keyword += "_"
        return Operand(self._inputs[key])


def _replaying(name: str, results: Mapping[str, Any]) -> Callable[..., Any]:
    def epilogue(accum: Any, /, **operands: Any) -> dict[str, Any]:
        known: dict[Value, Any] = {}

        def compute(value: Any) -> Any:
            if isinstance(value, Operand):
                return accum if value.name == ACCUMULATOR else operands[value.name]
            if isinstance(value, Applied) and value not in known:
                known[value] = value.function(*map(compute, value.inputs))
            return known[value] if isinstance(value, Applied) else value

        return {output: compute(value) for output, value in results.items()}

    epilogue.__name__ = name
    return epilogue
