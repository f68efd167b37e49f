"""`@ops.jit` under autograd. It runs on a GPU if there is one, and otherwise through `reference`."""

import gc
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_ops as ops
from cutlass_ops.epilogues import define_operation
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.gpu.marks import sweep
from tests.layers import (
    BF16,
    F64,
    LAYERS,
    arguments,
    assert_matches_pytorch,
    assert_no_further,
    assert_trains_as_closely_as_eager,
    bert,
    llama,
    mlp,
    needs_gpu,
    normal,
    with_gradients,
)
from tests.unit.test_steps import NORMALISING, random_function
from tests.vocabulary import FLOAT_CASES

pytestmark = pytest.mark.usefixtures("launches")
CORNERS = [0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, -2.0, 3.0, -3.0, 6.0, 20.0, 21.0, 800.0, -800.0]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layers_gradients_are_as_close_to_float64_as_pytorchs(layer):
    assert_trains_as_closely_as_eager(layer, arguments(LAYERS[layer][1:]))


@pytest.mark.parametrize("name", [name for name in FLOAT_CASES if name != "floor_divide"])  # PyTorch has none for it.
def test_every_derivative_is_pytorchs_at_the_corners_too(name):
    x, y = torch.cartesian_prod(*[torch.tensor(CORNERS, dtype=F64, device=DEVICE)] * 2).T.reshape(2, 15, 15)
    function = lambda x, y: FLOAT_CASES[name](x, y)  # noqa: E731
    assert_matches_pytorch(function, x, y, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", [name if DEVICE == "cpu" else sweep(name) for name in NORMALISING])
def test_the_gradients_of_softmax_and_norms(name):
    x = normal(4, 5, 7, dtype=F64)
    x[0] = 0
    assert_matches_pytorch(lambda x: NORMALISING[name](x), x, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [name if DEVICE == "cpu" else sweep(name) for name in FLOAT_CASES])
def test_every_derivative_passes_gradcheck(name):
    torch.manual_seed(0)
    given = [(0.2 + 2 * torch.rand(3, 3, dtype=F64, device=DEVICE)).requires_grad_() for _ in range(2)]
    function = ops.jit(lambda x, y: FLOAT_CASES[name](x, y).clamp(min=-100) + x + y)
    assert torch.autograd.gradcheck(function, given, fast_mode=True)


def test_gradcheck():
    given = [each.requires_grad_() for each in arguments([(2, 3, 4), (4, 4), (4,), (4,), (4,)], F64)]
    assert torch.autograd.gradcheck(ops.jit(bert), given, fast_mode=True)


@pytest.mark.parametrize("first", [0, *(sweep(first) for first in range(50, 1500, 50))])
def test_random_functions(first):
    for seed in range(first, first + 50) if DEVICE == "cpu" else [first]:
        torch.manual_seed(seed)
        batch = [(), (1,), (6,), (6, 6)][seed % 4]
        given = [normal(*shape, dtype=F64) for shape in ((*batch, 6, 6), (6, 6), (6,), (6, 1))]
        assert_matches_pytorch(random_function(seed), *given, msg=lambda text, s=seed: f"{s}: {text}")


@pytest.mark.parametrize("depth", [60 if DEVICE == "cpu" else sweep(6)])
def test_a_deep_residual_stream(depth):
    def stack(x, w):
        for _ in range(depth):
            x = x + (F.layer_norm(x, (8,)) @ w).tanh()
        return x

    assert_matches_pytorch(stack, normal(4, 8, dtype=F64), normal(8, 8, dtype=F64) / 16)


def test_a_weights_gradient_over_a_batch_of_any_strides():
    for x in (normal(5, 3, 16).transpose(0, 1), normal(1, 1, 16), normal(2, 1, 4, 16), normal(0, 3, 16)):
        assert_matches_pytorch(lambda x, w: F.linear(x, w), x, normal(8, 16), rtol=0.02, atol=0.02)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_what_has_no_gradient_gets_none_and_the_rest_is_shared():
    def function(x, unused, frozen, scale):
        return x + (x.round() - x).detach() * scale, x > 0, frozen.detach() * torch.tensor(frozen), x * x

    x = normal(8, 8, dtype=F64)
    found, expected = (
        with_gradients(lambda x, a, b, f=f: f(x, a, b, 0.5), [x] * 3) for f in (ops.jit(function), function)
    )
    torch.testing.assert_close(found, expected)
    assert found[-2:] == [None, None]
    ops.jit(lambda a, b: a * b)(leaf := x.requires_grad_(), leaf).sum().backward()
    assert_close(leaf.grad, 2 * x.detach())


def test_backward_belongs_to_its_own_forward_call():
    config, x = types.SimpleNamespace(scale=2.0), normal(8, dtype=F64).requires_grad_()
    function = ops.jit(lambda x, power: (x * config.scale).abs() ** power)
    first = function(x, 2.0)
    config.scale = 3.0
    second = function(x, 1.0)
    assert_close(torch.autograd.grad(first.sum(), x, retain_graph=True)[0], 8 * x.detach())
    assert_close(torch.autograd.grad(second.sum(), x)[0], 3 * x.detach().sign())
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.sum().backward()


def test_it_saves_the_activations_input_and_keeps_nothing_alive():
    given, saved = [each.requires_grad_() for each in arguments(LAYERS[mlp][1:])], []
    layer = ops.jit(mlp)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        result = layer(*given)
    assert sorted(saved) == [(3, 40, 64), (3, 40, 136), (64, 136), (136, 64)]
    result.sum().backward()
    references = [*map(weakref.ref, (result, *given))]
    del result, given
    if DEVICE == "cpu":  # What stands in for the launch there leaves cycles.
        gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    layer, given = ops.jit(mlp), arguments(LAYERS[mlp][1:])
    found = with_gradients(lambda *given: checkpoint(layer, *given, use_reentrant=use_reentrant), given)
    torch.testing.assert_close(found, with_gradients(layer, given), rtol=0, atol=0)


def test_a_graph_that_is_kept_keeps_its_saved_values():
    """Only the last backward pass may overwrite them."""
    given = [each.requires_grad_() for each in arguments(LAYERS[llama][1:])]
    result, incoming = ops.jit(llama)(*given), normal(*given[0].shape)
    first, *others = (torch.autograd.grad(result, given, incoming, retain_graph=keeps) for keeps in (True, True, False))
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_gpu)])
@pytest.mark.parametrize("layer", [llama, bert])
def test_under_torch_compile(layer, backend):
    torch._dynamo.reset()
    function, (_, _, *shapes) = ops.jit(layer), LAYERS[layer]
    model = torch.compile(lambda *given: function(*given), fullgraph=True, dynamic=True, backend=backend)
    for tokens in (40, 24):
        given = arguments([(3, tokens, 64), *shapes])
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(with_gradients(model, given), with_gradients(function, given), rtol=0, atol=0)


