"""An fp8 linear layer that also quantises its output, and records the amax for the next step's scale."""

import torch

import cutlass_ops as ops

FP8, LARGEST = torch.float8_e4m3fn, 448.0


def fp8_linear(accum, x_scale, w_scale, bias, y_scale):
    y = accum * x_scale * w_scale + bias
    return {"D": (y / y_scale).to(FP8), "amax": y.abs().amax()}


def quantise_rows(values):
    scale = values.abs().amax(-1, keepdim=True) / LARGEST
    return (values / scale).to(FP8), scale


x, x_scale = quantise_rows(torch.randn(1024, 1024, device="cuda"))  # a scale for each token
w, w_scale = quantise_rows(torch.randn(768, 1024, device="cuda") / 32)  # and for each output channel
bias = torch.randn(768, device="cuda")
y_scale = torch.tensor(10 / LARGEST, device="cuda")  # On the device, so it can change under a CUDA graph.

out = ops.Gemm(epilogue=fp8_linear).run(x, w.T, x_scale=x_scale, w_scale=w_scale.T, bias=bias, y_scale=y_scale)

expected = (x.double() * x_scale) @ (w.double() * w_scale).T + bias
torch.testing.assert_close(out["D"].double() * y_scale, expected, rtol=2**-4, atol=5e-3)
torch.testing.assert_close(out["amax"].double(), expected.abs().amax(), rtol=1e-3, atol=0)
print(f"{tuple(out['D'].shape)} {out['D'].dtype}, amax {out['amax']:.3f}")
