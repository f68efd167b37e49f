"""Many matrix products of different sizes in one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.views import View
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.cut import bind_cut
from cutlass_ops.plans.epilogue_plan import EpiloguePlan
from cutlass_ops.plans.grouping import gather_groups
from cutlass_ops.plans.listed import bind_listed
from cutlass_ops.plans.operands import Gathered, Operands, gather
from cutlass_ops.plans.program import Program


class GroupedGemm(EpiloguePlan):
    """`epilogue(A[g] @ B[g], ...)` for every group g, as one GEMM kernel.

    The epilogue and the keywords are those of `Gemm`. docs/grouped.md has the three forms of a call.
    """

    _kind = "grouped"
    _KEYWORDS = ("offsets",)

    def run(
        self,
        /,
        A: Any,
        B: Any,
        C: Any = None,
        D: Any = None,
        *,
        offsets: Any = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        **operands: Any,
    ) -> Any:
        """Queues the products on the stream, and does not wait.

        A and B are lists of matrices, and so is each result. Or `offsets` holds int32 running totals on the
        device, which cut the rows of A (T, K) for B (G, K, N), or the shared dimension of A (M, T) and B (T, N).
        """
        objects, extras = self._gather(A, B, C, D, offsets=offsets, out=out, **operands)
        return [] if offsets is None and not A else self._run(objects, stream, extras)

    def _check_options(self) -> None:
        if self._options.config.splits_k or self._options.config.slices > 1:
            raise UnsupportedError(
                "A grouped kernel deals out whole tiles, and cannot split K. Leave out `scheduler` and `split_k`, or"
                " call a Gemm with them for each group."
            )

    def _gather(
        self, /, A: Any, B: Any, C: Any = None, D: Any = None, *, offsets: Any = None, out: Any = None, **operands: Any
    ) -> Gathered:
        own = {"A": A, "B": B} if offsets is None else {"A": A, "B": B, "offsets": offsets}
        return gather_groups(gather(own, C, D, out, operands))

    def _bind(self, operands: Operands) -> Bound:
        if operands.extras.groups is None:
            return bind_cut(operands, self._bind_epilogue, self._options, is_default=self._has_default_epilogue)
        return bind_listed(operands, self._bind_epilogue, self._options)

    def _with_outputs(self, operands: Operands, outputs: Sequence[View]) -> Operands:
        """Only an output that the plan takes for its own is zeroed past the last group."""
        return operands

    def _lower(self, operands: Operands) -> Program:
        return Program([], None) if operands.extras.groups == 0 else super()._lower(operands)

    def _reference(self, operands: Operands) -> Any:
        return [] if operands.extras.groups == 0 else super()._reference(operands)
