"""The split-K reduction: partial products are summed, and the epilogue sees the sums."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.reduce import reduce_split_k
from cutlass_ops.emitter.cpp import ELEMENTS
from cutlass_ops.emitter.family import Description
from cutlass_ops.emitter.visitor import Visitor

REDUCE_TILE = (8, 128)
"""`cutlass_ops::reduce::TileMap`"""


@dataclass(frozen=True)
class ReduceSplitK(Description):
    partials: DType
    visitor: Visitor

    api = 2
    namespace = "reduce"

    @property
    def name(self) -> str:
        return f"cutlass_ops_reduce_{self.partials.short}"

    def mirror(self) -> Struct:
        return reduce_split_k(self.visitor.ports)

    def types(self) -> str:
        is_gated = "true" if self.visitor.port("left") or self.visitor.port("right") else "false"
        return f"""\
static_assert(TileMap::kTileM == {REDUCE_TILE[0]} && TileMap::kTileN == {REDUCE_TILE[1]});

{self.visitor.types()}

using Launcher = LauncherOf<{ELEMENTS[self.partials]}, EpilogueVisitor, {is_gated}, {self.starts_early}>;"""

    def device_code(self) -> str:
        return self.visitor.definition()
