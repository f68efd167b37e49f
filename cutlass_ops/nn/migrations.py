"""Opens what 0.1.0 stored, whose `GatedMLP` had the gate's and the up projection's tensors one above the other."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

_KINDS = ("weight", "bias")


def _halves(whole: Tensor) -> list[Tensor]:
    """Each with its own memory, since tools that save a model keep only one of the tensors that share some."""
    return [half.clone() for half in whole.detach().tensor_split(2)]


def split_state(state: dict[str, Any], prefix: str) -> None:
    """`state` is torch's own copy of a state dict, or of one that was made from `named_parameters`."""
    for kind in _KINDS:
        gate, up, down = (f"{prefix}{name}_proj.{kind}" for name in ("gate", "up", "down"))
        if (whole := state.pop(f"{prefix}gate_up_{kind}", None)) is not None:
            state[gate], state[up] = _halves(whole)
        if (tensor := state.pop(f"{prefix}down_{kind}", None)) is not None:
            state[down] = tensor
        if type(state.get(gate)) is type(state.get(up)) is Tensor and _are_halves(state[gate], state[up]):
            state[gate], state[up] = state[gate].clone(), state[up].clone()


def _are_halves(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second) and first.storage_offset() != second.storage_offset()


def split_module(mlp: Module) -> None:
    """One that has just been unpickled."""
    if "gate_up_weight" not in mlp._parameters:
        return
    sizes = mlp.hidden_size, mlp.intermediate_size
    projections = [torch.nn.Linear(*each, device="meta").train(mlp.training) for each in (sizes, sizes, sizes[::-1])]
    for kind in _KINDS:
        whole, down = (mlp._parameters.pop(f"{name}_{kind}") for name in ("gate_up", "down"))
        if whole is not None and not hasattr(whole, "halves"):  # Modules that shared it go on sharing them.
            whole.halves = [Parameter(half, whole.requires_grad) for half in _halves(whole)]
        for projection, parameter in zip(projections, (*getattr(whole, "halves", (None, None)), down), strict=True):
            setattr(projection, kind, parameter)
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = projections
