"""A traced function's kernel gives what the function gives in eager PyTorch at that moment."""

import copy
import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import cutlass_ops as ops
from cutlass_ops.runtime import loading
from tests.gpu.support import DEVICE, assert_matches, ones, product, quarters
from tests.meanings import CASES, check_case

F32 = torch.float32


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_eager_pytorchs_result(name):
    check_case(name, DEVICE)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", quarters(64, dtype=F32))
        self.config, self.plan = types.SimpleNamespace(scale=2.0), ops.Elementwise(self.tail)

    def tail(self, x, weight):
        return x * weight * self.config.scale + (1 if self.training else x)

    @ops.jit
    def head(self, x, weight):
        return self.tail(x, weight)

    def forward(self, x):
        return self.head(x, self.weight)


def test_a_repeated_call_follows_its_module_and_does_not_keep_it():
    block, x = Block(), quarters(8, 64, dtype=F32)
    for step in range(12):
        block.train(step % 2 == 0).config.scale = 2.0 + step // 2
        twin, expected = copy.deepcopy(block), block.tail(x, block.weight)
        for each in (block, block, twin):
            assert torch.equal(each(x), expected) and torch.equal(each.plan.run(x, each.weight), expected)
        if step == 5:
            kernels = len(loading._loaded)
    assert len(loading._loaded) <= kernels + 6  # One for each later twin, which starts afresh with its own constant.
    weight = weakref.ref(block.weight)
    del block
    gc.collect()
    assert weight() is None


def test_a_cuda_graph_of_torch_compile_follows_the_module():
    block, x = Block(), quarters(8, 64, dtype=F32)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for block.training, block.config.scale in ((True, 2.0), (False, 2.0), (False, 3.0)):
        for _ in range(3):
            assert torch.equal(compiled(x), block.tail(x, block.weight))


def test_numbers_are_worked_out_for_each_call_and_each_group():
    plan = ops.GroupedGemm(epilogue=lambda accum, s: accum * (1 - s) if s > 0 else accum * s, api=2)
    A = [quarters(8, 8), quarters(16, 8)]
    for factors in ([0.75, -2.0], [0.5, -1.0], [-1.0, 0.5]):
        for a, s, found in zip(A, factors, plan.run(A, [ones(8, 8)] * 2, s=factors), strict=True):
            assert_matches(found, product(a, ones(8, 8)) * (1 - s if s > 0 else s))


def test_one_tensor_as_two_arguments_is_refused_where_the_order_would_show():
    @ops.jit
    def late(a, b):
        a += 1
        return b * 2

    @ops.jit
    def early(a, b):
        a[...] = b * 2

    x = ones(64)
    with pytest.raises(ops.OperandError, match="shares memory"):
        late(x, x)
    early(x, x)
    assert (x == 2).all()


@pytest.mark.parametrize("function", [lambda x, w: x.exp() + 1 / w, lambda x, w: F.relu(x) ** 2, lambda x, w: x + w])
def test_autocast_gives_pytorchs_types(function):
    x, plan = quarters(16, 16), ops.jit(function)
    for is_on in (False, True, False):
        with torch.autocast("cuda", torch.bfloat16, is_on):
            torch.testing.assert_close(plan(x, x + 2), function(x, x + 2), rtol=2e-3, atol=1e-5)


def test_a_product_under_autocast_has_its_type():
    x, plan = quarters(16, 16, dtype=F32), ops.jit(lambda x, w, b: F.linear(x, w, b))
    for dtype, is_on in ((torch.bfloat16, False), (torch.bfloat16, True)):
        with torch.autocast("cuda", dtype, is_on):
            torch.testing.assert_close(plan(x, x, x[0]), F.linear(x, x, x[0]))


@pytest.mark.parametrize(
    "record", [make_fx, functools.partial(make_fx, pre_dispatch=True), lambda f: functools.partial(torch.jit.trace, f)]
)
def test_a_known_call_is_refused_while_its_caller_is_recorded(record):
    plan, x = ops.Elementwise(lambda x: x + 1), ones(64)
    plan.run(x)
    with pytest.raises(ops.UnsupportedError, match="recording this call"):
        record(lambda x: plan.run(x))(x)


def test_make_fx_records_a_layer_as_its_operator():
    x, w = quarters(16, 16, dtype=F32), quarters(16, 16, dtype=F32)
    recorded = make_fx(lambda x, w: ops.nn.linear(x, w))(x, w)
    assert torch.equal(recorded(2 * x, w), 2 * x @ w.T)


def test_a_known_call_is_refused_once_a_storage_is_freed():
    plan, x, bias = ops.Elementwise(lambda x, bias: x + bias), ones(8, 64), ones(64)
    assert (plan.run(x, bias) == 2).all()
    bias.untyped_storage().resize_(0)
    with pytest.raises(ops.OperandError, match="bias needs 128 bytes of storage, but has 0"):
        plan.run(x, bias)


def test_a_plan_in_a_compiled_function_with_graph_breaks():
    plan, x = ops.Elementwise(lambda x, s: F.relu(x) * (1 - s)), quarters(64, dtype=F32)
    assert torch.equal(torch.compile(lambda x: plan.run(x + 1, 0.5) * 2, backend="eager")(x), F.relu(x + 1))


def test_a_long_epilogue(api):
    def long(accum):
        y = functools.reduce(lambda x, step: (x * 0.5 + step % 3).clamp(-9, 9) - accum, range(200), accum)
        return {"D": y, "sums": y.sum(-1)}

    A, B = quarters(200, 64), quarters(136, 64).T
    found, expected = ops.Gemm(epilogue=long, api=api, element_D=F32).run(A, B), long(product(A, B))
    assert_matches(found["D"], expected["D"])
    assert_matches(found["sums"], expected["sums"])
