"""The steps of the forward and backward passes, on matrices. Each allocates its results, and launches plans."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.api.elementwise import Elementwise
from cutlass_ops.api.gemm import Gemm, Reduce
from cutlass_ops.pytorch.activations import IDENTITY, Activation

_GRADIENTS = ("D", "up_gradient")
"""The outputs that make the gradient of an activation's input. Only a gated one has the second."""
_SUMS = ("bias_gradient", "up_bias_gradient")

Runner = Callable[..., object]
"""Takes a plan and the arguments of its `run`. For tensors without data it runs nothing."""

_PLAIN = Activation(IDENTITY, (), is_gated=False)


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
        outputs = {} if activation.is_trivial else dict(zip(_GRADIENTS, parts, strict=False))
        if sums:
            outputs |= {name: part.sum(0) for name, part in zip(_SUMS, parts, strict=False)}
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


def run(plan: Any, *args: Any, **kwargs: Any) -> None:
    plan.run(*args, **kwargs)


def _allows_tf32(x: Tensor) -> bool:
    return x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _forward_outputs(x: Tensor, width: int, activation: Activation, saves: bool) -> dict[str, Tensor]:
    rows = x.shape[0]
    out = {"D": x.new_empty((rows, width // 2 if activation.is_gated else width))}
    if saves and activation.needs_input:
        out["saved"] = x.new_empty((rows, width))
    return out


def _parts(tensor: Tensor, activation: Activation, *names: str) -> dict[str, Tensor]:
    if not activation.is_gated:
        return {names[0]: tensor}
    half = tensor.shape[-1] // 2
    return {names[0]: tensor[..., :half], names[1]: tensor[..., half:]}


def linear(
    launch: Runner, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, saves: bool
) -> tuple[Tensor, Tensor | None]:
    """The result and, with `saves`, the activation's input if its derivative needs that."""
    out = _forward_outputs(x, weight.shape[0], activation, saves)
    launch(forward_product(activation, "saved" in out, _allows_tf32(x)), x, weight.t(), out=out, bias=bias)
    return out["D"], out.get("saved")


def activate(
    launch: Runner, x: Tensor, bias: Tensor | None, activation: Activation, saves: bool
) -> tuple[Tensor, Tensor | None]:
    """`linear` after its product."""
    out = _forward_outputs(x, x.shape[1], activation, saves)
    launch(forward_alone(activation, "saved" in out), x, bias, out=out)
    return out["D"], out.get("saved")


def gated_mlp(
    launch: Runner,
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None,
    activation: Activation,
    saves: bool,
) -> tuple[Tensor, Tensor | None]:
    """The result and, with `saves`, the gate beside the up projection."""
    out = _forward_outputs(x, 2 * gate_weight.shape[0], activation, saves)
    if (saved := out.get("saved")) is not None:
        out |= _parts(saved, activation, "saved", "up")
    plan = forward_of_two_weights(activation, saves, _allows_tf32(x))
    launch(plan, x, (gate_weight.t(), up_weight.t()), out=out, gate_bias=gate_bias, up_bias=up_bias)
    return linear(launch, out["D"], down_weight, down_bias, _PLAIN, False)[0], saved


def through_two_weights(launch: Runner, gradient: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """`gradient @ cat([gate_weight, up_weight])`"""
    half = gate_weight.shape[0]
    result, _ = linear(launch, gradient[:, :half], gate_weight.t(), None, _PLAIN, False)
    launch(adding_product(_allows_tf32(gradient)), gradient[:, half:], up_weight, result, result)
    return result


def activation_backward(
    launch: Runner,
    gradient: Tensor,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: Activation,
    sums: bool,
    recomputes: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Takes `gradient`, or `gradient @ weight`, back through the activation.

    Returns the gradient of the activation's input, unless that is the same; with `sums`, its column sums; and with
    `recomputes`, which needs a weight, the activation's result.
    """
    out, operands, before, total, result = {}, {}, None, None, None
    if saved is not None:
        before = gradient.new_empty(saved.shape)
        out, operands = _parts(before, activation, *_GRADIENTS), _parts(saved, activation, "saved", "up")
    if sums:
        total = gradient.new_empty((gradient if saved is None else saved).shape[1:])
        out |= _parts(total, activation, *_SUMS)

    if weight is not None:
        if recomputes:
            result = out["result"] = gradient.new_empty((gradient.shape[0], weight.shape[1]))
        plan = backward_product(activation, sums, recomputes, _allows_tf32(gradient))
        launch(plan, gradient, weight, out=out, **operands)
    elif sums:
        launch(backward_with_sums(activation), gradient[None], out=out, **operands)
    else:
        launch(backward_alone(activation), gradient, out=out, **operands)
    return before, total, result
