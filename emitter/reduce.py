"""The split-K reduction: partial products are summed, and the epilogue sees the sums."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.reduce import reduce_split_k
from cutlass_ops.emitter.cpp import ELEMENTS, boolean, template
from cutlass_ops.emitter.family import DirectKernel
from cutlass_ops.emitter.placing import Placement, Team, alias_of, members_of, running
from cutlass_ops.emitter.visitor import Visitor

REDUCE_TILE = (8, 128)
"""`cutlass_ops::reduce::TileMap`"""


@dataclass(frozen=True)
class ReduceSplitK(DirectKernel):
    partials: DType
    visitor: Visitor

    api = 2
    namespace = "reduce"
    threads = 32 * REDUCE_TILE[0]
    waits_for_predecessor = True
    private_members = ("idx", "ptr_", "layout_")

    @property
    def _placement(self) -> Placement:
        return Placement(self.visitor, Team(*REDUCE_TILE, self.threads // 32), {})

    @property
    def shared_bytes(self) -> int:
        return self._placement.bytes

    @property
    def name(self) -> str:
        return f"cutlass_ops_reduce_{self.partials.short}"

    def mirror(self) -> Struct:
        return reduce_split_k(self.visitor.operands)

    def types(self) -> str:
        element, is_gated = ELEMENTS[self.partials], boolean(self.visitor.find("right") is not None)
        return f"""\
static_assert(TileMap::kTileM == {REDUCE_TILE[0]} && TileMap::kTileN == {REDUCE_TILE[1]});

{self._placement.aliases(0)}

{self.visitor.functor()}

using Kernel = {template("Reduction", [f"{element}, {is_gated}, Formula", *map(alias_of, self.visitor.operands)])};

struct Arguments {{
  Partials<{element}> partials;
{members_of(self.visitor)}}};"""

    def body(self) -> str:
        return running(self.visitor, "partials")

    def device_code(self) -> str:
        return self.visitor.definition()
