"""Registers functions as `torch.library` operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.frameworks.torch_tensors import NEEDS_GRADIENT

_LIBRARY = torch.library.Library("cutlass_ops", "FRAGMENT")
_lock = Lock()


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The operator `torch.ops.cutlass_ops.<name>`. `fake` stands in for `kernel` on tensors without data."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    # For every device, so that a tensor on the wrong one gets our own error.
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cutlass_ops::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.cutlass_ops, name).default


def define_composite(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """One that only calls other operators, so that PyTorch follows it for shapes and gradients."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.cutlass_ops, name).default


def refuse_gradients(tensors: Mapping[str, Any]) -> None:
    """While a graph is traced. When it runs, gradients are off and the graph would be cut in silence."""
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise OperandError(f"{name} {NEEDS_GRADIENT}")


def _register(function: Callable[..., Any], parameters: str) -> None:
    def kernel(*args: Any) -> None:
        function(*args)

    schema = f"(Tensor(a!) out, {parameters}) -> ()"
    define(function.__name__, schema, kernel, lambda out, x, *_: refuse_gradients({"out": out, "x": x}))


def writing_operators(functions: Sequence[tuple[Callable[..., Any], str]]) -> Any:
    """Each function writes its first argument, and comes with the schema of its others. Returns their namespace."""
    with _lock:
        for function, parameters in functions:
            if not hasattr(torch.ops.cutlass_ops, function.__name__):
                _register(function, parameters)
    return torch.ops.cutlass_ops
