"""The kernel that is only a formula."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cutlass_ops.arguments.elementwise import elementwise_arguments
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.ports import KernelOperand
from cutlass_ops.emitter.cpp import value_type
from cutlass_ops.emitter.family import DirectKernel
from cutlass_ops.emitter.visitor import Visitor

Pattern = Literal["Packed", "Repeated", "Strided", "Crossing"]
"""How a tensor's elements lie along the last axis. A crossing one is contiguous along the axis before it."""

SIDE = 64
"""Of a tile."""


@dataclass(frozen=True)
class ElementwiseKernel(DirectKernel):
    visitor: Visitor
    patterns: tuple[Pattern, ...]
    """One for each operand."""
    rank: int
    vector: int
    unroll: int
    has_short_vectors: bool

    namespace = "elementwise"
    threads = 256
    uses_cutlass = False

    @property
    def is_tiled(self) -> bool:
        return "Crossing" in self.patterns

    @property
    def name(self) -> str:
        return f"cutlass_ops_elementwise_{'tiles' if self.is_tiled else 'vectors'}_of_{self.vector}"

    def mirror(self) -> Struct:
        return elementwise_arguments(self.visitor.operands, self.rank)

    def _member(self, operand: KernelOperand) -> str:
        if operand.kind == "number":
            return value_type(operand.dtype.kind, operand.dtype)
        return f"Counter<{self.rank}>" if operand.kind == "index" else f"Tensor<{operand.dtype.short}, {self.rank}>"

    def types(self) -> str:
        walk = (self.rank, self.vector, self.unroll, self.threads, str(self.has_short_vectors).lower())
        members = "".join(f"  {self._member(operand)} {operand.name};\n" for operand in self.visitor.operands)
        return f"""\
using Walk = WalkOf<{", ".join(map(str, walk))}>;

struct Arguments {{
  Space<{self.rank}> space;
{members}}};"""

    def device_code(self) -> str:
        return self.visitor.definition()

    def _node(self, number: int, operand: KernelOperand) -> str:
        argument = f"{{}}, arguments.{operand.name}"
        if operand.kind in ("number", "index"):
            return (
                f"Index<Walk>{{{argument}}}"
                if operand.kind == "index"
                else f"Number<{self._member(operand)}>{{{argument}}}"
            )
        memory = f"Walk, {operand.dtype.short}, k{self.patterns[number]}, {number}"
        if operand.kind == "store":
            return f"Store<{memory}, {value_type(operand.dtype.kind, operand.dtype)}>{{{{{argument}}}}}"
        return f"Load<{memory}>{{{{{argument}}}}}"

    def body(self) -> str:
        nodes = "".join(
            f",\n      {self._node(number, operand)}" for number, operand in enumerate(self.visitor.operands)
        )
        walk = "tiles" if self.is_tiled else "vectors"
        return f"Walk::{walk}(arguments.space, [](auto&&... values) {{ formula(values...); }}{nodes});"
