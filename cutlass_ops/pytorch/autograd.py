"""Makes the passes differentiable. The backward ones call only operators, so torch.compile traces them too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.pytorch import operators, passes
from cutlass_ops.pytorch.activations import IDENTITY, Activation, read_activation

Gradients = tuple[Tensor | None, ...]

_PLAIN: tuple[str, list[float], bool] = (IDENTITY, [], False)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_STEPS = {name: (getattr(passes, name), getattr(operators, name)) for name in ("linear", "activate", "gated_mlp")}


def _product(a: Tensor, b: Tensor) -> Tensor:
    return operators.linear(a, b.t(), None, *_PLAIN, False)[0]


def _through_activation(
    gradient: Tensor, saved: Tensor | None, activation: tuple[Any, ...], sums: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the activation's input and of the bias. Without an activation nothing was saved."""
    if saved is None and not sums:
        return gradient, None
    before, total, _ = operators.activation_backward(gradient, None, saved, *activation, sums, False)
    return gradient if saved is None else before, total if sums else None


def _through_product(ctx: Any, gradient: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    wants_x, wants_weight = ctx.needs_input_grad[:2]
    return _product(gradient, weight) if wants_x else None, _product(gradient.t(), x) if wants_weight else None


def _linear(ctx: Any, gradient: Tensor, saved: Tensor | None, x: Tensor, weight: Tensor) -> Gradients:
    gradient, bias_gradient = _through_activation(gradient, saved, ctx.activation, ctx.needs_input_grad[2])
    return *_through_product(ctx, gradient, x, weight), bias_gradient


def _activate(ctx: Any, gradient: Tensor, saved: Tensor | None) -> Gradients:
    return _through_activation(gradient, saved, ctx.activation, ctx.needs_input_grad[1])


def _gated_mlp(ctx: Any, gradient: Tensor, saved: Tensor, x: Tensor, *weights: Tensor) -> Gradients:
    wants_x, wants_gate, wants_gate_bias, wants_up, wants_up_bias, wants_down, wants_down_bias = ctx.needs_input_grad[
        :7
    ]
    (gate, up, down), half, sums = weights, saved.shape[1] // 2, wants_gate_bias or wants_up_bias
    _, down_bias = _through_activation(gradient, None, _PLAIN, wants_down_bias)
    # The epilogue that reads the gate and the up projection also makes their product again, so that was not kept.
    before, total, hidden = operators.activation_backward(gradient, down, saved, *ctx.activation, sums, wants_down)
    down_gradient = _product(gradient.t(), hidden) if wants_down else None
    del hidden
    # One product makes the gradients of both weights, or of the one that wants it.
    rows = before.t()[0 if wants_gate else half : 2 * half if wants_up else half]
    both = _product(rows, x) if wants_gate or wants_up else None
    return (
        operators.through_two_weights(before, gate, up) if wants_x else None,
        both[:half] if both is not None and wants_gate else None,
        total[:half] if wants_gate_bias else None,
        both[both.shape[0] - half :] if both is not None and wants_up else None,
        total[half:] if wants_up_bias else None,
        down_gradient,
        down_bias,
    )


def _register(operator: Any, formula: Callable[..., Gradients], kept: Callable[..., Gradients]) -> None:
    """`kept` picks the inputs that `formula` needs, given which of them want gradients."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, name, settings, gated, saves = inputs
        activation, (result, saved) = Activation(name, settings, gated), output
        if activation.needs_input and not saves:
            raise OperandError(f"{operator} got tensors that require gradients, and so needs `saves=True`.")
        ctx.activation, ctx.input_count = (name, settings, gated), len(inputs)
        ctx.mark_non_differentiable(saved)
        ctx.set_materialize_grads(False)
        needed = saved if activation.needs_input else None if activation.is_trivial else result
        ctx.save_for_backward(needed, *kept(ctx.needs_input_grad, *tensors))

    def backward(ctx: Any, gradient: Tensor | None, _: None) -> Gradients:
        if torch.is_grad_enabled():
            raise UnsupportedError("`ops.nn` has no second derivatives. Leave out `create_graph`, or use `torch.nn`.")
        # Other strides, such as the zeros that a sum gives, would each need kernels of their own.
        found = () if gradient is None else formula(ctx, gradient.contiguous(), *ctx.saved_tensors)
        return *found, *[None] * (ctx.input_count - len(found))

    torch.library.register_autograd(operator, backward, setup_context=setup_context)


def _factors(wants: tuple[bool, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
    """Each is needed only for the other's gradient."""
    return x if wants[1] else None, weight if wants[0] else None


def _factors_of_mlp(wants: tuple[bool, ...], x: Tensor, *parameters: Tensor | None) -> Gradients:
    gate, up, down = parameters[::2]
    return x if wants[1] or wants[3] else None, *((gate, up) if wants[0] else (None, None)), down


_register(operators.linear, _linear, _factors)
_register(operators.activate, _activate, lambda *_: ())
_register(operators.gated_mlp, _gated_mlp, _factors_of_mlp)


def _is_watched(tensors: tuple[Any, ...]) -> bool:
    """By a compiler, a tensor subclass or a dispatch mode."""
    if torch.compiler.is_compiling() or tensors[0].is_meta or torch._C._len_torch_dispatch_stack():
        return True
    return any(type(tensor) not in _PLAIN_TYPES for tensor in tensors)


def run_pass(step: str, activation: Any, is_gated: bool, x: Tensor, *parameters: Tensor | None) -> Tensor:
    """Runs a pass on tensors of any rank: directly where nothing has to see it, and else through its operator."""
    (name, settings), (direct, operator) = read_activation(activation, x.dtype), _STEPS[step]
    rank = x.ndim
    tensors = (x if rank == 2 else x.flatten(0, -2) if rank > 2 else x[None], *parameters)
    saves = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    try:
        if saves or _is_watched(tensors):
            result, _ = operator(*tensors, name, settings, is_gated, saves)
        else:
            result, _ = direct(passes.run, *tensors, Activation(name, tuple(settings), is_gated), False)
    except OperandError:
        if x.is_cpu:  # The plan knows it by another name, and offers NumPy.
            raise OperandError("x is not on a GPU. Move the model and its input there, with `.cuda()`.") from None
        raise
    return result if rank == 2 else result.view(*x.shape[:-1], result.shape[1])
