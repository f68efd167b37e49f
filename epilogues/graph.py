"""The graph of a traced function: a list of nodes, each of which names earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.errors import EpilogueError, Error
from cutlass_ops.arguments.expressions import Argument, Expression, Shape
from cutlass_ops.arguments.operands import ColumnRanges, QuantizedPart, Reduction
from cutlass_ops.arguments.quantized import Format
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.diagnostics import Line

ACCUMULATOR = "<accum>"
"""The product's name among the operands. No parameter can have it."""
SEED, SEED_ADDRESS = "<seed>", "<seed address>"
"""The numbers that dropout reads. It adds to the first what lies at the second, unless that is 0."""


@dataclass(frozen=True)
class Op:
    """What a node does. Those that work element by element are the `Operation`s of operations.py."""


@dataclass(frozen=True)
class Input(Op):
    """A tensor operand, as the call passes it."""

    name: str


@dataclass(frozen=True)
class Constant(Op):
    text: str
    """The value's repr, which tells -0.0 from 0.0 and makes NaN equal itself."""
    is_passed: bool = False
    """Whether the kernel takes it as an argument, because earlier traces had another value here."""

    @property
    def value(self) -> bool | int | float:
        if self.text in ("True", "False"):
            return self.text == "True"
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)


@dataclass(frozen=True)
class Scalar(Op):
    """A Python number that comes from the call's numbers and sizes, at the point where it meets a tensor."""

    expression: Expression
    line: Line | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Arange(Op):
    """0, 1, ... up to `length`."""

    length: Expression


@dataclass(frozen=True)
class Cast(Op):
    """Rounds to the node's type, and saturates if that has 8 bits."""

    is_explicit: bool = True
    """Whether the function asked for it. A comparison also rounds, to the type that it goes by."""


@dataclass(frozen=True)
class Convert(Op):
    """A promotion to the node's type. An integer wraps, and a float is not rounded."""


@dataclass(frozen=True)
class Arrange(Op):
    """The input's axes in this order. None is a new axis of extent 1, and those left out have that extent."""

    dims: tuple[int | None, ...]

    def inverse(self, rank: int) -> Arrange:
        """What leads back to an input of this rank."""
        return Arrange(tuple(self.dims.index(dim) if dim in self.dims else None for dim in range(rank)))


class Span(NamedTuple):
    """Some positions along an axis, all of which exist."""

    start: Expression
    length: Expression
    step: int = 1


Cut = Part | Span
"""A `Part` is one of two halves, which a gated kernel can pair."""


@dataclass(frozen=True)
class Slice(Op):
    dim: int
    part: Cut


@dataclass(frozen=True)
class Cat(Op):
    """Each input is one of these slices of the node, and together they are all of it."""

    dim: int
    parts: tuple[Cut, ...]


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in the same order, in the node's shape."""


@dataclass(frozen=True)
class Spill(Op):
    """Its input, read back from memory. What follows is thus never in the kernel that computes the input."""


@dataclass(frozen=True)
class Take(Op):
    """Reads its first input at the positions that the others hold. One out of range gives NaN, or else 0."""

    axes: tuple[int | None, ...]
    """For each axis of the first input, the node's that it runs along. With None, the next input indexes it."""
    is_gather: bool = False
    """Whether it is `ops.gather`. A float out of range is then 0 too, and a product reads the rows where they lie."""


@dataclass(frozen=True)
class Shift(Op):
    """For each element of a product, the one that is `distance` columns further on."""

    distance: int
    group: int
    """No value that is used comes from beyond a multiple of this many columns."""


@dataclass(frozen=True)
class Cycle(Op):
    """Its input's columns, again every `period` of a product's. What lies between two rounds is never used."""

    period: int


@dataclass(frozen=True)
class Window(Op):
    """Some columns of a value that lies on a product, as a tensor of their own."""

    columns: ColumnRanges
    dims: tuple[int | None, ...]
    """The product's axis along each of the node's, unless it is one of the next two."""
    head_dim: int | None
    column_dim: int | None


@dataclass(frozen=True)
class Expand(Op):
    """Broadcasts to the node's shape."""


@dataclass(frozen=True)
class Reduce(Op):
    reduction: Reduction
    over: frozenset[int]
    keepdim: bool


