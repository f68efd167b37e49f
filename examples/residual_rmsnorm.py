"""A projection added to the residual stream in place, with the statistics that the next RMSNorm needs."""

import torch

import cutlass_ops as ops


def residual(accum, bias, C):
    h = accum + bias + C
    return {"D": h, "squares": (h * h).sum(-1)}


x = torch.randn(8, 512, 1024, device="cuda", dtype=torch.bfloat16)
w = torch.randn(4096, 1024, device="cuda", dtype=torch.bfloat16) / 32
bias = torch.randn(4096, device="cuda", dtype=torch.bfloat16)
hidden = torch.randn(8, 512, 4096, device="cuda", dtype=torch.bfloat16)
expected = x.double() @ w.double().T + bias + hidden

out = ops.Gemm(epilogue=residual).run(x, w.T, C=hidden, D=hidden, bias=bias)
inverse_rms = torch.rsqrt(out["squares"] / 4096 + 1e-6)  # The next product can take this as a column of scales.

torch.testing.assert_close(hidden.double(), expected, rtol=2**-8, atol=1e-4)
torch.testing.assert_close(inverse_rms.double(), torch.rsqrt(expected.square().mean(-1) + 1e-6), rtol=1e-5, atol=0)
print(f"hidden {tuple(hidden.shape)}, inverse RMS {tuple(inverse_rms.shape)}")
