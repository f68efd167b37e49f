"""Writes a graph as straight-line Python."""

from __future__ import annotations

from cutlass_ops.epilogues.graph import Access, Cast, Constant, Counting, Graph, Measure, Node, Output
from cutlass_ops.epilogues.operations import CONVERT, Operation
from cutlass_ops.epilogues.sizes import ACCUMULATOR, format_size

_CUTS = {"first": ":half", "second": "half:", "even": "0::2", "odd": "1::2"}


def _access_text(access: Access, accumulator: str) -> str:
    source = access.source
    if isinstance(source, Counting):
        text = f"arange({format_size(source.length, accumulator)})"
    else:
        text = accumulator if source == ACCUMULATOR else source
    order = [axis.dim for axis in access.axes if axis is not None]
    if order != sorted(order):
        text += ".T" if order == [1, 0] else f".permute{tuple(order)}"
    cuts = ["None" if axis is None else "][..., ".join(_CUTS[p] for p in axis.parts) or ":" for axis in access.axes]
    if all(cut == ":" for cut in cuts):
        return text
    if len(cuts) > 1 and all(cut == ":" for cut in cuts[:-1]) and cuts[-1] != "None":
        cuts = ["...", cuts[-1]]
    return f"{text}[{', '.join(cuts)}]"


def label(node: Node, graph: Graph) -> str:
    """A leaf as Python would write it, or the name of an operation."""
    op = node.op
    if isinstance(op, Access):
        return _access_text(op, graph.parameters[0])
    if isinstance(op, Constant):
        return op.text
    if isinstance(op, Measure):
        return format_size(op.size, graph.parameters[0])
    if isinstance(op, Cast):
        return f"to({op.dtype})"
    if isinstance(op, Operation):
        return node.kind if op is CONVERT else op.symbol or op.name
    return op.name


def output_suffix(output: Output, rank: int) -> str:
    """The method calls that lead from an output's node to its buffer."""
    text, order = "", [dim for dim in output.dims if dim is not None]
    if output.reduction is not None:
        over = tuple(dim - rank for dim in range(rank) if dim not in order)
        name = "sum" if output.reduction == "sum" else f"a{output.reduction}"
        text = f".{name}({over[0] if len(over) == 1 else over}{', keepdim=True' if None in output.dims else ''})"
    if order != sorted(order):
        text += f".permute{tuple(sorted(order).index(dim) for dim in order)}"
    return text + (f".to({output.dtype})" if output.reduction and output.dtype else "")


def as_text(graph: Graph) -> str:
    lines = [f"def {graph.name}({', '.join(filter(None, graph.parameters))}):"]
    names: list[str] = []
    for node in graph.nodes:
        text, inputs = label(node, graph), [names[index] for index in node.inputs]
        if not inputs:
            names.append(text)
            continue
        if isinstance(node.op, Cast):
            text = f"{inputs[0]}.{text}"
        elif isinstance(node.op, Operation) and node.op.symbol:
            text = f" {text} ".join(inputs) if len(inputs) == 2 else text + inputs[0]
        else:
            text = f"{text}({', '.join(inputs)})"
        names.append(f"t{len(lines) - 1}")
        lines.append(f"    {names[-1]} = {text}")
    results = {output.name: names[output.node] + output_suffix(output, graph.rank) for output in graph.outputs}
    listed = "{" + ", ".join(f"{name!r}: {text}" for name, text in results.items()) + "}"
    return "\n".join([*lines, f"    return {listed if graph.returns_dict else results[graph.outputs[0].name]}"])
