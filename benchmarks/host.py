"""What a call costs on the host."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.results import Row

_FIRST_CALL = """
import time, torch, cutlass_ops as ops
A, B, D = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in ((128, 64), (128, 64), (128, 128)))
torch.cuda.synchronize()
start = time.perf_counter()
ops.Gemm().run(A, B.T, None, D)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""
_COMPILE = """
import time, torch, cutlass_ops as ops
x, out = (torch.ones(8, width, device="cuda", dtype=torch.bfloat16) for width in (1024, 512))
torch.cuda.synchronize()
start = time.perf_counter()
ops.activation.silu_and_mul(out, x)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def _host_microseconds(call: Callable[[], object], count: int = 500) -> float:
    """Few enough calls that the launch queue never fills and makes the host wait."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1e6 * (time.perf_counter() - start) / count


def repeated_call() -> dict[str, float]:
    """Microseconds for 128 x 128 x 64."""
    A, W, D = (torch.randn(shape, device="cuda").bfloat16() for shape in ((128, 64), (128, 64), (128, 128)))
    plan, B = ops.Gemm(), W.T
    return alternating({"ours": lambda: plan.run(A, B, None, D), "peer": lambda: torch.mm(A, B, out=D)})


def new_shapes() -> dict[str, float]:
    """Microseconds for M x 4096 x 4096 with an M that is new, once the kernels are loaded. The median of 200."""
    A, W, D = (torch.zeros(4096, 4096, device="cuda").bfloat16() for _ in range(3))
    plan, B = ops.Gemm(), W.T
    for m in range(1000, 3000, 10):
        ops.Gemm().run(A[:m], B, None, D[:m])
    contenders = {"ours": lambda a, d: plan.run(a, B, None, d), "peer": lambda a, d: torch.mm(a, B, out=d)}
    return {
        name: statistics.median(_host_microseconds(partial(call, A[:m], D[:m]), 1) for m in range(1001, 3000, 10))
        for name, call in contenders.items()
    }


def repeated_activation() -> dict[str, float]:
    """Microseconds for 8 x (2 * 512)."""
    x, a, b, out = (torch.randn(8, width, device="cuda").bfloat16() for width in (1024, 512, 512, 512))
    return alternating({"ours": lambda: ops.activation.silu_and_mul(out, x), "peer": lambda: torch.mul(a, b, out=out)})


GAIN = 1.5
CONFIG = types.SimpleNamespace(scale=0.5, shift=1.0, limit=7.0)


def _gained(x: Any) -> Any:
    return torch.tanh(x) * GAIN


def _watched(x: Any, out: Any) -> None:
    out[...] = F.silu(_gained(x) * CONFIG.scale + CONFIG.shift).clamp(max=CONFIG.limit)


def _unwatched(x: Any, out: Any) -> None:
    out[...] = (x.tanh() * 1.5 * 0.5 + 1.0).silu().clamp(max=7.0)


def watched_call() -> dict[str, float]:
    """Microseconds for a `jit` function that reads five globals and five attributes, and for its kernel without any."""
    x, out = (torch.randn(8, 512, device="cuda").bfloat16() for _ in range(2))
    watched, unwatched = ops.jit(_watched), ops.jit(_unwatched)
    return alternating({"ours": lambda: watched(x, out), "peer": lambda: unwatched(x, out)})


def activation_compile() -> float:
    """Seconds, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "CUTLASS_OPS_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", _COMPILE], env=environment))


def alternating(contenders: dict[str, Callable[[], object]], count: int = 500) -> dict[str, float]:
    rounds = [{name: _host_microseconds(call, count) for name, call in contenders.items()} for _ in range(23)][2:]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def first_call() -> float:
    """Seconds from making a plan to its first result, in a new process that finds the kernel in the cache."""
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL])) for _ in range(3))


def rows() -> Iterator[Row]:
    """A first call has no peer, and is noted beside the repeated one."""
    times, first = repeated_call(), f"first call {first_call():.2f} s, cached"
    yield Row("host time", "torch with out=", "GEMM 128x128x64", times["ours"], times["peer"], note=first)
    times, first = repeated_activation(), f"first call {activation_compile():.2f} s, with its compile"
    yield Row("host time", "torch with out=", "silu_and_mul 8x1024", times["ours"], times["peer"], note=first)
    times = new_shapes()
    yield Row("new shape", "torch with out=", "GEMM Mx4096x4096", times["ours"], times["peer"])
    times = watched_call()
    yield Row("host time", "the same without globals", "jit with watched values", times["ours"], times["peer"])
