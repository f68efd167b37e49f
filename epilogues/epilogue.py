"""A graph as one kernel computes it: element by element, with every view pushed down into the operands' strides."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from cutlass_ops.arguments.dtypes import F64, I64, DType
from cutlass_ops.arguments.expressions import Shape
from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.ports import Reduction
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.diagnostics import Line
from cutlass_ops.epilogues.graph import Arange, Builder, Convert, Node, Op, Requirement, pruned, reachable
from cutlass_ops.epilogues.operations import OPERATIONS

Pairing = Literal["halves", "interleaved"]
PARTS: dict[Pairing, tuple[Part, Part]] = {"halves": ("first", "second"), "interleaved": ("even", "odd")}

_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


class Axis(NamedTuple):
    """What becomes of one axis of a tensor."""

    target: int | None
    """The kernel's axis that it runs along. With None, it has an extent of 1."""
    parts: tuple[Part, ...] = ()
    """The halves that are taken of it first, in turn."""


@dataclass(frozen=True)
class Load(Op):
    """Reads a tensor, with an entry for each of the tensor's axes."""

    source: str | Arange
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Output:
    name: str
    node: int
    dims: tuple[int | None, ...]
    """For each axis of the buffer, the accumulator's axis that it runs along."""
    extents: Shape
    """The value's shape before any reduction, in the accumulator's axis order."""
    dtype: DType
    """The one that PyTorch would give it."""
    is_cast: bool = False
    """Whether the function chose that type, with a final `.to(...)`."""
    is_paired: bool = False
    """Whether it is half as wide as the accumulator."""
    reduction: Reduction | None = None
    part: Part | None = None
    """After folding: the columns of its buffer that this output fills."""


@dataclass(frozen=True)
class Factors:
    """The operands of a product that the function itself holds, as they lie in memory."""

    a: tuple[Load, int]
    b: tuple[Load, int]
    """Each with the rank that it is used at."""
    window: tuple[Any, ...] | None
    shape: Shape
    """The accumulator's."""
    line: Line | None


@dataclass(frozen=True, eq=False)
class Epilogue:
    """It prints as straight-line Python, and draws itself in a notebook.

    Its nodes have no shapes, since each is one element. Without a product, the results' shape stands in for the
    accumulator's.
    """

    name: str
    parameters: tuple[str, ...]
    """The accumulator's name, or "" if there is none, and then the operands that were passed."""
    rank: int
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    returns_dict: bool
    pairing: Pairing | None
    requirements: tuple[Requirement, ...]
    axes: tuple[int, ...] | None = None
    """In a convolution: the order in which the function sees the axes of the accumulator, whose last is channels."""
    factors: Factors | None = None

    @cached_property
    def loads(self) -> tuple[tuple[Load, ...], ...]:
        """For each output, the tensors that it reads."""
        below = ((self.nodes[index].op for index in reachable(self.nodes, [output.node])) for output in self.outputs)
        return tuple(tuple(op for op in ops if isinstance(op, Load)) for ops in below)

    @cached_property
    def has_doubles(self) -> bool:
        return any(node.dtype is F64 for node in self.nodes)

    def __str__(self) -> str:
        from cutlass_ops.epilogues.printing import as_text

        return as_text(self)

    __repr__ = __str__

    def _repr_svg_(self) -> str:
        from cutlass_ops.epilogues.drawing import as_svg

        return as_svg(self)


def compacted(nodes: Sequence[Node], outputs: Sequence[Output]) -> tuple[tuple[Node, ...], tuple[Output, ...]]:
    kept, number = pruned(nodes, (output.node for output in outputs))
    return kept, tuple(replace(output, node=number[output.node]) for output in outputs)


def _copied(builder: Builder, epilogue: Epilogue, part: Part | None) -> list[int]:
    """Adds every node again, for one part of the columns or for all. Returns their new indices."""
    copies: list[int] = []
    for op, inputs, shape, dtype in epilogue.nodes:
        if part is not None and isinstance(op, Load):
            axes = (Axis(a.target, (*a.parts, part)) if a.target == epilogue.rank - 1 else a for a in op.axes)
            op = Load(op.source, tuple(axes))
        copies.append(builder.add(op, [copies[index] for index in inputs], shape, dtype))
    return copies


@functools.lru_cache(maxsize=256)
def fold(epilogue: Epilogue) -> Epilogue:
    """In a gated epilogue, a full-width output becomes one for each branch of the pair, or one reduction over both."""
    if epilogue.pairing is None or all(output.is_paired for output in epilogue.outputs):
        return epilogue
    builder, outputs = Builder(), list[Output]()
    whole = _copied(builder, epilogue, None)
    branches = {part: _copied(builder, epilogue, part) for part in PARTS[epilogue.pairing]}
    for output in epilogue.outputs:
        pair = {part: copies[output.node] for part, copies in branches.items()}
        if output.is_paired:
            outputs.append(replace(output, node=whole[output.node]))
        elif output.reduction is None or epilogue.rank - 1 in output.dims:
            outputs += [replace(output, node=node, is_paired=True, part=part) for part, node in pair.items()]
        else:
            dtype, both = epilogue.nodes[output.node].dtype, [*pair.values()]
            if dtype.kind == "bool":
                both = [builder.add(Convert(), (node,), (), I64) for node in both]
            node = builder.add(
                OPERATIONS[_COMBINE[output.reduction]], both, (), dtype if dtype.kind == "float" else I64
            )
            outputs.append(replace(output, node=node, is_paired=True))
    nodes, kept = compacted(builder.nodes, outputs)
    return replace(epilogue, nodes=nodes, outputs=kept)
