"""Strided windows on named buffers, which are all that lowering knows of a tensor, and `TensorSpec`, the public one."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from cutlass_ops.arguments.dtypes import DType, as_dtype
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.limits import check_rank
from cutlass_ops.arguments.symbolic import Symbolic, common_divisor, example, largest, smallest

Layout = Literal["row", "column"]
Part = Literal["first", "second", "even", "odd"]

COMPLEMENTS: dict[Part, Part] = {"first": "second", "second": "first", "even": "odd", "odd": "even"}

MAX_ALIGNMENT = 16
"""No kernel asks for more, in bytes."""

PADDED = "<padded"
"""Starts the name of a buffer in the workspace whose rows are padded to that alignment."""


def as_layout(value: Any, what: str) -> Layout:
    """Reads "row", "column" or a `cutlass_library.LayoutType`."""
    name = value.name if isinstance(value, enum.Enum) else value
    if name in ("row", "RowMajor"):
        return "row"
    if name in ("column", "ColumnMajor"):
        return "column"
    raise OperandError(f'{what} is {value!r}. Use "row" or "column".')


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides without padding."""
    return tuple(math.prod(largest(extent, 1) for extent in shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True)
class View:
    """Elements at `offset + sum(index * strides)` in `buffer`. It holds no address."""

    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    base_alignment: int = MAX_ALIGNMENT
    """What the buffer's address is known to be a multiple of, in bytes."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def example(self) -> View:
        """With plain numbers for any symbolic sizes."""
        if Symbolic not in map(type, (*self.shape, *self.strides, self.offset)):
            return self
        shape, strides = tuple(map(example, self.shape)), tuple(map(example, self.strides))
        return View(self.buffer, self.dtype, shape, strides, example(self.offset), self.base_alignment)

    def arranged(self, dims: Sequence[int | None]) -> View:
        """The given axes in the given order; None makes an axis of extent 1."""
        shape = tuple([1 if dim is None else self.shape[dim] for dim in dims])
        strides = tuple([0 if dim is None else self.strides[dim] for dim in dims])
        return View(self.buffer, self.dtype, shape, strides, self.offset, self.base_alignment)

    def transposed(self) -> View:
        return self.arranged([*range(self.rank - 2), -1, -2])

    def broadcast(self, shape: Sequence[int]) -> View:
        """Stretches axes of extent 1, and adds leading ones, to reach `shape`."""
        view = self.arranged([*[None] * (len(shape) - self.rank), *range(self.rank)])
        strides = (s if have == want else 0 for s, have, want in zip(view.strides, view.shape, shape, strict=True))
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset, self.base_alignment)

    def narrowed(self, dim: int, start: int, extent: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = extent, strides[dim] * step
        offset = self.offset + start * self.strides[dim]
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset, self.base_alignment)

    def part(self, dim: int, part: Part) -> View:
        """One of the two halves, or every other element, of an axis of even extent."""
        half = self.shape[dim] // 2
        start, step = {"first": (0, 1), "second": (half, 1), "even": (0, 2), "odd": (1, 2)}[part]
        return self.narrowed(dim, start, half, step)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """The same elements in the same order, unless no strides can reach them."""
        if self.size == 0:
            return replace(self, shape=tuple(shape), strides=packed_strides(shape))
        runs: list[tuple[int, int]] = []
        """From the last axis on: the length and the stride of each stretch that is evenly spaced."""
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * extent, runs[-1][1]
            elif extent != 1:
                runs.append((extent, stride))
        strides, taken = list[int](), 1
        for extent in reversed(shape):
            strides.insert(0, taken * runs[0][1] if runs else 0)
            if runs and (taken := taken * extent) == runs[0][0]:
                runs, taken = runs[1:], 1
        return None if runs else replace(self, shape=tuple(shape), strides=tuple(strides))

    def has_layout(self, layout: Layout) -> bool:
        """Whether the last axis (row-major) or the one before it is contiguous."""
        unit = -1 if layout == "row" else -2
        return self.strides[unit] == 1 or self.shape[unit] <= 1 or self.size == 0

    def alignment(self, layout: Layout) -> int:
        """The widest access, in bytes, that tiles every contiguous line of a matrix in `layout`."""
        unit = self.rank - (1 if layout == "row" else 2)
        steps = [s for dim, s in enumerate(self.strides) if dim != unit and self.shape[dim] > 1]
        most = max(self.base_alignment // self.dtype.bytes, 1)
        return common_divisor(most, self.offset, self.shape[unit], *steps) * self.dtype.bytes

    def byte_range(self) -> tuple[int, int]:
        """The first byte and the one past the last, relative to the buffer's address."""
        if self.size == 0:
            return 0, 0
        reach = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low = self.offset + sum(smallest(r, 0) for r in reach)
        high = self.offset + sum(largest(r, 0) for r in reach) + 1
        return low * self.dtype.bytes, high * self.dtype.bytes


def is_padded(view: View) -> bool:
    return view.buffer.startswith(PADDED)


def packed(buffer: str, dtype: DType, shape: Sequence[int], layout: Layout = "row") -> View:
    """A new buffer without padding."""
    if layout == "column" and len(shape) >= 2:
        return packed(buffer, dtype, (*shape[:-2], shape[-1], shape[-2])).transposed()
    return View(buffer, dtype, tuple(shape), packed_strides(shape))


def dense(buffer: str, dtype: DType, shape: Sequence[int], ranks: Sequence[int]) -> View:
    """A new buffer without padding, in which an axis varies faster the higher its entry in `ranks` is."""
    order = sorted(range(len(shape)), key=ranks.__getitem__)
    return packed(buffer, dtype, [shape[dim] for dim in order]).arranged(
        [order.index(dim) for dim in range(len(shape))]
    )


def layouts_of(view: View) -> list[Layout]:
    """Those that a kernel can read the matrix in. Both fit where an extent is 1."""
    if any(stride < 0 and extent > 1 for stride, extent in zip(view.strides, view.shape, strict=True)):
        return []
    return [layout for layout in ("row", "column") if view.has_layout(layout)]


def layout_of(view: View) -> Layout | None:
    """The best of them, if there is any."""
    if len(layouts := layouts_of(view)) < 2:
        return layouts[0] if layouts else None
    return max(layouts, key=view.example().alignment)  # Only speed depends on it.


def readable_layout(view: View) -> Layout:
    """For a matrix that is known to have one."""
    layout = layout_of(view)
    assert layout is not None, view
    return layout


def read_sizes(values: Any, what: str, *, negative: bool = False) -> tuple[Any, ...]:
    """A tuple of ints and names from what the user gave as a shape or as strides."""
    try:
        if isinstance(values, str):
            raise TypeError
        sizes = tuple(v if isinstance(v, str) else operator.index(v) for v in values)
    except TypeError:
        raise OperandError(f"{what} is {values!r}. Give a sequence of integers.") from None
    if not negative and any(isinstance(v, int) and v < 0 for v in sizes):
        raise OperandError(f"{what} is {sizes}, but an extent cannot be negative.")
    return sizes


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor without data.

    Strides count elements and default to packed row-major. A string in `shape` or `strides` names
    a dynamic size, which is assumed to keep 16-byte alignment. `alignment` is the address's, in bytes.
    """

    shape: tuple[int | str, ...]
    dtype: DType
    strides: tuple[int | str, ...] | None
    alignment: int

    def __init__(
        self, shape: Sequence[int | str], dtype: Any, strides: Sequence[int | str] | None = None, alignment: int = 16
    ) -> None:
        extents, element = read_sizes(shape, "shape"), as_dtype(dtype)
        check_rank(len(extents), "a tensor")
        steps = None if strides is None else read_sizes(strides, "strides", negative=True)
        if steps is not None and len(steps) != len(extents):
            raise OperandError(f"strides {steps} do not have one entry for each axis of shape {extents}.")
        if not isinstance(alignment, int) or alignment < element.bytes or alignment & (alignment - 1):
            raise OperandError(
                f"alignment is {alignment!r}, but must be a power of two of at least {element.bytes} bytes"
                f" for {element}."
            )
        for name, value in (("shape", extents), ("dtype", element), ("strides", steps), ("alignment", alignment)):
            object.__setattr__(self, name, value)

    @property
    def names(self) -> tuple[str, ...]:
        """The dynamic sizes that it mentions."""
        return tuple(size for size in (*self.shape, *(self.strides or ())) if isinstance(size, str))

    def view(self, buffer: str, sizes: Mapping[str, int]) -> View:
        def resolve(values: Sequence[int | str]) -> tuple[int, ...]:
            return tuple(sizes[value] if isinstance(value, str) else value for value in values)

        shape = resolve(self.shape)
        strides = packed_strides(shape) if self.strides is None else resolve(self.strides)
        return View(buffer, self.dtype, shape, strides, base_alignment=min(self.alignment, MAX_ALIGNMENT))
