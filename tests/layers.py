"""Whole layers as a user would write them, and how their results and gradients are compared with PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import cutlass_ops as ops
from tests.either_device import DEVICE

BF16, F64 = torch.bfloat16, torch.float64
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def arguments(shapes, dtype=BF16):
    """The first is an input, and later matrices are weights."""
    torch.manual_seed(0)
    scales = [shape[-1] ** -0.5 if index and len(shape) == 2 else 1 for index, shape in enumerate(shapes)]
    return [normal(*shape, dtype=dtype) * scale for shape, scale in zip(shapes, scales, strict=True)]


def launch_count(function, *given):
    """On Hopper."""
    specs = (ops.TensorSpec(each.shape, each.dtype, each.stride()) for each in given)
    return str(ops.jit(function, arch="sm_90a").lower(*specs)).count("cutlass_ops_")


def with_gradients(function, given):
    """The results, and then the arguments' gradients for seeded incoming ones."""
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in given]
    results, seeded = tree_leaves(function(*leaves)), torch.Generator().manual_seed(0)
    differentiable = [each for each in results if each.requires_grad]
    incoming = [torch.randn(each.shape, generator=seeded).to(BF16).to(each) for each in differentiable]
    if differentiable:
        torch.autograd.backward(differentiable, incoming)
    return [*results, [each.requires_grad for each in results], *(leaf.grad for leaf in leaves)]


def assert_matches_pytorch(function, *given, **tolerances):
    found, expected = with_gradients(ops.jit(function), given), with_gradients(function, given)
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


def in_f64(given):
    return [each.double() if each.is_floating_point() else each for each in given]


def assert_no_further(found, eager, exact):
    """Within a factor of two."""
    for ours, theirs, right in zip(*map(tree_leaves, (found, eager, exact)), strict=True):
        if torch.is_tensor(right):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            errors = [(each.double() - right).norm() for each in (ours, theirs)]
            assert errors[0] <= 2 * errors[1] + 1e-6 * right.double().norm()


def assert_as_close_as_eager(function, given, found):
    assert_no_further(found, function(*given), function(*in_f64(given)))


def assert_trains_as_closely_as_eager(function, given, ours=None):
    found, eager = with_gradients(ours or ops.jit(function), given), with_gradients(function, given)
    assert_no_further(found, eager, with_gradients(function, in_f64(given)))


def mlp(x, w1, b1, w2, b2):
    hidden = F.gelu(F.linear(x, w1, b1))
    return F.linear(hidden, w2, b2)


def gated_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def llama(x, norm, gate, up, down):
    return x + gated_mlp(F.rms_norm(x, x.shape[-1:], norm, 1e-5), gate, up, down)


def normed_linear(x, norm, w):
    wide = x.float()
    return F.linear(norm * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype), w)


def bert(x, w, bias, scale, shift):
    return F.layer_norm(F.linear(x, w, bias) + x, x.shape[-1:], scale, shift)


def lora(x, w, a, b):
    return x @ w.T + (x @ a.T) @ b.T * 0.5


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def modulated(x, condition, w):
    scale, shift = F.linear(condition, w)[:, None].chunk(2, dim=-1)
    return x * (1 + scale) + shift


def projections(x, q, k):
    return {"q": x @ q.T, "k": x @ k.T, "mean": x.float().mean((0, 1)), "top": x.amax(0)}


def odd_widths(x, w1, w2):
    return F.linear(F.linear(x, w1).softmax(-1), w2.T)


X = (3, 40, 64)
LAYERS = {
    mlp: (2, X, (136, 64), (136,), (64, 136), (64,)),
    gated_mlp: (2, X, (128, 64), (128, 64), (64, 128)),
    llama: (3, X, (64,), (128, 64), (128, 64), (64, 128)),
    normed_linear: (2, X, (64,), (72, 64)),
    bert: (2, X, (64, 64), (64,), (64,), (64,)),
    lora: (2, X, (72, 64), (16, 64), (72, 16)),
    attention: (3, (2, 3, 40, 32), (2, 3, 48, 32), (2, 3, 48, 32)),
    modulated: (2, X, (3, 32), (128, 32)),
    projections: (6, X, (64, 64), (32, 64)),
    odd_widths: (3, X, (203, 64), (203, 64)),
}
"""With the number of kernels on Hopper, and the arguments' shapes."""
