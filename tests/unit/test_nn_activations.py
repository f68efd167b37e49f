"""Activations of `ops.nn` and their gradients against PyTorch's. Without a GPU, `reference` stands in for kernels."""

import copy
import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

import cutlass_ops as ops
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.unit.test_nn import ACTIVATIONS, in_torch

pytestmark = pytest.mark.usefixtures("launches")


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


FUNCTIONS = {
    **{name: getattr(F, name) for name in ("relu", "gelu", "selu", "logsigmoid", "hardtanh", "softsign")},
    "clamp": lambda x: x.clamp(min=0),  # These two differ from ReLU only in the gradient at 0.
    "maximum": lambda x: torch.maximum(x, torch.zeros_like(x)),
    "in place": torch.nn.SiLU(inplace=True),
    "straight through": lambda x: x + (x.round() - x).detach(),
    "own gradient": Doubling.apply,
    "step": lambda x: (x > 0).to(x.dtype),
    "affine": lambda x: x * torch.tensor(2.0).sqrt() + 1,
    "ours": ops.epilogues.gelu_quick,
    "method": torch.Tensor.tanh,
    "partial": functools.partial(F.gelu, approximate="tanh"),
}
NAMES = "gelu_pytorch_tanh gelu_python gelu_10 gelu_accurate quick_gelu swish relu2 laplace linear"


def kinks():
    return torch.arange(-8, 8, 0.25, device=DEVICE).view(8, 8).requires_grad_()


def activated(x, activation):
    return ops.nn.linear(x, torch.eye(8, device=DEVICE), None, activation)


def assert_same(function, reference):
    x, gradient = kinks(), torch.randn(8, 8, device=DEVICE)
    found, expected = function(x), reference(x.clone()) + 0 * x
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, x, gradient) for y in (found, expected)))


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_has_pytorchs_value_and_gradient(function, launches):  # noqa: F811
    assert_same(lambda x: activated(x, function), function)
    assert len(launches) == 2


@pytest.mark.parametrize("name", NAMES.split())
def test_hugging_faces_names(name):
    assert_same(lambda x: activated(x, name), ACT2FN[name])


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "relu2", None], ids=str)
def test_a_hooked_mlp_has_the_same_activation(activation):
    mlp, x = ops.nn.GatedMLP(8, 16, activation=activation), kinks().detach().cpu()
    mlp.up_proj.register_forward_hook(lambda *_: None)
    function = ACT2FN["relu2"] if activation == "relu2" else in_torch(activation)
    assert_close(mlp(x), mlp.down_proj(function(mlp.gate_proj(x)) * mlp.up_proj(x)))


@pytest.mark.parametrize(
    "activation",
    ["relu", "relu6", "hardtanh", "hardsigmoid", "hardswish", ("threshold", 0.5, 0.0), torch.nn.ReLU()],
    ids=str,
)
def test_an_infinite_gradient_stops_where_the_activation_is_flat(activation):
    x, bias = (torch.full(shape, -4.0, device=DEVICE).requires_grad_() for shape in ((8, 8), (8,)))
    y = ops.nn.linear(x, torch.eye(8, device=DEVICE), bias, activation)
    assert not any(each.any() for each in torch.autograd.grad(y, (x, bias), torch.full_like(y, torch.inf)))


def test_the_gradient_is_of_the_function_as_it_was_in_the_forward_pass():
    config, x = types.SimpleNamespace(slope=0.5), kinks()
    layer = functools.partial(activated, activation=lambda x: F.leaky_relu(x, config.slope))
    first, config.slope = layer(x), 0.25
    assert [torch.autograd.grad(y.sum(), x)[0].min() for y in (first, layer(x))] == [0.5, 0.25]


def test_a_first_call_may_be_under_any_mode():
    with torch.inference_mode():
        assert_close(activated(kinks(), lambda x: x.sin()), kinks().sin())
    assert_same(lambda x: checkpoint(activated, x, lambda x: x.sin(), use_reentrant=False), torch.sin)


def test_functions_and_modules_under_torch_compile():
    torch.compiler.reset()
    slope, counter = torch.nn.LeakyReLU(0.5), CompileCounterWithBackend("aot_eager")
    layers = ops.nn.GatedMLP(8, 16, activation=slope), *(ops.nn.Linear(8, 8, activation=a) for a in (F.silu, "relu2"))
    model = torch.nn.Sequential(*layers).to(DEVICE)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for slope.negative_slope in (0.5, 0.5, 3.0):
        assert_same(compiled, copy.deepcopy(model))
    assert counter.frame_count == 2


def test_a_layer_does_not_keep_its_activation_alive():
    layer = ops.nn.Linear(8, 8, device=DEVICE, activation=torch.nn.Tanh())
    layer(kinks())
    activation = weakref.ref(layer.activation)
    del layer
    gc.collect()
    assert activation() is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.nn.PReLU(), "prelu|parameter"),
        (torch.nn.Softmax(-1), "softmax"),
        (torch.nn.Dropout(), "bernoulli"),
        (lambda x: x / x.shape[-1], "shape"),
        (lambda x: x.T, "cannot be fused"),
        (lambda x: x - x.mean(), "mean"),
        (lambda x: x.double(), "dtype"),
        (torch.nn.GELU, "Give None, a function"),
    ],
)
def test_a_function_that_cannot_be_fused_is_refused(function, message):
    with pytest.raises(ops.EpilogueError, match=message):
        ops.nn.Linear(8, 8, activation=function)


def test_what_would_lose_the_layer_or_its_derivative_is_refused():
    layer, x = ops.nn.Linear(8, 8, device=DEVICE).requires_grad_(False), kinks().detach()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        for call in (layer, ops.Elementwise(torch.relu).reference):
            with pytest.raises(ops.UnsupportedError, match="tangent"):
                call(dual)
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    with pytest.raises(ops.UnsupportedError, match=r"torch\.func"):
        torch.func.jvp(layer, (x,), (x,))
    with pytest.raises(ops.UnsupportedError, match=r"jit\.trace"):
        torch.jit.trace(layer, x)
