"""The `torch.compile` backend, on a GPU if there is one. Otherwise its operator takes its values from `reference`."""

import copy
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.utils._pytree import tree_leaves

import cutlass_ops as ops
from cutlass_ops.pytorch.backend import compiling, losses
from tests.either_device import DEVICE, launches  # noqa: F401
from tests.gpu.marks import sweep
from tests.layers import BF16, F64, LAYERS, arguments, assert_no_further, in_f64, needs_gpu, normal, with_gradients
from tests.models import MODELS, built, resnet50

pytestmark = [pytest.mark.usefixtures("launches"), pytest.mark.filterwarnings("ignore:TensorFloat32")]


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    torch.compiler.reset()
    if DEVICE == "cpu":
        monkeypatch.setattr(compiling, "is_on_hopper", lambda tensor: True)
        monkeypatch.setattr(compiling, "par_compile", lambda programs: None)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the backend fuses only on Hopper")
    with torch._inductor.config.patch(fx_graph_cache=DEVICE == "cuda"):  # No real run on a CPU may find such a graph.
        yield


def without_inductor(module, inputs):
    """The backend's own part, on the graphs that Inductor would get. It saves building C++ for a CPU."""

    def fused(graph, _):
        view_to_reshape(graph)
        compiling.Fusing()(graph.graph)
        graph.graph.lint()
        graph.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    compiling.rewrite(module)
    options = {"decompositions": select_decomp_table(), "partition_fn": min_cut_rematerialization_partition}
    return aot_autograd(fw_compiler=fused, keep_inference_input_mutations=True, **options)(module, inputs)


QUICK = "cutlass_ops" if DEVICE == "cuda" else without_inductor


def trained(model, given, forward=None, autocast=False):
    """The logits, and the parameters' gradients as one vector."""
    with torch.autocast(DEVICE, BF16, enabled=autocast):
        output = (model if forward is None else forward)(**given)
    logits = getattr(output, "logits", output)
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(output.loss if output is not logits else logits.square().sum(), parameters)
    return logits, gradients


def assert_trains_as_eager(make, backend, autocast=False):
    model, given = built(make, DEVICE, torch.float32 if autocast else BF16)
    found = trained(model, given, torch.compile(model, backend=backend), autocast)
    eager = trained(model, given, autocast=autocast)
    wide = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in given.items()
    }
    exact = trained(copy.deepcopy(model).double(), wide)
    assert_no_further(*([logits, torch.cat([*map(torch.flatten, every)])] for logits, every in (found, eager, exact)))
    scale = max(each.norm() for each in exact[1])
    for ours, theirs, right in zip(found[1], eager[1], exact[1], strict=True):
        assert (ours - right).norm() <= 4 * (theirs - right).norm() + 1e-4 * scale


@pytest.mark.parametrize("name", [name if name in ("llama", "bert") else sweep(name) for name in MODELS])
def test_a_model_trains_as_closely_to_float64_as_it_does_eagerly(name, launches):  # noqa: F811
    assert_trains_as_eager(MODELS[name], QUICK)
    assert len(launches) > 5


@pytest.mark.parametrize("name", [name if name == "gpt2" else sweep(name) for name in MODELS])
def test_under_autocast(name, launches):  # noqa: F811
    assert_trains_as_eager(MODELS[name], QUICK, autocast=True)
    assert len(launches) > 5


@pytest.mark.parametrize("name", [sweep("llama"), "resnet", sweep("resnet50")])
def test_inference(name, launches):  # noqa: F811
    if name == "resnet50" and not find_spec("torchvision"):
        pytest.skip("needs torchvision")
    model, given = built(MODELS.get(name, resnet50), DEVICE, BF16)
    wide = dict(zip(given, in_f64(given.values()), strict=True))
    with torch.no_grad():
        outputs = torch.compile(model, backend=QUICK)(**given), model(**given), copy.deepcopy(model).double()(**wide)
    assert_no_further(*(getattr(output, "logits", output) for output in outputs))
    assert len(launches) > 5


def shared_twice(x, w, other):
    """The first product's epilogue cannot wait for the second, which reads it."""
    first = F.linear(x, w).relu()
    return first * F.linear(first, other).sigmoid(), first


def through_a_reduction(x, w):
    y = F.linear(x, w)
    return y - y.mean(-1, keepdim=True), y.sum((0, 1))


def with_itself(x):
    return (x[0, :, :40] @ x[0, :, :40]).tanh() * x[0, :, :40]


def broadcast(x, w, per_token, per_sample, one):
    y = (F.linear(x, w) * per_token + one).to(x.dtype)
    return y + per_sample, y[None] * per_token, torch.where(y > 0.25, y, 0.0).masked_fill(per_token < 0, -1)


def transposed(x, w, other):
    return F.gelu(F.linear(x, w), approximate="tanh") + other.transpose(0, 1), F.linear(x, w).mT.exp()


def halves(x, w):
    first, second = F.linear(x, w).chunk(2, -1)
    y = F.linear(x, w * 2)
    return F.silu(first) * second, y[..., :64].sin() * y[..., 64:], y[..., 32:96] * y[..., :64]


