"""Writes an epilogue as straight-line Python."""

from __future__ import annotations

from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.expressions import as_python
from cutlass_ops.epilogues.epilogue import Epilogue, Load, Output
from cutlass_ops.epilogues.graph import ACCUMULATOR, Arange, Cast, Constant, Node, Scalar
from cutlass_ops.epilogues.operations import Operation

_CUTS = {"first": ":half", "second": "half:", "even": "0::2", "odd": "1::2"}


def _load_text(load: Load, epilogue: Epilogue) -> str:
    source, names = load.source, {ACCUMULATOR: epilogue.parameters[0]}
    text = f"arange({as_python(source.length, names)})" if isinstance(source, Arange) else names.get(source, source)
    along = {axis.target: dim for dim, axis in enumerate(load.axes) if axis.target is not None}
    order = [along[target] for target in sorted(along)]
    if order != sorted(order):
        text += ".T" if order == [1, 0] else f".permute{tuple(order)}"
    cuts = [
        "][..., ".join(_CUTS[part] for part in load.axes[along[target]].parts) or ":" if target in along else "None"
        for target in range(min(along, default=epilogue.rank), epilogue.rank)
    ]
    if all(cut == ":" for cut in cuts):
        return text
    if len(cuts) > 1 and all(cut == ":" for cut in cuts[:-1]) and cuts[-1] != "None":
        cuts = ["...", cuts[-1]]
    return f"{text}[{', '.join(cuts)}]"


def label(node: Node, epilogue: Epilogue) -> str:
    """A leaf as Python would write it, or the name of an operation."""
    op = node.op
    if isinstance(op, Load):
        return _load_text(op, epilogue)
    if isinstance(op, Constant):
        return op.text
    if isinstance(op, Scalar):
        return as_python(op.expression, {ACCUMULATOR: epilogue.parameters[0]})
    return (op.symbol or op.name) if isinstance(op, Operation) else f"to({node.dtype})"


def output_suffix(output: Output, rank: int) -> str:
    """The method calls that lead from an output's node to its buffer."""
    text, order = "", [dim for dim in output.dims if dim is not None]
    if output.reduction is not None:
        over = tuple(dim - rank for dim in range(rank) if dim not in order)
        name = "sum" if output.reduction == "sum" else f"a{output.reduction}"
        text = f".{name}({over[0] if len(over) == 1 else over}{', keepdim=True' if None in output.dims else ''})"
    if order != sorted(order):
        text += f".permute{tuple(sorted(order).index(dim) for dim in order)}"
    return text + (f".to({output.dtype})" if output.reduction and output.is_cast else "")


def as_text(epilogue: Epilogue) -> str:
    lines = [f"def {epilogue.name}({', '.join(filter(None, epilogue.parameters))}):"]
    names: list[str] = []
    for node in epilogue.nodes:
        text, inputs = label(node, epilogue), [names[index] for index in node.inputs]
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
    results = {output.name: names[output.node] + output_suffix(output, epilogue.rank) for output in epilogue.outputs}
    listed = "{" + ", ".join(f"{name!r}: {text}" for name, text in results.items()) + "}"
    return "\n".join([*lines, f"    return {listed if epilogue.returns_dict else results[epilogue.outputs[0].name]}"])
