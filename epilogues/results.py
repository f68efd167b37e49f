"""Casts and reductions: the steps that say what an output is."""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.ports import Reduction
from cutlass_ops.epilogues.applying import apply, as_traced
from cutlass_ops.epilogues.diagnostics import current_line
from cutlass_ops.epilogues.graph import Cast
from cutlass_ops.epilogues.shaping import normal_dim
from cutlass_ops.epilogues.sizes import Arithmetic
from cutlass_ops.epilogues.values import Reduced, Size, Traced, read_dtype


def cast(x: Any, dtype: Any) -> Any:
    """`dtype` may also be another value, whose type is then taken."""
    element = read_dtype(dtype.dtype if isinstance(dtype, Traced) else dtype)
    if isinstance(x, Reduced) and x.cast is None:
        result = copy.copy(x)
        result.cast = element
        return result
    value = as_traced(x)
    node = value.recorder.add(Cast(element), (value.node,), element.kind)
    # Converting a tensor to its own type gives that very tensor, so a later `+=` would change both.
    return value.view_of(node, value.sizes) if element is value.element else Traced(value.recorder, node, value.sizes)


def _axes(x: Traced, dim: Any) -> frozenset[int]:
    dims = dim if isinstance(dim, tuple | list) else () if dim is None else (dim,)
    axes = frozenset(normal_dim(d, x.ndim) for d in dims)
    if len(axes) < len(dims):
        raise EpilogueError(f"dim is {tuple(dims)}, which names an axis twice.")
    return axes or frozenset(range(x.ndim))


def reduce(reduction: Reduction, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    value = as_traced(x)
    if dtype is not None:
        value = cast(value, dtype)
    result = Reduced(value, reduction, _axes(value, dim), bool(keepdim), current_line())
    if dtype is not None:
        result.cast = read_dtype(dtype)
    return result


def mean(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    value = as_traced(x)
    count = functools.reduce(operator.mul, (value.shape[axis] for axis in sorted(_axes(value, dim))), 1)
    size = count.expression if isinstance(count, Size) else count
    value.recorder.require(Arithmetic("max", size, 1), size, "This is the mean of no elements, which has no value.")
    return reduce("sum", apply("mul", value, apply("div", 1.0, as_traced(count, value.recorder))), dim, keepdim)


def extremum(reduction: Reduction, x: Any, other: Any = None, **options: Any) -> Any:
    """PyTorch's `max` and `min`: of all elements, or of two values."""
    if options or isinstance(other, int):
        raise EpilogueError(
            f"`{reduction}` along an axis also returns indices, which cannot be fused. Write"
            f" `x.a{reduction}(dim)`, or `{reduction}imum(x, y)` for two values."
        )
    return reduce(reduction, x) if other is None else apply(f"{reduction}imum", x, other)
