"""An epilogue tied to the buffers of one call, with every operand laid along the accumulator's axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from cutlass_ops.arguments.dtypes import F32, F64, DType
from cutlass_ops.arguments.operands import ColumnRanges, KernelOperand, OperandKind, QuantizedPart, Reduction
from cutlass_ops.arguments.sources import Deferred, Value
from cutlass_ops.arguments.views import Layout, View
from cutlass_ops.emitter.formula import Formula
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.epilogue import Pairing
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.epilogues.graph import Input, Node, Shift
from cutlass_ops.epilogues.operations import OPERATIONS

Branch = Literal["accumulator", "left", "right", "shifted"]

_LOADS: dict[tuple[bool, bool], OperandKind] = {
    (False, False): "scalar",
    (False, True): "row",
    (True, False): "column",
    (True, True): "load",
}
_ACROSS: dict[Layout, Layout] = {"row": "column", "column": "row"}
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
    shift: Shift | None = None
    cycle: tuple[int, ...] = ()
    """If its columns repeat: their period, their number and their stride. The view then has a column stride of 0."""

    @property
    def own_columns(self) -> View | None:
        if not self.cycle or not isinstance(view := self.origin, View):
            return None
        return replace(view, shape=(*view.shape[:-1], self.cycle[1]), strides=(*view.strides[:-1], self.cycle[2]))


class FusionOutput(NamedTuple):
    """One result of the formula."""

    name: str
    view: View
    """Of the value's full shape, with stride 0 along what is reduced."""
    reduction: Reduction | None = None
    reduced: tuple[bool, bool, bool] = (False, False, False)
    """Whether the batches, the rows and the columns are."""
    partial: DType = F32
    columns: ColumnRanges | None = None
    """If it stores only these. The view then has a column stride of 0."""
    column_strides: tuple[int, ...] = ()
    """From one of those ranges to the next, and along one."""
    quantized: QuantizedPart | None = None
    """For the scales, the view's stride along the blocks is from one of them to the next."""
    blocks: Layout | None = None
    """Whether those lie along the rows or along the columns."""

    @property
    def own_columns(self) -> View | None:
        """With the ranges among its batches, if their strides allow that."""
        if self.columns is None or self.view.rank < 3:
            return None
        view, heads = self.view.arranged([-3, -2, -1]), self.columns.heads
        between = view.strides[0] if heads == 1 else self.column_strides[0]
        if view.shape[0] != 1 and view.strides[0] != heads * between:
            return None
        shape = (view.shape[0] * heads, view.shape[1], self.columns.width)
        return replace(view, shape=shape, strides=(between, view.strides[1], self.column_strides[1]))


class RowTotal(NamedTuple):
    """A reduction of each row that the formula goes on with."""

    reduction: Reduction
    partial: DType
    phase: int
    """How many totals it has to wait for, one after another."""


