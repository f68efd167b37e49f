"""The CUTLASS 3.x GEMM: TMA and WGMMA on sm_90a, warp-specialised and persistent."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import FP8, TF32
from cutlass_ops.arguments.gemm import Producer, universal_3x
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.emitter.cpp import ELEMENTS, layout_tag, template
from cutlass_ops.emitter.gemm import GemmDescription
from cutlass_ops.epilogues.epilogue import Pairing

_LIGHT_ROUTES = ("accumulator", "number", "scalar", "row", "column", "D")
_USUAL_WIDTHS = frozenset({16, 32, 64, 96, 128, 192, 256})


def _shape(*extents: int | str) -> str:
    return "cute::Shape<" + ", ".join(f"cute::Int<{e}>" if isinstance(e, int) else e for e in extents) + ">"


@dataclass(frozen=True)
class Gemm3x(GemmDescription):
    pairing: Pairing | None
    """How a gated kernel finds the two members of a pair in B. `tile.n` counts both."""

    api = 3
    namespace = "gemm_3x"

    @property
    def headers(self) -> tuple[str, ...]:
        return ("gated_3x.hpp" if self.pairing else "gemm_3x.hpp",)

    @property
    def macros(self) -> tuple[str, ...]:
        # Without them CUTLASS makes such a tile from narrow instructions, at two thirds of the speed.
        # They take seconds to parse, so other tiles go without.
        is_usual = _USUAL_WIDTHS.issuperset((self.tile.n, self.output_n))
        return () if is_usual else ("CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",)

    @property
    def name(self) -> str:
        return f"cutlass_ops_gemm_3x_{self.a.dtype.short}_{self.tile.label}_{self.tile.schedule}"

    @property
    def threads(self) -> int:
        """That share one tile."""
        return 256 if self.tile.schedule == "cooperative" else 128

    @property
    def output_n(self) -> int:
        return self.tile.n // 2 if self.pairing else self.tile.n

    @property
    def subtile_n(self) -> int:
        """The epilogue stores a tile in pieces this wide, with two barriers for each."""
        d = self.visitor.port("D")
        if d and self.output_n % 64 == 0 and self.threads == 128:
            # Wide pieces need more registers and shared memory, which further matrices and reductions would lack.
            is_light = self.tile.m > 64 and all(port.route in _LIGHT_ROUTES for port in self.visitor.ports)
            if d.dtype.bytes == 1 or (d.dtype.bytes == 2 and is_light):
                return 64
        return 32 if self.output_n % 32 == 0 else 16

    @property
    def producer(self) -> Producer:
        """Ours compiles much faster, but serves only the MMA that reads nothing but shared memory."""
        if self.a.dtype.bytes != self.b.dtype.bytes:
            return "converting"
        is_transposed = self.a.dtype is TF32 and "column" in (self.a.layout, self.b.layout)
        return "stock" if is_transposed or (self.a.dtype in FP8 and not self.fast_accum) else "own"

    def mirror(self) -> Struct:
        return universal_3x(self.a.layout, self.b.layout, self.visitor.ports, self.producer, self.pairing == "halves")

    def _subtile(self) -> str:
        return str(self.subtile_n)

    def _slot(self, route: str) -> str:
        port = self.visitor.port(route)
        return f"""\
using Element{route} = {ELEMENTS[port.dtype] if port else "void"};
using Layout{route} = {layout_tag(port.layout if port else "row")};"""

    def _schedule(self) -> str:
        schedule = "Cooperative" if self.tile.schedule == "cooperative" else "Pingpong"
        return f"TmaWarpSpecialized{schedule}" + ("FP8FastAccum" if self.fast_accum and self.a.dtype in FP8 else "")

    def _layouts(self) -> tuple[str, str]:
        halves = "HalvesKMajor" if self.b.layout == "row" else "HalvesNMajor"
        plain = layout_tag(self.b.layout, transposed=True)
        return layout_tag(self.a.layout), halves if self.pairing == "halves" else plain

    def _collective(self, variant: str) -> str:
        return f"{variant}EpilogueOf<TileMap, {self.tile.k}, ElementC, LayoutC, ElementD, LayoutD, EpilogueVisitor>"

    def _epilogue(self, variant: str = "") -> str:
        epilogue = self._collective(variant)
        if self.pairing:
            epilogue = f"{variant}Gated<{epilogue}, TileMap, {self.pairing.capitalize()}>"
        return f"using Epilogue = {epilogue};"

    def _mainloop(self) -> str:
        if self.producer == "own":
            return "Loading<Mainloop>"
        return "WithSpareTiles<Mainloop>" if self.pairing == "halves" else "Mainloop"

    def _universal(self, scheduler: str) -> str:
        is_halved = self.pairing == "halves"
        shape = f"cute::Shape<int, {'cute::Shape<int, cute::_2>' if is_halved else 'int'}, int, int>"
        arguments = (shape, self._mainloop(), "Epilogue", scheduler)
        return f"using Kernel = {template('cutlass::gemm::kernel::GemmUniversal', arguments)};"

    def _launcher(self) -> list[str]:
        """The declarations from `Epilogue` to `Launcher`."""
        return [self._epilogue(), self._universal("Stripes"), "using Launcher = LauncherOf<Kernel>;"]

    def types(self) -> str:
        a, b, tile, (layout_a, layout_b) = self.a, self.b, self.tile, self._layouts()
        n = _shape(self.output_n, 2) if self.pairing == "halves" else tile.n
        return f"""\
using Mainloop = MainloopOf<
    {ELEMENTS[a.dtype]}, {layout_a},  // A
    {ELEMENTS[b.dtype]}, {layout_b},  // B
    {ELEMENTS[self.accumulator]},  // accumulator
    {_shape(tile.m, n, tile.k)},  // tile
    {_shape(*tile.cluster, 1)},  // cluster
    {tile.stages},  // stages
    cutlass::gemm::Kernel{self._schedule()}>;

// void: the epilogue does not use that slot of the collective.
{self._slot("C")}
{self._slot("D")}
using TileMap = Map<{tile.m}, {self.output_n}, {self.threads}, {self._subtile()}>;  // tile, threads, subtile width

{self.visitor.types("ElementC", "ElementD")}

""" + "\n".join(self._launcher())
