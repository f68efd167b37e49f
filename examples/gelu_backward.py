"""Backward through `gelu(pre) @ w.T`: the product, GELU's derivative and the bias gradient in one kernel."""

import math

import torch
import torch.nn.functional as F

import cutlass_ops as ops


def gelu_backward(accum, pre):
    cdf = 0.5 * (1 + torch.erf(pre * math.sqrt(0.5)))
    density = torch.exp(-0.5 * pre * pre) * (1 / math.sqrt(2 * math.pi))
    gradient = accum * (cdf + pre * density)
    return {"D": gradient, "bias_gradient": gradient.sum(0)}


pre = torch.randn(512, 1024, device="cuda", dtype=torch.bfloat16)  # x @ w1.T + bias, saved by the forward pass
w = torch.randn(256, 1024, device="cuda", dtype=torch.bfloat16) / 16
y_gradient = torch.randn(512, 256, device="cuda", dtype=torch.bfloat16)

out = ops.Gemm(epilogue=gelu_backward).run(y_gradient, w, pre=pre)

leaf = pre.double().requires_grad_()
(F.gelu(leaf) @ w.double().T).backward(y_gradient.double())
torch.testing.assert_close(out["D"].double(), leaf.grad, rtol=2**-8, atol=1e-4)
torch.testing.assert_close(out["bias_gradient"].double(), leaf.grad.sum(0), rtol=1e-4, atol=1e-3)
print({name: (tuple(value.shape), value.dtype) for name, value in out.items()})
