"""Descriptions that stand for tensors where nothing is launched."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.dtypes import DType, as_dtype
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.limits import check_rank
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View, packed_strides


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
