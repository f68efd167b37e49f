"""Epilogues: a Python function traced to an expression graph, and the functions that it may call.

Each function here takes traced values, torch tensors or NumPy arrays, so an epilogue written with them
also runs on real data.
"""

from collections.abc import Callable
from typing import Any

from cutlass_ops.epilogues.epilogue_function import trace as trace
from cutlass_ops.epilogues.functions import FUNCTIONS as _FUNCTIONS
from cutlass_ops.epilogues.functions import define_operation as define_operation
from cutlass_ops.epilogues.operations import OPERATIONS as _OPERATIONS

_OPERATORS = {name for name, operation in _OPERATIONS.items() if operation.symbol} - {"pow"}
"""Python has these already."""

__all__ = ["define_operation", "trace", *(name for name in _FUNCTIONS if name not in _OPERATORS)]


def __getattr__(name: str) -> Callable[..., Any]:
    """The functions come from their table."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _FUNCTIONS[name]


def __dir__() -> list[str]:
    return sorted(__all__)
