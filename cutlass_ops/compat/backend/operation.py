"""What `construct` and `compile` return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.compat.backend.library import TensorDescription, TileDescription
from cutlass_ops.compat.backend.settings import Settings
from cutlass_ops.compat.enums import LayoutType
from cutlass_ops.compat.tensors import Layout


def main_kernel(program: ops.Program) -> ops.Kernel:
    """The product's, among those that copy, fill tables or reduce."""
    return next(kernel for kernel in program.kernels if kernel.tile is not None)


def spec_of(tensor: TensorDescription, shape: Sequence[Any], batch: Sequence[int] = ()) -> ops.TensorSpec:
    """A packed matrix or a batch of them, or a channels-last tensor with NCHW axes."""
    strides: tuple[Any, ...] | None = None
    if tensor.layout == LayoutType.ColumnMajor:
        strides = (*(Layout.packed((*batch, *shape)).strides[:-2] if batch else ()), 1, shape[0])
    elif tensor.layout == LayoutType.TensorNHWC:
        _, channels, height, width = shape
        strides = (height * width * channels, 1, width * channels, channels)
    return ops.TensorSpec((*batch, *shape), tensor.element, strides, tensor.alignment * as_dtype(tensor.element).bytes)


@dataclass(frozen=True)
class Operation:
    """A plan as it was set at one moment, with its kernels for a typical problem."""

    settings: Settings
    program: ops.Program
    arch: int
    tile_description: TileDescription
    A: TensorDescription
    B: TensorDescription
    C: TensorDescription

    @property
    def rt_module(self) -> Operation:
        """Where programs look for `emit`."""
        return self

    def emit(self) -> str:
        return self.program.source

    def procedural_name(self) -> str:
        return main_kernel(self.program).name
