"""Checks and times the shapes of a suite."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import cutlass_ops as ops
from benchmarks.layers import Shape
from benchmarks.results import Row
from benchmarks.suites import Suite
from benchmarks.timing import Operands, microseconds, rotating
from cutlass_ops.compiler.cache import TUNING, Cache


@contextlib.contextmanager
def own_tuning_records() -> Iterator[None]:
    """Kernels are shared with the usual cache, but no tuning record comes from it or stays in it."""
    usual = Cache.current()
    usual.check_private()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CUTLASS_OPS_CACHE_DIR=folder):
        for entry in usual.entries():
            if entry.kind != TUNING:
                shutil.copy(entry.path, folder)
        try:
            yield
        finally:
            for path, *_ in Cache(Path(folder)).entries():
                if path.suffix != f".{TUNING}" and not (usual.folder / path.name).exists():
                    usual.place(usual.folder / path.name, path.read_bytes())


def check(suite: Suite, operands: Operands) -> None:
    suite.plan.run(**operands)
    expected = suite.exact(**operands)
    error = ((operands["D"] - expected).norm() / expected.norm()).item()
    if not error < (1e-2 if suite.dtype.itemsize == 1 else 3e-3):
        sys.exit(f"Wrong result: the relative error is {error:.1e}.")


def _describe(program: ops.Program) -> str:
    """Its kernels' names, without the parts that are the same for a whole suite."""
    return " + ".join(
        re.sub(r"^cutlass_ops_((gemm|conv)_3x_[a-z0-9]+_)?", "", kernel.name) for kernel in program.kernels
    )


def measured(name: str, suite: Suite, shape: Shape) -> Row:
    calls = rotating(lambda: suite.operands(shape))
    check(suite, calls[0])
    times = microseconds({"ours": suite.plan.run, "peer": suite.peer}, calls)
    case, kernels = "x".join(map(str, shape)), _describe(suite.plan.lower(**calls[0]))
    return Row(name, suite.peer_name, case, times["ours"], times["peer"], note=kernels)


def rows(name: str, suite: Suite) -> Iterator[Row]:
    return (measured(name, suite, shape) for shape in suite.shapes)
