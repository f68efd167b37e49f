"""Quantised operands for tests, and their values by a formula that shares no code with the product."""

import torch

import cutlass_ops as ops
from tests.either_device import DEVICE

E4M3 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def spread(scale, block, shape):
    return scale.double().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def _scales(shape, block):
    counts = [-(-extent // side) for extent, side in zip(shape[-2:], block, strict=True)]
    return (torch.rand(*shape[:-2], *counts, device=DEVICE) + 0.25) / 16


def eight_bit(*shape, block=(1, 128), dtype=E4M3):
    """With its value. Small whole e4m3 codes sum exactly in the tensor cores."""
    limit, scale = 8 if dtype is E4M3 else 127, _scales(shape, block)
    data = torch.randint(-limit, limit + 1, shape, device=DEVICE).to(dtype)
    return ops.Quantized(data, scale, block), data.double() * spread(scale, block, shape)


def four_bit(*shape, group=128, zero=None):
    """With its value. `zero` is None, "whole" or "fractional"."""
    codes, scale = torch.randint(16, shape, device=DEVICE, dtype=torch.uint8), _scales(shape, block := (1, group))
    zeros = {None: torch.full_like(scale, 8), "whole": torch.randint_like(scale, 16)}.get(zero, scale * 100)
    value = (codes - spread(zeros, block, shape)) * spread(scale, block, shape)
    return ops.Quantized.from_codes(codes, scale, zeros, group=group), value


def operands(kind, m, n, k, dtype=torch.bfloat16, batch=()):
    """A, the weights (N, K), and the values of both."""
    if kind == "fp8":
        (a, left), (w, right) = eight_bit(m, k), eight_bit(*batch, n, k, block=(128, 128))
        return a, w, left, right
    types = {"e4m3": E4M3, "int8": torch.int8}
    w, right = four_bit(*batch, n, k) if kind == "int4" else eight_bit(*batch, n, k, dtype=types[kind])
    return (a := normal(m, k, dtype=dtype)), w, a.double(), right


KINDS = ("fp8", "int4", "int8", "e4m3")


def assert_quantizes(found, expected, slack=1e-5):
    """Each scale is its block's largest magnitude over 448, and each element the nearest code or all but."""
    blocks = torch.nn.functional.pad(expected.abs(), (0, -expected.shape[-1] % 128)).unflatten(-1, (-1, 128))
    assert found.block == (1, 128)
    assert found.data.dtype is E4M3
    torch.testing.assert_close(found.scale.double(), blocks.amax(-1) / 448, rtol=slack, atol=1e-30)
    scales = spread(found.scale, (1, 128), expected.shape)
    assert (
        (found.data.double() * scales - expected).abs() <= expected.abs() / 16 + scales * (2**-10 + 448 * slack)
    ).all()
