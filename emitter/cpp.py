"""C++ spellings of types, names and numbers."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import F64, DType, Kind
from cutlass_ops.arguments.views import Layout

SCALARS: dict[Any, str] = {
    ctypes.c_bool: "bool",
    ctypes.c_int32: "int32_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_void_p: "void*",
}


def value_type(kind: Kind, real: DType) -> str:
    """The type that arithmetic of this kind is done in."""
    return {"bool": "bool", "int": "long long", "float": "double" if real is F64 else "float"}[kind]


def boolean(value: bool) -> str:
    return "true" if value else "false"


def layout_tag(layout: Layout, *, transposed: bool = False) -> str:
    """CUTLASS names B's layout as that of a (K, N) matrix, while our operand is (N, K)."""
    return "cutlass::layout::RowMajor" if (layout == "row") != transposed else "cutlass::layout::ColumnMajor"


def identifier(prefix: str, name: str, taken: Collection[str]) -> str:
    """A name that is safe in C++ whatever the user wrote. The prefix keeps keywords and macros away."""
    stem = "_".join([prefix, *re.findall(r"[A-Za-z0-9]+", name)])[:48].rstrip("_")
    candidate, count = stem, 1
    while candidate in taken:
        count += 1
        candidate = f"{stem}_{count}"
    return candidate


def literal(value: bool | int | float, real: DType) -> str:
    if isinstance(value, bool):
        return boolean(value)
    if isinstance(value, int):
        text = f"{value}LL"
    else:
        with np.errstate(over="ignore"):
            number = value if real is F64 else np.float32(value)
        if math.isfinite(number):
            text = repr(number) if real is F64 else f"{number!s}f"
        else:
            bits = "0x7fffffff" if math.isnan(number) else "0x7f800000"
            text = f"{'-' if number < 0 else ''}{value_type('float', real)}(__int_as_float({bits}))"
    return f"({text})" if text.startswith("-") else text


def template(name: str, arguments: Iterable[object], indent: str = "") -> str:
    """`name<arguments>`, with one argument on each line if they do not fit on one."""
    texts = [str(argument) for argument in arguments]
    if len(line := f"{name}<{', '.join(texts)}>") <= 90 and "\n" not in line:
        return line
    return f"{name}<\n" + ",\n".join(f"{indent}    {text}" for text in texts) + ">"
