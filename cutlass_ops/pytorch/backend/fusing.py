"""Chooses how much of a region its kernel computes, and writes that as a call of the operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from cutlass_ops.api.program import Program
from cutlass_ops.arguments.errors import Error
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.frameworks.torch_compile import example_size
from cutlass_ops.pytorch.backend.aten import (
    CAST,
    CONSTANTS,
    NARROW_FLOATS,
    RESHAPES,
    has_even_rows,
    is_element_wise,
    is_same_shape,
    is_stored,
    is_view,
    is_widening,
    name_of,
    on_meta,
    value_of,
)
from cutlass_ops.pytorch.backend.formulas import Steps
from cutlass_ops.pytorch.backend.operator import as_text, function_of
from cutlass_ops.pytorch.backend.regions import (
    Region,
    Spread,
    factors_of,
    find_regions,
    half_of,
    is_column_sum,
    spread_of,
)

_MAX_MATRICES, _MAX_DEPTH = 6, 64
"""That an epilogue reads and writes, since each takes shared memory from the mainloop; and of its arithmetic."""
_DEPTH_FOR_A_MATRIX = 256
"""This much of K takes longer than a 16-bit matrix of the product's shape takes to move."""
_FEW_ROWS, _MANY_ROWS, _LARGE_WEIGHT = 64, 1024, 2**22
"""Between the first two, cuBLAS's bare products with a large weight are a little faster than ours."""


class Operand(NamedTuple):
    node: Node
    shape: tuple[int, ...] | None
    """As `reshape` takes it. None for a tensor that is passed as it is, or channels-last if it has four axes."""


class Call(NamedTuple):
    region: Region
    text: str
    operands: list[Operand]
    results: list[Node]
    """The nodes that it replaces."""
    fused: list[str]
    """The names of the operations beside the product and its bias."""
    program: Program


def _dtype_name(node: Node) -> str:
    return str(value_of(node).dtype).removeprefix("torch.")


def _results(region: Region, claimed: Collection[Node]) -> list[Node]:
    """What the rest of the graph needs. A wide value is left to Inductor, unless that would store it too.

    So is a bool, which our threads would store one by one.
    """

    def is_worth_storing(node: Node) -> bool:
        if node in region.products or is_column_sum(node):
            return True
        if is_view(node) or value_of(node).dtype is torch.bool or (is_widening(node) and not is_stored(node)):
            return False
        is_for_later = any(user in claimed and user not in region.members for user in node.users)
        return value_of(node).dtype in NARROW_FLOATS or is_stored(node) or is_for_later

    needed, results = {node for node in region.members if not node.users.keys() <= region.members.keys()}, []
    for node in reversed(region.members):
        if node in needed and is_worth_storing(node):
            results.append(node)
        elif node in needed:
            needed.update(node.all_input_nodes)
    return results[::-1]


class _Writer:
    """From the nodes of a region to steps. If it `recomputes`, it also takes in what only feeds the epilogue."""

    def __init__(self, region: Region, claimed: Collection[Node], recomputes: bool) -> None:
        self._region, self._claimed, self._recomputes = region, claimed, recomputes
        self._values: dict[Any, list[int]] = {}
        self.steps, self.operands, self.matrices = Steps(), list[Operand](), list[Node]()
        a = self._input(factors_of(region.products[0])[0], None)
        for product, b in [(each, self._input(factors_of(each)[1], None)) for each in region.products]:
            self._values[product] = self._product(product, a, b)

    def _input(self, node: Node, shape: tuple[int, ...] | None) -> list[int]:
        """Each factor is an operand of its own, even if A is B."""
        if (operand := Operand(node, shape)) not in self.operands or len(self.operands) <= len(self._region.products):
            self.operands.append(operand)
            return self.steps.add("input", len(self.operands) - 1)
        return self.steps.add("input", self.operands.index(operand))

    def _product(self, product: Node, a: list[int], b: list[int]) -> list[int]:
        bias = factors_of(product)[2]
        if self._region.is_convolution:
            geometry = dict(zip(("stride", "padding", "dilation"), product.args[3:6], strict=True))
            return self.steps.add("convolution", a, b, None if bias is None else self._input(bias, None), **geometry)
        value = self.steps.add("mm", a, b)
        return value if bias is None else self.steps.add("add", value, self._beside(bias, product, 0))

    def member(self, node: Node, depth: int = 0) -> list[int]:
        if node not in self._values:
            if is_element_wise(node):
                self._values[node] = self._element_wise(node, depth)
            elif is_column_sum(node):
                summed = self.steps.add("to", self.member(node.args[0], depth), "float32")
                self._values[node] = self.steps.add("sum", summed, 0)
            elif half := half_of(node):
                self._values[node] = self.steps.add("half", self.member(half[0], depth), half[1])
            else:
                self._values[node] = self.member(node.args[0], depth)
        return self._values[node]

    def _element_wise(self, node: Node, depth: int, spread: Spread | None = None) -> list[int]:
        """With a `spread`, it is a cast of an operand."""
        if depth > _MAX_DEPTH:
            raise Error("its epilogue is too long")

        def read(arg: Node) -> list[int]:
            if spread:
                return self._operand(arg, spread, depth + 1)
            return self.member(arg, depth + 1) if arg in self._region.members else self._beside(arg, node, depth + 1)

        name, args = name_of(node), [read(arg) if isinstance(arg, Node) else arg for arg in node.args]
        if name in ("clone", "alias"):
            return args[0]
        return (
            self.steps.add("to", args[0], _dtype_name(node))
            if name == CAST
            else self.steps.add(name, *args, **node.kwargs)
        )

    def _beside(self, node: Node, user: Node, depth: int) -> list[int]:
        spread = spread_of(node, user, self._region.is_convolution)
        assert spread is not None
        if (node, spread) not in self._values:
            self._values[node, spread] = self._operand(node, spread, depth)
        return self._values[node, spread]

    def _is_same_operand(self, node: Node, spread: Spread) -> bool:
        """Whether its input, laid on the product, has the same elements in the same places."""
        before, after = value_of(node.args[0]), value_of(node)
        if spread != "all":
            return spread != "rows" or before.is_contiguous()
        if self._region.is_convolution:
            return is_same_shape(before.shape, after.shape)
        return is_same_shape(before.shape[-1:], after.shape[-1:]) and has_even_rows(before)

    def _operand(self, node: Node, spread: Spread, depth: int) -> list[int]:
        name, is_convolution = name_of(node), self._region.is_convolution
        if name in CONSTANTS and spread == "scalar" and not node.all_input_nodes:
            return self.steps.add("constant", node.args[-1], _dtype_name(node))
        if name in (*RESHAPES, "unsqueeze") and self._is_same_operand(node, spread):
            return self._operand(node.args[0], spread, depth)
        if is_widening(node) and self._is_same_operand(node, spread):
            return self._element_wise(node, depth, spread)
        is_free = self._recomputes and spread == "all" and node not in self._claimed and not is_stored(node)
        if (
            is_free
            and is_element_wise(node)
            and all(spread_of(each, node, is_convolution) for each in node.all_input_nodes)
        ):
            return self._element_wise(node, depth)
        columns = (-1, 1, 1) if is_convolution else (-1,)
        whole = None if is_convolution or spread != "all" else (-1, example_size(value_of(node).shape[-1]))
        count = len(self.operands)
        value = self._input(node, {"scalar": (), "columns": columns, "rows": (-1, 1), "all": whole}[spread])
        self.matrices += [node] * (spread == "all" and len(self.operands) > count)
        return self.steps.add("ne", value, 0) if value_of(node).dtype is torch.bool else value


