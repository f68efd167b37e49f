"""The split-K reduction on its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import BOOL, F32, F64, I32, I64
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config
from cutlass_ops.planning.reduce import add_reduce
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.plans.bound import Bound, ByLabel
from cutlass_ops.plans.epilogue_plan import EpiloguePlan
from cutlass_ops.plans.operands import Gathered, Operands, gather
from cutlass_ops.plans.products import check_extents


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

    def _bind(self, operands: Operands) -> Bound:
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

        def evaluate(values: ByLabel) -> ByLabel:
            with np.errstate(all="ignore"):
                total = values["partials"].astype(np.float64 if dtype.kind == "float" else np.int64).sum(0)
            return binding.evaluate(values, total)

        return Bound.of(binding, schedule, self._options.config, evaluate)
