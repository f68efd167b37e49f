"""The exported source that turns shapes into launches, and holds the C functions."""

from __future__ import annotations

import ctypes
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from cutlass_ops.arguments.expressions import (
    SYMBOLS,
    Argument,
    Arithmetic,
    Expression,
    Symbol,
    Variable,
    folding,
    leaves,
    mentions_strides,
)
from cutlass_ops.arguments.mirror import cpp_members, ctype_of
from cutlass_ops.arguments.simplifying import NEGATIONS
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.emitter.cpp import SCALARS, identifier
from cutlass_ops.export.project import Address, Assignment, Mapped, Project, ProjectTensor, Step, Variant, fill

_WIDTH, _LONGEST_REASON = 120, 300

_ATOM = 9
_SYMBOLS = {"and": "&&", "or": "||", "select": "select"}
_PRECEDENCE = {"select": 1, "||": 2, "&&": 3, "+": 6, "-": 6, "*": 7, "%": 7, "//": 7}
_FUNCTIONS = {"floor_divide": "floor_div", "remainder": "mod", "minimum": "min", "maximum": "max"}
_IN_PYTHON = {"floor_divide": "//", "remainder": "%"}

Text = tuple[str, int]
"""With the precedence of its outermost operator."""
_SYMBOLS |= {op: SYMBOLS[op] for op in ("add", "sub", "mul", *NEGATIONS)}
_PRECEDENCE |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), 4)
_FUNCTIONS |= {"bitwise_left_shift": "shifted", "abs": "magnitude"}
"""As export/plan.hpp calls them."""


def _applied(op: str, args: tuple[Text, ...]) -> Text:
    if (op := _SYMBOLS.get(op, op)) not in _PRECEDENCE:
        return f"{_FUNCTIONS.get(op, op)}({', '.join(text for text, _ in args)})", _ATOM
    level = _PRECEDENCE[op]
    groups_left = level > _PRECEDENCE["=="]
    texts = [
        text if own > level or (own == level and index == 0 and groups_left) else f"({text})"
        for index, (text, own) in enumerate(args)
    ]
    return "{} ? {} : {}".format(*texts) if op == "select" else f" {op} ".join(texts), level


def _leaves(names: Mapping[str, str], number: Callable[[int], str] = str) -> Callable[[int | Symbol], Text]:
    def leaf(size: int | Symbol) -> Text:
        if isinstance(size, int):
            return number(size), _ATOM if size >= 0 else _PRECEDENCE["-"]
        if isinstance(size, Variable):
            return size.name, _ATOM
        return f"{names[size.operand]}.{size.field}[{size.index}]", _ATOM

    return leaf


def python_printer(names: Mapping[str, str]) -> Callable[[Expression], str]:
    """Also the form in messages."""
    fold = folding(_leaves(names), lambda size, *args: _applied(_IN_PYTHON.get(size.op, size.op), args))
    return lambda size: fold(size)[0]


def _cpp_number(value: int) -> str:
    return str(int(value)) if abs(value) < 2**63 else f"(shifted({value >> 62}, 62) + {value % 2**62})"


class CppSizes:
    """Spells the sizes of one function. A part that is used twice gets a constant, whose line goes to `lines`."""

    def __init__(self, sizes: Iterable[Expression], names: Mapping[str, str], lines: list[str]) -> None:
        self._uses: Counter[Expression] = Counter()
        count = folding(lambda _: None, lambda size, *_: self._uses.update(size.args))
        for size in sizes:
            self._uses[size] += 1
            count(size)
        self._lines, self._count = lines, 0
        self._fold = folding(_leaves(names, _cpp_number), self._spell)

    def _spell(self, size: Arithmetic, *args: Text) -> Text:
        text = _applied(size.op, args)
        if self._uses[size] == 1:
            return text
        self._count += 1
        self._lines.append(f"  Size const t{self._count} = {text[0]};")
        return f"t{self._count}", _ATOM

    def __call__(self, size: Expression) -> str:
        return self._fold(size)[0]


