"""The layers as functions, and what they ask of their tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.quantized import Quantized
from cutlass_ops.frameworks.torch_tensors import refuse_tangents
from cutlass_ops.pytorch.activations import Given
from cutlass_ops.pytorch.cross_entropy import Settings, run_cross_entropy
from cutlass_ops.pytorch.experts import run_experts
from cutlass_ops.pytorch.operators import run_layer

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_CLASS_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)
_DENSE = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def _refuse_transforms(tensors: tuple[Any, ...]) -> None:
    """Each of these would leave the layer out, or take its derivative for zero."""
    if torch.jit.is_tracing():
        raise UnsupportedError("`torch.jit.trace` cannot record `ops.nn`. Use `torch.compile`, or `torch.nn`.")
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError("`ops.nn` does not work under the transforms of `torch.func`. Use `torch.nn` there.")
    if not torch.compiler.is_dynamo_compiling():
        refuse_tangents(tensors)


def prepared(*tensors: Any) -> tuple[Any, ...]:
    """Converted as autocast does for `F.linear`. Meta tensors stand for a GPU's."""
    x = tensors[0]
    if not isinstance(x, Tensor):
        raise OperandError(f"x is a {type(x).__name__}, but `ops.nn` takes torch tensors. Use `ops.Gemm` for others.")
    _refuse_transforms(tensors)
    device = "cpu" if x.is_cpu else "cuda"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(t.to(dtype) if isinstance(t, Tensor) and t.dtype in _FLOATS[:3] else t for t in tensors)


def _check_like(name: str, tensor: Any, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise OperandError(f"{name} is a {type(tensor).__name__}, but must be a torch tensor.")
    if tensor.dtype != x.dtype:
        raise OperandError(f"{name} is {tensor.dtype}, but x is {x.dtype}. Convert one, or use `torch.autocast`.")
    if tensor.device != x.device:
        raise OperandError(f"{name} is on {tensor.device}, but x is on {x.device}. Move them to the same GPU.")


def check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, is_gated: bool, features: int | None = None) -> None:
    """`features` is the width of the layer's input, if that is not x itself."""
    if x.dtype not in _FLOATS:
        raise OperandError(f"x is {x.dtype}, but must be bf16, f16, f32 or f64. `ops.Gemm` takes other types.")
    if x.ndim == 0:
        raise OperandError("x has no axes, but must have the shape (..., in_features).")
    _check_like("weight", weight, x)
    shape, features = weight.shape, x.shape[-1] if features is None else features
    if len(shape) != 2 or shape[1] != features:
        raise OperandError(
            f"weight has shape {tuple(shape)}, but an input of {features} features needs (out_features, {features})."
        )
    if is_gated and shape[0] % 2:
        raise OperandError(f"weight has {shape[0]} rows, but must have the gate's and then as many of the up's.")
    if bias is not None:
        _check_like("bias", bias, x)
        if bias.shape != shape[:1]:
            raise OperandError(f"bias has shape {tuple(bias.shape)}, but weight {tuple(shape)} needs ({shape[0]},).")


def is_dense(tensor: Any) -> bool:
    """Whether it is no sparse, sharded or quantised tensor, which has its own way to multiply."""
    return type(tensor) in _DENSE and tensor.layout == torch.strided


def _is_distributed(*tensors: Tensor | None) -> bool:
    """By name, because importing the class takes about a second."""
    return "DTensor" in [type(tensor).__name__ for tensor in tensors]


def _refuse_distributed(*tensors: Tensor | None) -> None:
    if _is_distributed(*tensors):
        raise UnsupportedError(
            "A gated layer takes no DTensors, since sharding its weight would part the gate from the up projection."
            " Give each rank a plain weight with its share of both."
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Given = None) -> Tensor:
    """`activation(F.linear(x, weight, bias))` as one kernel. The tensors may also be DTensors."""
    x, weight, bias = prepared(x, weight, bias)
    check_layer(x, weight, bias, False)
    if _is_distributed(x, weight, bias):
        from cutlass_ops.nn.sharding import sharded_linear

        return sharded_linear(x, weight, bias, activation)
    return run_layer("linear", activation, x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Given = "silu") -> Tensor:
    """`activation(gate) * up` as one kernel, where `gate, up = F.linear(x, weight, bias).chunk(2, dim=-1)`."""
    x, weight, bias = prepared(x, weight, bias)
    check_layer(x, weight, bias, True)
    _refuse_distributed(x, weight, bias)
    return run_layer("gated_linear", activation, x, weight, bias)


