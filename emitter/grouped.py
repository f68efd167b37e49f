"""The grouped GEMM kernels, and the two small ones that fill their tables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cutlass_ops.arguments.grouped import grouped_2x, tables_2x, upload
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.ports import KernelOperand
from cutlass_ops.arguments.sm90 import LISTED_GROUPS, cut_groups, listed_loads
from cutlass_ops.emitter.cpp import boolean
from cutlass_ops.emitter.family import DirectKernel
from cutlass_ops.emitter.gemm_2x import Gemm2x
from cutlass_ops.emitter.gemm_3x import BoxKinds, HopperGemm, Side


@dataclass(frozen=True)
class Grouped2x(Gemm2x):
    variant = "Grouped"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/grouped.hpp",)

    @property
    def name(self) -> str:
        return f"{super().name}_grouped"

    def mirror(self) -> Struct:
        return grouped_2x(self.a.layout, self.b.layout, self.visitor.operands)


@dataclass(frozen=True)
class HopperGrouped(HopperGemm):
    cut: Literal["m", "k"] | None
    """The axis that running totals cut. Otherwise the operands are lists."""

    variant = "_grouped"

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "sm90/groups.hpp")

    @property
    def remainders(self) -> int:
        """How many outputs it can clear past the last group."""
        return len(self.visitor.outputs) if self.cut == "m" else 1

    def _box_kinds(self, side: Side) -> BoxKinds:
        return "kRaggedK" if self.cut == "k" else "kWholeBoxes"

    def _map_kind(self, operand: KernelOperand) -> str:
        """A load may run on into the next group's rows, as their results are not used."""
        return (
            "kListedMap"
            if self.cut is None
            else "kRaggedMap"
            if (self.cut, operand.kind) == ("m", "tma_store")
            else "kPlainMap"
        )

    def _schedule(self) -> tuple[str, Struct]:
        if self.cut is None:
            return "ListedGroups<Tile>", LISTED_GROUPS
        return f"CutGroups<Tile, {boolean(self.cut == 'm')}, {self.remainders}>", cut_groups(self.remainders)

    def _loads(self) -> tuple[str, Struct]:
        if self.cut is None:
            return "ListedLoads<Tile, A, B>", listed_loads(*map(self._operand_maps, self.sides))
        return super()._loads()


@dataclass(frozen=True)
class Offsets(DirectKernel):
    """Fills the tables of a 2.x kernel."""

    remainders: int

    namespace = "tables"
    threads = 256
    uses_cutlass, waits_for_predecessor = False, True

    @property
    def headers(self) -> tuple[str, ...]:
        return ("sm80/tables.hpp",)

    @property
    def name(self) -> str:
        return "cutlass_ops_offsets"

    def mirror(self) -> Struct:
        return tables_2x(self.remainders)

    def types(self) -> str:
        return f"using Arguments = Tables<{self.remainders}>;"

    def body(self) -> str:
        return "arguments.fill();"


@dataclass(frozen=True)
class Upload(DirectKernel):
    words: int

    namespace = "upload"
    threads = 256
    uses_cutlass, waits_for_predecessor = False, True

    @property
    def name(self) -> str:
        return "cutlass_ops_upload"

    def mirror(self) -> Struct:
        return upload(self.words)

    def types(self) -> str:
        return f"using Arguments = Piece<{self.words}>;"

    def body(self) -> str:
        return "upload::write(arguments);"
