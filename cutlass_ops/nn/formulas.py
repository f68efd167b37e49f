"""The plans of the forward and backward passes, each made once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cutlass_ops.nn.activations import Activation
from cutlass_ops.plans.elementwise import Elementwise
from cutlass_ops.plans.gemm import Gemm
from cutlass_ops.plans.reduce import Reduce

PARTS = ("D", "up_gradient")
"""The outputs that make the gradient of an activation's input. Only a gated one has the second."""
SUMS = ("bias_gradient", "up_bias_gradient")


def _forward(activation: Activation, saves: bool) -> Callable[..., Any]:
    activation.check()

    def forward(accum: Any, bias: Any = None) -> Any:
        x = accum if bias is None else accum + bias
        return {"D": activation.apply(x), **({"saved": x} if saves else {})}

    return forward


def _forward_of_two(activation: Activation, saves: bool) -> Callable[..., Any]:
    activation.check()

    def forward(accum: Any, gate_bias: Any = None, up_bias: Any = None) -> Any:
        halves = zip(accum.chunk(2, dim=-1), (gate_bias, up_bias), strict=True)
        gate, up = (half if bias is None else half + bias for half, bias in halves)
        return {"D": activation.apply(gate, up), **({"saved": gate, "up": up} if saves else {})}

    return forward


def _backward(activation: Activation, sums: bool, recomputes: bool) -> Callable[..., Any]:
    activation.check()

    def backward(accum: Any, saved: Any = None, up: Any = None) -> Any:
        parts, result = activation.backward(accum, saved, up)
        outputs = {} if activation.is_trivial else dict(zip(PARTS, parts, strict=False))
        if sums:
            outputs |= {name: part.sum(0) for name, part in zip(SUMS, parts, strict=False)}
        if recomputes:
            outputs["result"] = result
        return outputs

    return backward


@functools.lru_cache(maxsize=256)
def forward_product(activation: Activation, saves: bool, allow_tf32: bool) -> Gemm:
    return Gemm(epilogue=_forward(activation, saves), allow_tf32=allow_tf32)


@functools.lru_cache(maxsize=256)
def forward_of_two_weights(activation: Activation, saves: bool, allow_tf32: bool) -> Gemm:
    return Gemm(epilogue=_forward_of_two(activation, saves), allow_tf32=allow_tf32)


@functools.cache
def adding_product(allow_tf32: bool) -> Gemm:
    return Gemm(epilogue=lambda accum, C: accum + C, allow_tf32=allow_tf32)


@functools.lru_cache(maxsize=256)
def forward_alone(activation: Activation, saves: bool) -> Elementwise:
    return Elementwise(_forward(activation, saves))


@functools.lru_cache(maxsize=256)
def backward_product(activation: Activation, sums: bool, recomputes: bool, allow_tf32: bool) -> Gemm:
    return Gemm(epilogue=_backward(activation, sums, recomputes), allow_tf32=allow_tf32)


@functools.lru_cache(maxsize=256)
def backward_alone(activation: Activation) -> Elementwise:
    return Elementwise(_backward(activation, sums=False, recomputes=False))


@functools.lru_cache(maxsize=256)
def backward_with_sums(activation: Activation) -> Reduce:
    """An `Elementwise` cannot sum columns, but the epilogue of a `Reduce` over a single part can."""
    return Reduce(epilogue=_backward(activation, sums=True, recomputes=False))
