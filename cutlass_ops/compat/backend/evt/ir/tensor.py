"""An example of an epilogue's operand, without data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.enums import LayoutType, data_type
from cutlass_ops.compat.tensors import Layout, as_tensor, is_number, layout_of


class Tensor:
    """Made from a `tensor` or a number, or else from `element`, `shape` and one of `stride` and `layout_tag`.

    A number with `is_constant` is compiled into the epilogue.
    """

    value: Any
    """The number, if it was made from one."""
    is_constant: bool
    spec: ops.TensorSpec

    def __init__(
        self,
        tensor: Any = None,
        element: Any = None,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        layout_tag: Any = None,
        is_constant: bool = False,
    ) -> None:
        self.value, self.is_constant = tensor if is_number(tensor) else None, is_constant
        if tensor is None:
            self.spec = _described(element, shape, stride, layout_tag)
        elif any(given is not None for given in (element, shape, stride, layout_tag)):
            raise ops.OperandError("A Tensor takes either `tensor` or a description of one, but got both.")
        elif isinstance(tensor, Tensor):
            self.value, self.is_constant, self.spec = tensor.value, tensor.is_constant, tensor.spec
        elif is_number(tensor):
            self.spec = ops.TensorSpec((1,), "f32")
        else:
            layout = layout_of(as_tensor(tensor, "The example"))
            self.spec = ops.TensorSpec(layout.shape, tensor.dtype, layout.strides)

    element = property(lambda self: data_type(self.spec.dtype))
    shape = property(lambda self: self.spec.shape)
    stride = property(lambda self: layout_of(self.spec).strides)
    rank = property(lambda self: len(self.spec.shape))

    def __repr__(self) -> str:
        return f"Tensor(element={self.element}, shape={self.shape}, stride={self.stride})"


def _described(element: Any, shape: Sequence[int] | None, stride: Any, layout_tag: Any) -> ops.TensorSpec:
    if element is None or shape is None or (stride is None) == (layout_tag is None):
        raise ops.OperandError("A Tensor needs `tensor`, or `element`, `shape` and one of `stride` and `layout_tag`.")
    if layout_tag not in (None, LayoutType.RowMajor, LayoutType.ColumnMajor):
        raise ops.OperandError(f"layout_tag is {layout_tag!r}. Use LayoutType.RowMajor or LayoutType.ColumnMajor.")
    spec = ops.TensorSpec(shape, element, stride)
    if spec.names:
        raise ops.OperandError(f"A Tensor's sizes must be integers, but {spec.names[0]!r} is not.")
    if layout_tag == LayoutType.ColumnMajor and len(shape) >= 2:
        *batch, rows, _ = Layout.packed((*shape[:-2], shape[-1], shape[-2])).strides
        return ops.TensorSpec(shape, element, (*batch, 1, rows))
    return spec
