"""The expression graph of an epilogue: a list of nodes, each of which names earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from cutlass_ops.arguments.dtypes import DType, Kind
from cutlass_ops.arguments.errors import EpilogueError, Error
from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.ports import Reduction
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.operations import CONVERT, Operation
from cutlass_ops.epilogues.sizes import ACCUMULATOR, SizeExpression

Pairing = Literal["halves", "interleaved"]
PARTS: dict[Pairing, tuple[Part, Part]] = {"halves": ("first", "second"), "interleaved": ("even", "odd")}


@dataclass(frozen=True)
class Constant:
    text: str
    """The value's repr, which tells -0.0 from 0.0 and makes NaN equal itself."""

    @property
    def value(self) -> bool | int | float:
        if self.text in ("True", "False"):
            return self.text == "True"
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)


@dataclass(frozen=True)
class Number:
    """A Python number that each call passes."""

    name: str


@dataclass(frozen=True)
class Measure:
    """A size used as a number."""

    size: SizeExpression


@dataclass(frozen=True)
class Counting:
    """In place of a tensor: 0, 1, ... up to `length`."""

    length: SizeExpression


class Axis(NamedTuple):
    """An axis of a tensor, or what is left of it after taking these parts in turn."""

    dim: int
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Access:
    """A tensor, with the axis of it that runs along each of the value's last axes.

    Transposing or slicing a value only rewrites its accesses, which is how both become strides.
    """

    source: str | Counting
    axes: tuple[Axis | None, ...]

    def padded(self, rank: int) -> tuple[Axis | None, ...]:
        return (None,) * (rank - len(self.axes)) + self.axes

    def with_axes(self, axes: Sequence[Axis | None]) -> Access:
        first = next((i for i, axis in enumerate(axes) if axis is not None), len(axes))
        return Access(self.source, tuple(axes[first:]))


@dataclass(frozen=True)
class Cast:
    """Rounds to a type, and goes on in the arithmetic of its kind."""

    dtype: DType


@dataclass(frozen=True)
class Parameter:
    """An argument of a kernel's formula. Planning puts these in place of the other leaves."""

    name: str


Op = Operation | Cast | Constant | Number | Measure | Access | Parameter


class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    kind: Kind


@dataclass(frozen=True)
class Output:
    """A result. Its node's accesses are in the accumulator's axis order, whatever the buffer's is."""

    name: str
    node: int
    dims: tuple[int | None, ...]
    """For each axis of the buffer, the accumulator's axis that it runs along."""
    extents: tuple[SizeExpression, ...]
    """The value's shape before any reduction, in the accumulator's axis order."""
    is_paired: bool = False
    """Whether it is half as wide as the accumulator."""
    dtype: DType | None = None
    """Set by a final `.to(...)`."""
    reduction: Reduction | None = None
    part: Part | None = None
    """After folding: the columns of its buffer that this output fills."""


@dataclass(frozen=True)
class Requirement:
    """Two sizes that the function's slicing or reshaping needs to be equal."""

    left: SizeExpression
    right: SizeExpression
    message: str
    """With `{left}` and `{right}` for their values."""
    where: str
    error: type[Error] = EpilogueError


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced epilogue. It prints as straight-line Python, and draws itself in a notebook."""

    name: str
    parameters: tuple[str, ...]
    """The accumulator's name in the function, or "" if it has none, and then the operands that were passed."""
    rank: int
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    returns_dict: bool
    pairing: Pairing | None
    requirements: tuple[Requirement, ...]
    guards: tuple[tuple[SizeExpression, int], ...]
    """Sizes that the function forced to ints. The graph holds only while they keep these values."""
    axes: tuple[int, ...] | None = None
    """In a convolution: the order in which the function sees the axes of the accumulator, whose last is channels."""

    @cached_property
    def accesses(self) -> tuple[tuple[Access, ...], ...]:
        """For each output, the tensors that it reads."""
        return tuple(_accesses_below(self.nodes, output.node) for output in self.outputs)

    def __str__(self) -> str:
        from cutlass_ops.epilogues.printing import as_text

        return as_text(self)

    __repr__ = __str__

    def _repr_svg_(self) -> str:
        from cutlass_ops.epilogues.drawing import as_svg

        return as_svg(self)


