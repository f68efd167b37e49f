"""`emit.pytorch`."""

from __future__ import annotations

import keyword
import os
import types
from dataclasses import replace
from pathlib import Path

import cutlass_ops as ops
from cutlass_ops.compat.backend.operation import Operation
from cutlass_ops.compat.backend.settings import arch_of
from cutlass_ops.compat.emit.module import run_function
from cutlass_ops.compat.emit.project import write_project
from cutlass_ops.compat.op.declarations import read_capability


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
