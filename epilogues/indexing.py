"""Reading traced values at positions that other tensors hold, and finding the position of a maximum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import I64
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.operands import Reduction
from cutlass_ops.epilogues import functions, shaping, tensors
from cutlass_ops.epilogues.applying import apply, as_traced, converted, exactly
from cutlass_ops.epilogues.graph import Derivative, Input, Product, Reduce, Reshape, Take, WithDerivative
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.epilogues.recording import product_of, with_size
from cutlass_ops.epilogues.shaping import normal_dim
from cutlass_ops.epilogues.values import Traced, number


def _positions(index: Any) -> Traced:
    if (index := as_traced(index)).element.kind != "int":
        raise EpilogueError(f"An index must hold integers, but is {index.element}. Convert it with `.long()`.")
    return index


def _placed(x: Traced, first: int, rank: int) -> Traced:
    """With its axes from `first` on, among this many."""
    return shaping.arranged(x, [dim - first if 0 <= dim - first < len(x.sizes) else None for dim in range(rank)])


def taken(x: Traced, dim: int, index: Traced) -> Traced:
    """With the axes of `index` in place of one. It has no derivative of its own."""
    count = len(index.sizes)
    shape = (*x.sizes[:dim], *index.sizes, *x.sizes[dim + 1 :])
    axes = (*range(dim), None, *range(dim + count, len(shape)))
    return x.derived(Take(axes), shape, x.element, [_placed(index, dim, len(shape))])


def _of_taken(dim: int, gradient: Traced, y: Traced, x: Traced, index: Traced) -> Any:
    own, others = range(dim, dim + len(index.sizes)), (*x.sizes[:dim], *x.sizes[dim + 1 :])
    gradient = shaping.arranged(gradient, [*own, *(axis for axis in range(len(y.sizes)) if axis not in own)])
    count, width = product_of(index.sizes), product_of(others)
    rows, values = index.viewed(Reshape(), (count,)), gradient.viewed(Reshape(), (count, width))
    sums = rows.derived(Product(scatters=True), (x.sizes[dim], width), x.element, [values])
    return shaping.movedim(sums if len(others) == 1 else sums.viewed(Reshape(), (x.sizes[dim], *others)), 0, dim), None


def with_derivative(y: Traced, derivative: Derivative, x: Traced, *indices: Traced) -> Traced:
    """`y`, as a function of the values `x` and of the `indices` that picked from them."""
    is_needed = x.recording.is_differentiated and x.element.kind == "float"
    return y.derived(WithDerivative(derivative), y.sizes, y.element, [x, *indices]) if is_needed else y


def take(x: Traced, dim: int, index: Any, wraps: bool = False) -> Traced:
    """If it `wraps`, a negative position counts from the end."""
    index = _positions(index)
    if wraps:
        index = converted(x.recording, index, I64)
        index = functions.where(apply("lt", index, 0), apply("add", index, number(x.recording, x.sizes[dim])), index)
    return with_derivative(taken(x, dim, index), functools.partial(_of_taken, dim), x, index)


def gathered(x: Traced, rows: Traced) -> Traced:
    """`ops.gather`"""
    shape = (*_positions(rows).sizes, x.sizes[1])
    value = x.derived(Take((None, 1), is_gather=True), shape, x.element, [_placed(rows, 0, 2)])
    return with_derivative(value, functools.partial(_of_taken, 0), x, rows)


def index_select(x: Traced, dim: Any, index: Any) -> Traced:
    if len(_positions(index).sizes) != 1 or not x.sizes:
        raise OperandError("`index_select` takes a vector of positions along an axis. For others, write `x[index]`.")
    return take(x, normal_dim(dim, len(x.sizes)), index)


def _of_padded(gradient: Any, y: Any, rows: Any, is_padding: Any) -> Any:
    return gradient.where(~is_padding, 0.0), None


def embedding(
    x: Traced,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = None,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> Traced:
    weight = as_traced(weight)
    if max_norm is not None or scale_grad_by_freq or sparse or len(weight.sizes) != 2:
        raise EpilogueError("`F.embedding` takes a matrix, and no `max_norm`, `scale_grad_by_freq` or `sparse`.")
    rows = take(weight, 0, x)
    if padding_idx is None:
        return rows
    is_padding = apply("eq", shaping.unsqueeze(x, -1), padding_idx % number(x.recording, weight.sizes[0]))
    return with_derivative(rows, _of_padded, rows, is_padding)


def _along(x: Traced, dim: int) -> Traced:
    """Each element's position along one axis."""
    return _placed(functions.counting(x.recording, x.sizes[dim]), dim, len(x.sizes))


