"""The ports of our own kernels' epilogues, each with its place in shared memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from cutlass_ops.arguments.ports import Port
from cutlass_ops.emitter.cpp import template
from cutlass_ops.emitter.visitor import Visitor, node_type

_MEMBERS = {"accumulator": 0, "left": 0, "right": 1}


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


def storage_bytes(port: Port, team: Team) -> int:
    """Of a node that is not staged."""
    if port.reduction:
        length = {"to_row": team.columns, "to_column": team.rows}.get(port.route, 1)
        return team.warps * length * port.partial.bytes + 16
    value_bytes = 8 if port.dtype.kind == "int" else max(port.dtype.bytes, 4)
    return {"row": team.columns, "column": team.rows}.get(port.route, 0) * value_bytes


class Placement:
    """The staged buffers come first, as they are whole KiB and must start on one."""

    def __init__(self, visitor: Visitor, team: Team, staged: Mapping[str, Staged]) -> None:
        self._visitor, self._staged, self.bytes = visitor, staged, 0
        self._places: dict[str, tuple[int, int, int]] = {}
        for port in sorted(visitor.ports, key=lambda port: port.name not in staged):
            if size := staged[port.name].bytes if port.name in staged else storage_bytes(port, team):
                copies = team.per_block if port.route in ("row", "column") else 1  # A team fills these before its turn.
                self._places[port.name] = self.bytes, size, copies
                self.bytes += size * copies

    def _type(self, port: Port, start: int) -> str:
        if port.route in _MEMBERS:
            return f"Input<Accumulator<TileMap, {_MEMBERS[port.route]}>>"
        node = node_type(port, self._staged[port.name].node if port.name in self._staged else None)
        offset, size, copies = self._places.get(port.name, (0, 0, 1))
        place = [start + offset, size, *[copies] * (copies > 1)] if size else []
        return template("Input" if port in self._visitor.inputs else "Output", [node, *place])

    def aliases(self, start: int) -> str:
        """Declares each port's type, as `alias_of` names it, for storage from byte `start` on."""
        return "\n".join(f"using {alias_of(port)} = {self._type(port, start)};" for port in self._visitor.ports)


def alias_of(port: Port) -> str:
    return port.name.title().replace("_", "")


def members_of(visitor: Visitor) -> str:
    """Those of `Arguments`."""
    return "".join(f"  {alias_of(port)}::Arguments {port.name};\n" for port in visitor.ports)


def running(visitor: Visitor, *members: str) -> str:
    """The body of a kernel whose `Arguments` have these members before its ports."""
    passed = (f"arguments.{name}" for name in (*members, *(port.name for port in visitor.ports)))
    return f"Kernel::run({', '.join(passed)});"
