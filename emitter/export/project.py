"""All that an exported project is written from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.expressions import Dim, Expression
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.family import Kernel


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

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(step.kernel for variant in reversed(self.variants) for step in variant.steps))
