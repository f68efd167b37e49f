"""A mixture of experts: the routing kernel, and then one `jit` function.

The routing weights are applied before the down projection. So the backward pass needs only the gate's and the up's
products, and finds the weights' gradient as a row sum in the epilogue that applies the activation's derivative.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cutlass_ops.api.jit import jit
from cutlass_ops.api.routing import Routing
from cutlass_ops.arguments.dtypes import BF16
from cutlass_ops.epilogues.applying import converted
from cutlass_ops.epilogues.products import grouped_mm
from cutlass_ops.epilogues.routes import as_sorted, combine, dispatch
from cutlass_ops.epilogues.shaping import unsqueeze
from cutlass_ops.epilogues.slicing import halves
from cutlass_ops.frameworks.torch_operators import define
from cutlass_ops.pytorch.activations import Activation, Given, read_activation
from cutlass_ops.pytorch.operators import COLLECTOR, is_watched, run_jit

_ROUTING = Routing()


def _route(ids: Tensor, weights: Tensor, top: int, experts: int) -> list[Tensor]:
    return [*_ROUTING.run(ids, weights, top, experts)]


def _route_without_data(ids: Tensor, weights: Tensor, top: int, experts: int) -> list[Tensor]:
    if (collect := COLLECTOR.get()) is not None:
        collect(lambda given: [_ROUTING.lower(*given, top, experts)], (ids, weights))
    tables = [ids.new_empty(shape, dtype=torch.int32) for shape in ((experts,), ids.shape, ids.shape)]
    return [*tables, ids.new_empty(ids.shape, dtype=torch.promote_types(weights.dtype, torch.float32))]


_ROUTE = define(
    "route", "(Tensor ids, Tensor weights, SymInt top, SymInt experts) -> Tensor[]", _route, _route_without_data
)


@jit
def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    weights: Any,
    ends: Any,
    tokens: Any,
    rows: Any,
    by_row: Any,
    activation: str,
    settings: tuple[float, ...],
) -> Any:
    (function := Activation(activation, settings)).check()
    gate, up = halves(grouped_mm(dispatch(x, tokens, rows), gate_up.mT, ends), -1)
    activated: Any = converted(x.recording, function.apply(gate), x.element)
    if x.element in (BF16, weights.element):  # That rounds only their gradient, which allows the fast activations.
        by_row = converted(x.recording, by_row, x.element)
    hidden = activated * up * unsqueeze(as_sorted(by_row, weights, rows), 1)
    return combine(grouped_mm(hidden.to(x.dtype), down.mT, ends), tokens, rows)


def run_experts(x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor, activation: Given) -> Tensor:
    name, settings = read_activation(activation, x.dtype)
    route = _ROUTE if is_watched((ids, weights)) else _route
    ends, tokens, rows, by_row = route(ids.flatten(), weights.detach().flatten(), ids.shape[1], down.shape[0])
    return run_jit(moe, x, gate_up, down, weights, ends, tokens, rows.view(ids.shape), by_row, name, tuple(settings))
