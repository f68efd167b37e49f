"""The matrix product."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.planning.gemm import schedule_gemm
from cutlass_ops.plans.bound import Bound, ByLabel
from cutlass_ops.plans.epilogue_plan import EpiloguePlan
from cutlass_ops.plans.operands import Gathered, Operands, gather
from cutlass_ops.plans.products import accumulator_type, as_problem, multiply, product_shape

_PAIRS = (tuple, list)
_WEIGHTS = ("B[0]", "B[1]")


def _two_weights(A: Any, B: Sequence[Any]) -> dict[str, Any]:
    if len(B) != 2:
        raise OperandError(
            f"B is a {type(B).__name__} of {len(B)}. Pass one tensor, or two for a gated epilogue. Lists of products"
            " are for GroupedGemm."
        )
    return {"A": A, _WEIGHTS[0]: B[0], _WEIGHTS[1]: B[1]}


class Gemm(EpiloguePlan):
    """`D = epilogue(A @ B, ...)`, as one kernel.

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

        Returns D, or a dict if the epilogue does. Outputs that are not passed are allocated. For a gated epilogue B
        may be a pair of tensors, which stand for the two halves of its columns.
        """
        return self._run(
            gather(_two_weights(A, B) if type(B) in _PAIRS else {"A": A, "B": B}, C, D, out, operands), stream
        )

    def _gather(self, /, A: Any, B: Any, C: Any = None, D: Any = None, *, out: Any = None, **operands: Any) -> Gathered:
        return gather(_two_weights(A, B) if type(B) in _PAIRS else {"A": A, "B": B}, C, D, out, operands), None

    def _bind(self, operands: Operands) -> Bound:
        if _WEIGHTS[0] in operands.objects:
            return self._bind_two_weights(operands)
        a, b, options = operands.tensor("A"), operands.tensor("B"), self._options
        shape = product_shape(a, b)
        binding = self._bind_epilogue(operands, ("A", "B"), accumulator_type(a, b, options), shape)
        problem = as_problem(a, b, shape[:-2], binding.fusion, options)
        return Bound.of(
            binding,
            partial(schedule_gemm, problem),
            options.config,
            lambda values: binding.evaluate(values, multiply(values["A"], values["B"])),
        )

    def _bind_two_weights(self, operands: Operands) -> Bound:
        a, first, second = map(operands.tensor, ("A", *_WEIGHTS))
        if first.dtype.storage is not second.dtype.storage or first.shape != second.shape:
            raise OperandError(
                f"B[0] is {first.dtype} of shape {first.shape}, but B[1] is {second.dtype} of shape {second.shape}."
                " The two halves must be alike."
            )
        options, (*batch, m, n) = self._options, product_shape(a, first)
        for view in (first, second):
            options.check_declared(view, "B")
        binding = self._bind_epilogue(
            operands, ("A", *_WEIGHTS), accumulator_type(a, first, options), (*batch, m, 2 * n)
        )
        if binding.fusion.pairing != "halves":
            raise OperandError(
                "B is a pair of tensors, but the epilogue does not combine the two halves of the product, as after"
                " `accum.chunk(2, dim=-1)`. Pass one B, or call the plan once for each."
            )
        problem, other = (
            as_problem(a, each, tuple(batch), binding.fusion, options)
            for each in (first, replace(second, dtype=first.dtype))
        )

        def evaluate(values: ByLabel) -> ByLabel:
            return binding.evaluate(
                values, multiply(values["A"], np.concatenate([values[name] for name in _WEIGHTS], -1))
            )

        return Bound.of(binding, partial(schedule_gemm, replace(problem, second_b=other.b)), options.config, evaluate)
