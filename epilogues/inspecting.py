"""Traces a function without a plan, to look at its graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import Dynamic, packed
from cutlass_ops.epilogues.applying import as_number
from cutlass_ops.epilogues.graph import Graph
from cutlass_ops.epilogues.recorder import kind_of_number
from cutlass_ops.epilogues.sizes import ACCUMULATOR
from cutlass_ops.epilogues.tracer import Epilogue
from cutlass_ops.epilogues.traces import Fixed, Operand, RuntimeNumber


def _operand(name: str, example: Any) -> Operand:
    if example is None or isinstance(example, str):
        return Fixed(example)
    if (number := as_number(example)) is not None:
        return RuntimeNumber(kind_of_number(number))
    if not hasattr(example, "shape"):
        raise OperandError(f"{name} is a {type(example).__name__}. Pass a tensor, a TensorSpec or a number.")
    shape = [Dynamic(2, extent) if isinstance(extent, str) else extent for extent in example.shape]
    return packed(name, as_dtype(example.dtype, f"{name}'s dtype"), shape)


def trace(function: Callable[..., Any], accum: Any = None, /, **operands: Any) -> Graph:
    """The graph of an epilogue, which prints readably and draws itself in a notebook.

    The operands are examples: tensors, `TensorSpec`s or numbers. The accumulator is an f32 matrix unless
    an example of it is given.
    """
    examples = {ACCUMULATOR: TensorSpec(("M", "N"), "f32") if accum is None else accum, **operands}
    return Epilogue(function).trace({name: _operand(name, example) for name, example in examples.items()})
