"""Casts, reductions and assignments: the steps that say what an output is."""

from __future__ import annotations

from typing import Any

from cutlass_ops.arguments.dtypes import I64, DType, as_dtype
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Arithmetic
from cutlass_ops.arguments.ports import Reduction
from cutlass_ops.epilogues.applying import apply, as_operand, as_traced, converted, filler, promoted
from cutlass_ops.epilogues.graph import ACCUMULATOR, Cast, Input, Reduce
from cutlass_ops.epilogues.memory import product_of
from cutlass_ops.epilogues.promotion import KINDS, computable
from cutlass_ops.epilogues.shaping import expanded, normal_dim
from cutlass_ops.epilogues.values import Traced, is_traced, number


def read_dtype(value: Any) -> DType:
    """From a dtype, or from a traced value that has it."""
    return as_dtype(value.dtype if is_traced(value) else value).storage


def cast(x: Traced, dtype: Any) -> Traced:
    element, recording = read_dtype(dtype), x.recording
    if element is not x.element:
        return x.derived(Cast(), x.sizes, element)
    # PyTorch returns the tensor itself. Here a computed float is also rounded, and an epilogue's output gets a type.
    op = recording.nodes[x.node].op
    is_plain = op == Cast() or (isinstance(op, Input) and ACCUMULATOR not in recording.operands)
    return x if is_plain else x.alias(recording.add(Cast(), (x.node,), x.sizes, element))


def _store(target: Traced, value: Traced) -> Traced:
    if len(value.sizes) > len(target.sizes):
        raise OperandError(
            f"A value of {len(value.sizes)} axes does not fit the shape of one with {len(target.sizes)}, in place."
        )
    target.write(expanded(value, target.sizes).node)
    return target


def update(target: Traced, result: Any) -> Traced:
    """Takes the result of an in-place operation."""
    result = as_traced(result)
    if KINDS.index(result.element.kind) > KINDS.index(target.element.kind):
        raise EpilogueError(
            f"The result is {result.element}, which PyTorch does not store in place in a tensor of {target.element}."
            " Write `x = x + y` in place of `x += y`."
        )
    return _store(target, converted(target.recording, result, target.element))


def assign(target: Traced, source: Any, non_blocking: Any = None) -> Traced:
    """`target.copy_(source)`"""
    source = as_operand(source)
    return _store(target, cast(source, target.element) if is_traced(source) else filler(target, source))


def setitem(target: Traced, index: Any, source: Any) -> None:
    items = index if isinstance(index, tuple) else (index,)
    if not all(item is Ellipsis or (isinstance(item, slice) and item == slice(None)) for item in items):
        raise EpilogueError("Assigning to part of a value cannot be fused. Write `x = where(mask, new, x)`.")
    assign(target, source)


def _axes(x: Traced, dim: Any) -> frozenset[int]:
    dims = dim if isinstance(dim, tuple | list) else () if dim is None else (dim,)
    axes = frozenset(normal_dim(d, len(x.sizes)) for d in dims)
    if len(axes) < len(dims):
        raise EpilogueError(f"dim is {tuple(dims)}, which names an axis twice.")
    return axes or frozenset(range(len(x.sizes)))


def reduce(reduction: Reduction, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    over, value = _axes(x, dim), x if dtype is None else cast(x, dtype)
    shape = tuple(1 if axis in over else size for axis, size in enumerate(x.sizes) if keepdim or axis not in over)
    element = (
        value.element if reduction != "sum" else computable(value.element) if value.element.kind == "float" else I64
    )
    result = value.derived(Reduce(reduction, over, bool(keepdim)), shape, element)
    return result if dtype is None else cast(result, dtype)


def mean(x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    (value,) = promoted(x if dtype is None else cast(x, dtype), to_float=True)
    count = product_of(size for axis, size in enumerate(x.sizes) if axis in _axes(x, dim))
    least = Arithmetic("maximum", count, 1)
    x.recording.require(least, count, "This is the mean of no elements, which has no value.")
    result = reduce("sum", apply("mul", value, 1.0 / number(x.recording, least)), dim, keepdim)
    return result if dtype is None else cast(result, dtype)


def extremum(reduction: Reduction, x: Any, other: Any = None, **options: Any) -> Any:
    """PyTorch's `max` and `min`: of all elements, or of two values."""
    if options or isinstance(other, int):
        raise EpilogueError(
            f"`{reduction}` along an axis also returns indices, which cannot be fused. Write"
            f" `x.a{reduction}(dim)`, or `{reduction}imum(x, y)` for two values."
        )
    return reduce(reduction, as_traced(x)) if other is None else apply(f"{reduction}imum", x, other)
