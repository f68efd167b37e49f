"""Runs a pass on tensors of any rank: directly where nothing has to see it, and else through its operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.nn import gradients, operators, passes
from cutlass_ops.nn.activations import Activation, read_activation

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_STEPS = {name: (getattr(passes, name), getattr(operators, name)) for name in ("linear", "activate", "gated_mlp")}

gradients.register()


def _is_watched(tensors: tuple[Any, ...]) -> bool:
    """By a compiler, a tensor subclass or a dispatch mode."""
    if torch.compiler.is_compiling() or tensors[0].is_meta or torch._C._len_torch_dispatch_stack():
        return True
    return any(type(tensor) not in _PLAIN_TYPES for tensor in tensors)


def call(step: str, activation: Any, is_gated: bool, x: Tensor, *parameters: Tensor | None) -> Tensor:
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
