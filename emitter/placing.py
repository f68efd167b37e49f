"""The operands of our own kernels' epilogues, each with its place in shared memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from cutlass_ops.arguments.ports import KernelOperand
from cutlass_ops.emitter.cpp import template
from cutlass_ops.emitter.visitor import Visitor, node_type

_BRANCHES = {"accumulator": 0, "left": 0, "right": 1}


class Team(NamedTuple):
    """The threads that finish one tile of outputs."""

    rows: int
    columns: int
    warps: int
    per_block: int = 1


class Staged(NamedTuple):
    """A node whose matrix TMA moves."""

    node: str
    bytes: int


def storage_bytes(operand: KernelOperand, team: Team) -> int:
    """Of a node that is not staged."""
    if operand.reduction:
        length = {"to_row": team.columns, "to_column": team.rows}.get(operand.kind, 1)
        return team.warps * length * operand.partial.bytes + 16
    value_bytes = 8 if operand.dtype.kind == "int" else max(operand.dtype.bytes, 4)
    return {"row": team.columns, "column": team.rows}.get(operand.kind, 0) * value_bytes


class Placement:
    """The staged buffers come first, as they are whole KiB and must start on one."""

    def __init__(self, visitor: Visitor, team: Team, staged: Mapping[str, Staged]) -> None:
        self._visitor, self._staged, self.bytes = visitor, staged, 0
        self._places: dict[str, tuple[int, int, int]] = {}
        for operand in sorted(visitor.operands, key=lambda operand: operand.name not in staged):
            if size := staged[operand.name].bytes if operand.name in staged else storage_bytes(operand, team):
                copies = (
                    team.per_block if operand.kind in ("row", "column") else 1
                )  # A team fills these before its turn.
                self._places[operand.name] = self.bytes, size, copies
                self.bytes += size * copies

    def _type(self, operand: KernelOperand, start: int) -> str:
        if operand.kind in _BRANCHES:
            return f"Input<Accumulator<TileMap, {_BRANCHES[operand.kind]}>>"
        node = node_type(operand, self._staged[operand.name].node if operand.name in self._staged else None)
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
