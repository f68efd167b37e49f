"""What a family of GEMM kernels offers for a problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.emitter.gemm import GemmKernel
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config, GemmProblem


@dataclass(frozen=True)
class Candidate:
    kernel: GemmKernel
    problem: GemmProblem
    """As the kernel sees it, which may be transposed."""
    alternatives: tuple[GemmKernel, ...]
    """What the family would choose from at other sizes."""
    max_batches: int
    settings: Mapping[str, int] = field(default_factory=dict)
    workspace: int = 0
    """The bytes in which its blocks share sums."""
    time: float = 0
    """In nanoseconds, if the family has a model of it."""
    pinned: Config | None = None
    """What gives a problem of other sizes this same kernel, if the family can say."""
    launch_settings: Callable[[GemmProblem], Mapping[str, int]] = lambda problem: {}
    """Those that depend on which batches one launch takes."""
    counters: int = 0
    """That must be zero when it starts."""
    tiles_n: int | None = None
    """The tiles across, unless they all have the full width."""


Offer = Callable[[GemmProblem, Config, Gpu], Candidate | str]
"""Gives the kernel to use, or why the family has none."""


def first_candidate(
    families: Mapping[int, Offer], problem: GemmProblem, config: Config, gpu: Gpu
) -> Candidate | list[str]:
    """From the first generation that is allowed and has one. Otherwise, each one's reason."""
    reasons = []
    for api, offer in families.items():
        if config.api in (None, api):
            found = offer(problem, config, gpu)
            if isinstance(found, Candidate):
                return found
            reasons.append(f"CUTLASS {api}.x: {found}.")
    return reasons


def refusal(reasons: list[str], config: Config) -> UnsupportedError:
    given = {"stock": True, "tile": config.tile} if config.is_stock else {"api": config.api, "tile": config.tile}
    names = [f"`{name}`" for name, value in given.items() if value is not None]
    if not names and config.splits_k:
        names = ["`scheduler`", "`split_k`"]
    advice = (
        f"Leave out {' and '.join(names)} to let the library choose."
        if names
        else "Use fewer operands in the epilogue."
    )
    return UnsupportedError("\n".join(["No kernel fits this call.", *reasons, advice]))
