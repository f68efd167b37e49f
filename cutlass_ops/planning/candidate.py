"""What a family of GEMM kernels offers for a problem."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from cutlass_ops.emitter.gemm import GemmDescription
from cutlass_ops.planning.problem import GemmProblem


@dataclass(frozen=True)
class Candidate:
    kernel: GemmDescription
    problem: GemmProblem
    """As the kernel sees it, which may be transposed."""
    alternatives: tuple[GemmDescription, ...]
    """What the family would choose from at other sizes."""
    most_batches: int
    settings: Mapping[str, int] = field(default_factory=dict)
