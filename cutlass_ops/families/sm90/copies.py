"""What a further warp of the Hopper kernel copies into each stage, as C++ and as mirrors: scales and gathered rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cutlass_ops.arguments.composites import part_of
from cutlass_ops.arguments.dtypes import F32, DType
from cutlass_ops.arguments.mirror import Array, Struct, struct
from cutlass_ops.arguments.operands import divisor, pointer, second_of, setting, stride, strides
from cutlass_ops.emitter.cpp import boolean, template
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.families.problem import GemmProblem, Scales

MAX_GROUP = 128
"""Along K. The tensor cores keep too few bits for a longer sum of fp8 products."""
_SPAN = 64


class Copies(NamedTuple):
    text: str
    mirror: Struct


def joined(every: Sequence[Copies]) -> Copies:
    first, *others = every
    if not others:
        return first
    rest = joined(others)
    return Copies(f"Both<{first.text}, {rest.text}>", struct("Both", first=first.mirror, second=rest.mirror))


def gathered_rows(operand: str, position: DType) -> Copies:
    positions = part_of(operand, "positions")
    sizes = {name: setting(f"{positions}.{name}") for name in ("rows", "columns", "pitch")}
    mirror = struct(
        "GatheredRows", data=pointer(operand), positions=pointer(positions), stride=stride(positions, 0), **sizes
    )
    return Copies(f"GatheredRows<Tile, A, B, {boolean(operand == 'A')}, {position.cpp}>", mirror)


class _Table(NamedTuple):
    """`Scales` in copies.hpp."""

    operand: str
    part: str
    dtype: DType
    span: int


class Scaling(NamedTuple):
    """How a kernel reads the scales of its quantised operands. A always has some."""

    group: int
    """Of K, for which it has one set of scales."""
    zero: DType | None
    span: int
    """The rows of B that share a scale, or 0 if B has none."""

    @staticmethod
    def of(seen: GemmProblem, columns: int) -> Scaling | None:
        """For an `oriented` problem, and tiles that start at multiples of `columns`."""
        if not seen.is_quantized:
            return None
        (a, *_), b = seen.scales
        group = math.gcd(MAX_GROUP, *(each.block[1] for each in (a, *b) if each.scale.shape[-1] > 1))

        def is_even(each: Scales) -> bool:
            return each.block[0] % (_SPAN * each.step) == 0 and each.first // each.step % _SPAN == 0

        span = 0 if not b else _SPAN if columns % _SPAN == 0 and all(map(is_even, b)) else 1
        return Scaling(group, a.zero.dtype if a.zero else None, span)

    @property
    def _tables(self) -> dict[str, _Table | None]:
        """By their names in C++."""
        return {
            "AScales": _Table("A", "scale", F32, 1),
            "Zeros": _Table("A", "zero", self.zero, 1) if self.zero else None,
            "BScales": _Table("B", "scale", F32, self.span) if self.span else None,
        }

    def _bytes(self, table: _Table | None, tile: Tile) -> int:
        rows = 0 if table is None else (tile.m if table.operand == "A" else tile.n) // table.span
        return tile.k // self.group * rows * F32.bytes

    def stage_bytes(self, tile: Tile) -> int:
        return sum(self._bytes(table, tile) for table in self._tables.values())

    def aliases(self, tile: Tile, start: int) -> str:
        """For shared memory from byte `start` on."""
        text = "// Their type, whether they are A's, the rows and the length of K that share one, their place\n"
        for name, table in self._tables.items():
            own = table and ("Tile", table.dtype.cpp, boolean(table.operand == "A"), table.span, self.group, start)
            text += f"using {name} = {template('Scales', own) if own else 'Absent'};\n"
            start += (tile.stages or 0) * self._bytes(table, tile)
        return text

    def copies(self, branches: dict[str, int]) -> list[Copies]:
        def mirror(operand: str, part: str) -> Struct:
            def branch(name: str) -> Struct:
                view, rows = part_of(name, part), {each: setting(part_of(name, each)) for each in ("first", "step")}
                return struct("Branch", data=pointer(view), strides=strides(view), **rows)

            every = Array(tuple(map(branch, (operand, second_of(operand))[: branches[operand]])))
            block = {side: divisor(part_of(operand, f"block_{side}")) for side in ("rows", "columns")}
            return struct("Scales", branches=every, **block, last=setting(part_of(operand, "last_block")))

        return [Copies(name, mirror(table.operand, table.part)) for name, table in self._tables.items() if table]
