"""The matrix product, and the split-K reduction on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cutlass_ops.api.factors import Factor, as_problem, check_alike, check_extents, check_factors, multiply
from cutlass_ops.api.plan import EpiloguePlan
from cutlass_ops.arguments.dtypes import BOOL, F32, F64, I32, I64
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.elementwise import add_reduce
from cutlass_ops.lowering.gemm import schedule_gemm
from cutlass_ops.lowering.operands import Gathered, Operands, gather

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

    def _bind(self, operands: Operands) -> Binding:
        if _WEIGHTS[0] in operands.objects:
            return self._bind_two_weights(operands)
        a, b, options = Factor.of(operands, "A"), Factor.of(operands, "B"), self._options
        shape, accumulator = check_factors(a, b, options)
        binding = self._bind_epilogue(operands, ("A", "B"), accumulator, shape)
        planner = partial(schedule_gemm, as_problem(a, b, shape[:-2], binding.fusion, options))
        return binding.after(planner, options.config, lambda values: multiply(a.read(values, "A"), b.read(values, "B")))

    def _bind_two_weights(self, operands: Operands) -> Binding:
        a, first, second = (Factor.of(operands, label) for label in ("A", *_WEIGHTS))
        check_alike(first, second)
        options = self._options
        (*batch, m, n), accumulator = check_factors(a, first, options)
        for weight in (first, second):
            options.check_declared(weight.data, "B")
        binding = self._bind_epilogue(operands, ("A", *_WEIGHTS), accumulator, (*batch, m, 2 * n))
        if binding.fusion.pairing != "halves":
            raise OperandError(
                "B is a pair of tensors, but the epilogue does not combine the two halves of the product, as after"
                " `accum.chunk(2, dim=-1)`. Pass one B, or call the plan once for each."
            )
        problem = as_problem(a, first, tuple(batch), binding.fusion, options, second)

        def product(values: ByLabel) -> Any:
            halves = first.read(values, _WEIGHTS[0]), second.read(values, _WEIGHTS[1])
            return multiply(a.read(values, "A"), np.concatenate(halves, -1))

        return binding.after(partial(schedule_gemm, problem), options.config, product)


class Reduce(EpiloguePlan):
    """`D = epilogue(partials.sum(0), ...)`, as one kernel that adds the parts in order.

    The epilogue and the keywords are those of `Gemm`. `element` and `layout` speak of the partials.
    """

    _kind = "reduce"
    _KEYWORDS = ("partials",)

    def run(
        self,
        /,
        partials: Any,
        C: Any = None,
        D: Any = None,
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        **operands: Any,
    ) -> Any:
        """Queues the sum of (P, M, N) over P on the stream, and does not wait. Returns what `Gemm.run` would."""
        return self._run(gather({"partials": partials}, C, D, out, operands), stream)

    def _check_options(self) -> None:
        config = self._options.config
        if config.api == 3 or config.tile or config.splits_k or config.slices > 1:
            raise UnsupportedError(
                "Reduce is one 2.x kernel with a fixed tile, for every GPU. Leave out `api`, `tile`, `scheduler` and"
                ' `split_k`; to split a product, use Gemm(split_k=("parallel", n)).'
            )

    def _gather(self, /, partials: Any, C: Any = None, D: Any = None, *, out: Any = None, **operands: Any) -> Gathered:
        return gather({"partials": partials}, C, D, out, operands), None

    def _bind(self, operands: Operands) -> Binding:
        partials = operands.tensor("partials")
        if partials.rank != 3 or partials.dtype is BOOL:
            raise OperandError(
                f"partials has shape {partials.shape} and is {partials.dtype}, but must be numbers of the shape"
                " (P, M, N). Stack the parts along a first axis."
            )
        check_extents(partials)
        self._options.check_declared(partials, "A")
        dtype = partials.dtype if partials.dtype in (F64, I64) else F32 if partials.dtype.kind == "float" else I32
        if self._options.accumulator not in (None, dtype):
            raise UnsupportedError(
                f"element_accumulator is {self._options.accumulator}, but the sum of {partials.dtype} is {dtype}."
            )
        binding = self._bind_epilogue(operands, ("partials",), dtype, partials.shape[1:])

        def schedule(config: Config, gpu: Gpu) -> Schedule:
            fusion, launches = binding.fusion.with_views(lambda view: view.arranged([None, 0, 1])), Schedule()
            add_reduce(launches, partials.arranged([0, None, 1, 2]), fusion, gpu)
            return launches

        def total(values: ByLabel) -> Any:
            with np.errstate(all="ignore"):
                return values["partials"].astype(np.float64 if dtype.kind == "float" else np.int64).sum(0)

        return binding.after(schedule, self._options.config, total)
