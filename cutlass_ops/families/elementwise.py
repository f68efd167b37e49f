"""The kernel that is only a formula."""

from __future__ import annotations

import math
from ctypes import c_int64
from dataclasses import dataclass, replace
from typing import Literal

from cutlass_ops.arguments.mirror import Array, Field, Member, Struct, struct
from cutlass_ops.arguments.operands import NUMBERS, KernelOperand, divisor, divisor_settings, pointer, setting, stride
from cutlass_ops.arguments.sources import LaunchArguments, Offset, ScalarValue
from cutlass_ops.arguments.symbolic import ceil_div
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.cpp import value_type
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.epilogues.fitting import INDEX_BUFFER
from cutlass_ops.families.family import Family
from cutlass_ops.families.fusion import Fusion, direct_visitor, operand_views
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Launch, Schedule, launch_arguments

Pattern = Literal["Packed", "Repeated", "Strided", "Crossing"]
"""How a tensor's elements lie along the last axis. A crossing one is contiguous along the axis before it."""

SIDE = 64
"""Of a tile."""

_SHARED_BYTES = 48 * 1024
_MAX_ARGUMENT_BYTES = 32764
_MIN_SIDE = 8
"""With a shorter axis most of a tile would be empty, and the caches serve the strides well enough."""
_MAX_ODD_ALIGNMENT = 4
"""In bytes."""
_MAX_UNROLLED_COST = 256
"""Of all of a thread's copies of the formula. A long one hides the loads' latency without unrolling."""


@dataclass(frozen=True)
class ElementwiseKernel(DirectKernel):
    visitor: Visitor
    patterns: tuple[Pattern, ...]
    """One for each operand."""
    rank: int
    vector: int
    unroll: int
    has_short_vectors: bool

    namespace = "elementwise"
    threads = 256
    uses_cutlass = False

    @property
    def is_tiled(self) -> bool:
        return "Crossing" in self.patterns

    @property
    def name(self) -> str:
        return f"cutlass_ops_elementwise_{'tiles' if self.is_tiled else 'vectors'}_of_{self.vector}"

    def mirror(self) -> Struct:
        return elementwise_arguments(self.visitor.operands, self.rank)

    def types(self) -> str:
        walk = (self.rank, self.vector, self.unroll, self.threads, str(self.has_short_vectors).lower())
        members = "".join(f"  {member_type(operand, self.rank)} {operand.name};\n" for operand in self.visitor.operands)
        return f"""\
using Walk = WalkOf<{", ".join(map(str, walk))}>;

struct Arguments {{
  Space<{self.rank}> space;
{members}}};"""

    def device_code(self) -> str:
        return self.visitor.definition()

    def body(self) -> str:
        nodes = "".join(
            f",\n      {node_of(operand, self.patterns[number], number)}"
            for number, operand in enumerate(self.visitor.operands)
        )
        walk = "tiles" if self.is_tiled else "vectors"
        return f"Walk::{walk}(arguments.space, [](auto&&... values) {{ formula(values...); }}{nodes});"


def member_type(operand: KernelOperand, rank: int) -> str:
    if operand.kind == "number":
        return value_type(operand.dtype.kind, operand.dtype)
    return f"Counter<{rank}>" if operand.kind == "index" else f"Tensor<{operand.dtype.short}, {rank}>"


def node_of(operand: KernelOperand, pattern: Pattern, number: int, wrapper: str = "") -> str:
    """C++ that makes an operand. A load may be the last template argument of a `wrapper`, whose text ends before it."""
    argument = f"{{}}, arguments.{operand.name}"
    if operand.kind in ("number", "index"):
        kind = "Index<Walk>" if operand.kind == "index" else f"Number<{member_type(operand, 0)}>"
        return f"{kind}{{{argument}}}"
    memory = f"Walk, {operand.dtype.short}, k{pattern}, {number}"
    if operand.kind == "store":
        return f"Store<{memory}, {value_type(operand.dtype.kind, operand.dtype)}>{{{{{argument}}}}}"
    return f"{wrapper}Load<{memory}>>{{{{{{{argument}}}}}}}" if wrapper else f"Load<{memory}>{{{{{argument}}}}}"


def _strides(operand: str, rank: int) -> Array:
    return Array(tuple(stride(operand, dim) for dim in range(rank)))


def tensor_member(operand: str, rank: int) -> Struct:
    return struct("Tensor", data=pointer(operand), strides=_strides(operand, rank))


def member_of(operand: KernelOperand, rank: int) -> Member:
    if operand.kind == "number":
        return Field(NUMBERS[operand.dtype], ScalarValue(operand.name))
    if operand.kind == "index":
        return struct("Counter", first=Field(c_int64, Offset(operand.name)), strides=_strides(operand.name, rank))
    return tensor_member(operand.name, rank)


def elementwise_arguments(operands: tuple[KernelOperand, ...], rank: int) -> Struct:
    extents = {name: setting(name, c_int64) for name in ("steps", "rows", "columns")}
    space = struct("Space", **extents, along=Array(tuple(divisor(f"along{axis}") for axis in range(1, rank))))
    return struct(
        "ElementwiseArguments", space=space, **{operand.name: member_of(operand, rank) for operand in operands}
    )


