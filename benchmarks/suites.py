"""The shapes, our plans and their peers. Shapes are M x N x K, with weights stored (N, K) by default."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.layers import Shape


@dataclass(frozen=True)
class Suite:
    shapes: tuple[Shape, ...]
    plan: ops.Gemm | ops.GroupedGemm | ops.Conv2d
    peer_name: str
    peer: Callable[..., Any]
    expected: Callable[..., torch.Tensor]
    """D in f32, from the product and the extra operands."""
    extras: Callable[[int, int], dict[str, tuple[tuple[int, ...], torch.dtype]]] = field(default=lambda m, n: {})
    dtype: torch.dtype = torch.bfloat16
    columns_per_output: int = 1
    layout: str = "NT"
    """Of A and B. N is row-major, and T column-major."""

    def specs(self, shape: Shape) -> dict[str, ops.TensorSpec]:
        m, n, k = shape
        return {
            "A": ops.TensorSpec((m, k), self.dtype, (1, m) if self.layout[0] == "T" else None),
            "B": ops.TensorSpec((k, n), self.dtype, (1, k) if self.layout[1] == "T" else None),
            "D": ops.TensorSpec((m, n // self.columns_per_output), torch.bfloat16),
            **{name: ops.TensorSpec(*spec) for name, spec in self.extras(m, n).items()},
        }

    def operands(self, shape: Shape) -> dict[str, Any]:
        operands: dict[str, Any] = self.specs(shape)
        for name, spec in operands.items():
            if isinstance(spec, ops.TensorSpec):
                values = torch.randn(spec.shape, device="cuda")
                values = values.as_strided(spec.shape, spec.strides) if spec.strides else values
                operands[name] = values.to(getattr(torch, spec.dtype.name))
        return operands

    def exact(self, A: torch.Tensor, B: torch.Tensor, D: torch.Tensor, **extras: torch.Tensor) -> torch.Tensor:
        return self.expected(A.float() @ B.float(), **{name: tensor.float() for name, tensor in extras.items()})


def swiglu(accum: Any) -> Any:
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


def scaled(accum: Any, row_scale: Any, column_scale: Any) -> Any:
    return accum * row_scale * column_scale


def residual(accum: Any, bias: Any, C: Any) -> Any:
    h = accum + bias + C
    return {"D": h, "squares": (h * h).sum(-1)}


@functools.cache
def compiled_swiglu() -> Callable[..., Any]:
    return torch.compile(swiglu, dynamic=False)


def _bare_product(A: Any, B: Any, D: Any, **unused: Any) -> Any:
    return torch.mm(A, B, out=D)


def _fused_gelu(A: Any, B: Any, D: Any, bias: Any) -> Any:
    return torch._addmm_activation(bias, A, B, use_gelu=True, out=D)


def _scaled_product(A: Any, B: Any, D: Any, row_scale: Any, column_scale: Any) -> Any:
    return torch._scaled_mm(A, B, row_scale, column_scale[None], out_dtype=D.dtype, use_fast_accum=True)


def _gelu_suite(activation: str, approximate: str) -> Suite:
    return Suite(
        ((12608, 4096, 1024), (8192, 3072, 768)),
        ops.Gemm(activation=activation),
        "cuBLASLt, tanh form",
        _fused_gelu,
        lambda accum, bias: F.gelu(accum + bias, approximate=approximate),
        lambda m, n: {"bias": ((n,), torch.bfloat16)},
    )


def _plain_suite(*shapes: Shape, **options: Any) -> Suite:
    return Suite(shapes, ops.Gemm(**options), "cuBLAS", _bare_product, lambda accum: accum)


_UNEVEN_WAVES = ((1280, 4096, 14336), (1152, 4096, 14336))
_DENSE = (
    *((size, size, size) for size in (1024, 2048, 4096, 8192)),
    *((8192, 6144, 4096), (8192, 4096, 14336), (2048, 28672, 4096), (1280, 4096, 14336)),
)

SUITES = {
    "dense": _plain_suite(*_DENSE),
    "decode": _plain_suite((8, 4096, 4096), (16, 6144, 4096), (16, 4096, 14336), (16, 28672, 4096), (128, 4096, 14336)),
    "short_m": _plain_suite(
        *((2**i, n, k) for n, k in ((4096, 4096), (4096, 14336), (14336, 4096)) for i in range(10))
    ),
    "stream_k": _plain_suite(*_UNEVEN_WAVES, scheduler="stream_k"),
    "data_parallel": _plain_suite(*_UNEVEN_WAVES, scheduler="data_parallel"),
    "data_parallel_128": _plain_suite(
        *_UNEVEN_WAVES, scheduler="data_parallel", tile=ops.Tile(128, 128, 64, cluster=(2, 1))
    ),
    "gelu_tanh": _gelu_suite("gelu_tanh", "tanh"),
    "gelu": _gelu_suite("gelu", "none"),
    "swiglu": Suite(
        ((8192, 2 * 14336, 4096), (2048, 2 * 5632, 2048), (8192, 2 * 1536, 1024)),
        ops.Gemm(epilogue=swiglu),
        "cuBLAS + compiled activation",
        lambda A, B, D: compiled_swiglu()(A @ B),
        swiglu,
        columns_per_output=2,
    ),
    "fp8": Suite(
        ((8192, 6144, 4096), (8192, 8192, 8192)),
        ops.Gemm(epilogue=scaled, fast_accum=True),
        "torch._scaled_mm",
        _scaled_product,
        scaled,
        lambda m, n: {"row_scale": ((m, 1), torch.float32), "column_scale": ((n,), torch.float32)},
        dtype=torch.float8_e4m3fn,
    ),
    "residual": Suite(
        ((8192, 4096, 4096),),
        ops.Gemm(epilogue=residual),
        "bare cuBLAS product",
        _bare_product,
        lambda accum, bias, C: accum + bias + C,
        lambda m, n: {"bias": ((n,), torch.bfloat16), "C": ((m, n), torch.bfloat16)},
    ),
}
