"""A mixture of experts for tests: its tensors, and its value by a loop."""

import torch
import torch.nn.functional as F

from tests.either_device import DEVICE
from tests.quantized import normal

_TOLERANCES = {torch.bfloat16: 0.012, torch.float16: 0.002, torch.float32: 1e-5, torch.float64: 1e-12}


def experts(tokens, count, top, hidden, inner, dtype=torch.bfloat16):
    """The arguments of `moe`, with skewed routes."""
    scores = torch.randn(tokens, count, device=DEVICE) + 2 * torch.randn(count, device=DEVICE)
    weights, ids = scores.softmax(-1).topk(top)
    gate_up, down = (normal(count, n, k, dtype=dtype) * k**-0.5 for n, k in ((2 * inner, hidden), (hidden, inner)))
    return normal(tokens, hidden, dtype=dtype), gate_up, down, ids, weights.to(dtype)


def by_loop(x, gate_up, down, ids, weights, activation=F.silu):
    y = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, places = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, -1)
        y = y.index_add(0, tokens, F.linear(activation(gate) * up, down[expert]) * weights[tokens, places, None])
    return y


def with_gradients(function, given):
    """The result, and each tensor's gradient for a fixed incoming one."""
    result = function(*(leaves := [each.detach().requires_grad_() for each in given]))
    incoming = (torch.arange(result.numel(), device=DEVICE).view(result.shape) * 7 % 11 - 5) / 4
    return [result.detach(), *torch.autograd.grad(result, leaves, incoming.to(result.dtype))]


def assert_near(found, expected):
    """In the norm, as far as a few roundings to the result's type allow."""
    for number, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape
        assert torch.dist(ours.double(), exact.double()) <= _TOLERANCES[found[0].dtype] * exact.norm(), number
