"""An epilogue visitor: the operands through which values come and go, and the formula between them."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.ports import KernelOperand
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


def node_type(operand: KernelOperand, text: str | None = None) -> str:
    """`text` is for a node that only one family has."""
    text = text or (_INPUT_NODES | _OUTPUT_NODES)[operand.kind]
    return (f"{operand.grouping.capitalize()}<{text}>" if operand.grouping else text).format(
        element=ELEMENTS[operand.dtype],
        reduction=(operand.reduction or "").capitalize(),
        partial=value_type(operand.partial.kind, operand.partial),
    )


def _op(operand: KernelOperand) -> str:
    if operand.kind in _STOCK_OPS:
        return node_type(operand, _STOCK_OPS[operand.kind])
    return f"{'Input' if operand.kind in _INPUT_NODES else 'Output'}<{node_type(operand)}>"


@dataclass(frozen=True)
class Visitor:
    inputs: tuple[KernelOperand, ...]
    outputs: tuple[KernelOperand, ...]
    formula: Formula

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.outputs, self.formula))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def operands(self) -> tuple[KernelOperand, ...]:
        return self.inputs + self.outputs

    def find(self, kind: str) -> KernelOperand | None:
        return next((operand for operand in self.operands if operand.kind == kind), None)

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
            template(name, map(_op, operands), "    ")
            for name, operands in (("Inputs", self.inputs), ("Outputs", self.outputs))
        ]
        return f"{self.functor()}\n\nusing EpilogueVisitor = {template('Visitor', ['Formula', *slots, *lists])};"

    def definition(self) -> str:
        return definition(self.formula, self.inputs, self.outputs)
