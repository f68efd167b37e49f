"""Times a plan."""

from __future__ import annotations

import time
from typing import Any

import cutlass_ops as ops


class CUDAEventProfiler:
    """Calling it gives the milliseconds of one `op.run(*args, **kwargs)`, among many that are queued back to back."""

    def __init__(self, op: Any, warmup_iterations: int = 500, iterations: int = 500, *args: Any, **kwargs: Any) -> None:
        if iterations < 1:
            raise ops.OperandError(f"iterations is {iterations}, but must be positive.")
        self.warmup_iterations, self.iterations = warmup_iterations, iterations
        self.arguments = op.run(*args, **kwargs)

    def __call__(self) -> float:
        self._repeat(self.warmup_iterations)
        start = time.perf_counter()
        self._repeat(self.iterations)
        return (time.perf_counter() - start) * 1000 / self.iterations

    def _repeat(self, count: int) -> None:
        for _ in range(count):
            self.arguments.launch()
        self.arguments.sync()
