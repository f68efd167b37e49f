"""An epilogue tied to the buffers of one call, with every operand laid along the accumulator's axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cutlass_ops.arguments.dtypes import F32, F64, DType
from cutlass_ops.arguments.operands import KernelOperand, OperandKind, Reduction
from cutlass_ops.arguments.sources import Value
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.formula import Formula
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.epilogue import Pairing
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.epilogues.graph import Input, Node

Branch = Literal["accumulator", "left", "right"]

_LOADS: dict[tuple[bool, bool], OperandKind] = {
    (False, False): "scalar",
    (False, True): "row",
    (True, False): "column",
    (True, True): "load",
}
_REDUCTIONS: dict[tuple[bool, ...], OperandKind] = {
    (True, False): "to_row",
    (False, True): "to_column",
    (True, True): "to_scalar",
}


class FusionInput(NamedTuple):
    """One parameter of the formula."""

    name: str
    dtype: DType
    origin: View | Branch | Value
    is_read: bool = True


class FusionOutput(NamedTuple):
    """One result of the formula."""

    name: str
    view: View
    """Of the value's full shape, with stride 0 along what is reduced."""
    reduction: Reduction | None = None
    reduced: tuple[bool, bool, bool] = (False, False, False)
    """Whether the batches, the rows and the columns are."""
    partial: DType = F32


@dataclass(frozen=True)
class Fusion:
    inputs: tuple[FusionInput, ...]
    outputs: tuple[FusionOutput, ...]
    formula: Formula
    pairing: Pairing | None = None

    @property
    def views(self) -> list[View]:
        return [s.origin for s in self.inputs if isinstance(s.origin, View)] + [output.view for output in self.outputs]

    def with_views(self, change: Callable[[View], View]) -> Fusion:
        inputs = [s._replace(origin=change(s.origin)) if isinstance(s.origin, View) else s for s in self.inputs]
        outputs = [output._replace(view=change(output.view)) for output in self.outputs]
        return Fusion(tuple(inputs), tuple(outputs), self.formula, self.pairing)

    def example(self) -> Fusion:
        return self.with_views(View.example) if any(view.example() is not view for view in self.views) else self

    def transposed(self) -> Fusion:
        """For the transposed product. Rows, columns and indices are all strides, so the formula stays."""
        fusion = self.with_views(View.transposed)
        outputs = (s._replace(reduced=(s.reduced[0], s.reduced[2], s.reduced[1])) for s in fusion.outputs)
        return Fusion(fusion.inputs, tuple(outputs), self.formula, self.pairing)


def storing_accumulator(view: View) -> Fusion:
    """The epilogue that writes the product as it is."""
    node = Node(Input("in_accum"), (), (), view.dtype)
    formula = Formula((node,), (0,), F64 if view.dtype is F64 else F32, is_fast=False)
    return Fusion((FusionInput("in_accum", view.dtype, "accumulator"),), (FusionOutput("out_0", view),), formula)


def _input(source: FusionInput) -> KernelOperand:
    origin = source.origin
    if not isinstance(origin, View):
        return KernelOperand(source.name, origin if isinstance(origin, str) else "number", source.dtype)
    kind = "index" if origin.buffer == INDEX_BUFFER else _LOADS[bool(origin.strides[-2]), bool(origin.strides[-1])]
    return KernelOperand(source.name, kind, source.dtype)


def _output(output: FusionOutput) -> KernelOperand:
    # Merging a batch of single rows into M can leave nothing to reduce along either axis.
    if output.reduction is None or not any(output.reduced[1:]):
        return KernelOperand(output.name, "store", output.view.dtype.storage)
    return KernelOperand(
        output.name,
        _REDUCTIONS[output.reduced[1:]],
        output.view.dtype.storage,
        reduction=output.reduction,
        partial=output.partial,
    )


def direct_visitor(fusion: Fusion) -> Visitor:
    """With operands that work in either generation, for any strides."""
    return Visitor(tuple(map(_input, fusion.inputs)), tuple(map(_output, fusion.outputs)), fusion.formula)


def operand_views(fusion: Fusion) -> dict[str, View]:
    loads = {source.name: source.origin for source in fusion.inputs if isinstance(source.origin, View)}
    return loads | {output.name: output.view for output in fusion.outputs}


def main_output(fusion: Fusion) -> FusionOutput | None:
    """The first full-size output, whose layout steers the kernel."""
    return next((output for output in fusion.outputs if output.reduction is None), None)
