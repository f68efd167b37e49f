"""A gated MLP's first layer as one kernel, on the weights as they are stored."""

import torch
import torch.nn.functional as F

import cutlass_ops as ops


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


x = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
w = torch.randn(2 * 5632, 2048, device="cuda", dtype=torch.bfloat16) / 45  # the gate's rows, then up's

h = ops.Gemm(epilogue=swiglu).run(x, w.T)

expected = swiglu(x.double() @ w.double().T)  # The same function runs on real tensors.
torch.testing.assert_close(h.double(), expected, rtol=2**-8, atol=1e-3)
print(f"{tuple(h.shape)} {h.dtype}, relative error {(h - expected).norm() / expected.norm():.1e}")
