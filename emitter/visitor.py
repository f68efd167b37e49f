"""An epilogue visitor: the ports through which values come and go, and the formula between them."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.ports import Port
from cutlass_ops.emitter.cpp import ELEMENTS, template, value_type
from cutlass_ops.emitter.formula import Formula, declaration, definition

_STOCK_OPS = {"accumulator": "Accumulator", "C": "FromC", "D": "IntoD<{element}>"}
_INPUT_NODES = {
    "number": "Number<TileMap, {element}>",
    "index": "Index<TileMap>",
    "scalar": "ScalarLoad<TileMap, {element}>",
    "row": "RowLoad<TileMap, {element}>",
    "column": "ColumnLoad<TileMap, {element}>",
    "load": "MatrixLoad<TileMap, {element}>",
}
_OUTPUT_NODES = {
    "store": "MatrixStore<TileMap, {element}>",
    "to_row": "ReduceToRow<TileMap, {reduction}, {element}, {partial}>",
    "to_column": "ReduceToColumn<TileMap, {reduction}, {element}, {partial}>",
    "to_scalar": "ReduceToScalar<TileMap, {reduction}, {element}, {partial}>",
}


def node_type(port: Port, text: str | None = None) -> str:
    """`text` is for a node that only one family has."""
    text = text or (_INPUT_NODES | _OUTPUT_NODES)[port.route]
    return (f"{port.grouping.capitalize()}<{text}>" if port.grouping else text).format(
        element=ELEMENTS[port.dtype],
        reduction=(port.reduction or "").capitalize(),
        partial=value_type(port.partial.kind, port.partial),
    )


def _op(port: Port) -> str:
    if port.route in _STOCK_OPS:
        return node_type(port, _STOCK_OPS[port.route])
    return f"{'Input' if port.route in _INPUT_NODES else 'Output'}<{node_type(port)}>"


@dataclass(frozen=True)
class Visitor:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    formula: Formula

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.outputs, self.formula))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    def port(self, route: str) -> Port | None:
        return next((port for port in self.ports if port.route == route), None)

    def functor(self) -> str:
        """Declares `formula`, and `Formula`, which calls it."""
        return f"""\
{declaration(self.formula, self.inputs, self.outputs)};

struct Formula {{
  template <class... Values> CUTLASS_DEVICE void operator()(Values&... values) const {{ formula(values...); }}
}};"""

    def types(self, *slots: str) -> str:
        """Declares `EpilogueVisitor`, for CUTLASS's kernels. `slots` are the generation's own template arguments."""
        lists = [
            template(name, map(_op, ports), "    ")
            for name, ports in (("Inputs", self.inputs), ("Outputs", self.outputs))
        ]
        return f"{self.functor()}\n\nusing EpilogueVisitor = {template('Visitor', ['Formula', *slots, *lists])};"

    def definition(self) -> str:
        return definition(self.formula, self.inputs, self.outputs)