@needs_gpu
def test_in_a_cuda_graph():
    layer, given = ops.jit(llama), arguments(LAYERS[llama][1:])
    graphed = torch.cuda.make_graphed_callables(layer, tuple(each.clone().requires_grad_() for each in given))
    for _ in range(2):
        given[0].normal_()
        torch.testing.assert_close(with_gradients(graphed, given), with_gradients(layer, given), rtol=0, atol=0)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(arguments(LAYERS[mlp][1:])[1:])

    def forward(self, x, layer=ops.jit(mlp)):  # noqa: B008
        return layer(x, *self.weights)


def test_under_distributed_data_parallel():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        models, x = (Block(), torch.nn.parallel.DistributedDataParallel(Block())), normal(*LAYERS[mlp][1])
        for model in (*models, *models):
            model(x).backward(x)
        torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in models), rtol=0, atol=0)
    finally:
        torch.distributed.destroy_process_group()


@needs_gpu
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(lambda *given: f(*given), fullgraph=True)])
def test_under_autocast(wrap):
    given = arguments(LAYERS[mlp][1:], torch.float32)
    found, eager = (with_gradients(torch.autocast("cuda", BF16)(each), given) for each in (wrap(ops.jit(mlp)), mlp))
    assert_no_further(found, eager, with_gradients(mlp, [each.double() for each in given]))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        return how(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def without_gradients(x):
    with torch.no_grad():
        scale = x.amax()
    return x / scale


def writes(x):
    x *= 2


SOFTSIGN = define_operation("softsign", "{0} / (1 + fabs({0}))", lambda x: x / (1 + abs(x)))
TWO_SLOPES = define_operation("twice", "2 * {0}", lambda x: 2 * x, derivative=lambda x: (2, 2))
HYPOT = define_operation(
    "hypot", "hypot({0}, {1})", np.hypot, derivative=lambda a, b: (a / HYPOT(a, b), b / HYPOT(a, b))
)


def test_an_operation_of_ones_own_with_its_derivative():
    given = normal(8, 8, dtype=F64), normal(8, dtype=F64)
    torch.testing.assert_close(
        with_gradients(ops.jit(lambda a, b: HYPOT(a, b)), given), with_gradients(torch.hypot, given)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: TWO_SLOPES(x), "one value for each"),
        (lambda x: F.cross_entropy(x, x.argmax(1), x[0]), "weights of cross entropy"),
        (lambda x: SOFTSIGN(x), "`softsign` has no derivative"),
        (lambda x: F.conv2d(x[None, None], x[None, None]), "convolution has no derivative"),
        (lambda x: x.to(torch.float8_e4m3fn).float(), "8-bit"),
        (without_gradients, r"(?s)no_grad.*x\.amax"),
        (lambda x: Reversed.apply(x, torch.round), "autograd.Function"),
        (lambda x: Reversed.apply(x, lambda x: x.view_as(x)), "autograd.Function"),
        (lambda x: Reversed.apply(x, lambda x: x) * 2, "autograd.Function"),
        (lambda x: (y := x * 2, y.detach().add_(1))[0], "was detached"),
        (writes, "writes x in place"),
    ],
)
def test_what_would_give_a_wrong_gradient_is_refused(function, message):
    layer, x = ops.jit(function), normal(8, 8)
    with pytest.raises(ops.Error, match=message):
        layer(x.requires_grad_())


def test_a_second_derivative_and_a_stream_are_refused():
    layer, x = ops.jit(lambda x: x.sin()), normal(8).requires_grad_()
    with pytest.raises(ops.OperandError, match="cannot follow `stream`"):
        layer(x, stream=0)
    with pytest.raises(ops.UnsupportedError, match="second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
