"""An epilogue visitor as C++: the operands through which values come and go, and the formula between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.operands import KernelOperand
from cutlass_ops.arguments.views import Layout
from cutlass_ops.emitter.cpp import boolean, template, value_type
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
    "window": "WindowStore<TileMap, {element}, {constants}>",
    "scales": "ScaleStore<TileMap, {blocks}>",
    "to_row": "ReduceToRow<TileMap, {reduction}, {element}, {partial}>",
    "to_column": "ReduceToColumn<TileMap, {reduction}, {element}, {partial}>",
    "to_scalar": "ReduceToScalar<TileMap, {reduction}, {element}, {partial}>",
}

_BRANCHES = {"accumulator": 0, "left": 0, "right": 1}

_MEETING_BYTES = 1024
"""In which warps exchange the maxima of their columns."""


def node_type(operand: KernelOperand, text: str | None = None, meeting: int = 0) -> str:
    """`text` is for a node that only one family has, and `meeting` for one that quantises."""
    text = text or (_INPUT_NODES | _OUTPUT_NODES)[operand.kind]
    if operand.blocks and operand.kind != "scales":
        text = f"Quantizing<{{blocks}}, {text}>"
    if operand.grouping and (operand.grouping, operand.kind) != ("pixels", "tma_store"):  # Its map finds them.
        text = f"{operand.grouping.capitalize()}<{text}>"
    return text.format(
        element=operand.dtype.cpp,
        blocks=f"{boolean(operand.blocks == 'row')}, {meeting}",
        constants=", ".join(map(str, operand.constants)),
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

    @property
    def blocks(self) -> Layout | None:
        """How those of its quantised outputs lie, if it has any."""
        return next((operand.blocks for operand in self.outputs if operand.blocks), None)

    @property
    def shifted(self) -> list[KernelOperand]:
        return [operand for operand in self.inputs if operand.kind == "shifted"]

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


class Team(NamedTuple):
    """The threads that finish one tile of outputs."""

    rows: int
    columns: int
    warps: int
    per_block: int = 1


class Staged(NamedTuple):
    """A node whose matrix passes through shared memory."""

    node: str
    bytes: int
    host: str | None = None
    """An earlier operand whose buffer it uses."""


def storage_bytes(operand: KernelOperand, team: Team) -> int:
    """Of a node that is not staged."""
    if operand.reduction:
        length = {"to_row": team.columns, "to_column": team.rows}.get(operand.kind, 1)
        return team.warps * length * operand.partial.bytes + 16
    value_bytes = 8 if operand.dtype.kind == "int" else max(operand.dtype.bytes, 4)
    return {"row": team.columns, "column": team.rows}.get(operand.kind, 0) * value_bytes


class Placement:
    """Where our own kernels keep each operand in shared memory.

    The staged buffers come first, as they are whole KiB and must start on one.
    """

    def __init__(self, visitor: Visitor, team: Team, staged: Mapping[str, Staged]) -> None:
        self._visitor, self._staged, self.bytes = visitor, staged, 0
        self._places: dict[str, tuple[int, int, int]] = {}
        for operand in sorted(visitor.operands, key=lambda operand: operand.name not in staged):
            if operand.name in staged and (host := staged[operand.name].host):
                self._places[operand.name] = self._places[host]
            elif size := staged[operand.name].bytes if operand.name in staged else storage_bytes(operand, team):
                copies = (
                    team.per_block if operand.kind in ("row", "column") else 1
                )  # A team fills these before its turn.
                self._places[operand.name] = self.bytes, size, copies
                self.bytes += size * copies
        self._meeting = self.bytes
        self.bytes += _MEETING_BYTES * (visitor.blocks == "column")

    def _type(self, operand: KernelOperand, start: int) -> str:
        if operand.kind == "shifted":
            return f"Input<Accumulator<TileMap, {1 + self._visitor.shifted.index(operand)}>>"
        if operand.kind in _BRANCHES:
            return f"Input<Accumulator<TileMap, {_BRANCHES[operand.kind]}>>"
        text = self._staged[operand.name].node if operand.name in self._staged else None
        node = node_type(operand, text, start + self._meeting)
        offset, size, copies = self._places.get(operand.name, (0, 0, 1))
        place = [start + offset, size, *[copies] * (copies > 1)] if size else []
        return template("Input" if operand in self._visitor.inputs else "Output", [node, *place])

    def aliases(self, start: int) -> str:
        """Declares each operand's type, as `alias_of` names it, for storage from byte `start` on."""
        return "\n".join(
            f"using {alias_of(operand)} = {self._type(operand, start)};" for operand in self._visitor.operands
        )


def alias_of(operand: KernelOperand) -> str:
    return operand.name.title().replace("_", "")


def members_of(visitor: Visitor) -> str:
    """Those of `Arguments`."""
    return "".join(f"  {alias_of(operand)}::Arguments {operand.name};\n" for operand in visitor.operands)


def running(visitor: Visitor, *members: str) -> str:
    """The body of a kernel whose `Arguments` have these members before its operands."""
    passed = (f"arguments.{name}" for name in (*members, *(operand.name for operand in visitor.operands)))
    return f"Kernel::run({', '.join(passed)});"
