"""How long compiles take. This needs no GPU."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.results import Row

ROUNDS = 3


def _product(m: int | str, n: int, k: int, weights: str = "bf16") -> tuple[ops.TensorSpec, ...]:
    return ops.TensorSpec((m, k), "bf16"), ops.TensorSpec((k, n), weights, (1, k))


def _gelu(accum: Any, bias: Any) -> Any:
    return F.gelu(accum + bias, approximate="tanh")


def _silu(accum: Any, bias: Any) -> Any:
    return F.silu(accum + bias)


def _gated(activation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def gated(accum: Any, bias: Any) -> Any:
        gate, up = accum.chunk(2, dim=-1)
        return activation(gate, bias) * up

    return gated


_BIAS = ops.TensorSpec((3072,), "bf16")
_TILE = ops.Tile(128, 192, 64, cluster=(2, 1), schedule="pingpong")
_IMAGES = ops.TensorSpec((128, 14, 14, 256), "bf16"), ops.TensorSpec((3072, 3, 3, 256), "bf16")
_EXPERTS = ops.TensorSpec((8192, 768), "bf16"), ops.TensorSpec((8, 768, 3072), "bf16", (768 * 3072, 1, 768))

CASES: dict[str, Callable[[Any], ops.Program]] = {
    "3.x GEMM": lambda f: ops.Gemm(epilogue=f).lower(*_product(8192, 3072, 768), bias=_BIAS),
    "3.x GEMM, fixed tile": lambda f: ops.Gemm(epilogue=f, tile=_TILE).lower(*_product(8192, 3072, 768), bias=_BIAS),
    "3.x GEMM, dynamic M": lambda f: ops.Gemm(epilogue=f).lower(*_product("M", 3072, 768), bias=_BIAS),
    "3.x GEMM, gated": lambda f: ops.Gemm(epilogue=_gated(f)).lower(*_product(8192, 6144, 768), bias=_BIAS),
    "3.x GEMM, int8 weights": lambda f: ops.Gemm(epilogue=f).lower(*_product(8192, 3072, 768, "int8"), bias=_BIAS),
    "3.x convolution": lambda f: ops.Conv2d("fprop", "NHWC", epilogue=f).lower(*_IMAGES, bias=_BIAS),
    "3.x grouped": lambda f: ops.GroupedGemm(epilogue=f).lower(
        *_EXPERTS, offsets=ops.TensorSpec((8,), "int32"), bias=_BIAS
    ),
    "2.x GEMM": lambda f: ops.Gemm(epilogue=f, api=2).lower(*_product(8192, 3072, 768), bias=_BIAS),
}


def _seconds(program: ops.Program) -> float:
    start = time.perf_counter()
    program.compile()
    return time.perf_counter() - start


def _cold_and_again(lower: Callable[[Any], ops.Program]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, CUTLASS_OPS_CACHE_DIR=cache):
        return _seconds(lower(_gelu)), _seconds(lower(_silu))


def _chain(operations: int) -> Callable[[Any, Any], Any]:
    def chain(accum: Any, bias: Any) -> Any:
        for step in range(operations // 4):
            accum = (accum * (1 + step / 1000) + bias).tanh() * accum
        return accum

    return chain


def long_formulas() -> dict[int, float]:
    """Seconds to trace and compile a second formula of a 3.x GEMM, by its number of operations."""
    lower, times = CASES["3.x GEMM"], {}
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, CUTLASS_OPS_CACHE_DIR=cache):
        lower(_gelu).compile()
        for operations in (100, 1000, 9900):
            start = time.perf_counter()
            lower(_chain(operations)).compile()
            times[operations] = time.perf_counter() - start
    return times


def rows() -> Iterator[Row]:
    """A second formula over the same operands, against the first one in an empty cache, and long ones against short."""
    (shortest, first), *longer = long_formulas().items()
    for operations, seconds in longer:
        yield Row("long formula", f"{shortest} operations", f"{operations} operations", seconds, first, "s")
    for case, lower in CASES.items():
        cold, again = map(statistics.median, zip(*(_cold_and_again(lower) for _ in range(ROUNDS)), strict=True))
        yield Row("new formula", "a cold compile", case, again, cold, "s", f"kernels: {len(lower(_gelu).kernels)}")
