"""A graph as one kernel computes it: element by element, with every view pushed down into the operands' strides."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from cutlass_ops.arguments.dtypes import F32, F64, I64, DType
from cutlass_ops.arguments.expressions import Shape, as_python
from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.operands import QuantizedPart, Reduction
from cutlass_ops.arguments.quantized import ROW_BLOCK, Format
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.diagnostics import Line
from cutlass_ops.epilogues.drawing import Box, as_svg
from cutlass_ops.epilogues.graph import (
    ACCUMULATOR,
    Arange,
    Builder,
    Cast,
    Constant,
    Convert,
    Cut,
    Node,
    Op,
    Product,
    Requirement,
    Scalar,
    Shift,
    Span,
    Window,
    draws,
    pruned,
    reachable,
)
from cutlass_ops.epilogues.operations import OPERATIONS, Operation

Pairing = Literal["halves", "interleaved"]
PARTS: dict[Pairing, tuple[Part, Part]] = {"halves": ("first", "second"), "interleaved": ("even", "odd")}

_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum", "argmax": "maximum"}

_CUTS = {"first": ":half", "second": "half:", "even": "0::2", "odd": "1::2"}

_FILLS = {"operand": "#dbeafe", "constant": "#f3f4f6", "operation": "#ffffff", "output": "#dcfce7"}


class Axis(NamedTuple):
    """What becomes of one axis of a tensor."""

    target: int | None
    """The kernel's axis that it runs along. With None, it has an extent of 1."""
    parts: tuple[Cut, ...] = ()
    """The slices that are taken of it first, in turn."""


class Stored(NamedTuple):
    """A value that lies in memory, with some strides."""

    load: Load
    shape: Shape


@dataclass(frozen=True)
class Reshaped:
    value: Stored
    shape: Shape


@dataclass(frozen=True)
class Cycled:
    value: Stored
    period: int
    shape: Shape


@dataclass(frozen=True)
class ElementOffsets:
    """Of a value's elements in memory, as they change along these of its axes."""

    value: Stored
    dims: tuple[int, ...]


LoadSource = str | Arange | Reshaped | Cycled | ElementOffsets


@dataclass(frozen=True)
class Load(Op):
    """Reads a tensor, with an entry for each of the tensor's axes."""

    source: LoadSource
    axes: tuple[Axis, ...]

    @property
    def origin(self) -> str | Arange:
        return self.source if isinstance(self.source, str | Arange) else self.source.value.load.origin


@dataclass(frozen=True)
class Pitch(Op):
    """A value's stride along one axis."""

    value: Stored
    dim: int


@dataclass(frozen=True)
class Fetch(Op):
    """Reads a value at an offset. One that lies outside it gives NaN, or else 0."""

    value: Stored


@dataclass(frozen=True)
class Total(Op):
    """A reduction of its input over the element's row."""

    reduction: Reduction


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
    window: Window | None = None
    """If it has only some of the accumulator's columns. `dims` then has only the other axes."""
    quantized: QuantizedPart | None = None
    """If it is that part of the node's value."""


@dataclass(frozen=True)
class Factors:
    """The operands of a product that the function itself holds, as they lie in memory."""

    loads: tuple[tuple[Load, int], ...]
    """A and B, with any second half of B, second pair or offsets. Each has the rank that it is used at."""
    parts: tuple[tuple[str, ...], ...]
    """For each of those operands, the names of the loads that follow its own: its scales, or its gathered rows."""
    formats: tuple[Format | None, ...]
    op: Product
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
    def draws(self) -> bool:
        return draws(self.nodes)

    @cached_property
    def fetched(self) -> frozenset[str]:
        """The tensors that it reads at computed positions."""
        return frozenset(str(node.op.value.load.origin) for node in self.nodes if isinstance(node.op, Fetch))

    @cached_property
    def has_doubles(self) -> bool:
        return any(node.dtype is F64 for node in self.nodes)

    def __str__(self) -> str:
        return _as_text(self)

    __repr__ = __str__

    def _repr_svg_(self) -> str:
        return as_svg(_boxes(self))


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


def _cut_text(cut: Cut, names: Mapping[str, str]) -> str:
    if not isinstance(cut, Span):
        return _CUTS[cut]
    return f"{as_python(cut.start, names)}:{f':{cut.step}' * (cut.step > 1)}][..., :{as_python(cut.length, names)}"


def _source_text(source: LoadSource, names: Mapping[str, str]) -> str:
    if isinstance(source, str | Arange):
        return f"arange({as_python(source.length, names)})" if isinstance(source, Arange) else names.get(source, source)
    text = _load_text(source.value.load, len(source.value.shape), names)
    if isinstance(source, ElementOffsets):
        return f"offsets({text})"
    if isinstance(source, Cycled):
        return f"cycled({text}, {source.period})"
    return f"{text}.reshape({', '.join(as_python(size, names) for size in source.shape)})"


