"""The `run` of an emitted module, for each kind of operation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cutlass_ops.compat.backend.settings import Call, Settings
from cutlass_ops.compat.op.conv import read_split
from cutlass_ops.compat.op.gemm_grouped import as_list
from cutlass_ops.compat.tensors import as_tensor


def _run(settings: Settings, A: Any, B: Any, C: Any, **others: Any) -> Any:
    def read(given: Any, name: str) -> Any:
        if settings.kind == "grouped":
            return [as_tensor(item, name) for item in as_list(given, name)]
        return as_tensor(given, name)

    tensors = {"A": read(A, "A"), "B": read(B, "B"), "C": None if C is None else read(C, "C")}
    return Call(settings, tensors | others).run()


def _product(settings: Settings, A: Any, B: Any, C: Any = None, alpha: float = 1.0, beta: float = 0.0) -> Any:
    return _run(settings, A, B, C, alpha=alpha, beta=beta)


def _convolution(
    settings: Settings,
    result_size: Sequence[int] | None,
    A: Any,
    B: Any,
    C: Any = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    alpha: float = 1.0,
    beta: float = 0.0,
    split_k_mode: str = "serial",
    split_k_slices: int = 1,
) -> Any:
    """A padding of 1 is the default of this interface's modules, although that of its plans is 0."""
    settings = replace(settings, split_k=read_split((split_k_mode, split_k_slices)))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "output_shape": result_size}
    return _run(settings, A, B, C, alpha=alpha, beta=beta, **geometry)


def run_function(settings: Settings) -> Callable[..., Any]:
    if settings.kind == "fprop":
        return functools.partial(_convolution, settings, None)
    return functools.partial(_convolution if settings.is_conv else _product, settings)
