"""`@ops.jit` functions of several kernels. They run on a GPU if there is one, and otherwise through `reference`."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests import stand_in
from tests.convolutions import channels_last
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.gpu.marks import sweep
from tests.layers import (
    BF16,
    LAYERS,
    arguments,
    assert_as_close_as_eager,
    bert,
    launch_count,
    llama,
    lora,
    mlp,
    needs_gpu,
    normal,
)
from tests.unit.test_properties import assert_stays_inside_its_memory

pytestmark = pytest.mark.usefixtures("launches")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_as_close_to_float64_as_pytorchs(layer):
    count, *shapes = LAYERS[layer]
    given = arguments(shapes)
    assert_as_close_as_eager(layer, given, ops.jit(layer)(*given))
    assert launch_count(layer, *given) == count


def test_a_program_prints_the_lines_of_each_step():
    program, first = ops.jit(mlp).lower(*arguments(LAYERS[mlp][1:])), mlp.__code__.co_firstlineno
    assert re.fullmatch(rf"Step +Lines +Kernels\n1 +{first + 1} +\w+gemm\w+\n2 +{first + 2} +\w+gemm\w+", str(program))
    with pytest.raises(ops.UnsupportedError, match="several steps"):
        program.tune()


def test_the_steps_follow_the_shapes():
    function = ops.jit(lambda x, a, b: (x @ a).relu() * (x @ b))
    for width, steps in ((32, 1), (1, 2), (32, 1)):
        x, a, b = normal(24, 16), normal(16, 32), normal(16, width)
        assert len(str(function.lower(x, a, b)).splitlines()) == 1 + steps + (width == 1)
        assert_as_close_as_eager(function.__wrapped__, (x, a, b), function(x, a, b))


def test_convolutions_pass_on_their_channels_last(recwarn):
    def block(x, first, second):
        return F.conv2d(F.conv2d(x.relu(), first, padding=1).relu(), second, padding=1).add(x).mean((2, 3))

    given = [channels_last(normal(*shape)) for shape in ((2, 32, 9, 9), (64, 32, 3, 3), (32, 64, 3, 3))]
    assert_as_close_as_eager(block, given, ops.jit(block)(*given))
    assert not [each for each in recwarn if "channels-last" in str(each.message)]


NORMALISING = {
    "softmax": lambda x: x.softmax(-1),
    "softmax of a batch axis": lambda x: F.softmax(x, dim=0, dtype=torch.float32),
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "logsumexp": lambda x: torch.logsumexp(x, (0, 2)),
    "var": lambda x: x.var(-1),
    "std": lambda x: torch.std(x, dim=(1, 2), correction=0, keepdim=True),
    "var of all": lambda x: x.var(False),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x: F.rms_norm(x * 1e-3, [7]),
    "normalize": F.normalize,
    "normalize by the largest": lambda x: F.normalize(x, float("inf"), -1),
}


def normalising(name):
    return lambda x: NORMALISING[name](x)


@pytest.mark.parametrize("dtype", [torch.float32, sweep(BF16) if DEVICE == "cuda" else BF16])
@pytest.mark.parametrize("name", NORMALISING)
def test_softmax_and_norms_with_special_values(name, dtype):
    x, function = normal(4, 5, 7, dtype=dtype), ops.jit(normalising(name))
    for special in (0.0, -torch.inf, torch.inf, torch.nan):
        x[0, 0], x[1, 2, 3] = special, special
        torch.testing.assert_close(function(x).cpu(), NORMALISING[name](x.cpu()), equal_nan=True)


def test_a_large_mean_does_not_cancel_the_variance():
    x = 1000 + normal(8, 768, dtype=torch.float32)
    assert_close(ops.jit(lambda x: F.layer_norm(x, (768,)))(x).double(), F.layer_norm(x.double(), (768,)), 5e-4)


def test_every_pass_of_a_norm_sees_the_rounded_product():
    """Each element is 60,100, which bf16 holds as 60,160."""
    x, w = torch.ones(8, 16, device=DEVICE, dtype=BF16), torch.zeros(16, 32, device=DEVICE, dtype=BF16)
    w[0], w[1] = 59904, 196
    flat, uniform = ops.jit(lambda x, w: (F.layer_norm(x @ w, (32,)), (x @ w * 4).softmax(-1)))(x, w)
    assert (flat == 0).all() and (uniform == 1 / 32).all()


def updates(x, w, total):
    total += x.float().sum(0)
    x += x @ w
    return x.amax(-1)


def swaps(a, b, w):
    kept = a @ w
    a[...] = b @ w
    b[...] = kept * a.amax()


def test_parameters_are_written_after_their_last_use():
    for function, given in (
        (updates, [normal(24, 16), normal(16, 16), normal(16, dtype=torch.float32)]),
        (swaps, [normal(24, 16), normal(24, 16), normal(16, 16)]),
    ):
        copies = [each.clone() for each in given]
        torch.testing.assert_close((ops.jit(function)(*given), given), (function(*copies), copies), rtol=0.03, atol=0.1)


def test_a_reduction_over_an_extent_of_one():
    x = normal(5, 1, 24)
    assert torch.equal(ops.jit(lambda x: x.sum(1))(x), x[:, 0])


@pytest.mark.parametrize("layer", LAYERS)
def test_no_value_is_overwritten_before_its_last_use(layer):
    """Which `reference` cannot show, as it keeps each value in an array of its own."""
    spec = ops.jit(layer).lower(*arguments(LAYERS[layer][1:]))._spec
    own = (launch for step in spec.bind().steps for launch in step.schedule(spec.gpu).launches)
    holders = {}
    for launch, unplaced in zip(spec.schedule().launches, own, strict=True):
        views = {name: v for name, v in launch.arguments.views.items() if v.buffer == "<scratch>" and v.size}
        for name in sorted(views, key=lambda name: name.startswith("out_")):
            low, high = views[name].byte_range()
            blocks, value = range(low // 256, -(-high // 256)), unplaced.arguments.views[name].buffer
            if name.startswith(("in_", "A", "B")):
                assert {holders[block] for block in blocks} == {value}, name
            else:
                holders |= dict.fromkeys(blocks, value)
    assert holders


def test_the_workspace_does_not_grow_with_the_depth():
    def stack(x, w, depth):
        for _ in range(depth):
            x = (F.layer_norm(x, (64,)) @ w).tanh()
        return x

    x, w = normal(512, 64), normal(64, 64)
    assert sum(ops.jit(stack).lower(x, w, 8)._spec.schedule().workspace.values()) <= 2 * x.nbytes


@pytest.mark.parametrize("options", [{"api": 2}, {"scheduler": "stream_k"}, {"tile": ops.Tile(128, 64, 64)}], ids=str)
def test_a_sum_of_products_with_other_kernels(options):
    given = arguments([(200, 136), (72, 136), (24, 136), (72, 24)])
    assert_as_close_as_eager(lora, given, ops.jit(lora, **options)(*given))


def test_empty_tensors():
    layer = ops.jit(bert)
    assert layer(*arguments([(0, 64), *LAYERS[bert][2:]])).shape == (0, 64)
    assert ops.jit(lambda x: x.sum(0) + 1)(normal(0, 8)).tolist() == [1] * 8


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: F.layer_norm(x, (7,)), "extent of 7.*has 8"),
        (lambda x, w: F.rms_norm(x, (8,), w), "shape of any weight"),
        (lambda x, w: x.int().softmax(-1), "needs floats"),
        (lambda x, w: F.softmax(x), "which axis"),
        (lambda x, w: F.normalize(x, p=3), "Use 1, 2 or infinity"),
        (lambda x, w: (x @ w) @ x, r"(?s)\(4, 8\).*8 rows.*\(x @ w\) @ x"),
        (lambda x, w: (x @ w).sum(0) + x.sum(1), "do not broadcast"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ops.Error, match=message):
        ops.jit(function)(normal(4, 8), normal(8, 8))


def random_function(seed):
    """Of tensors whose extents are all 6 or 1, so that any two values can meet."""

    def function(a, b, c, d):
        choose, values = random.Random(seed), [a, b, c, d]
        for _ in range(choose.randint(2, 9)):
            x, y = choose.choice(values[-3:]), choose.choice(values)
            dims = choose.sample(range(x.ndim), choose.randint(min(x.ndim, 1), x.ndim))
            steps = [lambda x, y: x * y, lambda x, y: x.tanh() - y, lambda x, y: torch.where(y > 0.01, x, y)]
            steps += [lambda x, y, dims=dims: x.sum(dims, keepdim=choose.random() < 0.5) if dims else x.sum()]
            if x.ndim:
                steps += [lambda x, y, dims=dims: x.amax(dims, keepdim=True), lambda x, y, d=dims[0]: x.softmax(d)]
                steps += [lambda x, y, d=dims[0]: x.transpose(d, -1), lambda x, y: x[None] if x.ndim < 4 else x]
            if x.ndim and x.shape[-1] == 6:
                steps += [lambda x, y: x @ b, lambda x, y: (x @ b).sin() * (x @ b.T), lambda x, y: x @ d]
                steps += [lambda x, y: x * (x[..., 0::2] * x[..., 1::2]).sum(-1, keepdim=True)]
                steps += [lambda x, y: y + torch.mul(*x.chunk(2, -1)).amin(-1)]
                steps += [lambda x, y: x @ b + (x @ b.T) @ b * 0.5, lambda x, y: F.layer_norm(x @ b, (6,), c)]
                steps += [lambda x, y: torch.cat([x[..., 4:], -x[..., :3], x[..., 1, None]], -1)]
                steps += [lambda x, y: x.unflatten(-1, (2, 3)).mT.flatten(-2), lambda x, y: x[..., c.argmax()]]
                steps += [lambda x, y: torch.stack(x.chunk(2, -1)[::-1], -1).flatten(-2) * c]
                steps += [lambda x, y: x * x[..., 1::3].reshape(-1).sum(), lambda x, y: x[..., (b @ b).argmin(0)]]
                steps += [lambda x, y: x @ y] * 3 * (y.ndim > 1 and y.shape[-2] == 6)
            values.append(choose.choice(steps)(x, y))
        return values[-1], choose.choice(values[4:]) + 1

    return function


@pytest.mark.parametrize("first", [0, *(sweep(first) for first in range(100, 3000, 100))])
def test_random_functions_match_pytorch_and_stay_inside_their_memory(first):
    for seed in range(first, first + 100) if DEVICE == "cpu" else [first]:
        torch.manual_seed(seed)
        function, batch = random_function(seed), [(), (1,), (6,), (6, 6)][seed % 4]
        given = [normal(*shape, dtype=torch.float64) for shape in ((*batch, 6, 6), (6, 6), (6,), (6, 1))]
        torch.testing.assert_close(ops.jit(function)(*given), function(*given), msg=lambda text, s=seed: f"{s}: {text}")
        if DEVICE == "cpu" and seed % 5 == 0:
            with stand_in.installed() as driver:
                assert_stays_inside_its_memory(ops.jit(function).lower(*given)._spec, driver)


def test_under_torch_compile():
    torch._dynamo.reset()
    layer, (_, _, *shapes) = ops.jit(llama), LAYERS[llama]
    model = torch.compile(lambda *given: layer(*given), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (40, 24):
        given = arguments([(3, tokens, 64), *shapes])
        assert torch.equal(model(*given), layer(*given))


@needs_gpu
def test_in_a_cuda_graph():
    layer, given, graph = ops.jit(bert), arguments(LAYERS[bert][1:]), torch.cuda.CUDAGraph()
    layer(*given)
    with torch.cuda.graph(graph):
        found = layer(*given)
    for _ in range(2):
        given[0].normal_()
        graph.replay()
        assert torch.equal(found, layer(*given))


@needs_gpu
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_under_autocast():
    for layer in (mlp, bert):
        given = arguments(LAYERS[layer][1:], torch.float32)
        with torch.autocast("cuda", BF16):
            assert_as_close_as_eager(layer, given, ops.jit(layer)(*given))
    with torch.autocast("cuda", BF16):
        for name, function in NORMALISING.items():
            x = normal(4, 5, 7)
            assert ops.jit(normalising(name)).reference(x).dtype == function(x).dtype, name