@dataclass(frozen=True)
class Fusion:
    inputs: tuple[FusionInput, ...]
    outputs: tuple[FusionOutput, ...]
    formula: Formula
    pairing: Pairing | None = None
    totals: tuple[RowTotal, ...] = ()
    """The formula reads each as `total_of` its number, and its last results are their terms."""

    @property
    def moves_columns(self) -> bool:
        return any(source.shift or source.cycle for source in self.inputs) or any(
            output.columns for output in self.outputs
        )

    @property
    def quantizes(self) -> bool:
        return any(output.quantized for output in self.outputs)

    @property
    def fetched(self) -> set[str]:
        """The buffers that it reads at other positions than their views say. The call's numbers are among them."""
        cycled = {view.buffer for source in self.inputs if (view := source.own_columns)}
        return cycled | {source.origin.name for source in self.inputs if isinstance(source.origin, Deferred)}

    def only(self, outputs: Sequence[FusionOutput]) -> Fusion:
        """With some of its outputs, which are known by their names."""
        nodes = dict(zip((output.name for output in self.outputs), self.formula.results, strict=True))
        formula = replace(self.formula, results=tuple(nodes[output.name] for output in outputs))
        return replace(self, outputs=tuple(outputs), formula=formula)

    @property
    def views(self) -> list[View]:
        return [s.origin for s in self.inputs if isinstance(s.origin, View)] + [output.view for output in self.outputs]

    def with_views(self, change: Callable[[View], View]) -> Fusion:
        inputs = [s._replace(origin=change(s.origin)) if isinstance(s.origin, View) else s for s in self.inputs]
        outputs = [output._replace(view=change(output.view)) for output in self.outputs]
        return Fusion(tuple(inputs), tuple(outputs), self.formula, self.pairing, self.totals)

    def example(self) -> Fusion:
        return self.with_views(View.example) if any(view.example() is not view for view in self.views) else self

    def transposed(self) -> Fusion:
        """For the transposed product. Rows, columns and indices are all strides, so the formula stays."""
        fusion = self.with_views(View.transposed)
        outputs = (
            s._replace(reduced=(s.reduced[0], s.reduced[2], s.reduced[1]), blocks=s.blocks and _ACROSS[s.blocks])
            for s in fusion.outputs
        )
        return Fusion(fusion.inputs, tuple(outputs), self.formula, self.pairing)


def total_of(number: int) -> str:
    return f"total_{number}"


def storing_accumulator(view: View) -> Fusion:
    """The epilogue that writes the product as it is."""
    node = Node(Input("in_accum"), (), (), view.dtype)
    formula = Formula((node,), (0,), F64 if view.dtype is F64 else F32, is_fast=False)
    return Fusion((FusionInput("in_accum", view.dtype, "accumulator"),), (FusionOutput("out_0", view),), formula)


def adding(fusion: Fusion, sums: View) -> Fusion:
    """The same epilogue, on the accumulator plus a matrix."""
    nodes, end = [*fusion.formula.nodes], len(fusion.formula.nodes)
    at = next(index for index, node in enumerate(nodes) if node.op == Input("in_accum"))
    nodes += [nodes[at], nodes[at]._replace(op=Input("in_sums"))]
    nodes[at] = nodes[at]._replace(op=OPERATIONS["add"], inputs=(end, end + 1))
    inputs = (*fusion.inputs, FusionInput("in_sums", sums.dtype, sums))
    return replace(fusion, inputs=inputs, formula=replace(fusion.formula, nodes=tuple(nodes)))


def _input(source: FusionInput) -> KernelOperand:
    origin = source.origin
    if not isinstance(origin, View):
        constants = (source.shift.distance, source.shift.group) if source.shift else ()
        return KernelOperand(
            source.name, origin if isinstance(origin, str) else "number", source.dtype, constants=constants
        )
    if source.cycle:
        return KernelOperand(source.name, "tma_load", source.dtype, constants=source.cycle[:1])
    kind = "index" if origin.buffer == INDEX_BUFFER else _LOADS[bool(origin.strides[-2]), bool(origin.strides[-1])]
    return KernelOperand(source.name, kind, source.dtype)


def _output(output: FusionOutput) -> KernelOperand:
    if output.columns is not None:
        return KernelOperand(output.name, "window", output.view.dtype.storage, constants=output.columns)
    # Merging a batch of single rows into M can leave nothing to reduce along either axis.
    if output.reduction is None or not any(output.reduced[1:]):
        kind: OperandKind = "scales" if output.quantized == "scale" else "store"
        return KernelOperand(output.name, kind, output.view.dtype.storage, blocks=output.blocks)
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


def own_columns(fusion: Fusion) -> dict[str, View]:
    operands: list[FusionInput | FusionOutput] = [*fusion.inputs, *fusion.outputs] if fusion.moves_columns else []
    return {each.name: view for each in operands if (view := each.own_columns)}


def main_output(fusion: Fusion) -> FusionOutput | None:
    """The first full-size output, whose layout steers the kernel."""
    return next((s for s in fusion.outputs if not (s.reduction or s.columns or s.quantized == "scale")), None)