def _sizes(variant: Variant) -> Iterator[Expression]:
    yield from (*variant.requirements, *variant.workspace.values())
    for step in variant.steps:
        yield from (step.blocks, step.is_needed)
        for value in (assignment.value for assignment in step.assignments):
            if isinstance(value, Computed):
                yield from _sizes_in(value)
            elif isinstance(value, Mapped):
                yield from (value.address.offset, *(size for sizes in value.sizes for size in sizes))
            elif not isinstance(value, Argument):
                yield value.offset if isinstance(value, Address) else value
    for condition, _ in variant.conditions:
        yield from _sizes_in(condition)


def _sizes_in(number: Computed) -> list[Expression]:
    return [leaf for leaf in leaves(number.expression) if not isinstance(leaf, Argument | float)]


def _field_names(step: Step) -> dict[int, str]:
    """By offset, without the nesting of `cute::tuple`."""
    members = cpp_members(ctype_of(step.kernel.mirror()))
    return {offset: re.sub(r"\.(rest|first)_", "", designator) for designator, offset, _ in members}


def _type(ctype: Any) -> str:
    return SCALARS.get(ctype) or f"uint{8 * ctypes.sizeof(ctype)}_t"


class _Writer:
    def __init__(self, project: Project, members: Mapping[str, str]) -> None:
        self._project, self._members = project, members
        self.locals: dict[str, str] = {}
        """Unlike the members' names, these cannot be those of macros."""
        outputs = {tensor.label for tensor in project.tensors if tensor.is_output}
        for label, member in members.items():
            self.locals[label] = identifier("out" if label in outputs else "in", member, self.locals.values())

    def _assignment(self, assignment: Assignment, spell: CppSizes, buffers: Mapping[str, str]) -> str:
        at, value = assignment.at, assignment.value
        if isinstance(value, Address):
            return f"point({at}, {buffers[value.buffer]}" + (f", {spell(value.offset)})" if value.offset else ")")
        if isinstance(value, Mapped):
            lists = ", ".join("{" + ", ".join(map(spell, sizes)) + "}" for sizes in value.sizes)
            address = f"{buffers[value.address.buffer]}, {spell(value.address.offset)}"
            return f"map({at}, {address}, {value.element}, {value.swizzle}, {lists})"
        if isinstance(value, Argument):
            return f"number<{_type(assignment.ctype)}>({at}, {list(self._project.numbers).index(value.name)})"
        if isinstance(value, Computed):
            return f"worked<{_type(assignment.ctype)}>({at}, {self._function(value, spell)})"
        return f"set<{_type(assignment.ctype)}>({at}, {spell(value)})"

    def _number(self, value: Any, spell: CppSizes) -> str:
        """As a `Number` of export/number.hpp."""
        if isinstance(value, Arithmetic):
            return f"python::{value.op}_({', '.join(self._number(arg, spell) for arg in value.args)})"
        if isinstance(value, Argument):
            is_float = self._project.numbers[value.name] in (ctypes.c_float, ctypes.c_double)
            return f"{'real' if is_float else 'whole'}(numbers[{list(self._project.numbers).index(value.name)}])"
        if isinstance(value, float):
            return f"real({value!r})".replace("inf", "INFINITY").replace("nan", "NAN")
        return f"whole({spell(value)})"

    def _function(self, value: Computed, spell: CppSizes) -> str:
        return f"[=]([[maybe_unused]] long double const* numbers) {{ return {self._number(value.expression, spell)}; }}"

    def _step(self, step: Step, spell: CppSizes, buffers: Mapping[str, str]) -> list[str]:
        fields, blocks = _field_names(step), f", {spell(step.blocks)}" if step.blocks else ""
        blocks += f", {step.parts}" * (step.parts > 1)
        return [
            "  {" if step.is_needed == 1 else f"  if ({spell(step.is_needed)}) {{",
            f"    Step& step = plan.add(kernel_{self._project.kernels.index(step.kernel)}::kernel{blocks});",
            *(
                f"    step.{self._assignment(each, spell, buffers)};  // {fields.get(each.at, 'a table')}"
                for each in step.assignments
            ),
            "  }",
        ]

    def planner(self, number: int, variant: Variant) -> str:
        lines = [
            f"  [[maybe_unused]] Tensor const& {self.locals[tensor.label]} = plan.tensors[{slot}];"
            for slot, tensor in enumerate(self._project.tensors)
        ]
        lines.append("  [[maybe_unused]] Size const sm_count = plan.sm_count, device = plan.device;")
        spell, read = CppSizes(_sizes(variant), self.locals, lines), python_printer(self._members)
        for requirement in variant.requirements:
            status = "kUnsupportedStrides" if mentions_strides(requirement) else "kUnsupportedShape"
            check, reason = (
                f"  require({spell(requirement)}, {status},",
                f'"it needs {read(requirement)[:_LONGEST_REASON]}");',
            )
            lines += [f"{check} {reason}"] if len(check + reason) < _WIDTH else [check, f"          {reason}"]
        buffers = self.locals | dict(zip(variant.workspace, ("plan.zeroed", "plan.scratch"), strict=True))
        for part, size in variant.workspace.items():
            lines += [f"  {buffers[part]}_bytes = {spell(size)};"] if size else []
        for condition, text in variant.conditions:
            reason = json.dumps(f"it needs {text[:_LONGEST_REASON]}")
            lines.append(f"  plan.conditions.push_back({{{self._function(condition, spell)}, {reason}}});")
        for step in variant.steps:
            lines += self._step(step, spell, buffers)
        return "\n".join([f"// {variant.purpose}", f"void plan_{number}(Plan& plan) {{", *lines, "}"])

    def tensor(self, slot: int, tensor: ProjectTensor) -> str:
        view = tensor.view
        axes = sorted(range(view.rank), key=lambda axis: (abs(view.strides[axis]), view.shape[axis] > 1))
        broadcast = [axis for axis in axes if view.strides[axis] == 0]
        lists = ("{" + ", ".join(map(str, each)) + "}" for each in ([a for a in axes if a not in broadcast], broadcast))
        facts = f'{{{slot}}}, "{self._members[tensor.label]}", {view.dtype.bytes}, {view.base_alignment}'
        text = f"Tensor{{{facts}, {str(tensor.is_output).lower()}, {', '.join(lists)}}}"
        return f"{text}.with({self.locals[tensor.label]})" if view.rank else text