def _load_text(load: Load, rank: int, names: Mapping[str, str]) -> str:
    text = _source_text(load.source, names)
    along = {axis.target: dim for dim, axis in enumerate(load.axes) if axis.target is not None}
    order = [along[target] for target in sorted(along)]
    if order != sorted(order):
        text += ".T" if order == [1, 0] else f".permute{tuple(order)}"
    cuts = [
        "][..., ".join(_cut_text(part, names) for part in load.axes[along[target]].parts) or ":"
        if target in along
        else "None"
        for target in range(min(along, default=rank), rank)
    ]
    if all(cut == ":" for cut in cuts):
        return text
    if len(cuts) > 1 and all(cut == ":" for cut in cuts[:-1]) and cuts[-1] != "None":
        cuts = ["...", cuts[-1]]
    return f"{text}[{', '.join(cuts)}]"


def _label(node: Node, epilogue: Epilogue) -> str:
    """A leaf as Python would write it, or the name of an operation."""
    op, names = node.op, {ACCUMULATOR: epilogue.parameters[0]}
    if isinstance(op, Load):
        return _load_text(op, epilogue.rank, names)
    if isinstance(op, Pitch | Fetch):
        text = _load_text(op.value.load, len(op.value.shape), names)
        return f"{text}.stride({op.dim})" if isinstance(op, Pitch) else f"fetch_from({text})"
    if isinstance(op, Shift):
        return f"{epilogue.parameters[0]}.roll({-op.distance}, -1)"
    if isinstance(op, Total):
        return f"{_method(op.reduction)}(-1, keepdim=True)"
    if isinstance(op, Constant):
        return op.text
    if isinstance(op, Scalar):
        return as_python(op.expression, names)
    return (op.symbol or op.name) if isinstance(op, Operation) else f"to({node.dtype})"


def _method(reduction: Reduction) -> str:
    return f"a{reduction}" if reduction in ("max", "min") else reduction


def _output_suffix(output: Output, rank: int) -> str:
    """The method calls that lead from an output's node to its buffer."""
    text, order = "", [dim for dim in output.dims if dim is not None]
    if output.window is not None:
        return f".{output.window.columns}"
    if output.quantized:
        return f".quantize('e4m3', {ROW_BLOCK}).{output.quantized}"
    if output.reduction not in (None, "first"):
        over = tuple(dim - rank for dim in range(rank) if dim not in order)
        name = _method(output.reduction or "sum")
        text = f".{name}({over[0] if len(over) == 1 else over}{', keepdim=True' if None in output.dims else ''})"
    if order != sorted(order):
        text += f".permute{tuple(sorted(order).index(dim) for dim in order)}"
    return text + (f".to({output.dtype})" if output.reduction and output.is_cast else "")


def _as_text(epilogue: Epilogue) -> str:
    lines = [f"def {epilogue.name}({', '.join(filter(None, epilogue.parameters))}):"]
    names: list[str] = []
    for node in epilogue.nodes:
        text, inputs = _label(node, epilogue), [names[index] for index in node.inputs]
        if not inputs:
            names.append(text)
            continue
        if node.op == Cast(is_explicit=False) and node.dtype is F32:  # Only f64 arithmetic would notice it.
            names.append(inputs[0])
            continue
        if not isinstance(node.op, Operation):
            text = f"{inputs[0]}.{text}"
        elif node.op.symbol:
            text = f" {text} ".join(inputs) if len(inputs) == 2 else text + inputs[0]
        else:
            text = f"{text}({', '.join(inputs)})"
        names.append(f"t{len(lines) - 1}")
        lines.append(f"    {names[-1]} = {text}")
    results = {output.name: names[output.node] + _output_suffix(output, epilogue.rank) for output in epilogue.outputs}
    listed = "{" + ", ".join(f"{name!r}: {text}" for name, text in results.items()) + "}"
    return "\n".join([*lines, f"    return {listed if epilogue.returns_dict else results[epilogue.outputs[0].name]}"])


def _boxes(epilogue: Epilogue) -> list[Box]:
    boxes = []
    for node in epilogue.nodes:
        kind = "operation" if node.inputs else "constant" if isinstance(node.op, Constant) else "operand"
        boxes.append(Box(_label(node, epilogue), node.inputs, _FILLS[kind]))
    for output in epilogue.outputs:
        suffix = _output_suffix(output, epilogue.rank)
        boxes.append(Box(f"{output.name}: {suffix[1:]}" if suffix else output.name, (output.node,), _FILLS["output"]))
    return boxes
