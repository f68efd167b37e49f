"""An epilogue visitor: the ports through which values come and go, and the formula between them."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.ports import Port
from cutlass_ops.emitter.cpp import ELEMENTS, layout_tag, template, value_type
from cutlass_ops.emitter.formula import Formula, declaration, definition

_STOCK_OPS = {
    "accumulator": "Accumulator",
    "left": "Paired<0>",
    "right": "Paired<1>",
    "tma_load": "TmaLoad<TileMap, {element}, {layout}>",
    "tma_store": "TmaStore<TileMap, {element}, {layout}>",
    "C": "FromC",
    "D": "IntoD<{element}>",
}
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


def _op(port: Port) -> str:
    text = (_STOCK_OPS | _INPUT_NODES | _OUTPUT_NODES)[port.route]
    if port.grouping is not None:
        text = f"{port.grouping.capitalize()}<{text}>"
    if port.route not in _STOCK_OPS:
        text = f"{'Input' if port.route in _INPUT_NODES else 'Output'}<{text}>"
    return text.format(
        element=ELEMENTS[port.dtype],
        layout=layout_tag(port.layout),
        reduction=(port.reduction or "").capitalize(),
        partial=value_type(port.partial.kind, port.partial),
    )


@dataclass(frozen=True)
class Visitor:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    formula: Formula

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    def port(self, route: str) -> Port | None:
        return next((port for port in self.ports if port.route == route), None)

    def types(self, *slots: str) -> str:
        """Declares `formula` and `EpilogueVisitor`. `slots` are the generation's further template arguments."""
        lists = [
            template(name, map(_op, ports), "    ")
            for name, ports in (("Inputs", self.inputs), ("Outputs", self.outputs))
        ]
        return f"""\
{declaration(self.formula, self.inputs, self.outputs)};

struct Formula {{
  template <class... Values> CUTLASS_DEVICE void operator()(Values&... values) const {{ formula(values...); }}
}};

using EpilogueVisitor = {template("Visitor", ["Formula", *slots, *lists])};"""

    def definition(self) -> str:
        return definition(self.formula, self.inputs, self.outputs)
