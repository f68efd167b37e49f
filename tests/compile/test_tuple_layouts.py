"""`cute_tuple` against the compiler: ESO on the real headers, EBO on a stand-in."""

import random
from pathlib import Path

import pytest

from cutlass_ops.arguments import cute_tuple
from tests.compile.support import host_library, numbers_from
from tests.tuple_specs import LEAVES, MEASURED, as_spec, layout, random_entry

HEADERS = {
    "eso": '#include "cute/container/tuple.hpp"\nnamespace t = cute;',
    "ebo": (Path(__file__).parents[1] / "data" / "ebo_tuple.hpp").read_text() + "namespace t = ebo;",
}


def cpp_type(entry):
    if isinstance(entry, list):
        return f"t::tuple<{', '.join(map(cpp_type, entry))}>"
    return LEAVES[entry][1] if isinstance(entry, str) else f"t::Int<{entry}>"


def stored_leaves(entry, expression="x"):
    if isinstance(entry, list):
        return [leaf for i, inner in enumerate(entry) for leaf in stored_leaves(inner, f"t::get<{i}>({expression})")]
    return [expression] if isinstance(entry, str) else []


def compiled_layouts(rule, entries):
    blocks = [
        f"{{ {cpp_type(entry)} x; *p++ = sizeof(x); *p++ = alignof(decltype(x));"
        + "".join(f" *p++ = (char*)&{leaf} - (char*)&x;" for leaf in stored_leaves(entry))
        + " }"
        for entry in entries
    ]
    body = "\n".join(blocks)
    source = f"""#include "cutlass_ops/common/host.hpp"
{HEADERS[rule]}
CUTLASS_OPS_EXPORT int layouts(long long* out) {{ auto* p = out;\n{body}\nreturn p - out; }}"""
    numbers = iter(numbers_from(host_library(source), "layouts"))
    return [
        {
            "size": next(numbers),
            "align": next(numbers),
            "offsets": [next(numbers) for _ in stored_leaves(entry)],
        }
        for entry in entries
    ]


@pytest.mark.parametrize("rule", ["eso", "ebo"])
def test_the_compiler_reproduces_the_measured_layouts_and_our_random_ones(rule):
    generator = random.Random(7)
    entries = [random_entry(generator) for _ in range(400)]
    found = compiled_layouts(rule, [row["tuple"] for row in MEASURED] + entries)
    assert found[: len(MEASURED)] == [row[rule] for row in MEASURED]
    for entry, expected in zip(entries, found[len(MEASURED) :], strict=True):
        assert layout(cute_tuple(as_spec(entry), rule)) == expected, entry
