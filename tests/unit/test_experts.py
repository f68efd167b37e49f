"""Mixtures of experts: gathered rows, traced grouped products, the layer, and Hugging Face's models."""

import copy

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.either_device import DEVICE, launches  # noqa: F401
from tests.experts import assert_near, by_loop, experts, with_gradients
from tests.gpu.support import assert_matches
from tests.quantized import four_bit, normal, operands

pytestmark = pytest.mark.usefixtures("launches")
GEMM, GROUPED = ops.Gemm(element_D="f32"), ops.GroupedGemm(element_D="f32")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def positions(count, rows, dtype=torch.int32):
    """Some are out of range."""
    found = torch.randint(-2, rows + 2, (count,), device=DEVICE)
    found[-1] = torch.iinfo(dtype).max - 2**31 * (dtype is torch.int64) * 3
    return found.to(dtype)


def picked(x, rows):
    is_inside = (rows >= 0) & (rows < len(x))
    return x.double()[rows.where(is_inside, 0)] * is_inside[:, None]


def offsets(*ends):
    return torch.tensor(ends, device=DEVICE, dtype=torch.int32)


def names(program):
    return [kernel.name.split("_")[2] for kernel in program.kernels]


@pytest.mark.parametrize(("m", "dtype"), [(5, torch.int32), (700, torch.int64)])
def test_a_product_reads_gathered_rows_where_they_lie(m, dtype):
    x, w, rows = normal(90, 200), normal(264, 200), positions(m, 90, dtype)
    assert names(GEMM.lower(ops.gather(x, rows), w.T)) == ["gemm"]
    assert_matches(GEMM.run(ops.gather(x, rows), w.T), picked(x, rows) @ w.double().T)


@pytest.mark.parametrize("make", [lambda: normal(90, 51), lambda: normal(64, 90).T, lambda: normal(90, 64).float()])
def test_rows_of_any_layout_and_type_can_be_gathered(make):
    x, rows = make(), positions(140, 90)[::2]
    w = normal(x.shape[1], 40, dtype=x.dtype)
    assert_matches(GEMM.run(ops.gather(x, rows), w), picked(x, rows) @ w.double())


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_gathered_rows_meet_quantised_weights(kind):
    (a, w, left, right), rows = operands(kind, 90, 136, 256), positions(150, 90)
    assert_matches(GEMM.run(ops.gather(a, rows), w.T), picked(left, rows) @ right.T)


def grouped_by_loop(a, b, offs):
    ends = offs.tolist()
    if a.ndim == b.ndim == 2:
        return torch.stack([x @ y for x, y in zip(a.tensor_split(ends, 1), b.tensor_split(ends)[:-1], strict=False)])
    if a.ndim == 3:
        return grouped_by_loop(b.mT, a.mT, offs).mT
    return F.pad(
        torch.cat([x @ y for x, y in zip(a.tensor_split(ends), b, strict=False)]), (0, 0, 0, len(a) - ends[-1])
    )


