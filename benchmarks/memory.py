"""The kernels that only move memory, against a device copy of as many bytes and against `torch.compile`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.results import Row
from benchmarks.timing import microseconds


def _gated(activation: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: activation(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def _transposed(x: Any) -> Any:
    return x.T.contiguous()


def _compare(name: str, ours: Callable[[Any, Any], Any], eager: Callable[[Any], Any], x: torch.Tensor) -> list[Row]:
    expected = eager(x)
    out = torch.empty_like(expected)
    if not torch.equal(ours(out, x), expected):
        sys.exit(f"Wrong result of {name}.")
    source, target = torch.zeros(2, (x.nbytes + out.nbytes) // 2, dtype=torch.uint8, device="cuda").random_()
    compiled = torch.compile(eager, dynamic=False)
    contenders = {"ours": lambda: ours(out, x), "copy": lambda: target.copy_(source), "compiled": lambda: compiled(x)}
    times = microseconds(contenders, [{}] * 8)
    case = f"{name} {'x'.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')}"
    speed = f"{2 * source.nbytes / times['ours'] / 1e6:.2f} TB/s"
    peers = {"copy": "a device copy", "compiled": "torch.compile"}
    return [Row("memory", title, case, times["ours"], times[peer], note=speed) for peer, title in peers.items()]


def _pairs() -> Iterator[list[Row]]:
    x = torch.randn(8192, 2 * 13824, device="cuda")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        yield _compare("silu_and_mul", ops.activation.silu_and_mul, _gated(F.silu), x.to(dtype))
    yield _compare("gelu_and_mul", ops.activation.gelu_and_mul, _gated(F.gelu), x.bfloat16())
    tanh_form = _gated(lambda gate: F.gelu(gate, approximate="tanh"))
    yield _compare("gelu_tanh_and_mul", ops.activation.gelu_tanh_and_mul, tanh_form, x.bfloat16())
    plan = ops.Elementwise(_transposed)
    for dtype in (torch.float16, torch.float32):
        square = x[:, :8192].contiguous().to(dtype)
        yield _compare("transpose", lambda out, x: plan.run(x, out=out), _transposed, square)


def rows() -> list[Row]:
    return sorted((row for pair in _pairs() for row in pair), key=lambda row: row.peer_name)
