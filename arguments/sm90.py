"""Mirrors of the Hopper kernel's schedules and loads. Its operands are "A" (batch, M, K) and "B" (batch, N, K).

The settings "m" and "n" count outputs, and so only one branch of each gated pair.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_bool, c_int64, c_uint64

from cutlass_ops.arguments.divisors import divisor
from cutlass_ops.arguments.grouped import OFFSETS, SHAPES, remainders
from cutlass_ops.arguments.mirror import Array, Field, Struct, Tuple, struct
from cutlass_ops.arguments.ports import PROGRESS, WORKSPACE, pointer, setting, table
from cutlass_ops.arguments.tensor_maps import Boxes, Encoded

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
"""`cute::TMA::CacheHintSm90`"""

_SHAPE = tuple(map(setting, "mnk"))
_IS_ALONG_M = setting("is_along_m", c_bool)

STRIPES = struct(
    "Stripes",
    shape=Tuple((*_SHAPE, setting("batches"))),
    **{name: setting(name) for name in ("width", "wide", "tail_width", "tiles_n")},
    **{name: setting(name, c_int64) for name in ("count", "striped")},
    **{name: divisor(name) for name in ("batch", "stripe", "breadth", "last_breadth", "down")},
    length=setting("length"),
    last_stripe=setting("last_stripe"),
    is_along_m=_IS_ALONG_M,
)
STREAM_K = struct(
    "StreamK", order=STRIPES, shared=setting("shared_tiles"), sums=pointer(WORKSPACE), progress=pointer(PROGRESS)
)
LISTED_GROUPS = struct(
    "ListedGroups", shapes=table(SHAPES, Tuple(_SHAPE)), groups=setting("groups"), is_along_m=_IS_ALONG_M
)


def cut_groups(outputs: int) -> Struct:
    return struct(
        "CutGroups", shape=Tuple(_SHAPE), is_along_m=_IS_ALONG_M, offsets=OFFSETS, remainders=remainders(outputs)
    )


def second_of(operand: str) -> str:
    """The name of the view that has the second branches of a gated operand's pairs."""
    return f"{operand}.second"


def _maps(a: Sequence[Boxes], b: Sequence[Boxes]) -> Struct:
    a_maps, b_maps = (Array(tuple(Field(Encoded, boxes) for boxes in each)) for each in (a, b))
    return struct("OperandMaps", a=a_maps, b=b_maps)


def tiled_loads(a: Sequence[Boxes], b: Sequence[Boxes]) -> Struct:
    return struct("TiledLoads", maps=_maps(a, b), hint_a=setting("hint_A", c_uint64), width=setting("width"))


def listed_loads(a: Sequence[Boxes], b: Sequence[Boxes]) -> Struct:
    return struct("ListedLoads", table=table("maps", _maps(a, b)))
