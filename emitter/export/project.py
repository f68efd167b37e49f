"""All that an exported project is written from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.terms import Symbol, Term
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.family import Kernel


@dataclass(frozen=True)
class Address:
    """So many bytes into an operand, or into a part of the workspace."""

    buffer: str
    offset: Term


@dataclass(frozen=True)
class Given:
    """The value of a number that each run supplies."""

    label: str


@dataclass(frozen=True)
class Worked:
    """A number that each run works out from those that it is given, and from sizes."""

    op: str
    """One of the `OPERATORS` of expressions.py."""
    args: tuple[Worked | Given | Term | float, ...]

    @property
    def leaves(self) -> list[Given | Term | float]:
        return [leaf for arg in self.args for leaf in (arg.leaves if isinstance(arg, Worked) else [arg])]


@dataclass(frozen=True)
class Mapped:
    """A TMA descriptor, which each run encodes."""

    address: Address
    element: int
    swizzle: int
    sizes: tuple[tuple[Term, ...], ...]
    """A `TensorMap`'s extents, strides, box, steps and two corners."""


@dataclass(frozen=True)
class Assignment:
    at: int
    ctype: Any
    value: Term | Address | Given | Worked | Mapped


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    assignments: tuple[Assignment, ...]
    blocks: Term
    is_needed: Term


@dataclass(frozen=True)
class Variant:
    """The launches for all calls that meet these requirements."""

    purpose: str
    requirements: tuple[Term, ...]
    steps: tuple[Step, ...]
    workspace: Mapping[str, Term]
    """By the names of its two parts, the zeroed one first."""
    conditions: tuple[tuple[Worked, str], ...] = ()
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
    sums: Sequence[tuple[Sequence[Symbol], int]]
    """Extents that are only summed over, with one that can stand in for 0."""
    shapes: Mapping[str, Sequence[Term] | None]
    """Of each allocated output, or None if the other operands do not decide it."""
    results: Any
    """What `run` returns, with labels for tensors."""

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(step.kernel for variant in reversed(self.variants) for step in variant.steps))