def picked(x: Traced, dim: int, index: Traced) -> Traced:
    """`gather` for one position along `dim`, as a sum. So the kernel that computes `x` need not store it."""
    is_chosen, size = apply("eq", _along(x, dim), index), number(x.recording, x.sizes[dim])
    others: Any = False
    if x.element.kind == "float":
        is_outside = apply("logical_or", apply("lt", index, 0), apply("ge", converted(x.recording, index, I64), size))
        others = converted(x.recording, functions.where(is_outside, math.nan, 0.0), x.element)
    terms = functions.where(is_chosen, x, others)
    return terms.derived(Reduce("sum", frozenset([dim]), True), with_size(x.sizes, dim, 1), x.element)


def _of_gathered(dim: int, gradient: Traced, y: Traced, x: Traced, index: Traced) -> Any:
    gradient, index = (shaping.unsqueeze(shaping.movedim(each, dim, -1), -1) for each in (gradient, index))
    terms = functions.where(apply("eq", index, functions.counting(x.recording, x.sizes[dim])), gradient, 0.0)
    return shaping.movedim(tensors.reduce("sum", terms, -2), -1, dim), None


def gather(x: Traced, dim: Any, index: Any, *, sparse_grad: Any = False) -> Traced:
    recording, index, axis = x.recording, _positions(index), normal_dim(dim, len(x.sizes))
    if len(index.sizes) != len(x.sizes) or not x.sizes:
        raise OperandError(f"The index has {len(index.sizes)} axes, but `gather` needs the tensor's {len(x.sizes)}.")
    message = "The index has an extent of {left}, where the tensor has {right}. Slice the tensor to it first."
    for size, extent in zip(with_size(index.sizes, axis, 1), with_size(x.sizes, axis, 1), strict=True):
        recording.require(size, extent, message, OperandError)
    is_stored = isinstance(recording.nodes[x.node].op, Input)
    if not is_stored and recording.are_equal(index.sizes[axis], 1):
        return picked(x, axis, index)
    axes = tuple(None if each == axis else each for each in range(len(x.sizes)))
    result = x.derived(Take(axes), index.sizes, x.element, [index])
    return with_derivative(result, functools.partial(_of_gathered, axis), x, index)


def _ranked(x: Any, position: Any) -> Any:
    bits = np.where(np.isnan(x), 0x7FFFFFFF, (np.asarray(x, np.float32) + 0).view(np.int32)).astype(np.int64)
    return np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | 0xFFFFFFFF - position


_RANKED = Operation("ranked", 2, "cutlass_ops::ranked(float({0}), {1})", _ranked, cost=6)
"""An int64 that orders as the float does, and among equal ones is greater for an earlier position."""


def _arg_extremum(reduction: Reduction, x: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    """The first of equal values, and NaN before any number."""
    recording = x.recording
    if dim is None or not x.sizes:
        found = _arg_extremum(reduction, shaping.flatten(x), 0)
        return shaping.arranged(found, [None] * len(x.sizes)) if keepdim else found
    axis = normal_dim(dim, len(x.sizes))
    held, positions = exactly(recording, x, x.element), _along(x, axis)
    if recording.named_sizes is not None:
        top = tensors.reduce(reduction, held, axis, True)
        is_top = apply("logical_or", apply("eq", held, top, rounds=False), functions.isnan(held))
        return tensors.reduce("min", functions.where(is_top, positions, 2**62), axis, keepdim)
    if x.element.bytes > 4:
        raise EpilogueError(f"An epilogue's `arg{reduction}` takes at most 32 bits. Convert it, or use `@ops.jit`.")
    if x.element.kind == "float":
        keys = (held if reduction == "max" else apply("neg", held)).derived(_RANKED, x.sizes, I64, [positions])
    else:
        whole = converted(recording, held, I64)
        upper = apply("bitwise_left_shift", whole if reduction == "max" else apply("bitwise_not", whole), 32)
        keys = apply("bitwise_or", upper, apply("sub", 0xFFFFFFFF, positions))
    return tensors.reduce("argmax", keys, axis, keepdim)


INDEXING: dict[str, Callable[..., Traced]] = {
    **{each.__name__: each for each in (index_select, embedding, gather)},
    "argmax": functools.partial(_arg_extremum, "max"),
    "argmin": functools.partial(_arg_extremum, "min"),
}
