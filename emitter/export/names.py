"""The names that an export's users see, which must be valid in C, in C++ and in Python."""

from __future__ import annotations

import keyword
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any

from cutlass_ops.arguments.errors import OperandError

_WORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const
    const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
    I NAN INFINITY NULL EOF BUFSIZ complex imaginary noreturn errno linux unix stdin stdout stderr Ellipsis NoneType"""
_RESERVED = frozenset((*_WORDS.split(), *keyword.kwlist))
_MACROS = re.compile(
    r"\w+_t|E(DOM|RANGE|INVAL|IO|PERM|INTR)|(M|SIG|EXIT|SEEK|HUGE|CUDA|CU)_[A-Z0-9_]+|[A-Z0-9_]+_M(AX|IN)"
)
_OTHERS = frozenset(("std", "cutlass", "cute", "cuda", "cutlass_ops", "torch", "aten", "example", "src", "main"))
"""Namespaces, packages and folders that a project uses itself."""


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name) or len(name) > 64:
        raise OperandError(
            f"name is {name!r}, but must be an identifier of up to 64 ASCII letters, digits and single underscores"
            ' between them, such as "fused_mlp".'
        )
    if name in _RESERVED or name in _OTHERS or _MACROS.fullmatch(name):
        raise OperandError(f"name is {name!r}, which C, C++, Python or the project itself has taken. Use another.")


def check_package_name(name: str) -> None:
    if name in sys.stdlib_module_names:
        raise OperandError(f"name is {name!r}, which is a module of Python's own. Use another.")


def member_names(labels: Iterable[str]) -> dict[str, str]:
    """A label as it is wherever that is safe. `A[0]` becomes `A_0`, `out['x']` `x`, and `class` `class_`."""
    names: dict[str, str] = {}
    for label in sorted(labels, key=lambda label: not (label.isascii() and label.isidentifier())):
        plain = unicodedata.normalize("NFKD", label.replace("ß", "ss"))
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"^out\[['\"]|[\u0300-\u036f]", "", plain)))
        stem = stem if stem[:1].isalpha() else f"operand_{stem}".rstrip("_")
        name, count = f"{stem}_" if stem in _RESERVED or _MACROS.fullmatch(stem) else stem, 1
        while name in names.values():
            count += 1
            name = f"{stem}_{count}"
        names[label] = name
    return names
