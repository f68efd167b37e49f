"""The mixture of experts at a layer's sizes, and in a CUDA graph."""

import pytest
import torch

import cutlass_ops as ops
from tests.experts import assert_near, by_loop, experts, with_gradients


def passes(layer, x, gate_up, down, ids, weights):
    return with_gradients(lambda x, u, d, w: layer(x, u, d, ids, w), [x, gate_up, down, weights])


def exact(x, gate_up, down, ids, weights):
    return passes(by_loop, x.double(), gate_up.double(), down.double(), ids, weights.double())


@pytest.mark.parametrize("sizes", [(4099, 8, 2, 1024, 1416), (9001, 130, 8, 520, 384), (7, 64, 6, 2048, 768)])
def test_a_large_layer_gives_the_same_bits_each_time(sizes):
    given = experts(*sizes)
    assert_near(found := passes(ops.nn.moe, *given), exact(*given))
    assert all(map(torch.equal, found, passes(ops.nn.moe, *given)))


def test_a_graph_replays_with_other_routes():
    given = experts(700, 8, 2, 256, 384)
    passes(ops.nn.moe, *given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = passes(ops.nn.moe, *given)
    for low, high in ((0, 8), (-4, 12), (5, 6), (8, 9)):
        given[3].random_(low, high)
        graph.replay()
        assert_near(found, exact(*given))


def test_inductor_gives_the_bits_of_eager():
    given = experts(700, 8, 2, 256, 384)
    compiled = torch.compile(ops.nn.moe, fullgraph=True)
    assert all(map(torch.equal, passes(compiled, *given), passes(ops.nn.moe, *given)))


def test_the_last_backward_pass_writes_over_the_saved_product():
    """Which then needs no room beside the gradients, and changes no bit of them."""
    x, gate_up, down, ids, weights = experts(2048, 8, 2, 1024, 2048)
    y = ops.nn.moe(*(given := [each.requires_grad_() for each in (x, gate_up, down)]), ids, weights)
    kept = torch.autograd.grad(y, given, x, retain_graph=True)
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), torch.autograd.grad(y, given, x)
    assert torch.cuda.max_memory_allocated() - before < sum(each.nbytes for each in given) + 2**22
    assert all(map(torch.equal, found, kept))
