"""Linear layers with weights of 8 or 4 bits, for inference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutlass_ops.api.jit import jit
from cutlass_ops.api.quantizing import quantize, read_target
from cutlass_ops.arguments.codes import unpack
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.quantized import ROW_BLOCK, Quantized
from cutlass_ops.frameworks.torch_operators import define
from cutlass_ops.nn.functional import prepared
from cutlass_ops.nn.modules import is_as_made
from cutlass_ops.pytorch.operators import run_jit

_STATE = ("codes", "scale", "zero", "order")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@jit
def quantized_linear(x: Any, weight: Any, bias: Any) -> Any:
    product = torch.nn.functional.linear(x, weight)
    return product if bias is None else (product + bias).to(x.dtype)


def _refuse(gradient: Tensor, features: int) -> Tensor:
    raise UnsupportedError("A `QuantizedLinear` is for inference, and has no gradients. Train before quantising.")


_REFUSE = define(
    "no_gradient",
    "(Tensor gradient, SymInt features) -> Tensor",
    _refuse,
    lambda gradient, features: gradient.new_empty((*gradient.shape[:-1], features)),
)
"""As an operator it raises when a backward pass runs, and not when torch.compile traces one."""


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
        ctx.features = x.shape[-1]
        return run_jit(quantized_linear, x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _REFUSE(gradient, ctx.features), None, None


class QuantizedLinear(Module):  # type: ignore[misc]
    """`F.linear` of a 16-bit input with a `Quantized` weight (out_features, in_features), as one kernel."""

    def __init__(self, weight: Quantized, bias: Tensor | None = None) -> None:
        super().__init__()
        if not (isinstance(weight, Quantized) and isinstance(weight.data, Tensor) and len(weight.shape) == 2):
            raise OperandError(f"weight is {weight!r}, but must be a `Quantized` matrix of torch tensors.")
        if weight.format.packed_axis == -2:
            raise OperandError("weight is transposed, but its groups must lie along in_features. Leave `.T` out.")
        if bias is not None and (not isinstance(bias, Tensor) or bias.shape != weight.shape[:1]):
            raise OperandError(f"bias must be None, or a tensor of the shape ({weight.shape[0]},).")
        self.out_features, self.in_features = weight.shape
        self._hold(weight)
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach(), False))

    def _hold(self, weight: Quantized) -> None:
        self._format = weight.format
        for name, part in zip(_STATE, (weight.data, weight.scale, weight.zero, weight.order), strict=True):
            self.register_buffer(f"_{name}", None if part is None else part.detach(), persistent=False)

    @property
    def weight(self) -> Quantized:
        parts = [self._codes, self._scale, self._zero, self._order]
        return Quantized.of_parts([part for part in parts if part is not None], self._format)

    def forward(self, input: Tensor) -> Tensor:
        (x,), weight, bias = prepared(input), self.weight, self.bias
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return _WithoutGradient.apply(x, weight, bias)
        return run_jit(quantized_linear, x, weight, bias)

    def extra_repr(self) -> str:
        return f"{self.weight}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and its like would convert e4m3 codes, and round the scales. As integers they only move."""
        types = {name: part.dtype for name, part in self._buffers.items() if part is not None}
        self._buffers.update({name: self._buffers[name].view(_BITS[dtype.itemsize]) for name, dtype in types.items()})
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update({name: self._buffers[name].view(dtype) for name, dtype in types.items()})

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        codes = unpack(self._codes, self._format.padding) if self._format.packed_axis else self._codes
        for name, part in zip(_STATE, (codes, self._scale, self._zero, self._order), strict=True):
            if part is not None:
                destination[prefix + name] = part.contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _restored(self, found: Mapping[str, Tensor]) -> Quantized:
        codes, scale, zero, order = map(found.get, _STATE)
        assert codes is not None
        shape, dtype = (self.out_features, self.in_features), self._codes.dtype
        if codes.shape != shape or codes.dtype != dtype:
            raise OperandError(f"codes is {codes.dtype} of shape {tuple(codes.shape)}, and not {dtype} of {shape}.")
        if self._format.packed_axis:
            return Quantized.from_codes(codes, scale, zero, group=self._format.block[1], order=order)
        if zero is not None or order is not None:
            raise OperandError("Only 4-bit codes have a zero or an order.")
        return Quantized(codes, scale, self._format.block)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Mapping[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        found = {name: state.pop(prefix + name) for name in _STATE if prefix + name in state}
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if absent := [prefix + name for name in _STATE[:2] if name not in found]:
            missing += absent
            errors += [f"{prefix}codes and {prefix}scale can only be loaded together."] * bool(found)
            return
        try:
            new, old = self._restored(found), self.weight
        except OperandError as error:
            errors.append(f"{prefix.rstrip('.') or 'The layer'}: {error}")
            return
        if metadata.get("assign_to_params_buffers"):
            self._hold(new)
        elif new.format == old.format and [part.dtype for part in new.parts] == [part.dtype for part in old.parts]:
            for target, source in zip(old.parts, new.parts, strict=True):  # A CUDA graph may hold these.
                target.copy_(source.detach())
        else:
            self._hold(Quantized.of_parts([part.to(old.data.device, copy=True) for part in new.parts], new.format))


def quantize_(model: Module, dtype: Any, block: Sequence[int] = ROW_BLOCK) -> Module:
    """Replaces the model's `torch.nn.Linear`s by `QuantizedLinear`s of "e4m3", "int8" or "int4", and returns it.

    It leaves those whose parameters are tied to others, and any that has been subclassed, wrapped or hooked.
    """
    read_target(dtype)
    if not isinstance(model, Module) or isinstance(model, torch.nn.Linear):
        raise OperandError(
            f"model is a {type(model).__name__}, but must be a module that holds layers. For one layer, write"
            " `QuantizedLinear(ops.quantize(layer.weight, dtype, (1, 128)), layer.bias)`."
        )
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    names = [
        name
        for name, layer in model.named_modules()
        if is_as_made(layer) and all(uses[id(parameter)] == 1 for parameter in layer.parameters())
    ]
    for name in names:  # One at a time, so that each weight is freed before the next is quantised.
        layer = model.get_submodule(name)
        model.set_submodule(
            name, QuantizedLinear(quantize(layer.weight, dtype, block), layer.bias).train(layer.training)
        )
    return model
