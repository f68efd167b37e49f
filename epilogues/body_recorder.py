"""The state of the trace of a whole function, which starts from no accumulator and may make one."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutlass_ops.arguments.dtypes import F64, DType
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues import results, shaping
from cutlass_ops.epilogues.applying import apply, as_traced
from cutlass_ops.epilogues.diagnostics import current_line, located
from cutlass_ops.epilogues.graph import Access, Cast
from cutlass_ops.epilogues.recorder import Recorder
from cutlass_ops.epilogues.sizes import ACCUMULATOR, Arithmetic, Dim, SizeExpression, broadcast_shapes, shapes_of
from cutlass_ops.epilogues.traces import stand_in
from cutlass_ops.epilogues.values import Reduced, Size, Traced

CHANNELS_FIRST = (0, 3, 1, 2)

RECORDER: contextvars.ContextVar[BodyRecorder | None] = contextvars.ContextVar("recorder", default=None)


def is_tracing() -> bool:
    return RECORDER.get() is not None


def current_recorder(what: str) -> BodyRecorder:
    if (recorder := RECORDER.get()) is None:
        raise EpilogueError(f"{what} has a meaning only in the body of an `@ops.jit` function.")
    return recorder


@dataclass(frozen=True)
class Product:
    """Of two operands as they lie in memory. Each comes with the rank that it is used at."""

    a: tuple[Access, int]
    b: tuple[Access, int]
    window: tuple[Any, ...] | None = None
    """Makes it a convolution: the stride, the padding, the dilation and the groups."""


Measuring = Callable[[Product, Mapping[str, View]], View]
"""Checks a product's operands, and gives the shape and the type that the function sees it in."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """What the function gets for a parameter that is annotated `ops.ptr`."""

    name: str


