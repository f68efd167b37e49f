"""The kernel that is only a formula."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cutlass_ops.arguments.elementwise import elementwise_arguments
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.ports import Port
from cutlass_ops.emitter.cpp import value_type
from cutlass_ops.emitter.family import Direct
from cutlass_ops.emitter.visitor import Visitor

Way = Literal["Packed", "Repeated", "Strided", "Crossing"]
"""How a tensor's elements lie along the last axis. A crossing one is contiguous along the axis before it."""

SIDE = 64
"""Of a tile."""


@dataclass(frozen=True)
class ElementwiseKernel(Direct):
    visitor: Visitor
    ways: tuple[Way, ...]
    """One for each port."""
    rank: int
    vector: int
    unroll: int
    has_short_vectors: bool

    namespace = "elementwise"
    threads = 256
    uses_cutlass = False

    @property
    def is_tiled(self) -> bool:
        return "Crossing" in self.ways

    @property
    def name(self) -> str:
        return f"cutlass_ops_elementwise_{'tiles' if self.is_tiled else 'vectors'}_of_{self.vector}"

    def mirror(self) -> Struct:
        return elementwise_arguments(self.visitor.ports, self.rank)

    def _member(self, port: Port) -> str:
        if port.route == "number":
            return value_type(port.dtype.kind, port.dtype)
        return f"Counter<{self.rank}>" if port.route == "index" else f"Tensor<{port.dtype.short}, {self.rank}>"

    def types(self) -> str:
        walk = (self.rank, self.vector, self.unroll, self.threads, str(self.has_short_vectors).lower())
        members = "".join(f"  {self._member(port)} {port.name};\n" for port in self.visitor.ports)
        return f"""\
using Walk = WalkOf<{", ".join(map(str, walk))}>;

struct Arguments {{
  Space<{self.rank}> space;
{members}}};"""

    def device_code(self) -> str:
        return self.visitor.definition()

    def _node(self, number: int, port: Port) -> str:
        argument = f"{{}}, arguments.{port.name}"
        if port.route in ("number", "index"):
            return (
                f"Index<Walk>{{{argument}}}" if port.route == "index" else f"Number<{self._member(port)}>{{{argument}}}"
            )
        memory = f"Walk, {port.dtype.short}, k{self.ways[number]}, {number}"
        if port.route == "store":
            return f"Store<{memory}, {value_type(port.dtype.kind, port.dtype)}>{{{{{argument}}}}}"
        return f"Load<{memory}>{{{{{argument}}}}}"

    def body(self) -> str:
        nodes = "".join(f",\n      {self._node(number, port)}" for number, port in enumerate(self.visitor.ports))
        walk = "tiles" if self.is_tiled else "vectors"
        return f"Walk::{walk}(arguments.space, [](auto&&... values) {{ formula(values...); }}{nodes});"
