"""Many matrix products of different sizes in one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.backend.library import TensorDescription
from cutlass_ops.compat.backend.settings import Arguments, Call
from cutlass_ops.compat.op.gemm import MatrixPlan


def as_list(tensors: Any, name: str) -> list[Any]:
    """A tensor with three axes passes for a list of its matrices."""
    if not isinstance(tensors, list | tuple) and getattr(tensors, "ndim", None) != 3:
        raise ops.OperandError(
            f"{name} is a {type(tensors).__name__}, but must be a list with a matrix for each group."
        )
    return [tensors[group] for group in range(len(tensors))]  # Autograd lets nobody write to what iterating gives.


class GroupedGemm(MatrixPlan):
    """`D[g] = activation(alpha * A[g] @ B[g] + beta * C[g])`, with the constructor of `Gemm`."""

    _KIND = "grouped"

    def run(
        self,
        A: Sequence[Any],
        B: Sequence[Any],
        C: Sequence[Any] | None,
        D: Sequence[Any],
        alpha: Any = None,
        beta: Any = None,
        sync: bool = True,
        print_module: bool = False,
        stream: Any = None,
    ) -> Arguments:
        """Each of A, B, C and D is a list. C may be None if beta is 0."""
        given = {"A": A, "B": B, "D": D} | ({} if C is None else {"C": C})
        lists = {name: [self._matrix(name, item) for item in as_list(items, name)] for name, items in given.items()}
        if len({len(items) for items in lists.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(items)}" for name, items in lists.items())
            raise ops.OperandError(f"Each list needs one matrix for each group, but {lengths}.")
        if all(item is None for item in lists.get("C", ())):
            lists.pop("C", None)
        return Arguments(Call(self._run_settings(), lists | self._factors(alpha, beta)), stream, sync, print_module)

    def _typical_operands(self, a: TensorDescription, b: TensorDescription, c: TensorDescription) -> dict[str, Any]:
        return {name: [spec] for name, spec in super()._typical_operands(a, b, c).items()}