def planner_source(project: Project, members: Mapping[str, str]) -> str:
    writer, labels = _Writer(project, members), [tensor.label for tensor in project.tensors]
    names, slot = writer.locals, labels.index
    shaped = [names[tensor.label] for tensor in project.tensors if tensor.view.rank]
    describing = [f"auto const& [{', '.join(shaped)}] = *shapes;"] if shaped else []
    tensors = "".join(f"        {writer.tensor(*item)},\n" for item in enumerate(project.tensors))
    describing.append(f"made.plan.tensors = {{\n{tensors}    }};")
    if pairs := [f"{{{slot(output)}, {slot(other)}}}" for output, other in project.in_place]:
        describing.append(f"made.in_place = {{{', '.join(pairs)}}};")
    for symbols, extent in project.sums:
        axes = ", ".join(f"{{{slot(symbol.operand)}, {symbol.index}}}" for symbol in symbols)
        describing.append(f"made.plan.sum_zeros_if_empty({{{axes}}}, {extent});")
    return fill(
        "library.cpp",
        name=project.name,
        kernels="\n".join(
            f"namespace kernel_{n} {{ extern Kernel const kernel; }}" for n in range(len(project.kernels))
        ),
        planners="\n\n".join(writer.planner(*item) for item in enumerate(project.variants)),
        describing="\n    ".join(describing),
        planner_names=", ".join(f"plan_{number}" for number in range(len(project.variants))),
        operands=", ".join(names[label] for label in (*labels, *project.numbers)),
        addresses=", ".join(names[label] for label in labels),
        numbers=", ".join(f"static_cast<long double>({names[label]})" for label in project.numbers) or "0",
        unread=", ".join(f"{names['beta']} == 0" if label in project.switched_off else "false" for label in labels),
    )
