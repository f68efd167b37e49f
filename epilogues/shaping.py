"""Transposing, reshaping and expanding traced values. All of it ends up in the operands' strides."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Arithmetic, Expression, Shape, arguments_in
from cutlass_ops.epilogues.graph import Arrange, Expand, Reshape
from cutlass_ops.epilogues.recording import Memory, packed_stride_sizes, product_of, with_size
from cutlass_ops.epilogues.values import Traced, as_scalar, expression_of, kind_of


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


def known_size(x: Traced, value: Any) -> Expression:
    """For the shape of a view of `x`, which may depend on the call's sizes but not on its numbers."""
    if (size := size_expression(value)) is None:
        raise EpilogueError(f"A size or a position must be an int, but got {value!r}.")
    return x.recording.force(size) if arguments_in(size) else size


def spread(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes a list of axes or sizes either as one argument or as several."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args


def arranged(x: Traced, dims: Sequence[int | None]) -> Traced:
    for dim, size in enumerate(x.sizes):
        if dim not in dims:
            x.recording.require(size, 1, "Only an axis of extent 1 can be dropped, but this one has {left}.")
    sizes = tuple(1 if dim is None else x.sizes[dim] for dim in dims)
    return x.viewed(Arrange(tuple(dims)), sizes)


def permute(x: Traced, *order: Any, dims: Any = None) -> Traced:
    axes = [normal_dim(dim, len(x.sizes)) for dim in (spread(order) if dims is None else dims)]
    if sorted(axes) != list(range(len(x.sizes))):
        raise EpilogueError(f"{tuple(axes)} is not an order of the value's {len(x.sizes)} axes.")
    return arranged(x, axes)


def swapaxes(x: Traced, dim0: Any, dim1: Any) -> Traced:
    dims, a, b = list(range(len(x.sizes))), normal_dim(dim0, len(x.sizes)), normal_dim(dim1, len(x.sizes))
    return arranged(x, [b if dim == a else a if dim == b else dim for dim in dims])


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
    return arranged(x, dims[: len(x.sizes)])


def unsqueeze(x: Traced, dim: Any) -> Traced:
    dims: list[int | None] = list(range(len(x.sizes)))
    dims.insert(normal_dim(dim, len(x.sizes) + 1), None)
    return arranged(x, dims)


def _is_one(x: Traced, dim: int) -> bool:
    # Whether it is 1 decides the trace, but which other value it has must not.
    size = x.sizes[dim]
    return size == 1 or x.recording.force(Arithmetic("eq", size, 1))


def squeeze(x: Traced, dim: Any = None) -> Traced:
    chosen = range(len(x.sizes)) if dim is None else [normal_dim(d, len(x.sizes)) for d in spread((dim,))]
    return arranged(x, [d for d in range(len(x.sizes)) if d not in chosen or not _is_one(x, d)])


def _only_adds_or_drops_ones(x: Traced, shape: Shape) -> list[int | None] | None:
    """The arrangement that it comes to, if so."""
    recording = x.recording
    old, new = ([*map(recording.example, each)] for each in (x.sizes, shape))
    if [extent for extent in old if extent != 1] != [extent for extent in new if extent != 1]:
        return None
    left, dims = [*range(len(old))], list[int | None]()
    for size, extent in zip(shape, new, strict=True):  # An axis of extent 1 stays what it was, if it can.
        while left and old[left[0]] == 1 != extent:
            recording.are_equal(x.sizes[left.pop(0)], 1)
        dims.append(source := left.pop(0) if left and old[left[0]] == extent else None)
        recording.are_equal(size, 1 if source is None else x.sizes[source])
    for dim in left:
        recording.are_equal(x.sizes[dim], 1)
    return dims


def reshaped(x: Traced, shape: Shape, is_view: bool = False) -> Traced:
    """Of as many elements. Unless it `is_view`, PyTorch copies a tensor whose strides do not allow one."""
    if (dims := _only_adds_or_drops_ones(x, shape)) is not None:
        return arranged(x, dims)
    condition = x._memory.is_packed(x._steps)
    is_shared = is_view or (condition is not None and x.recording.is_packed(condition))
    return (x if is_shared else _perhaps_copied(x)).viewed(Reshape(), shape)


def _completed(x: Traced, before: Shape, sizes: Any) -> Shape:
    """The new sizes for these axes, with any -1 worked out."""
    recording, wanted = x.recording, [known_size(x, size) for size in spread(sizes)]
    if wanted.count(-1) > 1 or any(size != -1 and recording.example(size) < 0 for size in wanted):
        raise EpilogueError(f"A shape has sizes that are not negative, and at most one -1, but got {sizes!r}.")
    if -1 in wanted:
        left, others = [*before], []
        for size in wanted:  # What both have cancels, which keeps a dynamic size out of the quotient.
            left.remove(size) if size in left else others.append(size)
        others.remove(-1)
        if recording.example(product_of(size for size in wanted if size != -1)) == 0:
            raise EpilogueError("With no elements, the -1 in this shape could be any size. Write the size.")
        whole, divisor = product_of(left), product_of(others)
        quotient = Arithmetic("floor_divide", whole, Arithmetic("maximum", divisor, 1))
        wanted[wanted.index(-1)] = whole if divisor == 1 else quotient
    message = "This reshapes {left} elements to a shape of {right}."
    recording.require(product_of(before), product_of(wanted), message, OperandError)
    return tuple(wanted)


def reshape(x: Traced, *sizes: Any, shape: Any = None) -> Traced:
    return reshaped(x, _completed(x, x.sizes, sizes if shape is None else (shape,)))


def view(x: Traced, *sizes: Any, size: Any = None) -> Traced:
    return reshaped(x, _completed(x, x.sizes, sizes if size is None else (size,)), is_view=True)


def flatten(x: Traced, start_dim: Any = 0, end_dim: Any = -1) -> Traced:
    first, last = normal_dim(start_dim, len(x.sizes)), normal_dim(end_dim, len(x.sizes))
    if first > last:
        raise EpilogueError(f"start_dim is {start_dim}, which comes after the end_dim of {end_dim}.")
    flat = reshaped(x, (*x.sizes[:first], product_of(x.sizes[first : last + 1]), *x.sizes[last + 1 :]))
    return flat if x.recording.torch else clone(flat)  # NumPy's copies.


def unflatten(x: Traced, dim: Any, sizes: Any) -> Traced:
    axis = normal_dim(dim, len(x.sizes))
    parts = _completed(x, x.sizes[axis : axis + 1], (sizes,))
    return reshaped(x, (*x.sizes[:axis], *parts, *x.sizes[axis + 1 :]), is_view=True)


def repeat_interleave(x: Traced, repeats: Any, dim: Any = None) -> Traced:
    x, axis = (flatten(x), 0) if dim is None else (x, normal_dim(dim, len(x.sizes)))
    wide = unsqueeze(x, axis + 1)
    return clone(flatten(expanded(wide, with_size(wide.sizes, axis + 1, known_size(x, repeats))), axis, axis + 1))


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


def _perhaps_copied(x: Traced, memory_format: Any = None) -> Traced:
    """Once either is changed in place, the other can no longer be read."""
    copy = clone(x, memory_format)
    copy._memory.doubles += [x._memory, *x._memory.doubles]
    for memory in copy._memory.doubles:
        memory.doubles.append(copy._memory)
    return copy


def contiguous(x: Traced, memory_format: Any = "torch.contiguous_format") -> Traced:
    """The very same tensor if it is contiguous, and otherwise a copy."""
    condition = x._memory.is_packed(x._steps) if str(memory_format) == "torch.contiguous_format" else None
    if condition is None:
        return _perhaps_copied(x, memory_format)
    return x if x.recording.is_packed(condition) else clone(x, memory_format)
