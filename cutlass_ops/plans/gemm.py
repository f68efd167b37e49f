"""The matrix product."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import BF16, F16, F32, F64, FP8, I8, I32, TF32, DType
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.epilogues.sizes import ACCUMULATOR
from cutlass_ops.planning.gemm import MOST_EXTENT, schedule_gemm
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.plans.binding import Binding, bind_epilogue
from cutlass_ops.plans.operands import Operands, gather
from cutlass_ops.plans.options import read_options
from cutlass_ops.plans.plan import Plan, Scheduler
from cutlass_ops.plans.program import Program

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


class Gemm(Plan):
    """`D = epilogue(A @ B, ...)`, as one CUTLASS kernel.

    Without `epilogue`, the formula is `activation(alpha * accum + beta * C + bias)`. Types, layouts and the
    kernel follow from each call's operands unless they are declared here. docs/api.md has every keyword.
    """

    def __init__(
        self,
        *,
        activation: str | tuple[Any, ...] | None = None,
        epilogue: Callable[..., Any] | None = None,
        element: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        element_accumulator: Any = None,
        layout: Any = None,
        layout_A: Any = None,
        layout_B: Any = None,
        layout_C: Any = None,
        layout_D: Any = None,
        allow_tf32: bool = False,
        fast_accum: bool = False,
        arch: str | None = None,
        api: int | None = None,
        tile: Tile | None = None,
        scheduler: str = "auto",
        split_k: int | tuple[str, int] | None = None,
    ) -> None:
        keywords = dict(locals())
        super().__init__(read_options(keywords), activation, epilogue)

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

    def reference(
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
        """What `run` returns, computed with NumPy in float64 and rounded once. It writes to no operand."""
        return self._reference(gather({"A": A, "B": B}, C, D, out, operands))

    def lower(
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
    ) -> Program:
        """The kernels that `run` would launch, not yet compiled. `TensorSpec`s may stand for the tensors."""
        return self._lower(gather({"A": A, "B": B}, C, D, out, operands), stream)

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """`lower(...).compile()`"""
        return self.lower(*args, **kwargs).compile()

    def _bind(self, operands: Operands) -> tuple[Binding, Scheduler]:
        for view in operands.views.values():
            self._options.check_declared(view)
        a, b = operands.views["A"], operands.views["B"]
        shape, accumulator = _product_shape(a, b), self._accumulator_type(a, b)
        binding = bind_epilogue(
            self._epilogue, self._is_stock, operands, packed(ACCUMULATOR, accumulator, shape), self._options
        )
        if a.dtype.storage is F32 and (self._options.allow_tf32 or TF32 in (a.dtype, b.dtype)):
            a, b = replace(a, dtype=TF32), replace(b, dtype=TF32)
        a, b = (view.broadcast((*shape[:-2], *view.shape[-2:])) for view in (a, b.transposed()))
        problem = GemmProblem(a, b, accumulator, binding.fusion)
        return binding, lambda gpu: schedule_gemm(problem, self._options.choices, gpu)

    def _accumulator_type(self, a: View, b: View) -> DType:
        allowed, wanted = _ACCUMULATORS.get((a.dtype.storage, b.dtype.storage)), self._options.accumulator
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
        return wanted or allowed[0]

    def _accumulate(self, arrays: dict[str, Any]) -> Any:
        # float64 holds any sum of int8 products exactly, and has the fast BLAS.
        with np.errstate(all="ignore"):
            return np.matmul(arrays["A"].astype(np.float64), arrays["B"].astype(np.float64))


def _product_shape(a: View, b: View) -> tuple[int, ...]:
    for view in (a, b):
        if view.rank < 2:
            raise OperandError(
                f"{view.buffer} has shape {view.shape}, but must be a matrix or a batch of them. For a vector,"
                " add an axis with `None`."
            )
        if max(view.shape) > MOST_EXTENT:
            raise OperandError(
                f"{view.buffer} has shape {view.shape}, but no extent may pass {MOST_EXTENT}, as kernels count in"
                " int32. Split the call."
            )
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
