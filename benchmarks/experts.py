"""`ops.nn.moe`, against the same layer from `torch._grouped_mm` under `torch.compile`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.results import Row
from benchmarks.timing import CALLS, microseconds
from benchmarks.training import check, compared, step


class Layer(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.top} of {self.experts}, {self.tokens}x{self.hidden}x{self.inner}"


LAYERS = Layer(8, 2, 2048, 2816, 8192), Layer(32, 4, 2048, 768, 8192), Layer(128, 8, 2048, 768, 8192)
DECODED = 1, 8, 64


def by_grouped_mm(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
    experts, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (y[rows.view(ids.shape)] * weights[..., None]).sum(1)


def _routes(layer: Layer, skew: float) -> list[torch.Tensor]:
    """`skew` is the deviation of the experts' mean scores, and a token's scores deviate by 1 from those."""
    scores = torch.randn(layer.tokens, layer.experts, device="cuda") + skew * torch.randn(layer.experts, device="cuda")
    best, ids = scores.topk(layer.top)
    return [ids, best.softmax(-1).bfloat16()]


def operands(layer: Layer, skew: float) -> list[torch.Tensor]:
    experts, _, hidden, inner, tokens = layer
    shapes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner)
    x, *weights = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    return [x, *(each.mul_(each.shape[-1] ** -0.5) for each in weights), *_routes(layer, skew)]


def _contenders() -> tuple[Any, Any]:
    torch.compiler.reset()
    return ops.nn.moe, torch.compile(by_grouped_mm, dynamic=False)


def layers(suite: str, is_training: bool) -> Iterator[Row]:
    contenders = _contenders()
    for layer, (routing, skew) in itertools.product(LAYERS, {"even": 0, "skewed": 1.5}.items()):
        given = [each.requires_grad_(is_training and each.is_floating_point()) for each in operands(layer, skew)]
        ours, peer = (partial(step, each, given, torch.ones_like(given[0]).cumsum(1).sin()) for each in contenders)
        check(suite, *(each() if is_training else [each()] for each in (ours, peer)))
        yield compared(suite, f"{layer}, {routing}", ours, peer, calls=2)


def _decoded(function: Any, given: list[torch.Tensor], routes: list[torch.Tensor]) -> torch.Tensor:
    return function(*given[:3], *routes)


def decode() -> Iterator[Row]:
    """Each call of a graph has other routes, so that no expert stays in L2."""
    for sizes in LAYERS:
        contenders = dict(zip(("ours", "peer"), _contenders(), strict=True))
        for layer in (sizes._replace(tokens=tokens) for tokens in DECODED):
            given, calls = operands(layer, 0), [{"routes": _routes(layer, 0)} for _ in range(CALLS)]
            bound = {name: partial(_decoded, each, given) for name, each in contenders.items()}
            check(str(layer), *([each(**calls[0])] for each in bound.values()))
            times = microseconds(bound, calls)
            yield Row("MoE decode", "torch.compile", str(layer), times["ours"], times["peer"])