@dataclass(frozen=True)
class Quantize(Op):
    """One part of its input as e4m3, with a scale for each `ROW_BLOCK`."""

    part: QuantizedPart


@dataclass(frozen=True)
class Dequantize(Op):
    """The matrix that the parts of a `Quantized` stand for. Only a product reads one, and it has the data's type."""

    format: Format


@dataclass(frozen=True)
class Product(Op):
    """A matrix product or a convolution of its two inputs.

    In an epilogue it has none, as the plan supplies it. With a third, its second operand is the last two side by side.
    With four, it is the sum of two products.
    """

    axes: tuple[int, ...] | None = None
    """In a convolution: for each axis of the node, which axis it is of the accumulator, whose last is channels."""
    window: tuple[Any, ...] | None = None
    """A traced convolution's stride, padding, dilation and groups."""
    sums_batch: bool = False
    """Whether the products of a batch are added up, as for the gradient of a weight."""
    scatters: bool = False
    """Whether its first input has, for each row of the second, the row of the result that it is added to."""
    cut: Literal["m", "k"] | None = None
    """The axis that is cut into groups, at the running totals in its last input."""
    combines: bool = False
    """Whether its first input has, for each row of the result, the rows of the second that are added up."""

    @property
    def is_of_rows(self) -> bool:
        """Whether it only adds rows, and multiplies nothing."""
        return self.scatters or self.combines


Derivative = Callable[..., Sequence[Any]]
"""From the gradient of a result, that result and the arguments, to each argument's gradient or None."""


@dataclass(frozen=True)
class WithDerivative(Op):
    """Its first input, taken as a function of the others with this derivative. With no others it is `detach`."""

    derivative: Derivative | None = None


class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    shape: Shape
    dtype: DType
    """The one that PyTorch would give the value. What the arithmetic is done in is the emitter's choice."""


@dataclass(frozen=True)
class Requirement:
    """Two sizes that must be equal, or else the function would fail on real tensors or cannot be fused."""

    left: Expression
    right: Expression
    message: str
    """With `{left}` and `{right}` for their values."""
    line: Line | None = field(compare=False)
    error: type[Error] = EpilogueError


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    parameters: tuple[str, ...]
    """The operands that were passed."""
    nodes: tuple[Node, ...]
    lines: tuple[Line | None, ...]
    """For each node, the line of the user's code that made it."""
    results: Mapping[str, int]
    """The node of each output, by its name."""
    requirements: tuple[Requirement, ...]
    definition: Line | None


def reachable(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """The nodes that `roots` depend on, each after its inputs, in an order that the expression alone decides."""
    order: dict[int, None] = {}
    stack = [*roots][::-1]
    while stack:
        if waiting := [i for i in nodes[stack[-1]].inputs if i not in order]:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def pruned(
    nodes: Sequence[Node], roots: Iterable[int], *, keeps_order: bool = False
) -> tuple[tuple[Node, ...], dict[int, int]]:
    """Only the reachable nodes, and the new index of each."""
    order = reachable(nodes, roots)
    number = {index: position for position, index in enumerate(sorted(order) if keeps_order else order)}
    return tuple(nodes[i]._replace(inputs=tuple(number[j] for j in nodes[i].inputs)) for i in number), number


def gather_under(nodes: Sequence[Node], index: int) -> tuple[int, bool] | None:
    """If this value is gathered rows: their node, and whether the value is their transpose."""
    is_transposed = False
    while len((node := nodes[index]).shape) == 2:
        if node.op == Take((None, 1), is_gather=True):
            return (index, is_transposed) if nodes[node.inputs[1]].shape[1:] == (1,) else None
        is_same = isinstance(node.op, Cast) and nodes[node.inputs[0]].dtype is node.dtype
        if not (is_same or node.op in (Arrange((0, 1)), Arrange((1, 0)))):
            break
        index, is_transposed = node.inputs[0], is_transposed != (node.op == Arrange((1, 0)))
    return None


def draws(nodes: Iterable[Node]) -> bool:
    """Whether they need a seed."""
    return any(isinstance(op, Scalar) and op.expression == Argument(SEED, "int") for op, *_ in nodes)


class Builder:
    """A growing list of nodes in which equal nodes are one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}

    def add(self, op: Op, inputs: Sequence[int], shape: Shape, dtype: DType) -> int:
        node = Node(op, tuple(inputs), shape, dtype)
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index
