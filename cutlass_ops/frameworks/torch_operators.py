"""Registers functions as `torch.library` operators."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

_LIBRARY = torch.library.Library("cutlass_ops", "FRAGMENT")
_lock = threading.Lock()


def _register(function: Callable[..., Any], parameters: str) -> None:
    def kernel(*args: Any) -> None:
        function(*args)

    name = function.__name__
    _LIBRARY.define(f"{name}(Tensor(a!) out, {parameters}) -> ()")
    # For every device, so that a tensor on the wrong one gets our own error.
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cutlass_ops::{name}", lambda *args: None, lib=_LIBRARY)


def writing_operators(functions: Sequence[tuple[Callable[..., Any], str]]) -> Any:
    """Each function writes its first argument, and comes with the schema of its others. Returns their namespace."""
    with _lock:
        for function, parameters in functions:
            if not hasattr(torch.ops.cutlass_ops, function.__name__):
                _register(function, parameters)
    return torch.ops.cutlass_ops
