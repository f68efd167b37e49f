"""Transposing, indexing and splitting traced values. All of it ends up in the operands' strides."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.graph import Axis, Counting
from cutlass_ops.epilogues.sizes import ACCUMULATOR, Arithmetic, Broadcast, Dim, SizeExpression, broadcast_shapes
from cutlass_ops.epilogues.values import Traced, size_expression

_SLICES = (
    "Only slices that pair columns can be fused: `x.chunk(2, dim=-1)`, `x[..., :d]` with `x[..., d:]` where d is"
    " half the width, or `x[..., 0::2]` with `x[..., 1::2]`. For others, slice the operands or the result."
)


def normal_dim(dim: Any, rank: int) -> int:
    index = operator.index(dim)
    if not -rank <= index < rank:
        raise EpilogueError(f"dim is {index}, but the value has {rank} axes.")
    return index % rank


def _spread(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes a list of axes or sizes either as one argument or as several."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args


def _arranged(x: Traced, dims: Sequence[int | None]) -> Traced:
    for dim, size in enumerate(x.sizes):
        if dim not in dims:
            x.recorder.require(size, 1, "Only an axis of extent 1 can be dropped, but this one has {left}.")
    sizes = tuple(1 if dim is None else x.sizes[dim] for dim in dims)
    return x.view_of(x.recorder.arrange(x.node, x.ndim, dims), sizes)


def permute(x: Traced, *order: Any, dims: Any = None) -> Traced:
    axes = [normal_dim(dim, x.ndim) for dim in (_spread(order) if dims is None else dims)]
    if sorted(axes) != list(range(x.ndim)):
        raise EpilogueError(f"{tuple(axes)} is not an order of the value's {x.ndim} axes.")
    return _arranged(x, axes)


def swapaxes(x: Traced, dim0: Any, dim1: Any) -> Traced:
    dims, a, b = list(range(x.ndim)), normal_dim(dim0, x.ndim), normal_dim(dim1, x.ndim)
    dims[a], dims[b] = b, a
    return _arranged(x, dims)


def numpy_transpose(x: Traced, axes: Any = None) -> Traced:
    return permute(x, tuple(reversed(range(x.ndim))) if axes is None else axes)


def transpose(x: Traced, *axes: Any, **named: Any) -> Traced:
    """PyTorch's swap of two axes, or NumPy's method, which takes an order."""
    if named or len(axes) == 2:
        return swapaxes(x, *axes, **named)
    return numpy_transpose(x, _spread(axes) or None)


def movedim(x: Traced, source: Any, destination: Any) -> Traced:
    dims = list(range(x.ndim))
    dims.insert(normal_dim(destination, x.ndim), dims.pop(normal_dim(source, x.ndim)))
    return _arranged(x, dims)


def unsqueeze(x: Traced, dim: Any) -> Traced:
    dims: list[int | None] = list(range(x.ndim))
    dims.insert(normal_dim(dim, x.ndim + 1), None)
    return _arranged(x, dims)


def _is_one(x: Traced, dim: int) -> bool:
    # Whether it is 1 decides the trace, but which other value it has must not.
    size = x.sizes[dim]
    return size == 1 or x.recorder.force(Arithmetic("//", 1, size)) == 1


def squeeze(x: Traced, dim: Any = None) -> Traced:
    chosen = range(x.ndim) if dim is None else [normal_dim(d, x.ndim) for d in _spread((dim,))]
    return _arranged(x, [d for d in range(x.ndim) if d not in chosen or not _is_one(x, d)])


def reshape(x: Traced, *sizes: Any, shape: Any = None) -> Traced:
    """Only adds and drops axes of extent 1."""
    wanted = [size_expression(size) for size in (_spread(sizes) if shape is None else shape)]
    count = sum(size != 1 for size in wanted)
    kept = [dim for dim, size in enumerate(x.sizes) if size != 1]
    for dim in reversed(kept.copy()):
        if len(kept) > count and _is_one(x, dim):
            kept.remove(dim)
    problem = "A reshape can only add or drop axes of extent 1"
    if len(kept) != count or None in wanted:
        raise EpilogueError(f"{problem}. Reshape the operand before the call, or the result after it.")
    dims = [None if size == 1 else kept.pop(0) for size in wanted]
    for source, size in zip(dims, wanted, strict=True):
        if source is not None and size is not None and size != -1:
            x.recorder.require(x.sizes[source], size, problem + ", but this one turns {left} into {right}.")
    return _arranged(x, dims)


def expand(x: Traced, *sizes: Any) -> Traced:
    wanted = [size_expression(size) for size in _spread(sizes)]
    if None in wanted:
        raise EpilogueError(f"`expand` takes sizes, but got {sizes!r}.")
    shape = tuple(1 if size is None or size == -1 else size for size in wanted)
    return x.view_of(x.node, broadcast_shapes(x.sizes, shape))


def _require_whole_operands(x: Traced, dim: int) -> None:
    """Halving a wrong extent of 2 would leave 1, which then passes for a broadcast."""
    for access in x.recorder.accesses(x.node):
        if (axis := access.padded(x.ndim)[dim]) is None or access.source == ACCUMULATOR:
            continue
        source = access.source
        extent: SizeExpression = source.length if isinstance(source, Counting) else Dim(source, axis.dim)
        for _ in axis.parts:
            extent = Arithmetic("max", Arithmetic("//", extent, 2), 1)
        name = "An index" if isinstance(source, Counting) else source.replace("{", "{{").replace("}", "}}")
        message = f"{name} has an extent of {{left}} along an axis of {{right}}. Give it that extent, or 1."
        x.recorder.require(Broadcast((extent, x.sizes[dim])), x.sizes[dim], message, OperandError)


def _half(x: Traced, dim: int, part: Part) -> Traced:
    columns = Axis(len(x.recorder.shapes.get(ACCUMULATOR, ())) - 1)
    if any(access.padded(x.ndim)[dim] != columns for access in x.recorder.accumulator_accesses(x.node)):
        raise EpilogueError(f"The accumulator can be split only once, and only along its columns. {_SLICES}")
    size = x.sizes[dim]
    half = Arithmetic("//", size, 2)
    x.recorder.require(Arithmetic("*", half, 2), size, "An extent of {right} is odd and cannot be split into pairs.")
    _require_whole_operands(x, dim)
    sizes = (*x.sizes[:dim], half, *x.sizes[dim + 1 :])
    return x.view_of(x.recorder.take(x.node, x.ndim, dim, part), sizes, (dim, part))


def _require_middle(x: Traced, dim: int, cut: Any) -> None:
    position = size_expression(cut)
    if position is None:
        raise EpilogueError(f"A slice's bound must be an int or a size, but got {cut!r}. {_SLICES}")
    distance: SizeExpression = Arithmetic("max", position, Arithmetic("-", 0, position))
    message = f"This cuts at {{left}}, but the middle is {{right}}. {_SLICES}"
    x.recorder.require(distance, Arithmetic("//", x.sizes[dim], 2), message)


def _sliced(x: Traced, dim: int, cut: slice) -> Traced:
    start, stop, step = (size_expression(v) if v is not None else None for v in (cut.start, cut.stop, cut.step))
    if any(v is not None and size_expression(v) is None for v in (cut.start, cut.stop, cut.step)):
        raise EpilogueError(f"A slice's bounds must be ints or sizes. {_SLICES}")
    from_start = start in (None, 0)
    if from_start and step in (None, 1):
        if stop is None or stop == x.sizes[dim]:
            return x
        _require_middle(x, dim, cut.stop)
        return _half(x, dim, "first")
    if stop is not None:
        x.recorder.require(stop, x.sizes[dim], f"This slice ends at {{left}} of {{right}}. {_SLICES}")
    if step in (None, 1):
        _require_middle(x, dim, cut.start)
        return _half(x, dim, "second")
    if step == 2 and (from_start or start == 1):
        return _half(x, dim, "even" if from_start else "odd")
    raise EpilogueError(_SLICES)


def getitem(x: Traced, index: Any) -> Traced:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is Ellipsis or isinstance(item, slice) for item in items):
        raise EpilogueError(f"{_SLICES} To select by a mask, write `where(mask, x, 0)`.")
    rest = x.ndim - sum(isinstance(item, slice) for item in items)
    if rest < 0 or items.count(Ellipsis) > 1:
        raise EpilogueError(f"The index does not fit a value with {x.ndim} axes.")
    at = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[at : at + 1] = [slice(None)] * rest
    dims: list[int | None] = []
    for item in items:
        dim = sum(d is not None for d in dims)
        if item is not None:
            x = _sliced(x, dim, item)
        dims.append(None if item is None else dim)
    return _arranged(x, dims)


def chunk(x: Traced, chunks: Any, dim: Any = 0) -> tuple[Traced, Traced]:
    if chunks != 2:
        raise EpilogueError(f"This splits into {chunks} parts. {_SLICES}")
    axis = normal_dim(dim, x.ndim)
    return _half(x, axis, "first"), _half(x, axis, "second")


def split(x: Traced, split_size_or_sections: Any, dim: Any = 0) -> tuple[Traced, Traced]:
    sections = _spread((split_size_or_sections,))
    for section in sections:
        _require_middle(x, normal_dim(dim, x.ndim), section)
    return chunk(x, len(sections) if isinstance(split_size_or_sections, tuple | list) else 2, dim)
