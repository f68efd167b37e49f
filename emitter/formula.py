"""All of an epilogue's arithmetic, as one scalar C++ function.

Its signature depends on the operands alone, and the kernel needs only its declaration. The host library
is therefore the same for every formula over the same operands.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import DType, holds
from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.arguments.operands import KernelOperand
from cutlass_ops.emitter.cpp import literal, value_type
from cutlass_ops.epilogues.graph import Cast, Constant, Input, Node, reachable
from cutlass_ops.epilogues.operations import Operation

_MAX_INLINED_COST = 400
"""A kernel has dozens of copies of an inlined formula, so a longer one would take minutes to compile. It is called."""


@dataclass(frozen=True)
class Formula:
    nodes: tuple[Node, ...]
    """Its leaves are constants and inputs."""
    results: tuple[int, ...]
    """One node for each output operand."""
    real: DType
    """f32 or f64: the type of float arithmetic."""
    is_fast: bool
    """Whether operations take their fast forms."""

    @cached_property
    def cost(self) -> int:
        """Roughly, instructions for each element."""
        operations = [node.op for node in self.nodes if isinstance(node.op, Operation)]
        return sum(op.fast_cost if self.is_fast and op.fast else op.cost for op in operations)


def _integer_type(dtype: DType) -> str:
    """Without `<cstdint>`, which a small kernel does not include."""
    name = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.bytes]
    return f"unsigned {name}" if dtype.numpy.kind == "u" else "signed char" if dtype.bytes == 1 else name


def _cast(text: str, dtype: DType) -> str:
    if dtype.kind == "int":
        return f"cutlass_ops::to_integer<{_integer_type(dtype)}>({text})"
    if dtype.kind == "bool":
        return f"{text} != 0"
    return (
        f"cutlass_ops::round_to_{dtype.short}({text})" if dtype.bytes < 4 else f"{value_type('float', dtype)}({text})"
    )


def _result_type(operand: KernelOperand) -> str:
    dtype = operand.partial if operand.reduction else operand.dtype
    return value_type(dtype.kind, dtype)


def declaration(
    formula: Formula,
    inputs: tuple[KernelOperand, ...],
    outputs: tuple[KernelOperand, ...],
    head: str = "CUTLASS_OPS_FORMULA void formula",
) -> str:
    parameters = [f"{value_type(operand.dtype.kind, formula.real)} {operand.name}" for operand in inputs]
    parameters += [f"{_result_type(operand)}& {operand.name}" for operand in outputs]
    line = ", ".join(parameters)
    return f"{head}(" + (line if len(line) < 80 else "\n    " + ",\n    ".join(parameters)) + ")"


def _stored_node(formula: Formula, index: int, operand: KernelOperand) -> int:
    """A final cast to a float is skipped, because the store rounds in the same way."""
    nodes = formula.nodes
    is_rounded = operand.dtype.kind == "float" and operand.reduction is None and operand.blocks is None
    while is_rounded and isinstance(nodes[index].op, Cast) and nodes[index].dtype is operand.dtype:
        (index,) = nodes[index].inputs
    return index


def _is_idle(cast: Node, source: Node, real: DType) -> bool:
    """Whether a cast cannot change a value."""
    if cast.dtype.kind == "float":
        return source.dtype.kind == "float" and cast.dtype.bytes >= real.bytes
    return holds(cast.dtype, source.dtype)


def _expression(formula: Formula, node: Node, arguments: list[str]) -> str:
    op, dtype = node.op, node.dtype
    if isinstance(op, Cast):
        return _cast(arguments[0], dtype)
    text = arguments[0]
    if isinstance(op, Operation):
        form = op.integer if dtype.kind == "int" else op.fast if formula.is_fast else None
        text = _filled(form or op.cuda, arguments)
    return f"static_cast<{_integer_type(dtype)}>({text})" if dtype.kind == "int" and dtype.bytes < 8 else text


def definition(formula: Formula, inputs: tuple[KernelOperand, ...], outputs: tuple[KernelOperand, ...]) -> str:
    results = [_stored_node(formula, index, operand) for index, operand in zip(formula.results, outputs, strict=True)]
    names: dict[int, str] = {}
    lines: list[str] = []
    for index in reachable(formula.nodes, results):
        op, sources, _, dtype = node = formula.nodes[index]
        if isinstance(op, Input | Constant):
            names[index] = op.name if isinstance(op, Input) else literal(op.value, formula.real)
        elif isinstance(op, Cast) and _is_idle(node, formula.nodes[sources[0]], formula.real):
            names[index] = names[sources[0]]
        else:
            text = _expression(formula, node, [names[source] for source in sources])
            names[index] = f"v{len(lines)}"
            lines.append(f"  {value_type(dtype.kind, formula.real)} const {names[index]} = {text};")
    for index, operand in zip(results, outputs, strict=True):
        needs_cast = (
            operand.dtype.kind == "int"
            and operand.reduction is None
            and formula.nodes[index].dtype is not operand.dtype
        )
        lines.append(f"  {operand.name} = {_cast(names[index], operand.dtype) if needs_cast else names[index]};")
    if max(formula.cost, len(lines)) <= _MAX_INLINED_COST:
        return "\n".join([declaration(formula, inputs, outputs) + " {", *lines, "}"])
    called = declaration(formula, inputs, outputs, "static __device__ __noinline__ void long_formula")
    call = f"  long_formula({', '.join(operand.name for operand in inputs + outputs)});"
    return "\n".join([called + " {", *lines, "}", "", declaration(formula, inputs, outputs) + " {", call, "}"])


def _filled(expression: str, arguments: list[str]) -> str:
    # Not str.format: a user's expression may have braces of its own.
    return re.sub(r"\{(\d+)\}", lambda match: arguments[int(match[1])], expression)
