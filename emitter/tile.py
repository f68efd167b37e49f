"""The shape of the work that one thread block does."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.errors import OperandError

SCHEDULES = ("pingpong", "cooperative")


def _positive(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise OperandError(f"A tile's {what} is {value!r}, but must be a positive integer.")
    return operator.index(value)


@dataclass(frozen=True)
class Tile:
    """A block's share of the product, in elements.

    `stages` is the depth of the mainloop's pipeline; None takes a default that fits shared memory.
    `cluster` and `schedule` ("pingpong" or "cooperative") belong to CUTLASS 3.x.
    """

    m: int
    n: int
    k: int
    stages: int | None = None
    cluster: tuple[int, int] = (1, 1)
    schedule: str | None = None

    def __post_init__(self) -> None:
        for name in ("m", "n", "k") if self.stages is None else ("m", "n", "k", "stages"):
            object.__setattr__(self, name, _positive(getattr(self, name), name))
        # torch.compile traces this, and in PyTorch 2.9 it knows no unions of types.
        if not isinstance(self.cluster, (tuple, list)) or len(self.cluster) != 2:
            raise OperandError(f"A tile's cluster is {self.cluster!r}, but must be a pair such as (2, 1).")
        object.__setattr__(self, "cluster", tuple(_positive(blocks, "cluster") for blocks in self.cluster))
        if self.schedule is not None and self.schedule not in SCHEDULES:
            raise OperandError(f'A tile\'s schedule is {self.schedule!r}. Use "pingpong", "cooperative" or None.')

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"
