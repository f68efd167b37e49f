"""A formula that nvJitLink inlines, against the same kernel compiled in one piece."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import cutlass_ops as ops
from benchmarks.layers import Shape
from benchmarks.measuring import measured
from benchmarks.results import Row
from benchmarks.suites import SUITES, Suite
from cutlass_ops.compiler.jobs import DeviceJob
from cutlass_ops.emitter.source import device_source

CASES = [(SUITES[name], shape) for name in ("gelu_tanh", "swiglu", "residual") for shape in SUITES[name].shapes]


def in_one_piece() -> Any:
    """The comment keeps the two builds apart in the cache."""
    return mock.patch(
        "cutlass_ops.compiler.build._device_job",
        lambda kernel, headers: DeviceJob(kernel.name, device_source(kernel) + "\n// whole\n", headers, kernel.arch),
    )


def _row(suite: Suite, shape: Shape) -> Row:
    whole = copy.copy(suite.plan)
    whole._calls = {}  # It must not find the linked kernel among them.

    def peer(**operands: Any) -> Any:
        with in_one_piece():
            return whole.run(**operands)

    return measured("linked formula", replace(suite, peer_name="one piece", peer=peer), shape)


def rows() -> Iterator[Row]:
    with in_one_piece():
        ops.par_compile([suite.plan.lower(**suite.specs(shape)) for suite, shape in CASES])
    return (_row(suite, shape) for suite, shape in CASES)
