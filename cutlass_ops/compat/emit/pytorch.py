"""`emit.pytorch`, and the project that it writes when it is not to return a module."""

from __future__ import annotations

import keyword
import os
import shutil
import tempfile
import types
from dataclasses import replace
from pathlib import Path
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.backend.operation import Operation, spec_of
from cutlass_ops.compat.backend.settings import Call, arch_of
from cutlass_ops.compat.emit.module import run_function
from cutlass_ops.compat.enums import LayoutType
from cutlass_ops.compat.op.op import read_capability

_MARK = "# Written by cutlass_ops.compat.emit.pytorch."
_GROUPS = 16
"""In each launch of an exported grouped GEMM."""

_OPERANDS = """

{mark}
_exported_run = run


def _laid_out(tensor, is_column_major):
    return tensor.detach().mT.contiguous().mT if is_column_major else tensor.detach().contiguous()


def _operands(A, B, C, beta):
    if beta != 0 and (C is None or not {has_c}):
        raise ValueError("beta is not 0, but there is no C for it to scale.")
    operands = [_laid_out(A, {a_by_column}), _laid_out(B, {b_by_column})]
    if {has_c}:
        shape = A.shape[0], B.shape[1]  # With a beta of 0, C is not read.
        operands.append(C.detach().expand(shape).contiguous() if beta else A.new_empty(shape, dtype=torch.{c_type}))
    return operands


def _factors(alpha, beta):
    # A product of integers takes only ints, and every other takes them too.
    alpha, beta = (int(x) if float(x).is_integer() else float(x) for x in (alpha, beta))
    return {{"alpha": alpha, "beta": beta}} if {has_c} else {{"alpha": alpha}}
"""

_RUN = {
    "gemm": """

def run(A, B, C=None, alpha=1.0, beta=0.0):
    return _exported_run(*_operands(A, B, C, beta), **_factors(alpha, beta))
""",
    "grouped": f"""

def run(A, B, C=None, alpha=1.0, beta=0.0):
    groups = [_operands(*group, beta) for group in zip(A, B, [None] * len(A) if C is None else C, strict=True)]
    results = []
    for start in range(0, len(groups), {_GROUPS}):
        # A launch takes exactly {_GROUPS} products, so small ones fill the last.
        some = groups[start : start + {_GROUPS}]
        filler = _operands(A[0].new_zeros(16, 16), B[0].new_zeros(16, 16), None, 0)
        lists = map(list, zip(*some, *[filler] * ({_GROUPS} - len(some))))
        results += _exported_run(*lists, **_factors(alpha, beta))[: len(some)]
    return results
""",
}

_CONV_MODULE = """\
{mark}
from cutlass_ops import Tile
from cutlass_ops.compat.backend.settings import Settings
from cutlass_ops.compat.emit.module import run_function

run = run_function({settings!r})
"""

_CONV_PROJECT = """\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "{distribution}"
version = "0.1.0"
dependencies = ["cutlass-ops=={version}"]

[tool.setuptools]
packages = ["{name}"]
"""


def _lowered(op: Operation) -> ops.Program:
    def specs(suffix: str) -> dict[str, Any]:
        m, n, k = (letter + suffix for letter in "MNK")
        tensors = {"A": spec_of(op.A, (m, k)), "B": spec_of(op.B, (k, n))}
        c = spec_of(replace(op.C, layout=LayoutType.RowMajor), (m, n))
        return tensors if op.settings.element_C is None else tensors | {"C": c}

    tensors = specs("")
    if op.settings.kind == "grouped":
        tensors = {name: [specs(str(group))[name] for group in range(_GROUPS)] for name in tensors}
    return Call(op.settings, tensors | {"alpha": 1.0} | ({"beta": 1.0} if "C" in tensors else {})).lower()


def _export_product(op: Operation, name: str, directory: Path) -> None:
    """The exported `run` takes exactly what was lowered, so a wrapper gives it this interface's signature."""
    _lowered(op).export(directory, name, target="torch")
    wrapper = _OPERANDS.format(
        mark=_MARK,
        has_c=op.settings.element_C is not None,
        c_type=ops.TensorSpec((), op.C.element).dtype.storage.name,
        a_by_column=op.A.layout == LayoutType.ColumnMajor,
        b_by_column=op.B.layout == LayoutType.ColumnMajor,
    )
    with (directory / name / "__init__.py").open("a") as file:
        file.write(wrapper + _RUN[op.settings.kind])


def _write_convolution(op: Operation, name: str, directory: Path) -> None:
    """An export fixes the geometry, which only the module's `run` learns. So this one calls the library."""
    (directory / name).mkdir(parents=True)
    (directory / name / "__init__.py").write_text(_CONV_MODULE.format(mark=_MARK, settings=op.settings))
    project = _CONV_PROJECT.format(distribution=name.strip("_") or "module", name=name, version=ops.__version__)
    (directory / "pyproject.toml").write_text(project)


def write_project(op: Operation, name: str, directory: Path) -> None:
    """The directory may be the working one, so nothing in it is replaced unless an earlier call wrote that module."""
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch) / name
        (_write_convolution if op.settings.is_conv else _export_product)(op, name, made)
        earlier = directory / name / "__init__.py"
        files = sorted(path.relative_to(made) for path in made.rglob("*") if path.is_file())
        try:
            taken = [file for file in files if (directory / file).exists()]
            if taken and not (earlier.is_file() and _MARK.encode() in earlier.read_bytes()):
                raise ops.OperandError(f"{directory / taken[0]} exists already. Give the project its own `sourcedir`.")
            for file in files:
                (directory / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(made / file, directory / file)
        except OSError as error:
            raise ops.OperandError(f"sourcedir is {str(directory)!r}, which cannot be written: {error}.") from error


def pytorch(
    op: Operation, name: str, cc: int, jit: bool = False, sourcedir: str | os.PathLike[str] = ""
) -> types.ModuleType | None:
    """With `jit`, a module whose `run` computes what `plan.construct()` described, and returns a new D.

    Otherwise it writes a project into `sourcedir`, from which `pip install` builds that module.
    """
    if not isinstance(op, Operation):
        raise ops.OperandError(f"op is a {type(op).__name__}, but must be what `plan.construct()` returns.")
    if not isinstance(name, str) or not name.isidentifier() or not name.isascii() or keyword.iskeyword(name):
        raise ops.OperandError(f"name is {name!r}, but a module needs an ASCII identifier such as 'cutlass_gemm'.")
    if op.settings.epilogue is not None:
        raise ops.UnsupportedError(
            "The module's `run` has no place for a visitor's operands. Write the function for `cutlass_ops.Gemm`, and"
            " export that plan."
        )
    settings = replace(op.settings, arch=arch_of(read_capability(cc, "cc")))
    if not jit:
        write_project(replace(op, settings=settings), name, Path(sourcedir))
        return None
    module = types.ModuleType(name, f"A {settings.kind} operation on PyTorch tensors. Call `run`.")
    vars(module)["run"] = run_function(settings)
    return module
