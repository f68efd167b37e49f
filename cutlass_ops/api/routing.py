"""The plan that sorts the routes of a mixture of experts on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutlass_ops.api.options import read_options
from cutlass_ops.api.plan import Plan
from cutlass_ops.arguments.dtypes import F32, F64, I32
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.limits import check_groups
from cutlass_ops.arguments.views import packed
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.families.choosing import chosen
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.routing import RouteProblem
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.operands import Gathered, Operands

_MAX_ROUTES = 2**30
_TABLES = ("ends", "tokens", "rows", "by_row")
_NO_EPILOGUE = Epilogue("route", ("",), 1, (), (), False, None, ())


class Routing(Plan):
    """Each expert's routes become adjacent rows, in their own order. Those that are skipped come last."""

    _kind = "routing"

    def __init__(self) -> None:
        super().__init__(read_options({}))

    def run(self, ids: Any, weights: Any, top: int, experts: int) -> tuple[Any, ...]:
        """From two vectors with `top` routes for each token.

        Returns where each expert's rows end, each row's token, each route's row, and each row's weight.
        """
        objects, extras = self._gather(ids, weights, top, experts)
        return self._run(objects, None, extras)

    def _gather(self, /, ids: Any, weights: Any, top: int, experts: int) -> Gathered:
        return {"ids": ids, "weights": weights}, (top, experts)

    def _tuned(self, operands: Operands, binding: Binding, gpu: Gpu) -> None:
        return None

    def _bind(self, operands: Operands) -> Binding:
        ids, weights, (top, experts) = operands.tensor("ids"), operands.tensor("weights"), operands.extras
        check_groups(experts)
        if ids.size > _MAX_ROUTES:
            raise OperandError(f"There are {ids.size} routes, and {_MAX_ROUTES} are the limit. Split the tokens.")
        types, shapes = (I32, I32, I32, F64 if weights.dtype is F64 else F32), ((experts,), *[ids.shape] * 3)
        ends, tokens, rows, by_row = tables = [*map(packed, _TABLES, types, shapes)]

        def schedule(config: Config, gpu: Gpu) -> Schedule:
            chosen(RouteProblem(ids, weights, ends, tokens, rows, by_row, top), config, gpu).add_to(
                launches := Schedule()
            )
            return launches

        def evaluate(values: ByLabel) -> ByLabel:
            wide = values["ids"].astype(np.int64)
            is_taken = (wide >= 0) & (wide < experts)
            order = np.argsort(np.where(is_taken, wide, experts), kind="stable")
            found = (
                np.bincount(wide[is_taken], minlength=experts).cumsum(),
                np.where(is_taken[order], order // max(top, 1), -1),
                np.where(is_taken, np.argsort(order), -1),
                np.where(is_taken, values["weights"].astype(np.float64), 0)[order],
            )
            return {view.buffer: each.astype(view.dtype.numpy) for view, each in zip(tables, found, strict=True)}

        return Binding(_NO_EPILOGUE, [], [], [], tables, evaluate, lambda found: (*map(found.get, _TABLES),), schedule)
