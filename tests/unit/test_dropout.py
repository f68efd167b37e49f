"""Dropout, on a GPU if there is one and otherwise through `reference`."""

import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_ops as ops
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.layers import (
    BF16,
    arguments,
    assert_trains_as_closely_as_eager,
    launch_count,
    needs_gpu,
)

pytestmark = pytest.mark.usefixtures("launches")


@ops.jit
def dropped(x, p):
    return F.dropout(x, p)


def block(x, w, scale):
    return F.layer_norm(x + F.dropout(x @ w, 0.25), x.shape[-1:], scale)


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_it_drops_its_share_without_a_pattern(p):
    found, again = (dropped(ones(4, 256, 512), p) for _ in range(2))
    assert_close(found.unique(), torch.tensor([0, 1 / (1 - p)], device=DEVICE))
    assert abs((found == 0).float().mean() - p) < 0.003
    for other in (again, found.roll(1, 0), found.roll(1, 1), found.roll(1, 2), found.roll(2, 2)):
        assert torch.stack([found.flatten(), other.flatten()]).corrcoef()[0, 1].abs() < 0.006


def test_the_ends_of_its_range():
    assert dropped(ones(8), 0.0).tolist() == [1] * 8 and dropped(ones(8), 1.0).tolist() == [0] * 8
    assert dropped(ones(64) * math.inf, 0.5).isfinite().sum() == 0
    with pytest.raises(ops.EpilogueError, match="from 0 to 1"):
        dropped(ones(8), 1.5)


def test_a_seed_repeats_it_and_each_use_has_its_own_mask():
    twice, masks = ops.jit(lambda x: (F.dropout(x), F.dropout(x))), []
    for run, seed in ((twice, 1), (twice.reference, 1), (twice, 2)):
        torch.manual_seed(seed)
        masks.append(torch.stack(run(ones(40, 24))))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2]) and not torch.equal(*masks[0])


def test_a_module_drops_only_while_it_trains():
    module = torch.nn.Dropout(0.5)
    function = ops.jit(lambda x: module(x) * 2)
    assert function(ones(256)).unique().tolist() == [0, 4]
    module.eval()
    state = torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()
    assert function(ones(256)).unique().tolist() == [2]
    assert torch.equal(state, torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state())


@pytest.mark.parametrize(
    "wrap", [lambda f: f, *(functools.partial(functools.partial, checkpoint, use_reentrant=r) for r in (False, True))]
)
def test_the_backward_pass_sees_the_same_mask(wrap):
    given = arguments([(3, 40, 64), (64, 64), (64,)])
    assert launch_count(block, *given) == 2
    torch.manual_seed(3)
    mask = dropped(ones(3, 40, 64), 0.25) != 0
    torch.manual_seed(3)

    def masked(x, w, scale):
        return F.layer_norm(x + x @ w * mask / 0.75, x.shape[-1:], scale)

    assert_trains_as_closely_as_eager(masked, given, wrap(ops.jit(block)))


def test_in_the_epilogue_of_a_plan():
    plan, a, b = ops.Gemm(epilogue=lambda accum: F.dropout(accum)), ones(200, 32).to(BF16), ones(32, 136).to(BF16)
    torch.manual_seed(4)
    found = plan.run(a, b)
    torch.manual_seed(4)
    assert torch.equal(found.float(), 32 * dropped(ones(200, 136), 0.5))
    with pytest.raises(ops.EpilogueError, match="grouped epilogue cannot"):
        ops.GroupedGemm(epilogue=lambda accum: F.dropout(accum)).lower([a], [b])


def _captured(function, x):
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = function(x)
    return lambda x: graph.replay() or found


@needs_gpu
@pytest.mark.parametrize("mode", ["captured", "default", "reduce-overhead"])
def test_each_run_of_a_graph_has_a_new_mask_which_its_backward_pass_shares(mode):
    def step(x):
        return (y := dropped(x, 0.5)), *torch.autograd.grad(y, x, torch.ones_like(x))

    def compiled_step(x):
        return (y := model(x)), *torch.autograd.grad(y, x, torch.ones_like(x))

    x, seen = (32 * ones(64, 64)).requires_grad_(), []
    torch._dynamo.reset()
    model = None if mode == "captured" else torch.compile(lambda x: dropped(x, 0.5), fullgraph=True, mode=mode)
    with torch.cuda.stream(torch.cuda.Stream()) if mode == "captured" else contextlib.nullcontext():
        torch.cuda.synchronize()
        run = _captured(step, x) if mode == "captured" else compiled_step
        for _ in range(4):
            y, gradient = run(x)
            assert y.unique().tolist() == [0, 64] and torch.equal(y, 32 * gradient)
            assert not any(torch.equal(y, other) for other in seen)
            seen.append(y.detach().clone())