def reachable(nodes: Sequence[Node], roots: Iterable[int], known: Callable[[int], bool] | None = None) -> list[int]:
    """The nodes that `roots` depend on, in order, without going into those that are `known`."""
    seen: set[int] = set()
    stack = list(roots)
    while stack:
        index = stack.pop()
        if index not in seen and not (known and known(index)):
            seen.add(index)
            stack += nodes[index].inputs
    return sorted(seen)


def _accesses_below(nodes: Sequence[Node], root: int) -> tuple[Access, ...]:
    ops = (nodes[index].op for index in reachable(nodes, [root]))
    return tuple(op for op in ops if isinstance(op, Access))


class Builder:
    """A growing list of nodes in which equal nodes are one."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes: list[Node] = list(nodes)
        self._indices = {node: index for index, node in enumerate(self.nodes)}
        self._rewritten: dict[object, dict[int, int]] = {}

    def add(self, op: Op, inputs: Sequence[int], kind: Kind) -> int:
        node = Node(op, tuple(inputs), kind)
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def convert(self, index: int, kind: Kind) -> int:
        return index if self.nodes[index].kind == kind else self.add(CONVERT, (index,), kind)

    def rewrite(self, root: int, key: object, change: Callable[[Node], Node]) -> int:
        """Applies `change` to all below `root`. Calls with one `key` share their work."""
        done = self._rewritten.setdefault(key, {})
        for index in reachable(self.nodes, [root], done.__contains__):
            op, inputs, kind = change(self.nodes[index])
            done[index] = self.add(op, [done[i] for i in inputs], kind)
        return done[root]

    def _rewrite_accesses(self, root: int, key: object, change: Callable[[Access], Access]) -> int:
        return self.rewrite(root, key, lambda n: n._replace(op=change(n.op)) if isinstance(n.op, Access) else n)

    def arrange(self, root: int, rank: int, dims: Sequence[int | None]) -> int:
        """The value with its axes in the order `dims`; None is a new axis of extent 1."""

        def change(access: Access) -> Access:
            axes = access.padded(rank)
            return access.with_axes([None if dim is None else axes[dim] for dim in dims])

        return root if list(dims) == list(range(rank)) else self._rewrite_accesses(root, (rank, *dims), change)

    def take(self, root: int, rank: int, dim: int, part: Part) -> int:
        """Half of the value along `dim`."""

        def change(access: Access) -> Access:
            axes = list(access.padded(rank))
            if (axis := axes[dim]) is not None:
                axes[dim] = Axis(axis.dim, (*axis.parts, part))
            return access.with_axes(axes)

        return self._rewrite_accesses(root, (rank, dim, part), change)

    def accesses(self, root: int) -> tuple[Access, ...]:
        return _accesses_below(self.nodes, root)

    def accumulator_accesses(self, root: int) -> list[Access]:
        return [access for access in self.accesses(root) if access.source == ACCUMULATOR]

    def pruned(self, outputs: Sequence[Output]) -> tuple[tuple[Node, ...], tuple[Output, ...]]:
        """Only the nodes that the outputs need, in an order that the expression alone decides."""
        number: dict[int, int] = {}
        stack = [output.node for output in reversed(outputs)]
        while stack:
            if waiting := [i for i in self.nodes[stack[-1]].inputs if i not in number]:
                stack += reversed(waiting)
            else:
                number.setdefault(stack.pop(), len(number))
        kept = list(number)
        nodes = tuple(self.nodes[i]._replace(inputs=tuple(number[j] for j in self.nodes[i].inputs)) for i in kept)
        return nodes, tuple(replace(output, node=number[output.node]) for output in outputs)
