"""The launches of one call, in order, and the workspace that they share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import round_up
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.emitter.family import Kernel

ZEROED, SCRATCH = "<zeroed>", "<scratch>"
"""The workspace's two parts. The first is cleared before the first launch."""

_GRANULE = 256


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: LaunchArguments
    alternatives: tuple[Kernel, ...] = ()
    """What the same rule chooses at other sizes."""
    is_needed: bool = True
    """In an export, this may depend on the sizes."""


@dataclass
class Schedule:
    launches: list[Launch] = field(default_factory=list)
    workspace: dict[str, int] = field(default_factory=lambda: {ZEROED: 0, SCRATCH: 0})
    """Bytes in each part."""
    spares: list[Kernel] = field(default_factory=list)
    """With dynamic sizes: kernels that are no launch's alternatives, but that other sizes may need."""
    time: float = 0
    """In nanoseconds, as far as the kernels have a model of it. It ranks the setups of one call."""
    takes_empty_groups: bool = False
    """Whether the same launches would do if any extent were 0."""

    def selectable(self) -> list[Kernel]:
        """Every kernel that it may launch at other sizes."""
        return [*(kernel for each in self.launches for kernel in each.alternatives or (each.kernel,)), *self.spares]

    def reserve(self, part: str, dtype: DType, shape: Sequence[int]) -> View:
        start = self.workspace[part]
        self.workspace[part] += round_up(math.prod(shape) * dtype.bytes, _GRANULE)
        return replace(packed(part, dtype, shape), offset=start // dtype.bytes)

    def reserve_matrices(self, dtype: DType, shape: Sequence[int]) -> View:
        """For results that a later kernel reads. Rows are padded, so that they cost it no alignment."""
        return self.reserve(SCRATCH, dtype, (*shape[:-1], round_up(shape[-1], 8))).narrowed(-1, 0, shape[-1])
