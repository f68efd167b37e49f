"""What this interface does with tensors: it reads them and changes their strides, and never copies data."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

import cutlass_ops as ops

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    """In elements."""

    @staticmethod
    def packed(shape: Sequence[int]) -> Layout:
        return Layout(tuple(shape), tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))

    @property
    def is_column_major(self) -> bool:
        return len(self.shape) >= 2 and self.strides[-2] == 1 and self.strides[-1] != 1

    def squeezed(self) -> list[tuple[int, int]]:
        """The extents and strides that tell elements apart."""
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]

    def collapsed(self) -> Layout:
        """With an extent of 1 wherever it only repeats."""
        if 0 in self.shape:
            return self
        return Layout(tuple(extent if stride else 1 for extent, stride in zip(*self, strict=True)), self.strides)

    def permuted(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[dim] for dim in order), tuple(self.strides[dim] for dim in order))

    def expanded(self, shape: Shape) -> Layout:
        strides = (0 if extent == 1 else stride for extent, stride in zip(*self, strict=True))
        return Layout(shape, (*[0] * (len(shape) - len(self.shape)), *strides))

    def reshaped(self, shape: Shape) -> Layout | None:
        """None if no strides can do it."""
        axes, strides = self.squeezed(), []
        if [extent for extent, _ in axes] == [extent for extent in shape if extent != 1]:
            return Layout(shape, tuple(0 if extent == 1 else axes.pop(0)[1] for extent in shape))
        if 0 in shape:
            return Layout.packed(shape)
        left, step = 1, 0  # What remains of a run of evenly spaced elements, and their distance.
        for extent in reversed(shape):
            while left % extent:
                outer, stride = axes.pop()
                if left > 1 and stride != left * step:
                    return None
                left, step = left * outer, stride if left == 1 else step
            strides.append(0 if extent == 1 else step)
            left, step = left // extent, step * extent
        return Layout(shape, tuple(reversed(strides)))


class Step(NamedTuple):
    """A permutation if it has an order, a reshape if it keeps the number of elements, and else a broadcast."""

    before: Shape
    after: Shape
    order: Shape | None = None

    @property
    def repeats(self) -> bool:
        return math.prod(self.before) != math.prod(self.after) or (0 in self.after and self._is_broadcast)

    @property
    def _is_broadcast(self) -> bool:
        added = len(self.after) - len(self.before)
        before = (1,) * added + self.before
        fits = added >= 0 and all(old in (1, new) for old, new in zip(before, self.after, strict=True))
        return fits and before != self.after and self.order is None

    def inverse(self) -> Step:
        order = self.order and tuple(self.order.index(dim) for dim in range(len(self.order)))
        return Step(self.after, self.before, order)


Steps = tuple[Step, ...]


def prepended(steps: Sequence[Step], path: Steps) -> Steps:
    """A step and its inverse cancel, since strides may be unable to express what lies between them."""
    for step in reversed(steps):
        if path and path[0] == step.inverse():
            path = path[1:]
        elif step.order is not None or step.before != step.after:
            path = (step, *path)
    return path


def follow(layout: Layout, path: Steps) -> Layout | None:
    for step in path:
        if step.order is not None:
            layout = layout.permuted(step.order)
        elif step.repeats:
            layout = layout.expanded(step.after)
        elif (reshaped := layout.reshaped(step.after)) is not None:
            layout = reshaped
        else:
            return None
    return layout


def _is_of(value: Any, library: str, name: str) -> bool:
    """A library that the program has not imported cannot have made the value."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name))


def is_torch(value: Any) -> bool:
    return _is_of(value, "torch", "Tensor")


def is_cupy(value: Any) -> bool:
    return _is_of(value, "cupy", "ndarray")


def is_number(value: Any) -> bool:
    return isinstance(value, Real | np.generic)


def as_tensor(value: Any, name: str) -> Any:
    if is_torch(value) or isinstance(value, np.ndarray) or is_cupy(value):
        return value
    if value is None:
        raise ops.OperandError(f"{name} is missing. Pass it to `run`, or to the plan's constructor.")
    raise ops.OperandError(f"{name} is a {type(value).__name__}. Pass a PyTorch, CuPy or NumPy tensor.")


def as_scalar(value: Any, name: str) -> Any:
    """A number, or a tensor that the kernel will read."""
    if is_number(value):
        return value
    tensor = as_tensor(value, name)
    is_on_host = isinstance(tensor, np.ndarray) or (is_torch(tensor) and not tensor.is_cuda)
    if not is_on_host or tensor.ndim:
        return tensor
    if is_torch(tensor) and tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ops.OperandError(f"{name} is a CPU tensor that requires a gradient, which would be lost. Detach it.")
    return tensor.item()


def layout_of(tensor: Any) -> Layout:
    if isinstance(tensor, ops.TensorSpec):
        shape = tuple(map(int, tensor.shape))
        return Layout.packed(shape) if tensor.strides is None else Layout(shape, tuple(map(int, tensor.strides)))
    if is_torch(tensor):
        return Layout(tuple(tensor.shape), tensor.stride())
    if any(stride % tensor.itemsize for stride in tensor.strides):
        raise ops.OperandError(f"An array has strides of {tensor.strides} bytes, not whole elements. Pass a copy.")
    return Layout(tensor.shape, tuple(stride // tensor.itemsize for stride in tensor.strides))


def viewed(tensor: Any, layout: Layout) -> Any:
    """The same memory under another layout."""
    if isinstance(tensor, ops.TensorSpec):
        return ops.TensorSpec(layout.shape, tensor.dtype, layout.strides)
    if is_torch(tensor):
        return tensor.as_strided(*layout)
    strides = tuple(stride * tensor.itemsize for stride in layout.strides)
    if isinstance(tensor, np.ndarray):
        # As integers, because NumPy's array interface cannot describe bf16 or fp8.
        bits = tensor.view(f"u{tensor.itemsize}")
        return np.lib.stride_tricks.as_strided(bits, layout.shape, strides).view(tensor.dtype)
    return sys.modules["cupy"].ndarray(layout.shape, tensor.dtype, tensor.data, strides)


def wait_for(tensor: Any) -> None:
    """For all work on its device. A call with a NumPy array has waited already."""
    if is_torch(tensor):
        sys.modules["torch"].cuda.synchronize(tensor.device)
    elif not isinstance(tensor, np.ndarray):
        tensor.device.synchronize()
