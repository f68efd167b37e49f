"""Transposing, indexing and splitting traced values. All of it ends up in the operands' strides."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Arithmetic, Expression
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.graph import Arrange, Expand, Half
from cutlass_ops.epilogues.recording import Memory, packed_stride_sizes
from cutlass_ops.epilogues.values import Traced, as_scalar, expression_of, kind_of

SLICES = (
    "Only slices that pair columns can be fused: `x.chunk(2, dim=-1)`, `x[..., :d]` with `x[..., d:]` where d is"
    " half the width, or `x[..., 0::2]` with `x[..., 1::2]`. For others, slice the operands or the result."
)


def normal_dim(dim: Any, rank: int) -> int:
    """As in PyTorch, a value without axes counts as having one."""
    index, count = operator.index(dim), max(rank, 1)
    if not -count <= index < count:
        raise EpilogueError(f"dim is {index}, but the value has {rank} axes.")
    return index % count


def size_expression(value: Any) -> Expression | None:
    """None for what is no integer."""
    scalar = as_scalar(value)
    return None if scalar is None or kind_of(scalar) != "int" else expression_of(scalar)


def spread(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes a list of axes or sizes either as one argument or as several."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args


def _arranged(x: Traced, dims: Sequence[int | None]) -> Traced:
    for dim, size in enumerate(x.sizes):
        if dim not in dims:
            x.recording.require(size, 1, "Only an axis of extent 1 can be dropped, but this one has {left}.")
    sizes = tuple(1 if dim is None else x.sizes[dim] for dim in dims)
    return x.viewed(Arrange(tuple(dims)), sizes)


def permute(x: Traced, *order: Any, dims: Any = None) -> Traced:
    axes = [normal_dim(dim, len(x.sizes)) for dim in (spread(order) if dims is None else dims)]
    if sorted(axes) != list(range(len(x.sizes))):
        raise EpilogueError(f"{tuple(axes)} is not an order of the value's {len(x.sizes)} axes.")
    return _arranged(x, axes)


def swapaxes(x: Traced, dim0: Any, dim1: Any) -> Traced:
    dims, a, b = list(range(len(x.sizes))), normal_dim(dim0, len(x.sizes)), normal_dim(dim1, len(x.sizes))
    return _arranged(x, [b if dim == a else a if dim == b else dim for dim in dims])


def numpy_transpose(x: Traced, axes: Any = None) -> Traced:
    return permute(x, tuple(reversed(range(len(x.sizes)))) if axes is None else axes)


def transpose(x: Traced, *axes: Any, **named: Any) -> Traced:
    """PyTorch's swap of two axes, or NumPy's method, which takes an order."""
    if named or len(axes) == 2:
        return swapaxes(x, *axes, **named)
    return numpy_transpose(x, spread(axes) or None)


def movedim(x: Traced, source: Any, destination: Any) -> Traced:
    sources, places = ([normal_dim(dim, len(x.sizes)) for dim in spread((each,))] for each in (source, destination))
    if not len(sources) == len(places) == len(set(sources)) == len(set(places)):
        raise EpilogueError(f"{source!r} and {destination!r} must name as many axes, and none twice.")
    dims = [dim for dim in range(len(x.sizes)) if dim not in sources]
    for place, dim in sorted(zip(places, sources, strict=True)):
        dims.insert(place, dim)
    return _arranged(x, dims[: len(x.sizes)])


def unsqueeze(x: Traced, dim: Any) -> Traced:
    dims: list[int | None] = list(range(len(x.sizes)))
    dims.insert(normal_dim(dim, len(x.sizes) + 1), None)
    return _arranged(x, dims)


def _is_one(x: Traced, dim: int) -> bool:
    # Whether it is 1 decides the trace, but which other value it has must not.
    size = x.sizes[dim]
    return size == 1 or x.recording.force(Arithmetic("eq", size, 1))


def squeeze(x: Traced, dim: Any = None) -> Traced:
    chosen = range(len(x.sizes)) if dim is None else [normal_dim(d, len(x.sizes)) for d in spread((dim,))]
    return _arranged(x, [d for d in range(len(x.sizes)) if d not in chosen or not _is_one(x, d)])


def reshape(x: Traced, *sizes: Any, shape: Any = None) -> Traced:
    """Only adds and drops axes of extent 1."""
    wanted = [size_expression(size) for size in spread(sizes if shape is None else (shape,))]
    kept = [dim for dim, size in enumerate(x.sizes) if size != 1]
    for dim in reversed(kept.copy()):
        if len(kept) > sum(size != 1 for size in wanted) and _is_one(x, dim):
            kept.remove(dim)
    if len(kept) < sum(size != 1 for size in wanted) and wanted.count(-1) == 1:
        wanted[wanted.index(-1)] = 1
    problem = "A reshape can only add or drop axes of extent 1"
    if len(kept) != sum(size != 1 for size in wanted) or None in wanted or wanted.count(-1) > 1:
        raise EpilogueError(f"{problem}. Reshape the operand before the call, or the result after it.")
    dims = [None if size == 1 else kept.pop(0) for size in wanted]
    for source, size in zip(dims, wanted, strict=True):
        if source is not None and size is not None and size != -1:
            x.recording.require(x.sizes[source], size, problem + ", but this one turns {left} into {right}.")
    return _arranged(x, dims)


def expanded(x: Traced, shape: Sequence[Expression]) -> Traced:
    for size, target in zip(reversed(x.sizes), reversed(shape), strict=False):
        x.recording.require_fit(size, target)
    return x.alias(x.node) if x.sizes == tuple(shape) else x.viewed(Expand(), tuple(shape))


def expand(x: Traced, *sizes: Any, size: Any = None) -> Traced:
    wanted: list[Any] = [size_expression(each) for each in spread(sizes if size is None else (size,))]
    added = len(wanted) - len(x.sizes)
    if None in wanted or added < 0 or -1 in wanted[:added]:
        raise EpilogueError(f"`expand` takes a size for each of the value's {len(x.sizes)} axes, and for each new one.")
    return expanded(x, [x.sizes[dim - added] if each == -1 else each for dim, each in enumerate(wanted)])


def clone(x: Traced, memory_format: Any = None) -> Traced:
    strides = packed_stride_sizes(x.sizes) if str(memory_format) == "torch.contiguous_format" else None
    return Traced.of(x.recording, x.node, Memory(x.recording, x.node, strides))


def is_contiguous(x: Traced) -> bool:
    if (condition := x._memory.is_packed(x._steps)) is None:
        raise EpilogueError("A computed value is never stored, so it has no strides to ask about. Leave the test out.")
    return x.recording.is_packed(condition, is_seen=True)


def contiguous(x: Traced, memory_format: Any = "torch.contiguous_format") -> Traced:
    """The very same tensor if it is contiguous, and otherwise a copy."""
    condition = x._memory.is_packed(x._steps) if str(memory_format) == "torch.contiguous_format" else None
    if condition is not None and x.recording.is_packed(condition):
        return x
    copy = clone(x, memory_format)
    if condition is None:
        copy._memory.doubles += [x._memory, *x._memory.doubles]
        for memory in copy._memory.doubles:
            memory.doubles.append(copy._memory)
    return copy


def _half(x: Traced, dim: int, part: Part) -> Traced:
    size = x.sizes[dim]
    half = Arithmetic("floor_divide", size, 2)
    x.recording.require(Arithmetic("mul", half, 2), size, "An extent of {right} is odd and cannot be split into pairs.")
    return x.viewed(Half(dim, part), (*x.sizes[:dim], half, *x.sizes[dim + 1 :]))


def _require_middle(x: Traced, dim: int, cut: Any) -> None:
    position = size_expression(cut)
    if position is None:
        raise EpilogueError(f"A slice's bound must be an int or a size, but got {cut!r}. {SLICES}")
    message = f"This cuts at {{left}}, but the middle is {{right}}. {SLICES}"
    x.recording.require(Arithmetic("abs", position), Arithmetic("floor_divide", x.sizes[dim], 2), message)


def _sliced(x: Traced, dim: int, cut: slice) -> Traced:
    start, stop, step = (size_expression(v) if v is not None else None for v in (cut.start, cut.stop, cut.step))
    if any(v is not None and size_expression(v) is None for v in (cut.start, cut.stop, cut.step)):
        raise EpilogueError(f"A slice's bounds must be ints or sizes. {SLICES}")
    from_start = start in (None, 0)
    if from_start and step in (None, 1):
        if stop is None or stop == x.sizes[dim]:
            return x
        _require_middle(x, dim, cut.stop)
        return _half(x, dim, "first")
    if stop is not None:
        x.recording.require(stop, x.sizes[dim], f"This slice ends at {{left}} of {{right}}. {SLICES}")
    if step in (None, 1):
        _require_middle(x, dim, cut.start)
        return _half(x, dim, "second")
    if step == 2 and (from_start or start == 1):
        return _half(x, dim, "even" if from_start else "odd")
    raise EpilogueError(SLICES)


def getitem(x: Traced, index: Any) -> Traced:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is Ellipsis or isinstance(item, slice) for item in items):
        raise EpilogueError(f"{SLICES} To select by a mask, write `where(mask, x, 0)`.")
    rest = len(x.sizes) - sum(isinstance(item, slice) for item in items)
    if rest < 0 or items.count(Ellipsis) > 1:
        raise EpilogueError(f"The index does not fit a value with {len(x.sizes)} axes.")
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
    if isinstance(chunks, tuple | list) or chunks != 2:
        raise EpilogueError(f"This splits into {chunks} parts. {SLICES}")
    axis = normal_dim(dim, len(x.sizes))
    return _half(x, axis, "first"), _half(x, axis, "second")


def split(x: Traced, split_size_or_sections: Any, dim: Any = 0) -> tuple[Traced, Traced]:
    sections = spread((split_size_or_sections,))
    for section in sections:
        _require_middle(x, normal_dim(dim, len(x.sizes)), section)
    return chunk(x, len(sections) if isinstance(split_size_or_sections, tuple | list) else 2, dim)
