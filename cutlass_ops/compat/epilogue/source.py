"""Reads a visitor's function: gives it the vocabulary without an import, and finds the names that it returns."""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.epilogue.evt_ops import VOCABULARY


def _returns(node: ast.AST) -> Iterator[ast.expr | None]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child.value
        elif not isinstance(child, ast.FunctionDef):
            yield from _returns(child)


def _returned_names(definition: ast.FunctionDef) -> tuple[str, ...]:
    """One value that is not a variable is D."""
    found = set()
    for value in _returns(definition):
        items = value.elts if isinstance(value, ast.Tuple) else [value]
        names = tuple(item.id for item in items if isinstance(item, ast.Name))
        if len(items) > 1 and len(set(names)) < len(items):
            raise ops.EpilogueError(
                f"{definition.name} must return distinct variables, because they name its outputs. Assign each value"
                " to one first."
            )
        found.add(names or ("D",))
    if len(found) != 1:
        raise ops.EpilogueError(f"{definition.name} must end by returning its outputs, as in `return D, F`.")
    return found.pop()


def _definition(source: str) -> ast.FunctionDef:
    # An indented block under `if` parses even where a comment or a string starts further left than the `def`.
    is_indented = source.lstrip("\n")[:1].isspace()
    tree = ast.parse(f"if True:\n{source}" if is_indented else source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            return node
    raise SyntaxError("there is no `def`")


def with_vocabulary(function: types.FunctionType) -> types.FunctionType:
    """A copy for one call, in which the vocabulary hides functions such as the built-in `max` or `torch.sum`."""

    def cell_for(name: str, cell: types.CellType) -> types.CellType:
        return types.CellType(VOCABULARY[name]) if name in VOCABULARY and callable(cell.cell_contents) else cell

    scope = function.__globals__
    scope = scope | {name: word for name, word in VOCABULARY.items() if callable(scope.get(name, word))}
    cells = tuple(map(cell_for, function.__code__.co_freevars, function.__closure__ or ()))
    result = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _from_text(source: str) -> tuple[types.FunctionType, tuple[str, ...]]:
    scope: dict[str, Any] = {}
    try:
        definition = _definition(source)
        exec(compile(textwrap.dedent(source), "<epilogue>", "exec"), scope)
        function = scope[definition.name]
    except Exception as error:
        raise ops.EpilogueError(f"The epilogue's text does not define a function: {error}.") from error
    return function, _returned_names(definition)


def read_function(given: Any) -> tuple[types.FunctionType, tuple[str, ...]]:
    """From a function or its text: the function, and its outputs' names."""
    if isinstance(given, str):
        return _from_text(given)
    function = inspect.unwrap(given)
    if not isinstance(function, types.FunctionType):
        raise ops.EpilogueError(f"The epilogue is {given!r}, but must be a Python function or the text of one.")
    try:
        names = ("D",) if function.__name__ == "<lambda>" else _returned_names(_definition(inspect.getsource(function)))
    except (OSError, SyntaxError):  # Typed at a prompt.
        names = ("D",)
    return function, names
