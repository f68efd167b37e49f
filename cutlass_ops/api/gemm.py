"""The matrix product with the rules of its shapes and types, and the split-K reduction on its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cutlass_ops.api.options import Options
from cutlass_ops.api.plan import EpiloguePlan
from cutlass_ops.arguments.dtypes import BF16, BOOL, F16, F32, F64, FP8, I8, I32, I64, TF32, DType
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.limits import MAX_EXTENT, MAX_INT8_TERMS
from cutlass_ops.arguments.views import View
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.families.problem import Config, GemmProblem, Gpu
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.elementwise import add_reduce
from cutlass_ops.lowering.gemm import schedule_gemm
from cutlass_ops.lowering.operands import Gathered, Operands, gather

_ACCUMULATORS: dict[tuple[DType, ...], tuple[DType, ...]] = {
    (F16, F16): (F32, F16),
    (BF16, BF16): (F32,),
    (F32, F32): (F32,),
    (F64, F64): (F64,),
    (I8, I8): (I32,),
    **dict.fromkeys(itertools.product(FP8, FP8), (F32,)),
    **{pair: (F32,) for half in (F16, BF16) for pair in ((half, I8), (I8, half))},
}
"""For each pair of operand types that can be multiplied. The default comes first."""

_PAIRS = (tuple, list)
_WEIGHTS = ("B[0]", "B[1]")


def check_extents(view: View) -> None:
    if any(extent > MAX_EXTENT for extent in view.shape):
        raise OperandError(
            f"{view.buffer} has shape {view.shape}, but no extent may pass {MAX_EXTENT}, as kernels count in"
            " int32. Split the call."
        )


def product_shape(a: View, b: View) -> tuple[int, ...]:
    for view in (a, b):
        if view.rank < 2:
            raise OperandError(
                f"{view.buffer} has shape {view.shape}, but must be a matrix or a batch of them. For a vector,"
                " add an axis with `None`."
            )
        check_extents(view)
    if a.shape[-1] != b.shape[-2]:
        hint = (
            "If B is a weight stored as (N, K), pass B.T."
            if b.shape[-1] == a.shape[-1]
            else "A is (..., M, K) and B is (..., K, N)."
        )
        raise OperandError(f"B has shape {b.shape}, but A {a.shape} needs B to have {a.shape[-1]!r} rows.\n{hint}")
    batch: list[int] = []
    for left, right in itertools.zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1):
        if left != right and 1 not in (left, right):
            raise OperandError(
                f"The batch axes of A {a.shape} and B {b.shape} do not broadcast. Each pair must be equal, or one"
                " of them 1."
            )
        batch.insert(0, right if left == 1 else left)
    return (*batch, a.shape[-2], b.shape[-1])


def accumulator_type(a: View, b: View, options: Options, is_convolution: bool = False) -> DType:
    allowed, wanted = _ACCUMULATORS.get((a.dtype.storage, b.dtype.storage)), options.accumulator
    if allowed is None:
        raise OperandError(
            f"A is {a.dtype} and B is {b.dtype}. Both must be float16, bfloat16, float32, float64, int8 or"
            " fp8, or one int8 and the other a 16-bit float. Convert one of them."
        )
    if wanted is not None and wanted not in allowed:
        names = " or ".join(dtype.name for dtype in allowed)
        raise UnsupportedError(
            f"element_accumulator is {wanted}, but {a.dtype} times {b.dtype} accumulates in {names}."
        )
    if allowed[0] is I32 and (terms := math.prod(b.shape[1:]) if is_convolution else a.shape[-1]) > MAX_INT8_TERMS:
        raise UnsupportedError(
            f"Each result is a sum of {terms} int8 products, but beyond {MAX_INT8_TERMS} that can overflow int32. Cut"
            " the operands along the summed axis, and add the results as int64."
        )
    return wanted or allowed[0]


def in_product_type(a: View, b: View, options: Options) -> tuple[View, View]:
    """As tf32, if they are f32 and that is allowed."""
    if a.dtype.storage is F32 and (options.allow_tf32 or TF32 in (a.dtype, b.dtype)):
        return replace(a, dtype=TF32), replace(b, dtype=TF32)
    return a, b


def as_problem(a: View, b: View, batch: tuple[int, ...], fusion: Fusion, options: Options) -> GemmProblem:
    """`a` and `b` are as the user gave them. The epilogue's views have the `batch` axes already."""
    accumulator = accumulator_type(a, b, options)
    a, b = in_product_type(a, b, options)
    a, b = (view.broadcast((*batch, *view.shape[-2:])) for view in (a, b.transposed()))
    return GemmProblem(a, b, accumulator, fusion)


def multiply(a: Any, b: Any) -> Any:
    """With NumPy. float64 holds any sum of int8 products exactly, and has the fast BLAS."""
    with np.errstate(all="ignore"):
        return np.matmul(a.astype(np.float64), b.astype(np.float64))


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
        a, b, options = operands.tensor("A"), operands.tensor("B"), self._options
        shape = product_shape(a, b)
        binding = self._bind_epilogue(operands, ("A", "B"), accumulator_type(a, b, options), shape)
        problem = as_problem(a, b, shape[:-2], binding.fusion, options)
        planner = partial(schedule_gemm, problem)
        return binding.after(planner, options.config, lambda values: multiply(values["A"], values["B"]))

    def _bind_two_weights(self, operands: Operands) -> Binding:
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

        def product(values: ByLabel) -> Any:
            return multiply(values["A"], np.concatenate([values[name] for name in _WEIGHTS], -1))

        return binding.after(partial(schedule_gemm, replace(problem, second_b=other.b)), options.config, product)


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