def test_groups_of_gathered_rows_and_their_weights_gradients():
    x, w, dy, rows, ends = (
        normal(90, 200),
        normal(4, 264, 200),
        normal(600, 264),
        positions(600, 90),
        offsets(3, 3, 330, 590),
    )
    chosen, value = ops.gather(x, rows), picked(x, rows)
    for a, b, left, right in ((chosen, w.mT, value, w.mT), (chosen.T, dy, value.T, dy), (dy.T, chosen, dy.T, value)):
        assert names(GROUPED.lower(a, b, offsets=ends)) == ["gemm"]
        assert_matches(GROUPED.run(a, b, offsets=ends), grouped_by_loop(left.double(), right.double(), ends))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.gather(normal(4, 8, 8), offsets(1)), "a matrix and a vector"),
        (lambda: GEMM.run(ops.gather(normal(4, 8), normal(3)), normal(8, 8)), "int32 or int64"),
        (lambda: GEMM.run(normal(1, 8), normal(8, 8), ops.gather(normal(4, 8), offsets(1)), beta=1), "C is gathered"),
        (lambda: ops.jit(lambda x, w: x @ w)(ops.gather(normal(4, 8), offsets(1)), normal(8, 8)), "in the function"),
        (lambda: ops.jit(lambda x, w: torch._grouped_mm(x, w))(normal(8, 8), normal(2, 8, 8)), "`offs`"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(ops.Error, match=message):
        call()


@pytest.mark.parametrize("shapes", [((200, 64), (3, 64, 72)), ((72, 200), (200, 64)), ((3, 72, 64), (64, 200))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_jit_differentiates_grouped_products(shapes, dtype):
    """Past the last group the product is zero, and the rest of the function goes on."""
    ends, given = offsets(48, 48, 184), [normal(*shape, dtype=dtype) / 4 for shape in shapes]
    fused = ops.jit(lambda a, b, ends: (F.grouped_mm(a, b, offs=ends) + 1).sin())
    expected = with_gradients(lambda a, b: (grouped_by_loop(a, b, ends) + 1).sin(), [each.double() for each in given])
    assert_near(with_gradients(lambda a, b: fused(a, b, ends), given), expected)


def test_a_layer_of_the_users_own():
    def layer(x, w, scale, rows, ends, product=torch._grouped_mm, gather=ops.gather):
        y = product(gather(x, rows), w.mT, ends).tanh() * scale[rows.clamp(0, 89)][:, None]
        return y - y.mean(0) + gather(x, rows)[:, :1]

    given, tables = [normal(90, 64) / 4, normal(3, 72, 64), normal(90)], (positions(200, 90), offsets(48, 48, 184))
    expected = with_gradients(lambda *args: layer(*args, *tables, grouped_by_loop, picked), [t.double() for t in given])
    fused = ops.jit(lambda x, w, scale, rows, ends: layer(x, w, scale, rows, ends))
    assert_near(with_gradients(lambda *args: fused(*args, *tables), given), expected)


def check(x, gate_up, down, ids, weights, activation="silu", function=F.silu, layer=ops.nn.moe):
    given = [x, gate_up, down, weights]
    found = with_gradients(lambda x, u, d, w: layer(x, u, d, ids, w, activation), given)
    assert_near(
        found, with_gradients(lambda x, u, d, w: by_loop(x, u, d, ids, w, function), [t.double() for t in given])
    )
    return found


@pytest.mark.parametrize("sizes", [(1, 8, 2, 64, 72), (150, 5, 3, 136, 200), (33, 40, 6, 50, 21), (0, 3, 2, 16, 16)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_layer_and_its_gradients_match_a_loop(sizes, dtype):
    check(*experts(*sizes, dtype=dtype))


@pytest.mark.parametrize(
    ("activation", "function"), [(("leaky_relu", 0.5), lambda x: F.leaky_relu(x, 0.5)), (torch.sin, torch.sin)]
)
def test_other_activations(activation, function):
    check(*experts(20, 4, 2, 64, 64, dtype=torch.float16), activation, function)


@pytest.mark.parametrize("skipped", [-1, 3, 2**32 + 1])
def test_skipped_routes_add_nothing(skipped):
    x, gate_up, down, _, weights = experts(3, 3, 2, 64, 64)
    ids = torch.tensor([[0, 1], [1, skipped], [skipped, skipped]], device=DEVICE)
    x[2], gate_up[2], down[2], weights[ids == skipped] = torch.nan, torch.nan, torch.nan, torch.nan
    torch.full((2**22,), torch.nan, device=DEVICE)  # For the workspace to find.
    y, of_x, of_gate_up, of_down, of_weights = check(x, gate_up, down, ids, weights)
    assert not any(each.any() for each in (y[2], of_x[2], of_gate_up[2], of_down[2], of_weights[ids == skipped]))


def test_a_token_may_name_one_expert_twice():
    x, gate_up, down, ids, weights = experts(9, 3, 2, 64, 64)
    check(x, gate_up, down, ids.zero_().int(), weights.float())


def test_the_layer_is_four_kernels_and_saves_only_the_first_product(launches):  # noqa: F811
    x, gate_up, down, ids, weights = experts(256, 4, 2, 128, 64)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        ops.nn.moe(x.requires_grad_(), gate_up.requires_grad_(), down.requires_grad_(), ids, weights.requires_grad_())
    assert [each.shape for each in saved if each.ndim == 2 and len(each) == 512] == [(512, 128)]
    tables = offsets(1, 2, 3, 4), ids.flatten().int(), ids.int(), weights.flatten().float()
    assert names(launches[-1].lower(x, gate_up, down, weights, *tables, "silu", ())) == ["gemm", "gemm", "combine"]


@pytest.mark.parametrize("tokens", [2, 150])
def test_quantised_experts(tokens):
    x, _, _, ids, weights = experts(tokens, 3, 2, 256, 128)
    (gate_up, first), (down, second) = four_bit(3, 256, 256), four_bit(3, 256, 128, zero="whole")
    assert_near(
        [ops.nn.moe(x, gate_up, down, ids, weights)], [by_loop(x.double(), first, second, ids, weights.double())]
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_layer_compiles(dynamic):
    torch.compiler.reset()
    layer = torch.compile(ops.nn.moe, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in (20, 37):
        check(*experts(tokens, 4, 2, 64, 72), layer=layer)


def test_lower_finds_the_kernels_of_both_passes():
    x, *others = experts(20, 4, 2, 64, 72)
    found = ops.nn.lower(ops.nn.moe, x.requires_grad_(), *others)
    assert [*map(names, found)] == [["route"], *[["gemm", "gemm", "combine"]] * 2]


def test_a_hugging_face_model_compiles_whole():
    model, words = built("Mixtral"), torch.randint(64, (2, 11), device=DEVICE)
    torch.compiler.reset()
    assert_near([torch.compile(model, backend="aot_eager", fullgraph=True)(words).logits], [model(words).logits])


def test_autocast_converts_the_weights():
    x, gate_up, down, ids, weights = experts(20, 4, 2, 64, 64, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = ops.nn.moe(x, gate_up, down, ids, weights)
    assert found.dtype is torch.bfloat16
    assert_near([found], [by_loop(x, gate_up, down, ids, weights).double()])


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (1, lambda w: w.mT, r"needs \(E, 2 \* I, 64\)"),
        (2, torch.Tensor.float, "down_weight is torch.float32"),
        (3, torch.Tensor.float, r"integers with the shape \(5, k\)"),
        (4, lambda w: w[:, :1], r"expert_ids has \(5, 2\)"),
    ],
)
def test_the_layer_refuses_what_does_not_fit(index, change, message):
    given = [*experts(5, 4, 2, 64, 72)]
    given[index] = change(given[index])
    with pytest.raises(ops.OperandError, match=message):
        ops.nn.moe(*given)


def built(name, **sizes):
    import transformers

    ops.nn.register_experts()
    shared = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    config = getattr(transformers, f"{name}Config")(**shared, **sizes, num_attention_heads=4, num_key_value_heads=2)
    config.initializer_range = 0.2
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="cutlass_ops").to(DEVICE)


@pytest.mark.parametrize(
    ("name", "sizes"), [("Mixtral", {}), ("Qwen3Moe", {"num_experts": 12, "moe_intermediate_size": 32})]
)
def test_hugging_face_models_train(name, sizes, launches):  # noqa: F811
    ours, words = built(name, **sizes), torch.randint(64, (2, 11), device=DEVICE)
    (stock := copy.deepcopy(ours)).set_experts_implementation("eager")
    results = [model(words, labels=words) for model in (ours, stock)]
    for result in results:
        result.loss.backward()
    assert len(launches) == 3
    assert_near(
        *(
            [result.logits, *(p.grad for p in model.parameters())]
            for result, model in zip(results, (ours, stock), strict=True)
        )
    )


def test_other_kinds_of_experts_are_refused_by_name():
    with pytest.raises(ops.UnsupportedError, match="GptOssExperts have biases"):
        built("GptOss", num_local_experts=4)(torch.ones(1, 3, dtype=torch.long, device=DEVICE))
