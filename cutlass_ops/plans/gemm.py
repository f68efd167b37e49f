"""The matrix product."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from cutlass_ops.planning.gemm import schedule_gemm
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.epilogue_plan import EpiloguePlan
from cutlass_ops.plans.operands import Gathered, Operands, gather
from cutlass_ops.plans.products import accumulator_type, as_problem, multiply, product_shape


class Gemm(EpiloguePlan):
    """`D = epilogue(A @ B, ...)`, as one CUTLASS kernel.

    Without `epilogue`, the formula is `activation(alpha * accum + beta * C + bias)`. Types, layouts and the
    kernel follow from each call's operands unless they are declared here. docs/api.md has every keyword.
    """

    _kind = "gemm"

    def run(
        self,
        /,
        A: Any,
        B: Any,
        C: Any = None,
        D: Any = None,
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        **operands: Any,
    ) -> Any:
        """Queues the product of A (..., M, K) and B (..., K, N) on the stream, and does not wait.

        Returns D, or a dict if the epilogue does. Outputs that are not passed are allocated.
        """
        return self._run(gather({"A": A, "B": B}, C, D, out, operands), stream)

    def _gather(self, /, A: Any, B: Any, C: Any = None, D: Any = None, *, out: Any = None, **operands: Any) -> Gathered:
        return gather({"A": A, "B": B}, C, D, out, operands), None

    def _bind(self, operands: Operands) -> Bound:
        a, b, options = operands.tensor("A"), operands.tensor("B"), self._options
        shape = product_shape(a, b)
        binding = self._bind_epilogue(operands, ("A", "B"), accumulator_type(a, b, options), shape)
        problem = as_problem(a, b, shape[:-2], binding.fusion, options)
        return Bound.of(
            binding,
            partial(schedule_gemm, problem),
            options.choices,
            lambda values: binding.evaluate(values, multiply(values["A"], values["B"])),
        )