class BodyRecorder(Recorder):
    def __init__(
        self,
        views: Mapping[str, View],
        real: DType,
        torch: Any,
        measure: Measuring | None,
        sizes: Mapping[str, SizeExpression],
    ) -> None:
        """Without `measure`, the function may neither hold a product nor assign to its parameters."""
        self.views, self._shapes = dict(views), shapes_of(views)
        super().__init__(self._shapes, real, torch)
        self._measure, self._sizes = measure, sizes
        self.product: Product | None = None
        self._product_line = ""
        self.tensors: dict[str, Traced] = {}
        """Each tensor parameter's stand-in, which an assignment changes."""
        self.reductions: dict[str, Reduced] = {}
        """Those that were assigned to parameters."""
        self.made: dict[str, TensorSpec] = {}
        """The shape that each pointer was given."""
        self.tile: Any = None

    def named_size(self, name: str) -> int | Size:
        if name not in self._sizes:
            raise EpilogueError(f"The size {name} is in no annotation of this function, so it has no value.")
        size = self._sizes[name]
        return size if isinstance(size, int) else Size(self, size)

    def add_tensor(self, view: View, axes: tuple[int, ...] | None = None) -> Traced:
        self.views[view.buffer], self._shapes[view.buffer] = view, view.shape
        self.real = F64 if view.dtype is F64 else self.real
        return stand_in(self, view.buffer, view, axes)

    def make_tensor(self, pointer: Pointer, spec: TensorSpec) -> Traced:
        if self.made.setdefault(pointer.name, spec) != spec:
            raise EpilogueError(f"{pointer.name} was already made a tensor of another shape. Pass the address twice.")
        if pointer.name not in self.tensors:
            self.tensors[pointer.name] = self.add_tensor(spec.view(pointer.name, {}))
        return self.tensors[pointer.name]

    def assign(self, target: Any, value: Any) -> None:
        name = next((name for name, tensor in self.tensors.items() if tensor is target), None)
        if name is None and isinstance(target, Traced) and self._measure is not None:
            self._overwrite(target, value, target.element)
        elif self._measure is None or name is None:
            super().assign(target, value)
        elif isinstance(value, Reduced):
            self.reductions[name] = value
            target.invalidate()
        else:
            self.reductions.pop(name, None)
            self._overwrite(target, value, self.views[name].dtype.storage)

    def _overwrite(self, target: Traced, value: Any, dtype: DType) -> None:
        value = results.cast(as_traced(value, self), dtype)
        target.overwrite(Traced(self, value.node, broadcast_shapes(target.sizes, value.sizes)))

    def multiply(self, spelling: str, *args: Any, **kwargs: Any) -> Any:
        if self._measure is None:
            raise EpilogueError(f"Elementwise cannot hold `{spelling}`. Use `@ops.jit`, or a Gemm or Conv2d plan.")
        forms: dict[str, Callable[..., Any]] = dict.fromkeys(("matmul", "mm", "bmm"), self._matmul)
        forms |= {"linear": self._linear, "addmm": self._addmm, "conv2d": self._conv2d}
        if spelling not in forms:
            raise EpilogueError(f"`{spelling}` cannot be traced. Write the product with `@`, `F.linear` or `F.conv2d`.")
        return forms[spelling](*args, **kwargs)

    def _matmul(self, a: Any, b: Any) -> Traced:
        a, b = as_traced(a, self), as_traced(b, self)
        is_row, is_column = a.ndim == 1, b.ndim == 1
        left, right = shaping.unsqueeze(a, 0) if is_row else a, shaping.unsqueeze(b, 1) if is_column else b
        result = self._accumulate(left, right, None)
        result = shaping.squeeze(result, -2) if is_row else result
        return shaping.squeeze(result, -1) if is_column else result

    def _linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        product = self._matmul(x, shaping.numpy_transpose(as_traced(weight, self)))
        return product if bias is None else apply("add", product, bias)

    def _addmm(self, x: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        product = apply("mul", alpha, self._matmul(mat1, mat2))
        return apply("add", product, apply("where", apply("ne", beta, 0), apply("mul", beta, x), 0))

    def _conv2d(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> Any:
        def settled(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(settled, value))
            return value.__index__() if hasattr(value, "__index__") else value

        window = settled((stride, padding, dilation, groups))
        product = self._accumulate(as_traced(x, self), as_traced(weight, self), window)
        return product if bias is None else apply("add", product, as_traced(bias, self)[:, None, None])

    def _in_memory(self, value: Traced, which: str) -> tuple[Access, int]:
        if self.accumulator_accesses(value.node):
            raise self._second_product()
        op, inputs, _ = self.nodes[value.node]
        while isinstance(op, Cast) and value.stored is op.dtype:  # To its own type
            op, inputs, _ = self.nodes[inputs[0]]
        if not isinstance(op, Access) or not isinstance(op.source, str):
            raise EpilogueError(
                f"This needs two plans: the product's {which} operand is computed, and a kernel reads it from memory."
                " Cut the function before this line, and pass the operand as an argument."
            )
        for axis, size in zip(op.padded(value.ndim), value.sizes, strict=True):
            stored: SizeExpression = 1 if axis is None else Dim(op.source, axis.dim)
            for _ in axis.parts if axis else ():
                stored = Arithmetic("//", stored, 2)
            self.require(
                size, stored, "A product's operand is expanded from {right} to {left}. Expand it before the call."
            )
        return op, value.ndim

    def _second_product(self) -> EpilogueError:
        return EpilogueError(
            located("This needs two plans, as a kernel has one product. The first one is at", self._product_line)
            + "\nCut the function before the second, below. For a gated layer, join the two weights and `chunk` the"
            " one product."
        )

    def _accumulate(self, a: Traced, b: Traced, window: tuple[Any, ...] | None) -> Traced:
        assert self._measure is not None
        product = Product(self._in_memory(a, "first"), self._in_memory(b, "second"), window)
        if self.product not in (None, product):
            raise self._second_product()
        self.product, self._product_line = product, current_line()
        self.axes = None if window is None else CHANNELS_FIRST
        return self.add_tensor(replace(self._measure(product, self.views), buffer=ACCUMULATOR), self.axes)
