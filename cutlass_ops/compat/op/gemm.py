"""The matrix product."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.compat.backend.library import TensorDescription
from cutlass_ops.compat.backend.operation import spec_of
from cutlass_ops.compat.backend.settings import Arguments, Call, Settings
from cutlass_ops.compat.enums import LayoutType
from cutlass_ops.compat.epilogue.visitor import Visitor
from cutlass_ops.compat.op.op import OperationBase, read_layout
from cutlass_ops.compat.tensors import as_scalar, as_tensor, layout_of

_TYPICAL_SIDE, _TYPICAL_DEPTH = 4096, 1024


def _product_shape(a: Any, b: Any) -> tuple[int, ...]:
    left, right = tuple(a.shape), tuple(b.shape)
    try:
        return (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    except (IndexError, ValueError):
        raise ops.OperandError(
            f"A has shape {left} and B {right}, but they must be (..., M, K) and (..., K, N), with batch axes that"
            " broadcast."
        ) from None


class MatrixPlan(OperationBase):
    """The constructor of `Gemm` and `GroupedGemm`."""

    _KIND: ClassVar[str]

    def __init__(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: Any = 1.0,
        beta: Any = 0.0,
        element_accumulator: Any = None,
        element: Any = None,
        layout: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        layout_A: Any = None,
        layout_B: Any = None,
        layout_C: Any = None,
        cc: int | None = None,
        kernel_cc: int | None = None,
    ) -> None:
        """Each operand's type and layout come from its tensor, else its own keyword, else `element` and `layout`."""
        declared = zip("ABC", (A, B, C), (layout_A, layout_B, layout_C), strict=True)
        layouts = [read_layout(*given, layout) for given in declared]
        elements, factors = (element_A, element_B, element_C, element_D), (alpha, beta)
        super().__init__(
            self._KIND, (A, B, C, D), elements, element, layouts, element_accumulator, factors, cc, kernel_cc
        )

    def _typical_operands(self, a: TensorDescription, b: TensorDescription, c: TensorDescription) -> dict[str, Any]:
        m, n, k = _TYPICAL_SIDE, _TYPICAL_SIDE, _TYPICAL_DEPTH
        return {"A": spec_of(a, (m, k)), "B": spec_of(b, (k, n)), "C": spec_of(c, (m, n))}

    def _matrix(self, name: str, given: Any) -> Any:
        tensor = self._operand(name, given)
        if tensor is not None and self._layouts[min("ABCD".index(name), 2)] == LayoutType.ColumnMajor:
            shape, strides = layout_of(tensor)
            if len(shape) >= 2 and min(shape[-2:]) > 1 and strides[-1] == 1:
                raise ops.OperandError(
                    f"{name} is declared ColumnMajor, but the tensor is row-major, so it could mean either of two"
                    " matrices. Declare it RowMajor; or if its memory holds the columns, pass"
                    f" `{name}.reshape({shape[-1]}, {shape[-2]}).T`.",
                )
        return tensor


class Gemm(MatrixPlan):
    """`D = activation(alpha * A @ B + beta * C)`, or a visitor's formula."""

    _KIND = "gemm"

    def run(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: Any = None,
        beta: Any = None,
        sync: bool = True,
        print_module: bool = False,
        visitor_args: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> Arguments:
        """What is left out comes from the constructor. `visitor_args` has a visitor's operands and outputs."""
        a, b, settings = self._matrix("A", A), self._matrix("B", B), self._run_settings()
        if self._visitor is not None:
            call = self._visitor_call(settings, a, b, self._visitor_operands(visitor_args, C, D))
        elif visitor_args:
            raise ops.EpilogueError("`visitor_args` was passed, but the plan has no visitor. Set `epilogue_visitor`.")
        else:
            tensors = {"A": a, "B": b, "C": self._matrix("C", C), "D": self._matrix("D", D)}
            call = Call(settings, tensors | self._factors(alpha, beta))
        return Arguments(call, stream, sync, print_module)

    def _check_visitor(self, visitor: Any) -> None:
        if not isinstance(visitor, Visitor):
            raise ops.EpilogueError(f"epilogue_visitor is {visitor!r}, but must be what `epilogue.trace` returns.")

    def _visitor_operands(self, visitor_args: Any, C: Any, D: Any) -> dict[str, Any]:
        if not isinstance(visitor_args, Mapping | None):
            raise ops.OperandError(f"visitor_args is a {type(visitor_args).__name__}, but must be a dict by name.")
        # By this interface's convention, `run`'s own C and D count from SM90 on, and those of `visitor_args` before.
        own, named = {"C": C, "D": D}, visitor_args or {}
        sources = ({"C": self.C, "D": self.D}, *((named, own) if self.cc >= 90 else (own, named)))
        given = {name: value for source in sources for name, value in source.items() if value is not None}
        for name in self._visitor.names:
            if name not in given:
                raise ops.EpilogueError(f"The visitor needs {name!r}. Add it to `visitor_args`.")
        outputs = self._visitor.return_names
        return {name: (as_tensor if name in outputs else as_scalar)(given[name], name) for name in self._visitor.names}

    def _visitor_call(self, settings: Settings, a: Any, b: Any, given: Mapping[str, Any]) -> Call:
        dtype = max(as_dtype(a.dtype, "A's dtype"), as_dtype(b.dtype, "B's dtype"), key=lambda each: each.bytes)
        epilogue, arguments = self._visitor.bind(_product_shape(a, b), given, dtype)
        settings = replace(settings, activation=None, epilogue=epilogue, element_C=None, element_D=None)
        return Call(settings, {"A": a, "B": b, **arguments})

    def _typical_call(self, tensors: Sequence[TensorDescription] | None = None) -> Call:
        if self._visitor is None:
            return super()._typical_call(tensors)
        (a, b, _), (*batch, m, n) = tensors or self._tensor_descriptions(), self._visitor.accumulator
        left, right = spec_of(a, (m, _TYPICAL_DEPTH), batch), spec_of(b, (_TYPICAL_DEPTH, n), batch)
        return self._visitor_call(self._settings(), left, right, self._visitor.examples())