def _spec(operand: Operand) -> TensorSpec:
    """At the sizes of the call that is being compiled."""
    example = on_meta(operand.node)
    if operand.shape is not None:
        example = example.reshape(operand.shape)
    elif example.ndim == 4:
        example = torch.empty_like(example, memory_format=torch.channels_last)
    return TensorSpec(example.shape, torch.uint8 if example.dtype is torch.bool else example.dtype, example.stride())


@functools.lru_cache(maxsize=256)
def _lowered(text: str, *specs: TensorSpec) -> Program:
    program = function_of(text).lower(*specs)
    if program.epilogue is None:
        raise Error("its epilogue does not fit one kernel")
    if any("_2x_" in kernel.name or "copy" in kernel.name for kernel in program.kernels):
        raise Error("its operands are not aligned to 16 bytes")
    return program


def _bare_objection(region: Region) -> str | None:
    if region.is_convolution:
        return "nothing fuses into it"
    a, b, _ = factors_of(region.products[0])
    is_close = _FEW_ROWS < example_size(value_of(a).shape[0]) < _MANY_ROWS
    is_large = example_size(value_of(b).numel()) >= _LARGE_WEIGHT
    return "nothing fuses into it, and cuBLAS is as fast at this M" if is_close and is_large else None


def _is_hidden(region: Region, matrices: list[Node], sums: int) -> bool:
    """Whether the mainloop leaves time to read and write them. A sum counts as a matrix."""
    shape = on_meta(factors_of(region.products[0])[1]).shape
    depth = math.prod(shape[1:]) if region.is_convolution else shape[0]
    is_narrow = all(value_of(node).element_size() <= 2 for node in matrices)
    return is_narrow and len(matrices) + sums <= max(2, depth // _DEPTH_FOR_A_MATRIX)


def _call(region: Region, results: list[Node], claimed: Collection[Node], recomputes: bool) -> Call:
    writer, width = _Writer(region, claimed, recomputes), value_of(region.products[0]).shape[-1:]
    plain = len(writer.steps.steps)

    def form(node: Node) -> str:
        return ("whole" if is_same_shape(value_of(node).shape[-1:], width) else "half") + " sums" * is_column_sum(node)

    text = as_text(writer.steps.steps, [(writer.member(node)[0], _dtype_name(node), form(node)) for node in results])
    written = [node for node in results if not is_column_sum(node)]
    if len(matrices := writer.matrices + written) > _MAX_MATRICES:
        raise Error("its epilogue has too many matrices")
    if not all(map(is_stored, written)) and not _is_hidden(region, matrices, len(results) - len(written)):
        raise Error("its epilogue would save no pass over memory")
    fused = writer.steps.names(results=[writer.member(node) for node in results], start=plain)
    if not fused and (reason := _bare_objection(region)):
        raise Error(reason)
    return Call(region, text, writer.operands, results, fused, _lowered(text, *map(_spec, writer.operands)))


def _calls(region: Region, claimed: Collection[Node], reasons: dict[Node, str]) -> Iterator[Call]:
    """With as much as fits, and otherwise for its bare products."""
    for recomputes in (True, False):
        try:
            yield _call(region, _results(region, claimed), claimed, recomputes)
            return
        except Error:
            continue
    for product in region.products:
        try:
            yield _call(Region([product], region.time, {product: [-1]}), [product], claimed, False)
        except Error as error:
            reasons[product] = str(error).partition("\n")[0]


def choose_calls(graph: Graph) -> tuple[list[Call], dict[Node, str]]:
    """With the reason for each product that is left. The graph stays as it is."""
    regions, reasons = find_regions(graph)
    claimed = {node for region in regions for node in region.members}
    return [call for region in regions for call in _calls(region, claimed, reasons)], reasons
