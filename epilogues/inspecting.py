"""Traces a function without a plan, to look at its graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.symbolic import dynamic_size
from cutlass_ops.arguments.views import packed
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.signatures import EpilogueFunction
from cutlass_ops.epilogues.tracer import Fixed, NumberOperand, Operand, TensorOperand
from cutlass_ops.epilogues.values import as_number, kind_of


def operand_like(name: str, example: Any) -> Operand:
    if example is None or isinstance(example, str):
        return Fixed(example)
    if (number := as_number(example)) is not None:
        return NumberOperand(kind_of(number), number)
    if not hasattr(example, "shape"):
        raise OperandError(f"{name} is a {type(example).__name__}. Pass a tensor, a TensorSpec or a number.")
    shape = [dynamic_size(extent, 2) if isinstance(extent, str) else extent for extent in example.shape]
    view = packed(name, as_dtype(example.dtype, f"{name}'s dtype"), shape)
    return TensorOperand(view, None if isinstance(example, TensorSpec) else type(example))


def trace(function: Callable[..., Any], accum: Any = None, /, **operands: Any) -> Epilogue:
    """The graph of an epilogue, which prints readably and draws itself in a notebook.

    The operands are examples: tensors, `TensorSpec`s or numbers. The accumulator is an f32 matrix unless
    an example of it is given.
    """
    examples = {ACCUMULATOR: TensorSpec(("M", "N"), "f32") if accum is None else accum, **operands}
    return EpilogueFunction(function).trace({name: operand_like(name, each) for name, each in examples.items()})[1]
