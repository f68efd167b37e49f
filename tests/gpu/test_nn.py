"""`ops.nn` against PyTorch in float64."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import cutlass_ops as ops
import cutlass_ops.nn  # It registers the operators.
from cutlass_ops.pytorch.operators import run_layer
from tests.gpu import support
from tests.gpu.support import DEVICE, normal
from tests.unit.test_nn import ACTIVATIONS, Llama, gated, in_torch

BF16, F32 = torch.bfloat16, torch.float32
TOLERANCE = {BF16: 1e-2, F32: 1e-5}


def leaves(*shapes, dtype=F32):
    return [(normal(*shape, dtype=dtype) / 2).requires_grad_() for shape in shapes]


def assert_near(actual, expected, dtype=F32):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


def check(function, reference, *tensors, dtype=F32):
    doubles = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    y, expected = function(*tensors), reference(*doubles)
    assert y.dtype == dtype
    assert_near(y, expected, dtype)
    y.backward(gradient := torch.randn_like(y))
    expected.backward(gradient.double())
    for tensor, double in zip(tensors, doubles, strict=True):
        if tensor.requires_grad:
            assert_near(tensor.grad, double.grad, dtype)
            tensor.grad = None


def mlps(hidden=16, intermediate=24, bias=True, dtype=F32):
    theirs = Llama(hidden, intermediate, bias).to(DEVICE, dtype)
    ours = ops.nn.GatedMLP(hidden, intermediate, bias, DEVICE, dtype)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def check_mlp(call, ours, theirs, x, dtype=F32):
    ours.zero_grad()
    theirs.zero_grad()
    check(call, theirs, x, dtype=dtype)
    for name, parameter in ours.named_parameters():
        assert_near(parameter.grad, theirs.get_parameter(name).grad, dtype)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("batch", [(40,), (3, 12), ()], ids=str)
def test_linear(activation, batch):
    reference = in_torch(activation)
    tensors = leaves((*batch, 16), (24, 16), (24,))
    check(functools.partial(ops.nn.linear, activation=activation), lambda *t: reference(F.linear(*t)), *tensors)


@pytest.mark.parametrize("bias", [[], [(48,)]], ids=["plain", "bias"])
def test_gated_linear(bias):
    check(ops.nn.gated_linear, lambda *t: gated(F.linear(*t)), *leaves((40, 16), (48, 16), *bias))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_derivative(activation):
    x = (4 * normal(40, 24, dtype=F32)).requires_grad_()
    check(
        lambda x: run_layer("activate", activation, x, None),
        in_torch(activation),
        x,
    )


def test_gated_mlp_with_biases():
    ours, theirs = mlps()
    check_mlp(ours, ours, theirs, *leaves((2, 20, 16)))


def test_gated_mlp_on_hopper_is_our_kernels_alone():
    support.require_hopper()
    (ours, theirs), (x,) = mlps(128, 192, False, BF16), leaves((200, 128), dtype=BF16)
    with torch.no_grad():
        inference = ops.nn.lower(ours, x)
    programs = ops.par_compile([*inference, *ops.nn.lower(ours, x)])
    check_mlp(ours, ours, theirs, x, BF16)
    with torch.no_grad():
        assert_near(ours(x), theirs(x.double()), BF16)
        assert len(support.launched(lambda: ours(x))) == 2

    gradient = normal(200, 128, dtype=BF16)
    ours.zero_grad()
    names = support.launched(lambda: torch.autograd.grad(ours(x), [x, *ours.parameters()], gradient))
    assert len(names) == 7 and all(name.startswith("cutlass_ops_gemm_3x") for name in names)
    assert set(names) <= {kernel.name for program in programs for kernel in program.kernels}


@pytest.mark.sweep
def test_biases_on_hopper():
    (ours, theirs), (x,) = mlps(128, 192, True, BF16), leaves((200, 128), dtype=BF16)
    layer = functools.partial(ops.nn.linear, activation="gelu")
    tensors = leaves((200, 128), (192, 128), (192,), dtype=BF16)
    ops.par_compile([*ops.nn.lower(ours, x), *ops.nn.lower(layer, *tensors)])
    check_mlp(ours, ours, theirs, x, BF16)
    check(layer, lambda *t: F.gelu(F.linear(*t)), *tensors, dtype=BF16)


def test_autocast_gives_narrow_results_and_wide_gradients():
    def layer(*tensors):
        with torch.autocast(DEVICE, BF16):
            return ops.nn.linear(*tensors, "gelu")

    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        check(function, lambda *t: F.gelu(F.linear(*t)), *leaves((40, 20), (28, 20), (28,)), dtype=BF16)


def test_frozen_tensors_a_summed_result_and_an_empty_batch():
    x, weight, bias = leaves((40, 16), (24, 16), (24,))
    check(ops.nn.linear, F.linear, x, weight.detach(), bias.detach())
    check(ops.nn.linear, F.linear, x.detach(), weight.detach(), bias)
    ops.nn.linear(x, weight, bias).sum().backward()
    assert (bias.grad == 40).all()
    gradients = torch.autograd.grad(ops.nn.linear(x[:0], weight, bias).sum(), [weight, bias])
    assert [gradient.count_nonzero() for gradient in gradients] == [0, 0]


def test_second_derivatives_are_refused():
    x, weight = leaves((40, 16), (24, 16))
    with pytest.raises(ops.UnsupportedError, match="second derivatives"):
        torch.autograd.grad(ops.nn.linear(x, weight).sum(), x, create_graph=True)


def test_an_eager_call_skips_the_dispatcher():
    ours, x = mlps()[0], normal(40, 16, dtype=F32)
    for needs_gradients in (False, True):
        with (
            torch.set_grad_enabled(needs_gradients),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            ours(x)
        assert not any(event.name.startswith("cutlass_ops::") for event in profile.events())


def test_operators_pass_opcheck():
    x, weight, bias, down, down_bias, wide = leaves((40, 16), (48, 16), (48,), (16, 24), (16,), (40, 48))
    layer, target = torch.ops.cutlass_ops.layer.default, torch.arange(40, device="cuda")
    mlp = [x, *leaves((24, 16), (24,), (24, 16), (24,)), down, down_bias]
    loss = torch.ops.cutlass_ops.linear_cross_entropy.default
    for operator, args in [
        (layer, ("linear", "gelu", [], [True] * 3, [True] * 3, [x, weight, bias])),
        (layer, ("activate", "leaky_relu", [0.1], [True, False], [True], [wide])),
        (layer, ("gated_mlp", "silu", [], [True] * 7, [True] * 7, mlp)),
        (loss, (x, weight, bias, target, None, "mean", -100, 0.0, None, [True] * 3)),
    ]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_training_under_torch_compile_with_dynamic_shapes():
    torch.compiler.reset()
    (ours, theirs), counter = mlps(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for rows in (20, 28):
        check_mlp(compiled, ours, theirs, *leaves((2, rows, 16)))
    assert counter.frame_count == 1


def test_training_in_cuda_graphs():
    torch.compiler.reset()
    model = torch.nn.Sequential(mlps()[0], ops.nn.Linear(16, 24, device=DEVICE, activation="gelu"))
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # A warm-up, the capture, and replays
        x = normal(40, 16, dtype=F32)
        torch.compiler.cudagraph_mark_step_begin()
        for each in (compiled, eager):
            each.zero_grad()
            each(x).square().sum().backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
