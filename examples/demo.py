"""A linear layer with bias and GELU as one kernel: its error and its speed, or without a GPU its source."""

import time

import torch
import torch.nn.functional as F

import cutlass_ops as ops

M, N, K = 8192, 3072, 768
plan = ops.Gemm(activation="gelu_tanh")


def microseconds(call, count=200):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / count


def run():
    x, w, bias = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((M, K), (N, K), (N,)))
    y = plan.run(x, w.T, bias=bias)

    expected = F.gelu(x.double() @ w.double().T + bias, approximate="tanh")
    ours = microseconds(lambda: plan.run(x, w.T, bias=bias))
    eager = microseconds(lambda: F.gelu(F.linear(x, w, bias), approximate="tanh"))
    print(f"{plan.lower(x, w.T, bias=bias).kernels[0].name} on {torch.cuda.get_device_name()}")
    print(f"relative error against float64: {(y - expected).norm() / expected.norm():.1e} (bf16 rounding)")
    print(f"{ours:.0f} us, {2e-6 * M * N * K / ours:.0f} TFLOP/s; eager PyTorch takes {eager:.0f} us")


def compile_only():
    x, w = ops.TensorSpec((M, K), "bf16"), ops.TensorSpec((K, N), "bf16", strides=(1, K))
    start = time.perf_counter()
    (kernel,) = plan.compile(x, w, bias=ops.TensorSpec((N,), "bf16")).kernels
    print(kernel.source)
    print(f"{kernel.name} for {kernel.arch}: {len(kernel.cubin)} bytes, ready in {time.perf_counter() - start:.0f} s.")
    print("PyTorch sees no GPU here, so nothing was launched and no error or speed was measured.")


if __name__ == "__main__":
    print(f"gelu(x @ w.T + bias) at {M} x {N} x {K}. The first run compiles it.")
    run() if torch.cuda.is_available() else compile_only()
