"""All that an exported project is written from, and the names that its users see."""

from __future__ import annotations

import keyword
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import (
    Dim,
    Expression,
)
from cutlass_ops.arguments.quantized import Format
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.kernels import Kernel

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

_TEMPLATES = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class Address:
    """So many bytes into an operand, or into a part of the workspace."""

    buffer: str
    offset: Expression


@dataclass(frozen=True)
class Mapped:
    """A TMA descriptor, which each run encodes."""

    address: Address
    element: int
    swizzle: int
    sizes: tuple[tuple[Expression, ...], ...]
    """A `TensorMap`'s extents, strides, box, steps and two corners."""


@dataclass(frozen=True)
class Assignment:
    at: int
    ctype: Any
    value: Expression | Address | Computed | Mapped
    """A size, which is known once the shapes are; a number that each run is given, or works out; or memory."""


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    assignments: tuple[Assignment, ...]
    blocks: Expression
    parts: int
    is_needed: Expression


@dataclass(frozen=True)
class Variant:
    """The launches for all calls that meet these requirements."""

    purpose: str
    requirements: tuple[Expression, ...]
    steps: tuple[Step, ...]
    workspace: Mapping[str, Expression]
    """By the names of its two parts, the zeroed one first."""
    conditions: tuple[tuple[Computed, str], ...] = ()
    """What each run's numbers must meet, because the function branched on them. Each comes with its text."""


@dataclass(frozen=True)
class ProjectTensor:
    view: View
    """The example's."""
    is_output: bool = False
    is_allocated: bool = False
    """Whether `run` would have made it."""

    @property
    def label(self) -> str:
        return self.view.buffer


@dataclass(frozen=True)
class Sample:
    """A small call and its right results."""

    views: Mapping[str, View]
    numbers: Mapping[str, float]
    before: Mapping[str, bytes]
    """All from each tensor's first byte to its last."""
    after: Mapping[str, bytes]
    tolerances: Mapping[str, float]


@dataclass(frozen=True)
class Project:
    name: str
    arch: str
    formula: str
    """As text for a reader."""
    tensors: Sequence[ProjectTensor]
    numbers: Mapping[str, Any]
    """The ctypes type of each, by its label."""
    labels: Sequence[str]
    """Of all that `lower` was given, in its order."""
    variants: Sequence[Variant]
    """In the order in which they are tried. The last is the general one."""
    in_place: Sequence[tuple[str, str]]
    switched_off: Sequence[str]
    """The operands that a beta of 0 leaves unread."""
    sums: Sequence[tuple[Sequence[Dim], int]]
    """Extents that are only summed over, with one that can stand in for 0."""
    shapes: Mapping[str, Sequence[Expression] | None]
    """Of each allocated output, or None if the other operands do not decide it."""
    results: Any
    """What `run` returns, with labels for tensors."""
    formats: Mapping[str, Format]
    """Of each operand that is a `Quantized`."""

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(step.kernel for variant in reversed(self.variants) for step in variant.steps))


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


def fill(template: str, /, **values: object) -> str:
    """Each `@key@` gets its value. `@NAME@` is `@name@` in capitals."""
    values |= {"NAME": str(values.get("name")).upper()}
    return re.sub(r"@(\w+)@", lambda match: str(values[match[1]]), (_TEMPLATES / f"{template}.in").read_text())
