"""The stand-alone activations, on each visible device."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.gpu.support import DEVICE, normal

GATED = {
    "silu_and_mul": F.silu,
    "gelu_and_mul": F.gelu,
    "gelu_tanh_and_mul": lambda x: F.gelu(x, approximate="tanh"),
    "fatrelu_and_mul": lambda x, threshold: F.threshold(x, threshold, 0.0),
}
PLAIN = {
    "gelu_fast": lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    "gelu_new": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
}
SIZES = [*((tokens, width) for tokens in (7, 83, 2048) for width in (512, 13824)), (7, 1), (83, 511), (3, 13825)]
each_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


def devices():
    return [f"{DEVICE}:{index}" for index in range(torch.cuda.device_count())] or [DEVICE]


def scalars(name):
    return (0.3,) if name == "fatrelu_and_mul" else ()


def assert_same_bits(name, x):
    gate, up = x.chunk(2, dim=-1)
    expected = GATED[name](gate, *scalars(name)) * up
    out = torch.full_like(expected, 7)
    assert getattr(ops.activation, name)(out, x, *scalars(name)) is out
    bits = torch.int16 if x.itemsize == 2 else torch.int32
    is_same = (out.view(bits) == expected.view(bits)) | (out.isnan() & expected.isnan())
    assert is_same.all(), f"{(~is_same).sum()} differ, such as at {gate[~is_same][:5]}"


@each_type
@pytest.mark.parametrize("name", GATED)
def test_gated_activations_equal_eager_pytorch(name, dtype):
    for device in devices():
        for tokens, width in SIZES:
            assert_same_bits(name, (3 * normal(tokens, 2 * width, dtype=dtype)).to(device))


@each_type
@pytest.mark.parametrize("name", GATED)
def test_every_16_bit_gate(name, dtype):
    codes = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16)
    gates = codes.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype).view(2, 4, -1)
    for up in (torch.ones_like(gates), normal(*gates.shape, dtype=dtype)):
        assert_same_bits(name, torch.cat([gates, up], dim=-1))


@each_type
@pytest.mark.parametrize("name", PLAIN)
def test_plain_activations(name, dtype):
    for device in devices():
        for size in SIZES:
            x = (3 * normal(*size, dtype=dtype)).to(device)
            out = getattr(ops.activation, name)(torch.full_like(x, torch.nan), x)
            torch.testing.assert_close(out, PLAIN[name](x.double()).to(dtype))


@pytest.mark.parametrize("name", [*GATED, *PLAIN])
def test_operators(name):
    operator, x = getattr(ops.activation.ops, name), normal(7, 512)
    out, expected = (normal(7, 256 if name in GATED else 512) for _ in range(2))
    assert operator(out, x, *scalars(name)) is None
    assert torch.equal(out, getattr(ops.activation, name)(expected, x, *scalars(name)))
    torch.library.opcheck(operator, (out, x, *scalars(name)))


@pytest.mark.parametrize("target", ["allocated", "buffer", "up", "gate"])
@pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "strided"])
def test_swiglu(target, is_packed):
    layouts = {(13, 4): (10, 1), (13, 4, 4): (20, 4, 1), (16, 5632): (13312, 1), (4, 4, 5632): (45056, 5632, 1)}
    for shape, strides in layouts.items():
        wholes = {name: normal(shape[0] * strides[0]) for name in ("up", "gate", "buffer")}
        steps = torch.empty(shape).stride() if is_packed else strides
        views = {name: whole.as_strided(shape, steps) for name, whole in wholes.items()}
        expected, before = (
            views["up"].double() * F.silu(views["gate"].double()),
            {n: w.clone() for n, w in wholes.items()},
        )
        out = ops.swiglu(views["up"], views["gate"], views.get(target))
        torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=1e-2)
        assert out.dtype == torch.float16 and (target == "allocated" or out is views[target])
        if target in before:
            before[target].as_strided(shape, steps).copy_(out)
        assert all(torch.equal(wholes[name], before[name]) for name in wholes)


def test_swiglu_into_one_half_of_a_buffer():
    gate, up = normal(16, 2 * 5632).chunk(2, dim=-1)
    expected = up.double() * F.silu(gate.double())
    torch.testing.assert_close(ops.swiglu(up, gate, up).double(), expected, atol=1e-4, rtol=1e-2)
