"""The layers as functions, and what they ask of their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.frameworks.torch_tensors import refuse_tangents
from cutlass_ops.pytorch.activations import Given
from cutlass_ops.pytorch.autograd import run_pass

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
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
    return run_pass("linear", activation, False, x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Given = "silu") -> Tensor:
    """`activation(gate) * up` as one kernel, where `gate, up = F.linear(x, weight, bias).chunk(2, dim=-1)`."""
    x, weight, bias = prepared(x, weight, bias)
    check_layer(x, weight, bias, True)
    _refuse_distributed(x, weight, bias)
    return run_pass("linear", activation, True, x, weight, bias)


def gated_mlp(x: Tensor, parameters: Sequence[Tensor | None], activation: Given) -> Tensor:
    """With each projection's weight and bias: gate, up and down. Its backward pass is fused across them."""
    x, gate, gate_bias, up, up_bias, down, down_bias = tensors = prepared(x, *parameters)
    check_layer(x, gate, gate_bias, False)
    check_layer(x, up, up_bias, False)
    check_layer(x, down, down_bias, False, gate.shape[0])
    _refuse_distributed(*tensors)
    return run_pass("gated_mlp", activation, True, *tensors)