def gated_mlp(x: Tensor, parameters: Sequence[Tensor | None], activation: Given) -> Tensor:
    """With each projection's weight and bias: gate, up and down. Its backward pass is fused across them."""
    x, gate, gate_bias, up, up_bias, down, down_bias = tensors = prepared(x, *parameters)
    check_layer(x, gate, gate_bias, False)
    check_layer(x, up, up_bias, False)
    check_layer(x, down, down_bias, False, gate.shape[0])
    _refuse_distributed(*tensors)
    return run_layer("gated_mlp", activation, *tensors)


def moe(
    x: Tensor,
    gate_up_weight: Tensor | Quantized,
    down_weight: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: Given = "silu",
) -> Tensor:
    """Each token's weighted sum over its experts' gated MLPs. An id outside `0..E-1` is skipped.

    The shapes are (T, H), (E, 2 * I, H) with the gate's rows first, (E, H, I), and twice (T, k).
    """
    x, gate_up, down = prepared(x, gate_up_weight, down_weight)
    if x.dtype not in _FLOATS or x.ndim != 2:
        raise OperandError(f"x is {x.dtype} of shape {tuple(x.shape)}, but must be floats of the shape (T, H).")
    for name, weight in (("gate_up_weight", gate_up), ("down_weight", down)):
        if not isinstance(weight, Quantized):
            _check_like(name, weight, x)
    shape, (tokens, hidden) = tuple(down.shape), x.shape
    if len(shape) != 3 or shape[1] != hidden or tuple(gate_up.shape) != (shape[0], 2 * shape[2], hidden):
        raise OperandError(
            f"The weights have the shapes {tuple(gate_up.shape)} and {shape}, but x needs (E, 2 * I, {hidden}) and"
            f" (E, {hidden}, I)."
        )
    for name, table, types in (("expert_ids", expert_ids, _CLASS_TYPES), ("expert_weights", expert_weights, _FLOATS)):
        if not isinstance(table, Tensor) or table.dtype not in types or table.ndim != 2 or table.shape[0] != tokens:
            kind = "floats" if types is _FLOATS else "integers"
            raise OperandError(f"{name} must be a tensor of {kind} with the shape ({tokens}, k).")
        if table.device != x.device:
            raise OperandError(f"{name} is on {table.device}, but x is on {x.device}. Move them to the same GPU.")
    if expert_ids.shape != expert_weights.shape:
        raise OperandError(
            f"expert_weights has shape {tuple(expert_weights.shape)}, but expert_ids has {tuple(expert_ids.shape)}."
        )
    if _is_distributed(x, gate_up, down, expert_ids, expert_weights):
        raise UnsupportedError("`moe` takes no DTensors. Give each rank its own experts, and -1 for the others' ids.")
    _refuse_transforms((expert_weights,))
    return run_experts(x, gate_up, down, expert_ids, expert_weights, activation)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias).float(), target, ...)`, without all the logits.

    `input` is (..., H), and `target` (...) has class indices. `softcap=c` makes the logits `c * tanh(logits / c)`.
    """
    x, w, bias = prepared(input, linear_weight, linear_bias)
    check_layer(x, w, bias, False)
    if _is_distributed(x, w, bias, target, weight):
        raise UnsupportedError("`linear_cross_entropy` takes no DTensors. Give each rank the whole weight.")
    if not isinstance(target, Tensor) or target.dtype not in _CLASS_TYPES or target.shape != x.shape[:-1]:
        raise OperandError(f"target must be a tensor of class indices with the shape {tuple(x.shape[:-1])}.")
    if weight is not None and not (
        isinstance(weight, Tensor) and weight.is_floating_point() and weight.shape == w.shape[:1]
    ):
        raise OperandError(f"weight must be a tensor with a float for each of the {w.shape[0]} classes.")
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise OperandError("weight requires a gradient, but cross entropy has none for it. `detach` it.")
    for name, tensor in (("target", target), ("weight", weight)):
        if tensor is not None and tensor.device != x.device:
            raise OperandError(f"{name} is on {tensor.device}, but input is on {x.device}. Move them to the same GPU.")
    if reduction not in ("none", "mean", "sum"):
        raise OperandError(f'reduction is {reduction!r}. Use "none", "mean" or "sum".')
    if not 0 <= label_smoothing <= 1 or not (softcap is None or 0 < softcap < math.inf):
        raise OperandError(
            f"label_smoothing must be from 0 to 1 and softcap positive, but got {label_smoothing} and {softcap}."
        )
    settings = Settings(reduction, ignore_index, label_smoothing, softcap)
    loss = run_cross_entropy(x.flatten(0, -2) if x.ndim > 1 else x[None], w, bias, target.flatten(), weight, settings)
    return loss.view(target.shape) if reduction == "none" else loss