def with_a_saved_mask(x, w, bias, other):
    return F.linear(F.linear(x, w, bias).relu(), other)


X = (3, 40, 64)
FUNCTIONS = {
    **{layer: shapes for layer, (_, *shapes) in LAYERS.items()},
    shared_twice: (X, (64, 64), (64, 64)),
    through_a_reduction: (X, (72, 64)),
    with_itself: (X,),
    broadcast: (X, (72, 64), (3, 40, 1), (3, 1, 72), ()),
    transposed: (X, (72, 64), (40, 3, 72)),
    halves: (X, (128, 64)),
    with_a_saved_mask: (X, (208, 64), (208,), (64, 208)),
}


@pytest.mark.parametrize("function", FUNCTIONS if DEVICE == "cpu" else map(sweep, FUNCTIONS))
def test_values_and_gradients(function):
    given = arguments(FUNCTIONS[function])
    found = with_gradients(torch.compile(function, backend=QUICK, fullgraph=True), given)
    eager = with_gradients(function, given)
    assert_no_further(found, eager, with_gradients(function, in_f64(given)))
    assert [each.stride() for each in tree_leaves(found)[:1]] == [each.stride() for each in tree_leaves(eager)[:1]]


def test_by_its_name_with_dynamic_sizes_and_an_argument_that_is_written(launches):  # noqa: F811
    def layer(x, w, bias):
        y = F.gelu(F.linear(x, w, bias)) + x
        x.mul_(2)
        return y

    w, bias = (torch.nn.Parameter(each) for each in arguments([X, (64, 64), (64,)])[1:])
    counter = CompileCounterWithBackend("cutlass_ops")
    model = torch.compile(layer, backend=counter, dynamic=True, fullgraph=True)
    for shape in (X, (5, 9, 64)):
        ours, theirs, exact = (x := normal(*shape)), x.clone(), x.double()
        with torch.no_grad():
            found = model(ours, w, bias), layer(theirs, w, bias), layer(exact, w.double(), bias.double())
        assert_no_further(*found)
        assert torch.equal(ours, theirs)
    assert (counter.frame_count, len(launches)) == (1, 2)


@pytest.mark.parametrize("name", ["llama", sweep("gemma")])
def test_logits_that_only_the_loss_reads_are_never_whole(name, monkeypatch):
    monkeypatch.setattr(losses, "_MIN_LOGITS", 0)
    monkeypatch.setattr(losses, "MIN_ROWS", 0)
    model, given = built(MODELS[name], DEVICE, BF16)

    def loss(model):
        return model(**given).loss

    def trained_by(function, model):
        gradients = torch.autograd.grad(3 * (value := function(model)), [*model.parameters()])
        return value.float(), torch.cat([*map(torch.flatten, gradients)])

    assert sum("linear_cross_entropy" in each.kernels for each in ops.nn.explain(loss, model)) == 1
    assert not any("linear_cross_entropy" in each.kernels for each in ops.nn.explain(model, **given))
    found, eager = trained_by(torch.compile(loss, backend=QUICK), model), trained_by(loss, model)
    exact = trained_by(loss, copy.deepcopy(model).to(F64))
    torch.testing.assert_close(found[0], exact[0], rtol=1e-3, atol=0)
    assert_no_further(found[1], eager[1], exact[1])


def test_the_kernels_of_the_loss_are_built_beside_the_graphs_others(monkeypatch):
    built_early = []
    monkeypatch.setattr(compiling, "_build", built_early.extend)
    x, w = (each.requires_grad_() for each in arguments([(2100, 64), (8192, 64)]))
    target = torch.randint(8192, (2100,), device=DEVICE)
    torch.compile(lambda: F.cross_entropy(F.linear(x, w).float(), target), backend=without_inductor)()
    needed = ops.nn.lower(ops.nn.linear_cross_entropy, x, w, target), built_early
    every, early = ({kernel.source for program in programs for kernel in program.kernels} for programs in needed)
    assert len(early) > 4 and all("gemm" not in source for source in every - early) and early <= every


def test_what_is_fused_in_a_llama_and_what_is_left():
    model, given = built(MODELS["llama"], DEVICE, BF16)
    explanation = ops.nn.explain(model, **given)
    forward = {each.module.rpartition(".")[2]: each for each in explanation if each.direction == "forward"}
    assert {"silu", "mul"} <= {*forward["up_proj"].fused} and "gate_proj" in forward["up_proj"].module
    assert forward["down_proj"].fused == forward["o_proj"].fused == ("add",)
    assert forward["lm_head"].kernels[0].startswith("cutlass_ops_gemm_3x")
    assert "attention" in forward["self_attn"].work and not forward["self_attn"].kernels
    assert any("column-major" in each.reason for each in explanation)
    assert "forward   2      model.layers.*.mlp.down_proj" in str(explanation)


