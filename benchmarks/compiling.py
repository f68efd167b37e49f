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


_BIAS = ops.TensorSpec((3072,), "bf16")
_TILE = ops.Tile(128, 192, 64, cluster=(2, 1), schedule="pingpong")
_IMAGES = ops.TensorSpec((128, 14, 14, 256), "bf16"), ops.TensorSpec((3072, 3, 3, 256), "bf16")
_EXPERTS = ops.TensorSpec((8192, 768), "bf16"), ops.TensorSpec((8, 768, 3072), "bf16", (768 * 3072, 1, 768))

CASES: dict[str, Callable[[Any], ops.Program]] = {
    "3.x GEMM": lambda f: ops.Gemm(epilogue=f).lower(*_product(8192, 3072, 768), bias=_BIAS),
    "3.x GEMM, fixed tile": lambda f: ops.Gemm(epilogue=f, tile=_TILE).lower(*_product(8192, 3072, 768), bias=_BIAS),
    "3.x GEMM, dynamic M": lambda f: ops.Gemm(epilogue=f).lower(*_product("M", 3072, 768), bias=_BIAS),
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


def rows() -> Iterator[Row]:
    """A second formula over the same operands, against the first one in an empty cache."""
    for case, lower in CASES.items():
        cold, again = map(statistics.median, zip(*(_cold_and_again(lower) for _ in range(ROUNDS)), strict=True))
        yield Row("new formula", "a cold compile", case, again, cold, "s", f"kernels: {len(lower(_gelu).kernels)}")
