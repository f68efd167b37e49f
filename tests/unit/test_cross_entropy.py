"""Cross entropy in `@ops.jit` and in `ops.nn`, on a GPU if there is one and otherwise through `reference`."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.layers import (
    BF16,
    F64,
    arguments,
    assert_matches_pytorch,
    assert_trains_as_closely_as_eager,
    normal,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("launches")


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr("cutlass_ops.pytorch.cross_entropy.MIN_ROWS", 1)


def in_torch(x, w, target, linear_bias=None, softcap=None, **options):
    logits = F.linear(x, w, linear_bias).to(torch.promote_types(x.dtype, torch.float32))
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    options |= {"weight": options["weight"].to(logits)} if "weight" in options else {}
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return losses.view(target.shape) if options.get("reduction") == "none" else losses


def targets(classes, *shape):
    target = torch.randint(classes, shape, device=DEVICE)
    return target.masked_fill(torch.rand(shape, device=DEVICE) < 0.2, -100)


OPTIONS = [
    {},
    {"reduction": "sum", "label_smoothing": 0.1},
    {"reduction": "none", "weight": True, "label_smoothing": 0.2},
]


@pytest.mark.parametrize("options", [*OPTIONS, {"weight": True}], ids=str)
@pytest.mark.parametrize("shape", [(9, 11), (3, 11, 4)])
def test_cross_entropy_in_a_jit_function(options, shape):
    x, target, weight = normal(*shape, dtype=F64), targets(11, shape[0], *shape[2:]), normal(11, dtype=F64).abs()

    def function(x, target, weight):
        return F.cross_entropy(x, target, **options | {"weight": weight.detach() if "weight" in options else None})

    assert_matches_pytorch(function, x, target, weight)
    if len(shape) == 2:
        assert_matches_pytorch(function, x, x.cos().softmax(1), weight)


@pytest.mark.parametrize(
    ("tokens", "classes", "dtype", "options"),
    [
        *((500, 1003, BF16, options) for options in OPTIONS),
        (500, 1000, BF16, {"softcap": 3.0, "weight": True, "ignore_index": 5}),
        (300, 1000, torch.float16, {}),
        (9000, 24, BF16, {}),
        (130, 50257, BF16, {}),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_are_as_close_to_float64_as_pytorchs(tokens, classes, dtype, options):
    given = arguments([(2, tokens // 2, 32), (classes, 32), (classes,)], dtype)
    options = options | ({"weight": torch.rand(classes, device=DEVICE)} if "weight" in options else {})
    target = targets(classes, 2, tokens // 2).clamp(min=0 if "ignore_index" in options else -100)
    ours, theirs = (
        lambda x, w, bias, f=f: f(x, w, target, linear_bias=bias, **options) * 3
        for f in (ops.nn.linear_cross_entropy, in_torch)
    )
    assert_trains_as_closely_as_eager(theirs, given, ours)


def test_unreduced_losses_with_their_own_gradients():
    x, w = torch.ones(4, 8, device=DEVICE), torch.zeros(8, 8, device=DEVICE, requires_grad=True)
    losses = ops.nn.linear_cross_entropy(x, w, torch.tensor([-100, 1, 2, 3], device=DEVICE), reduction="none")
    losses.backward(torch.arange(4.0, device=DEVICE))
    assert_close(losses.tolist(), [0.0, *[math.log(8)] * 3], 1e-6)
    assert_close(w.grad.T.tolist(), [[0.75, -0.25, -1.25, -2.25, *[0.75] * 4]] * 8, 1e-6)


@pytest.mark.parametrize("case", ["all ignored", "no tokens", "logits near 60000", "tied"])
def test_corners_are_pytorchs(case):
    x, w = (each.round() for each in (normal(40, 16, dtype=torch.float32), normal(40, 16, dtype=torch.float32)))
    target = {"all ignored": targets(1, 40) * 0 - 100, "no tokens": targets(1, 0)}.get(case, targets(40, 40))
    if case == "logits near 60000":
        x[:, 0], w[:, 0] = 240, 250

    def run(loss):
        return with_gradients(lambda x, w: loss(w if case == "tied" else x[: len(target)], w, target), (x, w))

    assert_close(run(ops.nn.linear_cross_entropy), run(in_torch))


def test_backward_twice_and_a_target_out_of_range():
    x, w = (each.requires_grad_() for each in arguments([(500, 32), (1003, 32)]))
    loss = 3 * ops.nn.linear_cross_entropy(x, w, target := targets(1003, 500))
    first, second = (torch.autograd.grad(loss, (x, w), retain_graph=keeps) for keeps in (True, False))
    assert_close(first, second, 0)
    for target[7] in (1003, -1, 2**32 + 1):
        assert ops.nn.linear_cross_entropy(x, w, target).isnan()
        assert ops.jit(lambda x, target: F.cross_entropy(x, target))(x.detach(), target).isnan()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_under_torch_compile_and_ahead_of_time(reduction):
    torch._dynamo.reset()
    loss = lambda x, w, target: ops.nn.linear_cross_entropy(x, w, target, reduction=reduction)  # noqa: E731
    compiled = torch.compile(
        loss, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    for tokens in (500, 300):
        given = *arguments([(tokens, 32), (1003, 32)]), targets(1003, tokens)
        assert_close(with_gradients(compiled, given), with_gradients(loss, given), 0)
    programs = ops.nn.lower(loss, *(each.requires_grad_(each.is_floating_point()) for each in given))
    assert {kernel.api for program in programs for kernel in program.kernels if "gemm" in kernel.name} == {3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": torch.zeros(4)}, "class indices"),
        ({"target": torch.zeros(5).long()}, r"shape \(4,\)"),
        ({"weight": torch.ones(5)}, "each of the 6 classes"),
        ({"weight": torch.ones(6, requires_grad=True)}, "detach"),
        ({"reduction": "batchmean"}, "reduction is"),
        ({"label_smoothing": 2.0}, "from 0 to 1"),
        ({"softcap": 0.0}, "softcap positive"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.nn.linear_cross_entropy(torch.ones(4, 8), torch.ones(6, 8), **{"target": torch.zeros(4).long()} | options)
