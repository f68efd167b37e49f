"""A mixture-of-experts feed-forward layer as two grouped GEMMs, captured in a CUDA graph.

The routing stays on the device, so the graph replays for new tokens although each expert's share of them changes.
"""

import torch
import torch.nn.functional as F

import cutlass_ops as ops

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 4096, 2048, 768, 32, 4


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


def weighted(accum, weight):
    return accum * weight


up, down = ops.GroupedGemm(epilogue=swiglu), ops.GroupedGemm(epilogue=weighted)


def route(x, router):
    scores, experts = (x.float() @ router.T).topk(TOP_K, dim=-1)
    return scores.softmax(-1), experts


def moe(x, router, w_up, w_down):
    weights, experts = route(x, router)
    experts, order = experts.flatten().sort(stable=True)  # Each expert's rows come together.
    ends = torch.searchsorted(experts, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)

    h = up.run(x[order // TOP_K], w_up.mT, offsets=ends)
    y = down.run(h, w_down.mT, offsets=ends, weight=weights.flatten()[order, None])
    return y[order.argsort()].view(len(x), TOP_K, HIDDEN).sum(1)


def moe_in_pytorch(x, router, w_up, w_down):
    weights, experts = route(x, router)
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        tokens, rank = torch.where(experts == expert)
        h = swiglu(x[tokens].double() @ w_up[expert].double().T)
        y[tokens] += weighted(h @ w_down[expert].double().T, weights[tokens, rank, None])
    return y


x = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
router = torch.randn(EXPERTS, HIDDEN, device="cuda") / HIDDEN**0.5
w_up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, device="cuda", dtype=torch.bfloat16) / HIDDEN**0.5  # gate, then up
w_down = torch.randn(EXPERTS, HIDDEN, WIDTH, device="cuda", dtype=torch.bfloat16) / WIDTH**0.5

moe(x, router, w_up, w_down)  # Compiles the kernels.
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = moe(x, router, w_up, w_down)

for batch in range(2):
    x.normal_()
    graph.replay()
    expected = moe_in_pytorch(x, router, w_up, w_down)
    error = (y - expected).norm() / expected.norm()
    assert error < 5e-3
    print(f"batch {batch}: {tuple(y.shape)} {y.dtype}, relative error {error:.1e}")
