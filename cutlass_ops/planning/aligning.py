"""When a small A is worth a K-major copy, so that it does not slow down the reading of large weights."""

from __future__ import annotations

from cutlass_ops.arguments.dtypes import BF16, F16
from cutlass_ops.arguments.symbolic import heuristic, is_dynamic
from cutlass_ops.planning.hardware import HOPPER, Gpu
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.planning.repacking import layout_of
from cutlass_ops.planning.routing import main_output
from cutlass_ops.planning.tma import tma_objection


def _may(condition: bool, *extents: int) -> bool:
    return bool(condition) or any(is_dynamic(extent) for extent in extents)


@heuristic()
def is_worth_aligning(problem: GemmProblem, gpu: Gpu) -> bool:
    """With dynamic sizes: at any of them."""
    m, n, k, main = problem.m, problem.n, problem.k, main_output(problem.fusion)
    if gpu.arch != HOPPER or problem.a.dtype not in (F16, BF16) or not _may(k % 8 == 0, k):
        return False
    if tma_objection(problem.a):  # The call would go to a 2.x kernel, which takes over twice as long.
        is_worth = _may(8 * m <= n, m, n) and _may(n * k >= 2**18, n, k)
    else:  # Every block would load short or unaligned lines, at each step.
        is_ragged = layout_of(problem.a) == "column" and _may(m % 64 != 0, m)
        is_worth = is_ragged and _may(16 * m <= n, m, n) and _may(n * k >= 2**23, n, k) and _may(k >= 1536, k)
    return is_worth and not tma_objection(problem.b) and not (main and tma_objection(main.view))
