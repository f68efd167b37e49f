"""The measured `cute::tuple` layouts, and random tuples in the same notation."""

import ctypes
import json
from pathlib import Path

MEASURED = json.loads((Path(__file__).parent / "data" / "cute_tuple_layouts.json").read_text())
"""Laid out by g++: "ebo" with CUTLASS 3.5.0, "eso" with 4.2.0. Integers are static leaves, strings stored ones."""

LEAVES = {
    "bool": (ctypes.c_bool, "bool"),
    "i16": (ctypes.c_int16, "int16_t"),
    "i32": (ctypes.c_int32, "int32_t"),
    "i64": (ctypes.c_int64, "int64_t"),
}


def as_spec(entry):
    if isinstance(entry, list):
        return tuple(map(as_spec, entry))
    return LEAVES[entry][0] if isinstance(entry, str) else entry


def layout(mirror):
    return {"size": ctypes.sizeof(mirror), "align": ctypes.alignment(mirror), "offsets": mirror.offsets}


def random_entry(generator, depth=3):
    def element():
        roll = generator.random()
        if roll < 0.3 and depth:
            return random_entry(generator, depth - 1)
        return generator.choice([0, 0, 1]) if roll < 0.65 else generator.choice(list(LEAVES))

    return [element() for _ in range(generator.randint(0, 5))]
