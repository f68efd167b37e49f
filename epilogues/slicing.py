"""Cutting traced values into slices, and joining them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cutlass_ops.arguments.dtypes import BOOL, U8
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Arithmetic, Expression
from cutlass_ops.arguments.limits import check_outputs
from cutlass_ops.epilogues import shaping
from cutlass_ops.epilogues.applying import as_traced, common_type, converted
from cutlass_ops.epilogues.graph import Cat, Cut, Slice, Span
from cutlass_ops.epilogues.indexing import take
from cutlass_ops.epilogues.recording import dynamic_size_in, minus, plus, product_of, running_sums, with_size
from cutlass_ops.epilogues.shaping import known_size, normal_dim, size_expression, spread
from cutlass_ops.epilogues.values import Traced, is_traced, number


def part_of(x: Traced, dim: int, part: Cut) -> Traced:
    size = part.length if isinstance(part, Span) else Arithmetic("floor_divide", x.sizes[dim], 2)
    return x.viewed(Slice(dim, part), with_size(x.sizes, dim, size))


def _is_middle(x: Traced, dim: int, position: Expression) -> bool:
    return position != 0 and x.recording.are_equal(Arithmetic("mul", position, 2), x.sizes[dim])


def _between(x: Traced, dim: int, start: Expression, stop: Expression, step: int = 1) -> Traced:
    """Both lie within the axis, and in order."""
    recording, size = x.recording, x.sizes[dim]
    is_to_end = recording.are_equal(stop, size)
    if step == 1 and start == 0 and is_to_end:
        return x
    if step == 1 and (is_to_end or start == 0) and _is_middle(x, dim, start if is_to_end else stop):
        return part_of(x, dim, "second" if is_to_end else "first")
    if step == 2 and start in (0, 1) and is_to_end and _is_middle(x, dim, Arithmetic("floor_divide", size, 2)):
        return part_of(x, dim, "odd" if start else "even")
    length = minus(stop, start)
    return part_of(
        x, dim, Span(start, length if step == 1 else Arithmetic("floor_divide", plus(length, step - 1), step), step)
    )


def _larger(x: Traced, a: Expression, b: Expression, op: str = "maximum") -> Expression:
    """Or with another `op` the smaller. Only dynamic sizes are left to each call."""
    if a == b or dynamic_size_in(condition := Arithmetic("ge", a, b), x.recording.operands) is not None:
        return a if a == b else Arithmetic(op, a, b)
    is_first = a >= b if isinstance(a, int) and isinstance(b, int) else x.recording.force(condition)
    return a if is_first == (op == "maximum") else b


def _from_start(x: Traced, dim: int, value: Any) -> Expression:
    """A negative position counts from the end."""
    position = known_size(x, value)
    is_negative = position < 0 if isinstance(position, int) else x.recording.assume(Arithmetic("lt", position, 0))
    return plus(x.sizes[dim], position) if is_negative else position


def _bound(x: Traced, dim: int, value: Any, default: Expression) -> Expression:
    if value is None:
        return default
    position = _from_start(x, dim, value)
    if position != known_size(x, value):
        return _larger(x, position, 0)
    return position if position == 0 else _larger(x, position, x.sizes[dim], "minimum")


def _sliced(x: Traced, dim: int, cut: slice) -> Traced:
    step = 1 if cut.step is None else operator.index(cut.step)
    if step < 1:
        raise EpilogueError(f"A slice's step is {step}, but must be positive, as in PyTorch.")
    start, stop = _bound(x, dim, cut.start, 0), _bound(x, dim, cut.stop, x.sizes[dim])
    return _between(x, dim, start, stop if start == 0 or cut.stop is None else _larger(x, stop, start), step)


def _require_inside(x: Traced, dim: int, start: Expression, stop: Expression) -> None:
    size, message = x.sizes[dim], "This reaches the position {left}, but the axis allows only {right}."
    x.recording.require(start, Arithmetic("maximum", start, 0), message, OperandError)
    x.recording.require(stop, Arithmetic("minimum", Arithmetic("maximum", stop, start), size), message, OperandError)


def narrow(x: Traced, dim: Any, start: Any, length: Any) -> Traced:
    axis = normal_dim(dim, len(x.sizes))
    first = _from_start(x, axis, start)
    _require_inside(x, axis, first, stop := plus(first, known_size(x, length)))
    return _between(x, axis, first, stop)


def select(x: Traced, dim: Any, index: Any) -> Traced:
    axis = normal_dim(dim, len(x.sizes))
    position = _from_start(x, axis, index)
    _require_inside(x, axis, position, plus(position, 1))
    return shaping.arranged(part_of(x, axis, Span(position, 1)), [d for d in range(len(x.sizes)) if d != axis])


def unbind(x: Traced, dim: Any = 0) -> tuple[Traced, ...]:
    count = x.recording.force(x.sizes[normal_dim(dim, len(x.sizes))])
    check_outputs(count)
    return tuple(select(x, dim, index) for index in range(count))


def getitem(x: Traced, index: Any) -> Traced:
    items = list(index) if isinstance(index, tuple) else [index]
    tensors = [item for item in items if is_traced(item)]
    if len(tensors) > 1 or any(tensor.element in (BOOL, U8) for tensor in tensors):
        raise EpilogueError(
            "An index can hold one tensor, of integers. To select by a mask, write `where(mask, x, 0)`, and for an"
            " element of each row, `x.gather(-1, index)`."
        )
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    rest = len(x.sizes) - sum(item is not None for item in items) + len(ellipses)
    if rest < 0 or len(ellipses) > 1:
        raise EpilogueError(f"The index does not fit a value with {len(x.sizes)} axes.")
    if tensors and x.recording.torch is None and any(size_expression(item) is not None for item in items):
        raise EpilogueError("NumPy moves the axes of an index that has both an int and an array. Use two indices.")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * rest
    dim, indexed = 0, 0
    for item in items:
        if item is None:
            x = shaping.unsqueeze(x, dim)
        elif isinstance(item, slice):
            x = _sliced(x, dim, item)
        elif is_traced(item):
            indexed = dim
        else:
            x, dim = select(x, dim, item), dim - 1
        dim += 1
    return take(x, indexed, tensors[0], wraps=True) if tensors else shaping.arranged(x, range(len(x.sizes)))


def halves(x: Traced, dim: Any) -> tuple[Traced, Traced]:
    axis = normal_dim(dim, len(x.sizes))
    even = Arithmetic("mul", Arithmetic("floor_divide", x.sizes[axis], 2), 2)
    x.recording.require(even, x.sizes[axis], "An extent of {right} is odd and cannot be split into pairs.")
    return part_of(x, axis, "first"), part_of(x, axis, "second")


def _pieces(x: Traced, dim: int, lengths: Sequence[Expression]) -> tuple[Traced, ...]:
    check_outputs(len(lengths))
    if len(lengths) == 2 and x.recording.are_equal(*lengths):
        return halves(x, dim)
    starts = running_sums(lengths)
    return tuple(part_of(x, dim, Span(start, length)) for start, length in zip(starts, lengths, strict=False))


def split(x: Traced, split_size_or_sections: Any, dim: Any = 0) -> tuple[Traced, ...]:
    recording, axis = x.recording, normal_dim(dim, len(x.sizes))
    size, lengths = x.sizes[axis], [known_size(x, each) for each in spread((split_size_or_sections,))]
    if any(recording.example(length) < 0 for length in lengths):
        raise EpilogueError(f"The sizes of a split cannot be negative, but got {split_size_or_sections!r}.")
    if isinstance(split_size_or_sections, tuple | list):
        message = "The sections add up to {left}, but the axis has {right}."
        recording.require(running_sums(lengths)[-1], size, message, OperandError)
        return _pieces(x, axis, lengths)
    (length,) = lengths
    count = max(-(-recording.example(size) // recording.example(length)), 1)
    if recording.are_equal(product_of([count, length]), size):
        return _pieces(x, axis, [length] * count)
    rest = minus(size, product_of([count - 1, length]))
    recording.assume(Arithmetic("le", rest, length))
    recording.assume(Arithmetic("gt", rest, 0))
    return _pieces(x, axis, [*[length] * (count - 1), rest])


def even_split(x: Traced, sections: Any, dim: Any = 0) -> tuple[Traced, ...]:
    axis, count = normal_dim(dim, len(x.sizes)), operator.index(sections)
    if count == 2:
        return halves(x, axis)
    return split(x, [number(x.recording, Arithmetic("floor_divide", x.sizes[axis], count))] * count, axis)


def chunk(x: Traced, chunks: Any, dim: Any = 0) -> tuple[Traced, ...]:
    size, count = x.sizes[normal_dim(dim, len(x.sizes))], operator.index(chunks)
    if count < 1:
        raise EpilogueError(f"chunks is {count}, but must be positive.")
    if x.recording.are_equal(Arithmetic("remainder", size, count), 0):
        return even_split(x, count, dim)
    return split(x, (number(x.recording, size) + (count - 1)) // count, dim)


def cat(tensors: Any, dim: Any = 0) -> Traced:
    values = [*map(as_traced, tensors)]
    recording, rank = values[0].recording, len(values[0].sizes)
    if not rank or any(len(value.sizes) != rank for value in values):
        raise OperandError("The tensors to join must all have as many axes, and at least one.")
    check_outputs(len(values))
    axis, dtype = normal_dim(dim, rank), common_type(recording, *values)
    first, *others = values = [converted(recording, value, dtype) for value in values]
    for value in others:
        for size, wanted in zip(with_size(value.sizes, axis, 1), with_size(first.sizes, axis, 1), strict=True):
            recording.require(size, wanted, "The tensors to join have the extents {left} and {right}.", OperandError)
    lengths = [value.sizes[axis] for value in values]
    *starts, total = running_sums(lengths)
    op = Cat(axis, tuple(map(Span, starts, lengths)))
    return first.derived(op, with_size(first.sizes, axis, total), dtype, others) if others else shaping.clone(first)


def stack(tensors: Any, dim: Any = 0) -> Traced:
    return cat([shaping.unsqueeze(as_traced(each), dim) for each in tensors], dim)


def repeat(x: Traced, *repeats: Any) -> Traced:
    counts = spread(repeats)
    if len(counts) < len(x.sizes) or x.recording.torch is None:
        raise EpilogueError("`repeat` takes a count for each axis, as PyTorch's does. For NumPy's, write `x[rows]`.")
    x = shaping.arranged(x, [*[None] * (len(counts) - len(x.sizes)), *range(len(x.sizes))])
    for dim, count in enumerate(known_size(x, each) for each in counts):
        if count != 1:
            wide = shaping.unsqueeze(x, dim)
            x = shaping.flatten(shaping.expanded(wide, with_size(wide.sizes, dim, count)), dim, dim + 1)
    return shaping.clone(x)