@pytest.mark.parametrize(
    ("activation", "forward", "backward"),
    [
        (torch.nn.GELU(), "gelu", "gelu_slope"),
        (torch.nn.GELU("tanh"), "sigmoid", "sigmoid"),
        (torch.nn.ReLU(), "relu", "where"),
    ],
    ids=str,
)
def test_an_activation_its_derivative_and_the_bias_gradient_are_epilogues(activation, forward, backward):
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), activation, torch.nn.Linear(128, 64)).to(DEVICE, BF16)
    first, second = (each for each in ops.nn.explain(model, normal(*X)) if each.fused)
    assert (first.module, first.direction, second.direction) == ("0", "forward", "backward")
    assert forward in first.fused and {backward, "sum"} <= {*second.fused}
    assert not {"erf", "tanh", "exp"} & {*first.fused, *second.fused}


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "reason"),
    [
        (torch.float32, 8, 64, "bf16 or f16"),
        (BF16, 8, 61, "aligned"),
        (BF16, 256, 2048, "as fast"),
    ],
)
def test_what_it_leaves(dtype, rows, width, reason):
    layer = torch.nn.Linear(width, width, device=DEVICE, dtype=dtype)
    with torch.no_grad():
        (verdict,) = ops.nn.explain(layer, normal(rows, width, dtype=dtype))
    assert reason in verdict.reason and not verdict.kernels


def test_inductor_draws_dropout_in_the_kernel_that_uses_it():
    layers = torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Dropout(), torch.nn.Linear(64, 64)
    explanation = ops.nn.explain(torch.nn.Sequential(*layers).to(DEVICE, BF16), normal(*X))
    assert [each.fused for each in explanation if each.direction == "forward"] == [("tanh",), ()]


def test_a_short_product_leaves_a_norms_gradients_to_the_pass_that_follows():
    def fused_in_backward(width):
        layers = torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, width)
        explanation = ops.nn.explain(torch.nn.Sequential(*layers).to(DEVICE, BF16), normal(*X))
        return {name for each in explanation if each.direction == "backward" for name in each.fused}

    assert not fused_in_backward(64) and "sum" in fused_in_backward(2048)


def test_convolutions_before_a_pooling_that_is_written_with_strides(launches):  # noqa: F811
    layers = torch.nn.Conv2d(64, 64, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers).to(DEVICE, BF16, memory_format=torch.channels_last)
    x = normal(2, 8, 8, 64).permute(0, 3, 1, 2)
    with torch.no_grad():
        assert_no_further(torch.compile(model, backend=QUICK)(x), model(x), copy.deepcopy(model).double()(x.double()))
    assert len(launches) == 1


@pytest.mark.parametrize("by_name", [True, sweep(False)])
def test_a_mask_with_one_value_for_each_query_leaves_the_attention(by_name):
    def attention(q, k, v):
        mask = (torch.arange(40, device=DEVICE) % 3 > 0)[:, None].expand(3, 1, 40, 40)
        attend = partial(F.scaled_dot_product_attention, *(each.transpose(1, 2) for each in (q, k, v)))
        return attend(attn_mask=mask) if by_name else attend(mask)

    def without_masks(module, inputs):
        compiled = torch._dynamo.lookup_backend(QUICK)(module, inputs)
        (node,) = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        assert len(node.all_input_nodes) == 3
        return compiled

    given = [normal(3, 40, 2, 64) for _ in range(3)]
    found = with_gradients(torch.compile(attention, backend=without_masks, fullgraph=True), given)
    torch.testing.assert_close(found, with_gradients(attention, given), rtol=0.03, atol=0.03)
    assert not tree_leaves(found)[0][:, :, ::3].any()


def test_it_takes_a_product_whose_k_is_split():
    layer = torch.nn.Linear(4096, 1024, device=DEVICE, dtype=BF16)
    with torch.no_grad():
        (verdict,) = ops.nn.explain(layer, normal(8, 4096))
    assert [name.split("_")[-1] for name in verdict.kernels] == ["split"]


def test_explain_leaves_buffers_and_the_generator_as_they_were():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    x, before, state = torch.ones(4, 8), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert ops.nn.explain(model, x)
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)


ON_THE_CPU = """
import sys, torch
layer = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
x = torch.ones(2, 8, dtype=torch.bfloat16)
assert "cutlass_ops" not in sys.modules
with torch.no_grad():
    torch.testing.assert_close(torch.compile(layer, backend="cutlass_ops", mode="reduce-overhead")(x), layer(x))
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


def test_it_needs_no_import_runs_on_a_cpu_and_is_cached_across_processes(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", ON_THE_CPU], env=environment, text=True) for _ in range(2)]
    assert [*map(int, hits)] == [0, 1]


@needs_gpu
@pytest.mark.sweep
def test_generate_with_a_static_cache_and_cuda_graphs():
    from transformers import CompileConfig

    model, given = built(MODELS["llama"], DEVICE, BF16)
    options = {"max_new_tokens": 8, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    config = CompileConfig(backend="cutlass_ops", mode="reduce-overhead")
    with torch.profiler.profile() as profile:
        found = model.eval().generate(
            given["input_ids"], cache_implementation="static", compile_config=config, **options
        )
    assert any("cutlass_ops_gemm" in event.name for event in profile.events())
    expected = model(found.sequences[:, :-1]).logits[:, -8:]
    torch.testing.assert_close(torch.stack(found.logits, 1), expected.float(), rtol=0.03, atol=0.03)
