"""Finds what a function's code may read: globals, captured values and parameters, and the attributes below them."""

from __future__ import annotations

import dis
import functools
import types
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

_IGNORED = frozenset(("CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"))
_GLOBALS = frozenset(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"))
_VARIABLES = frozenset(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"))
_ATTRIBUTES = frozenset(("LOAD_ATTR", "LOAD_METHOD"))
_SPELT_OTHERWISE = {
    **dict.fromkeys(("LOAD_FAST_CHECK", "LOAD_FAST_BORROW"), "LOAD_FAST"),
    **dict.fromkeys(("CALL_FUNCTION", "CALL_METHOD"), "CALL"),
    "LOAD_SMALL_INT": "LOAD_CONST",
}
_LOOKS_UP = frozenset(("getattr", "hasattr"))


class Step(NamedTuple):
    kind: Literal["attribute", "item", "get"]
    """The last is `.get(key)`, which on a dict reads one item."""
    key: Any


@dataclass(eq=False)
class Use:
    """What code does with one value."""

    steps: dict[Step, Use] = field(default_factory=dict)
    escapes: bool = False
    """Whether it is called, passed on, stored or computed with, and so can be read in ways that are not in `steps`."""

    def add(self, path: list[Step], escapes: bool = True) -> None:
        use = self
        for step in path:
            use = use.steps.setdefault(step, Use())
        use.escapes |= escapes


@dataclass(eq=False)
class Reads:
    """Of one function, with the functions, classes and comprehensions inside it."""

    globals: dict[str, Use] = field(default_factory=dict)
    variables: dict[str, Use] = field(default_factory=dict)
    """Captured values and parameters. A parameter that is assigned to just escapes."""
    loose: Use = field(default_factory=Use)
    """What is read from values whose origin is unknown, such as local variables and the results of calls."""
    optional: set[str] = field(default_factory=set)
    """Attributes that `getattr` or `hasattr` asks for, and which may be missing."""
    imports: set[tuple[str, int]] = field(default_factory=set)
    """Each module's name, and the dots before it."""
    is_reflective: bool = False
    """Whether it reads attributes whose names it computes."""
    asks_identity: bool = False
    """Whether it has an `is` with something other than None."""
    compares_variables: bool = False
    """Whether it asks if two variables hold one object."""
    type_tests: dict[int, set[str]] = field(default_factory=dict)
    """For each line that calls `type`, the globals and attributes that it names."""


class _Instruction(NamedTuple):
    name: str
    value: Any = None
    line: int = 0
    is_target: bool = False


def _instructions(code: types.CodeType) -> list[_Instruction]:
    """In the same words for every version of Python, and with blank ones at the end to look ahead into."""
    found, lines, line, is_target = [], dict(dis.findlinestarts(code)), 0, False
    for each in dis.get_instructions(code):
        line, is_target = lines.get(each.offset) or line, is_target or each.is_jump_target
        name = each.opname
        if name in _IGNORED:
            continue
        if name.startswith("INPLACE_") or (name == "BINARY_OP" and each.argrepr.endswith("=")):
            name = "UPDATE"
        elif name == "DUP_TOP_TWO" or (name, each.arg) == ("COPY", 2):
            name = "COPY_TWO"
        elif (name, each.argrepr) == ("BINARY_OP", "[]"):
            name = "BINARY_SUBSCR"
        if name.count("_FAST") == 2:  # Two instructions in one
            first, second = each.argval
            found.append(
                _Instruction("STORE_FAST" if name.startswith("STORE") else "LOAD_FAST", first, line, is_target)
            )
            found.append(_Instruction("STORE_FAST" if name.endswith("STORE_FAST") else "LOAD_FAST", second, line))
        else:
            found.append(_Instruction(_SPELT_OTHERWISE.get(name, name), each.argval, line, is_target))
        is_target = False
    return found + [_Instruction("")] * 4


def _path(code: list[_Instruction], at: int) -> tuple[list[Step], int]:
    """The attributes and constant items that are taken from here on, and where that ends."""
    path: list[Step] = []
    while not code[at].is_target:
        (name, value, *_), following = code[at], code[at + 1]
        is_straight = not (following.is_target or code[at + 2].is_target)
        has_key = following.name == "LOAD_CONST" and code[at + 2].name in ("CALL", "LOAD_CONST") and is_straight
        if name in _ATTRIBUTES and value == "get" and has_key and "CALL" in (code[at + 2].name, code[at + 3].name):
            return [*path, Step("get", following.value)], at + 1
        if name in _ATTRIBUTES:
            path, at = [*path, Step("attribute", value)], at + 1
        elif name == "LOAD_CONST" and following.name == "BINARY_SUBSCR" and type(value) in (int, str) and is_straight:
            path, at = [*path, Step("item", value)], at + 2
        else:
            break
    return path, at


def _is_only_written(code: list[_Instruction], at: int) -> bool:
    """Whether what was just loaded is the target of `x += 1`, `x[key] = ...` or `x[key] += ...`.

    That is how functions count their calls, and the old value goes nowhere else.
    """
    first, second = code[at].name, code[at + 1].name
    is_key = first in ("LOAD_CONST", "LOAD_FAST")
    return (first, second) == ("LOAD_CONST", "UPDATE") or (is_key and second in ("STORE_SUBSCR", "COPY_TWO"))


def _looked_up(code: list[_Instruction], at: int) -> str | None:
    """The name in `getattr(a.b, "name")`, with or without a simple default. `at` is just after `getattr`."""
    if code[at].name not in _GLOBALS | _VARIABLES:
        return None
    _, at = _path(code, at + 1)
    has_default = code[at + 1].name in {"LOAD_CONST", *_GLOBALS, *_VARIABLES}
    ends = code[_path(code, at + 2)[1] if has_default else at + 1].name == "CALL"
    return code[at].value if code[at].name == "LOAD_CONST" and type(code[at].value) is str and ends else None


def _note_type_test(line: list[_Instruction], reads: Reads) -> None:
    """Unless the type only goes into a message."""
    if not any(each.name.startswith("FORMAT_") for each in line):
        reads.type_tests[line[0].line] = {each.value for each in line if type(each.value) is str}


def _scan(code: types.CodeType, followed: set[str], reads: Reads) -> None:
    """`followed` has the variables that belong in `reads.variables`."""
    instructions, at = _instructions(code), 0
    while (instruction := instructions[at]).name:
        name, value, line, _ = instruction
        if name in _GLOBALS or name in _VARIABLES or name in _ATTRIBUTES:
            path, end = _path(instructions, at + (name not in _ATTRIBUTES))
            if name in _ATTRIBUTES and not path:  # At the target of a jump
                path, end = [Step("attribute", value)], at + 1
            uses = reads.globals if name in _GLOBALS else reads.variables if value in followed else None
            is_read = not _is_only_written(instructions, end)
            if path or is_read:
                use = reads.loose if uses is None or name in _ATTRIBUTES else uses.setdefault(value, Use())
                use.add(path if is_read else path[:-1], escapes=is_read)
            if name in _GLOBALS and value in _LOOKS_UP:
                attribute = _looked_up(instructions, end)
                reads.is_reflective |= attribute is None
                reads.optional |= {attribute} if attribute else set()
            elif name in _GLOBALS and value == "type":
                _note_type_test([each for each in instructions if each.line == line], reads)
            reads.compares_variables |= name in _GLOBALS and value == "id"
            at = end
            continue
        if name in ("IMPORT_FROM", "LOAD_SUPER_ATTR"):
            reads.loose.add([Step("attribute", value)])
        elif name == "IMPORT_NAME":
            reads.imports.add((value, instructions[at - 2].value))
        reads.is_reflective |= name == "MATCH_CLASS"
        reads.asks_identity |= name == "IS_OP" and instructions[at - 1][:2] != ("LOAD_CONST", None)
        reads.compares_variables |= name == "IS_OP" and {each.name for each in instructions[at - 2 : at]} <= _VARIABLES
        at += 1
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _scan(inner, followed.intersection(inner.co_freevars), reads)


def parameters_of(code: types.CodeType) -> tuple[str, ...]:
    """Without `*args` and `**kwargs`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


@functools.lru_cache(maxsize=1024)
def reads_of(code: types.CodeType) -> Reads:
    reads = Reads()
    assigned = {each.value for each in _instructions(code) if each.name in ("STORE_FAST", "STORE_DEREF")}
    _scan(code, {*code.co_freevars, *(set(parameters_of(code)) - assigned)}, reads)
    reads.variables |= {name: Use(escapes=True) for name in assigned.intersection(parameters_of(code))}
    for name in reads.optional:
        reads.loose.add([Step("attribute", name)])
    return reads
