"""`ops.gather`, on real tensors and on traced ones."""

from __future__ import annotations

from typing import Any

from cutlass_ops.arguments.composites import Gather
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.epilogues.applying import as_traced
from cutlass_ops.epilogues.indexing import gathered
from cutlass_ops.epilogues.recording import is_tracing
from cutlass_ops.frameworks.callees import is_in_graph


def gather(x: Any, rows: Any) -> Any:
    """Stands for `x[rows]` as an operand of a `Gemm` or a `GroupedGemm`, whose kernel reads each row where it lies.

    `rows` is a vector of int32 or int64. One that is outside `x`, such as -1, reads as zeros.
    """
    ranks = [len(getattr(each, "shape", ())) for each in (x, rows)]
    if ranks != [2, 1] or type(x) is Gather:
        raise OperandError(
            f"`gather` takes a matrix and a vector of rows, but they have {ranks[0]} and {ranks[1]} axes."
        )
    if is_in_graph() or not is_tracing():
        return Gather(x, rows)
    return gathered(as_traced(x), as_traced(rows))