def _crossing_axis(view: View) -> int | None:
    """The long axis that it is contiguous along, if that is not the last. Only speed depends on it."""
    view = view.example()
    if view.buffer == INDEX_BUFFER or view.strides[-1] in (0, 1) or view.shape[-1] < _MIN_SIDE:
        return None
    return next((dim for dim in range(view.rank) if view.strides[dim] == 1 and view.shape[dim] >= _MIN_SIDE), None)


def pattern_of(view: View) -> Pattern:
    return "Packed" if view.strides[-1] == 1 else "Strided" if view.strides[-1] else "Repeated"


def tensors_of(fusion: Fusion) -> dict[str, View]:
    return {name: view for name, view in operand_views(fusion).items() if view.buffer != INDEX_BUFFER}


def loading_visitor(fusion: Fusion) -> Visitor:
    """In which every input that lies in memory is of one kind, whatever it is broadcast along."""
    visitor, tensors = direct_visitor(fusion), tensors_of(fusion)
    inputs = (replace(operand, kind="load") if operand.name in tensors else operand for operand in visitor.inputs)
    return replace(visitor, inputs=tuple(inputs))


def _line_alignment(view: View) -> int:
    return view.narrowed(-1, 0, MAX_ALIGNMENT).alignment("row")


def _patterns(views: dict[str, View], outputs: list[View]) -> dict[str, Pattern]:
    """An input whose lines start anywhere is read as a strided one, so that aligned outputs keep their vectors."""
    is_aligned = all(view.strides[-1] == 1 and _line_alignment(view.example()) == MAX_ALIGNMENT for view in outputs)
    patterns: dict[str, Pattern] = {}
    room = _SHARED_BYTES
    for name, view in views.items():
        size = SIDE * SIDE * view.dtype.bytes
        if _crossing_axis(view) == view.rank - 2 and size <= room:
            patterns[name], room = "Crossing", room - size
        elif is_aligned and view.strides[-1] == 1 and _line_alignment(view.example()) <= _MAX_ODD_ALIGNMENT:
            patterns[name] = "Strided"
        else:
            patterns[name] = pattern_of(view)
    return patterns


def vector_for(views: dict[str, View], patterns: dict[str, Pattern]) -> int:
    """The elements in 16 bytes of the widest type, or as many as every contiguous line's start is aligned to."""
    count = MAX_ALIGNMENT // max(
        (v.dtype.bytes for name, v in views.items() if patterns[name] != "Repeated"), default=1
    )
    for name, view in views.items():
        if patterns[name] in ("Packed", "Crossing"):
            lines = view if patterns[name] == "Packed" else view.transposed()
            count = min(count, _line_alignment(lines) // view.dtype.bytes)
    return count if {"Packed", "Crossing"} & set(patterns.values()) else 1


class ElementwiseFamily(Family[Fusion]):
    """Its problem's views are in the first output's memory order, and have at least two axes."""

    def __init__(self, problem: Fusion, asked: Config, gpu: Gpu) -> None:
        rank = problem.outputs[0].view.rank
        if (axis := next((a for a in map(_crossing_axis, problem.views) if a is not None), None)) is not None:
            order = [*(dim for dim in range(rank - 1) if dim != axis), axis, rank - 1]
            problem = problem.with_views(lambda view: view.arranged(order))
        super().__init__(problem, asked, gpu)
        self._shape = problem.outputs[0].view.shape
        self._kernel = self._only_kernel()

    def _only_kernel(self) -> ElementwiseKernel:
        views, visitor, (*_, rows, columns) = tensors_of(self.problem), loading_visitor(self.problem), self._shape
        patterns = _patterns(views, [output.view for output in self.problem.outputs])
        vector, cost = vector_for(views, patterns), self.problem.formula.cost
        return ElementwiseKernel(
            self.gpu.arch,
            visitor,
            tuple(patterns.get(operand.name, "Repeated") for operand in visitor.operands),
            len(self._shape),
            vector,
            max(min(4 if vector <= 2 else 2, _MAX_UNROLLED_COST // (vector * (cost + 1))), 1),
            columns % vector != 0 or ("Crossing" in patterns.values() and rows % vector != 0),
        )

    def _steps(self) -> tuple[list[int], int]:
        """Along each axis, and the blocks that take them."""
        kernel, (*outer, rows, columns) = self._kernel, self._shape
        if kernel.is_tiled:
            return (along := [*outer, ceil_div(rows, SIDE), ceil_div(columns, SIDE)]), math.prod(along)
        along = [*outer, rows, ceil_div(columns, kernel.vector)]
        return along, ceil_div(math.prod(along), kernel.threads * kernel.unroll)

    def kernel(self, config: Config) -> ElementwiseKernel:
        return self._kernel

    def objection(self, config: Config) -> str | None:
        count = len(self._kernel.visitor.operands)
        if self._steps()[1] >= 2**31 or 8 * (len(self._shape) + 1) * (count + 3) > _MAX_ARGUMENT_BYTES:
            return f"{count} operands of shape {self._shape} are more than one launch can take"
        return None

    def launches(self, schedule: Schedule, config: Config) -> None:
        (along, blocks), (*_, rows, columns) = self._steps(), self._shape
        settings = {BLOCKS: blocks, "steps": math.prod(along), "rows": rows, "columns": columns}
        for dim in range(1, len(along)):
            settings |= divisor_settings(f"along{dim}", along[dim])
        schedule.launches.append(
            Launch(self._kernel, launch_arguments(self.problem, LaunchArguments(settings, {}), {}))
        )
