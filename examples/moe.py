"""A mixture-of-experts layer with its router: trained for a step, and then captured in a CUDA graph.

The routing stays on the device, so the graph replays for new tokens although each expert's share of them changes.
"""

import torch
import torch.nn.functional as F

import cutlass_ops as ops

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 4096, 2048, 768, 32, 4


def route(x, router):
    scores, experts = (x.float() @ router.T).topk(TOP_K, dim=-1)
    return experts, scores.softmax(-1)


def moe(x, router, w_up, w_down):
    return ops.nn.moe(x, w_up, w_down, *route(x, router))


def moe_in_pytorch(x, router, w_up, w_down):
    experts, weights = route(x, router)
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        tokens, rank = torch.where(experts == expert)
        gate, up = (x[tokens].double() @ w_up[expert].double().T).chunk(2, dim=-1)
        y[tokens] += (F.silu(gate) * up) @ w_down[expert].double().T * weights[tokens, rank, None]
    return y


def report(what, found, expected):
    error = (found - expected).norm() / expected.norm()
    assert error < 1e-2
    print(f"{what}: {tuple(found.shape)} {found.dtype}, relative error {error:.1e}")


x = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
router = torch.randn(EXPERTS, HIDDEN, device="cuda") / HIDDEN**0.5
w_up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, device="cuda", dtype=torch.bfloat16) / HIDDEN**0.5  # gate, then up
w_down = torch.randn(EXPERTS, HIDDEN, WIDTH, device="cuda", dtype=torch.bfloat16) / WIDTH**0.5
parameters = [each.requires_grad_() for each in (router, w_up, w_down)]

losses = [layer(x, *parameters).float().square().sum() for layer in (moe, moe_in_pytorch)]
gradients = [torch.autograd.grad(loss, parameters) for loss in losses]
for name, found, expected in zip(("router", "w_up", "w_down"), *gradients, strict=True):
    report(f"gradient of {name}", found, expected)

with torch.no_grad():
    moe(x, *parameters)  # Compiles the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = moe(x, *parameters)
    for batch in range(2):
        x.normal_()
        graph.replay()
        report(f"batch {batch}", y, moe_in_pytorch(x, *parameters))
