"""Quantised operands: their formats, their products in every kind of plan, and what is refused."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.either_device import DEVICE, launches  # noqa: F401
from tests.gpu.support import Guarded, assert_matches
from tests.quantized import E4M3, KINDS, assert_quantizes, eight_bit, four_bit, normal, operands, spread

pytestmark = pytest.mark.usefixtures("launches")
GEMM = ops.Gemm(element_D="f32")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ones(*shape, dtype=E4M3):
    return torch.ones(shape, device=DEVICE).to(dtype)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def names(program):
    return [kernel.name.split("_")[2] for kernel in program.kernels]


def test_one_row_of_fp8_tiles_has_no_cluster_along_m():
    x = ops.Quantized(ops.TensorSpec((128, 2048), "e4m3"), ops.TensorSpec((128, 16), "f32"), (1, 128))
    w = ops.Quantized(ops.TensorSpec((2048, 12288), "e4m3", (1, 2048)), ops.TensorSpec((16, 96), "f32"), (128, 128))
    (kernel,) = ops.Gemm(arch="sm_90a").lower(x, w).kernels
    assert (kernel.tile.m, kernel.tile.n, kernel.tile.cluster) == (128, 128, (1, 2))


def test_each_block_has_its_own_scale():
    a = ops.Quantized(ones(256, 256), tensor([[1.0, 2], [3, 4]]), (128, 128))
    w = ops.Quantized(ones(128, 256), tensor([[0.5, 2]]), (128, 128))
    found = ops.Gemm().run(a, w.T)
    assert found.dtype is torch.bfloat16
    assert found[:128].unique().tolist() == [576]
    assert found[128:].unique().tolist() == [1216]


def test_each_group_of_4_bit_weights_has_its_own_scale():
    w = ops.Quantized.from_codes(ones(24, 128, dtype=torch.uint8) * 5, tensor([[1, 0.5]]).expand(24, 2))
    found = ops.Gemm().run(ones(16, 128, dtype=torch.float16), w.T)
    assert found.dtype is torch.float16
    assert found.unique().tolist() == [-288]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 200, 1024), (40, 576, 768), (333, 257, 400), (130, 70, 75), (5, 3, 0)])
def test_ragged_products_match_float64(kind, shape):
    a, w, left, right = operands(kind, *shape)
    D = Guarded(shape[:2])
    GEMM.run(a, w.T, D=D.tensor)
    assert_matches(D.tensor, left @ right.T)
    D.assert_intact()


@pytest.mark.parametrize(
    "blocks", [((1, 128), (1, 128)), ((128, 128), (64, 256)), ((1, 768), (576, 768)), ((3, 32), (5, 64))]
)
def test_blocks_of_any_height_and_scales_of_any_strides_and_type(blocks):
    a, w = eight_bit(200, 768, block=blocks[0])[0], eight_bit(576, 768, block=blocks[1])[0]
    a, w = ops.Quantized(a.data, a.scale.T.contiguous().T, a.block), ops.Quantized(w.data, w.scale.bfloat16(), w.block)
    left, right = (each.data.double() * spread(each.scale, each.block, each.shape) for each in (a, w))
    assert_matches(GEMM.run(a, w.T), left @ right.T)


@pytest.mark.parametrize(("group", "zero"), [(32, "whole"), (64, "fractional"), (128, "whole"), (416, None)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_groups_and_zeros(group, zero, dtype):
    x, (w, value) = normal(9, 416, dtype=dtype), four_bit(150, 416, group=group, zero=zero)
    assert_matches(w.dequantize(torch.float64), value, 1e-12)
    assert_matches(GEMM.run(x, w.T), x.double() @ value.T)


def test_weights_may_be_on_the_left_or_lie_along_n():
    x, (w, value) = normal(40, 256), four_bit(72, 256)
    assert_matches(GEMM.run(w, x.T), value @ x.double().T)
    w, value = eight_bit(256, 72, block=(128, 1), dtype=torch.int8)
    assert_matches(GEMM.run(x, w), x.double() @ value)


def test_batches_broadcast():
    (a, left), (w, right) = eight_bit(2, 3, 50, 256), eight_bit(3, 136, 256, block=(128, 128))
    assert_matches(GEMM.run(a, w.mT), left @ right.mT)
    w, right = four_bit(136, 256)
    assert_matches(GEMM.run(x := normal(2, 3, 50, 256), w.T), x.double() @ right.T)


def layer(accum, bias, residual):
    y = (accum + bias).relu() + residual
    return {"D": y, "total": y.sum(-1)}


@pytest.mark.parametrize("kind", ["fp8", "int4"])
@pytest.mark.parametrize("m", [7, 300])
def test_an_epilogue_with_operands_and_a_reduction(kind, m):
    a, w, left, right = operands(kind, m, 264, 1024)
    given = {"bias": normal(264), "residual": normal(m, 264)}
    found = ops.Gemm(epilogue=layer).run(a, w.T, **given)
    for name, expected in layer(left @ right.T, **given).items():
        assert_matches(found[name], expected)


def gated(accum):
    gate, up = accum.chunk(2, -1)
    return gate.relu() * up


def interleaved(accum):
    return accum[..., ::2].relu() * accum[..., 1::2]


@pytest.mark.parametrize("kind", ["fp8", "int4"])
@pytest.mark.parametrize(("m", "n"), [(7, 400), (300, 512)])
@pytest.mark.parametrize("function", [gated, interleaved])
def test_a_gated_epilogue_is_one_kernel(kind, m, n, function):
    a, w, left, right = operands(kind, m, n, 512)
    plan = ops.Gemm(epilogue=function)
    assert names(plan.lower(a, w.T)) == ["gemm"]
    assert_matches(plan.run(a, w.T), function(left @ right.T))


@pytest.mark.parametrize("zero", [None, "whole"])
def test_two_weights_of_a_gated_epilogue(zero):
    x, (gate, first), (up, second) = normal(20, 256), four_bit(136, 256), four_bit(136, 256, zero=zero)
    assert_matches(ops.Gemm(epilogue=gated).run(x, (gate.T, up.T)), gated(x.double() @ torch.cat([first, second]).T))


@pytest.mark.parametrize("kind", ["fp8", "int4", "int8"])
@pytest.mark.parametrize("ends", [[3, 3, 10], [200, 201, 520]])
def test_groups_of_rows(kind, ends):
    a, w, left, right = operands(kind, ends[-1] + 5, 256, 384, batch=(3,))
    found = ops.GroupedGemm(epilogue=gated).run(a, w.mT, offsets=tensor(ends).int())
    parts = [rows @ each.T for rows, each in zip(left.tensor_split(ends), right, strict=False)]
    assert_matches(found, F.pad(gated(torch.cat(parts)), (0, 0, 0, 5)))


def quantizing(accum):
    return ops.quantize(accum.relu(), "e4m3", (1, 128))


def test_lists_of_groups():
    a, w, left, right = zip(*(operands("fp8", m, 136, 256) for m in (5, 140)), strict=True)
    found = ops.GroupedGemm(epilogue=quantizing).run(list(a), [each.T for each in w])
    for result, x, y in zip(found, left, right, strict=True):
        assert_quantizes(result, (x @ y.T).relu())


@pytest.mark.parametrize("kind", ["fp8", "int4", torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("m", "n"), [(9, 400), (300, 768), (70, 131)])
def test_an_epilogue_quantises(kind, m, n):
    if isinstance(kind, str):
        a, w, left, right = operands(kind, m, n, 256)
    else:
        left, right = (a := normal(m, 256, dtype=kind)).double(), (w := normal(n, 256, dtype=kind)).double()
    assert_quantizes(ops.Gemm(epilogue=quantizing).run(a, w.T), (left @ right.T).relu(), 1e-4)


def test_a_quantised_output_can_be_passed_and_named():
    a, w, left, right = operands("fp8", 200, 512, 256)
    data, scale = Guarded((200, 256), E4M3), Guarded((200, 2))
    plan = ops.Gemm(epilogue=lambda accum: {"q": quantizing(gated(accum)), "D": gated(accum)})
    found = plan.run(a, w.T, out={"q": ops.Quantized(data.tensor, scale.tensor, (1, 128))})
    assert found["q"].data is data.tensor
    assert_quantizes(found["q"], gated(left @ right.T).relu(), 1e-4)
    assert_matches(found["D"], gated(left @ right.T))
    data.assert_intact()
    scale.assert_intact()


@pytest.mark.parametrize("shape", [(5, 300), (2, 130, 256)])
def test_a_kernel_quantises_to_the_bits_of_the_library(shape):
    x = normal(*shape)
    x[..., 1, :128] = 0
    found, expected = ops.quantize(x, "e4m3", (1, 128)), ops.quantize(x.float().cpu().numpy(), "e4m3", (1, 128))
    assert np.array_equal(found.data.view(torch.uint8).cpu(), expected.data.view(np.uint8))
    assert np.array_equal(found.scale.cpu(), expected.scale)
    assert not found.dequantize()[..., 1, :128].any()


@pytest.mark.parametrize(
    ("dtype", "block", "error"), [("e4m3", (128, 128), 16), ("int8", (1, 64), 250), ("int4", (1, 32), 13.9)]
)
def test_quantising_loses_half_a_step_and_keeps_zeros_and_nan(dtype, block, error):
    w = normal(200, 300)
    w[:128, :128], w[199, 299] = 0, torch.nan
    found = ops.quantize(w, dtype, block).dequantize()
    assert not found[:128, :128].any()
    assert found[199, 299].isnan()
    assert (found - w)[:, :256].abs().max() <= w[:, :256].abs().max() / error


@ops.jit
def mlp(x, gate, up, down):
    xq = ops.quantize(x, "e4m3", (1, 128))
    return ops.quantize(F.silu(xq @ gate.T) * F.linear(xq, up), "e4m3", (1, 128)) @ down.T


def mlp_operands():
    weights = (ops.quantize(normal(*shape) / 16, "e4m3", (128, 128)) for shape in ((384, 256), (384, 256), (256, 384)))
    return normal(2, 75, 256), *weights


def test_one_layer_quantises_for_the_next():
    x, *weights = mlp_operands()
    gate, up, down = (each.dequantize() for each in weights)
    expected = (F.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
    assert names(mlp.lower(x, *weights)) == ["reduce", "gemm", "gemm"]
    assert torch.dist(mlp(x, *weights).float(), expected) < 0.06 * expected.norm()
    assert (
        torch.dist(mlp(x, *weights), mlp.reference(x.cpu(), *(w.to("cpu") for w in weights)).to(DEVICE))
        < 0.01 * expected.norm()
    )


def rotated(y):
    first, second = y.unflatten(-1, (-1, 64)).chunk(2, -1)
    return torch.cat((-second, first), -1).flatten(-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.rms_norm(x, (256,)),
        lambda x, w: (x @ w.T).T,
        lambda x, w: rotated(x @ w.T),
        lambda x, w: (x @ w.T).softmax(-1),
        lambda x, w: (y := x @ w.T) * gated(y).sum(-1, keepdim=True),
    ],
)
def test_jit_quantises_any_value(function):
    x, (w, value) = normal(48, 256) / 16, four_bit(256, 256)
    found, other = ops.jit(lambda x, w: (ops.quantize(function(x, w), "e4m3", (1, 128)), x + 1))(x, w)
    expected = function(x.double(), value)
    assert torch.dist(found.dequantize(torch.float64), expected) < 0.04 * expected.norm()
    assert_matches(other, x.double() + 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_takes_and_returns_them(dynamic):
    quantized = ops.jit(lambda x: {"q": ops.quantize(x, "e4m3", (1, 128)), "y": -x})
    product = ops.jit(lambda a, w: a @ w.T)

    def function(x, gate, up, down):
        found = quantized(mlp(x, gate, up, down))
        return product(found["q"], gate), found["y"], found["q"]

    torch.compiler.reset()
    given = mlp_operands()
    found, expected = (
        torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)(*given),
        function(*given),
    )
    assert all(map(torch.equal, (*found[:2], found[2].dequantize()), (*expected[:2], expected[2].dequantize())))


def test_dynamic_m_lowers_from_specs():
    a = ops.Quantized(ops.TensorSpec(("M", 512), "e4m3"), ops.TensorSpec(("M", 4), "f32"), (1, 128))
    w = ops.Quantized(ops.TensorSpec((1024, 512), "e4m3"), ops.TensorSpec((8, 4), "f32"), (128, 128))
    known = {kernel.source for kernel in ops.Gemm().lower(a, w.T).kernels}
    for m in (1, 50, 3000):
        assert {kernel.source for kernel in ops.Gemm().lower(eight_bit(m, 512)[0], w.T).kernels} <= known


def words(values, order):
    """Eight values in each int32, along the last axis. `order` has the value for each nibble, from the lowest."""
    grouped = values.long().unflatten(-1, (-1, 8))
    return sum(grouped[..., value] << 4 * nibble for nibble, value in enumerate(order)).to(torch.int32)


def checkpoint(k=256, n=40, group=64):
    codes, zeros = (torch.randint(16, shape, device=DEVICE) for shape in ((k, n), (k // group, n)))
    return codes, zeros, (torch.rand(k // group, n, device=DEVICE) + 0.5).half()


@pytest.mark.parametrize("order", [None, "sorted", "shuffled"])
def test_a_gptq_checkpoint(order):
    (codes, zeros, scales), x = checkpoint(), normal(12, 256, dtype=torch.float16)
    groups = (torch.randperm(256, device=DEVICE) if order == "shuffled" else torch.arange(256, device=DEVICE)) // 64
    saved = words(codes.T, range(8)).T, scales, words(zeros - 1 & 15, range(8)), order and groups.int()
    w, value = ops.Quantized.from_gptq(*saved), (codes - zeros[groups]) * scales[groups].double()
    assert torch.equal(w.dequantize(torch.float64), value.T)
    assert_matches(GEMM.run(x, w.T), x.double() @ value)


def test_an_awq_checkpoint():
    (codes, zeros, scales), order = checkpoint(), (0, 2, 4, 6, 1, 3, 5, 7)
    w = ops.Quantized.from_awq(words(codes, order), scales, words(zeros, order))
    groups = torch.arange(256, device=DEVICE) // 64
    assert torch.equal(w.dequantize(torch.float64), ((codes - zeros[groups]) * scales[groups].double()).T)


def test_copies_keep_their_values():
    w, value = four_bit(8, 100, group=32, zero="whole")
    for other in (copy.deepcopy(w), pickle.loads(pickle.dumps(w)), w.T.T):
        assert other.shape == (8, 100)
        assert torch.equal(other.dequantize(torch.float64), value)


def codes(*shape):
    return ones(*shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Quantized(ones(576, 768), normal(6, 5), (128, 128)), r"needs \(5, 6\)"),
        (lambda: ops.Quantized(normal(4, 128), normal(4, 1), (1, 128)), "float8_e4m3fn or int8"),
        (lambda: ops.Quantized.from_codes(codes(4, 256), normal(4, 16)), "groups of 16.*32, 64, 128 or all of K"),
        (lambda: ops.Quantized.from_codes(codes(4, 32).int(), normal(4, 2)), "from_gptq"),
        (lambda: ops.Quantized.from_codes(codes(4, 128) * 0x21, normal(4, 2)), "holds 33.*0 to 15"),
        (lambda: ops.Quantized.from_codes(codes(4, 128), normal(2, 4)), r"\(4, 128 / group\)"),
        (lambda: ops.Quantized.from_awq(codes(32, 40).int(), normal(4, 40), codes(4, 5).int()), "makes N 320"),
        (lambda: ops.quantize(normal(4, 128), "int4", (1, 16)), "32, 64, 128"),
        (lambda: ops.quantize(normal(4, 128), "int2", (1, 128)), '"int4"'),
        (lambda: GEMM.run(normal(4, 128), four_bit(128, 128)[0]), r"Pass `B.T`"),
        (lambda: GEMM.run(normal(4, 128), eight_bit(8, 128, block=(1, 48))[0].T), "multiple of 32"),
        (lambda: GEMM.run(normal(4, 128, dtype=torch.float32), four_bit(8, 128)[0].T), "float16 or bfloat16"),
        (lambda: GEMM.run(ones(4, 128), eight_bit(8, 128)[0].T), "both are Quantized"),
        (lambda: GEMM.run(normal(4, 8), normal(8, 128), eight_bit(4, 128)[0], beta=1), "C is a `Quantized`"),
        (lambda: ops.Elementwise(torch.relu).run(eight_bit(4, 128)[0]), "is a `Quantized`"),
        (
            lambda: ops.Conv2d().run(eight_bit(2, 8, 4, 4, dtype=torch.int8)[0], ones(8, 8, 1, 1, dtype=torch.int8)),
            "is a `Quantized`",
        ),
        (lambda: ops.Reduce().run(eight_bit(2, 4, 128)[0]), "is a `Quantized`"),
        (lambda: ops.jit(lambda x, w: x + w)(normal(4, 128), eight_bit(4, 128)[0]), "operand of a matrix product"),
        (lambda: ops.Gemm(epilogue=lambda accum: quantizing(accum.T)).run(normal(8, 8), normal(8, 8)), "as they lie"),
        (lambda: ops.Gemm(arch="sm_80").lower(normal(4, 128), four_bit(8, 128)[0].T), "need a Hopper GPU"),
        (lambda: mlp(*(each.requires_grad_() if torch.is_tensor(each) else each for each in mlp_operands())), "8-bit"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(ops.Error, match=message):
        call()


def model(device=DEVICE):
    layers = torch.nn.Embedding(40, 256), torch.nn.Linear(256, 200), torch.nn.GELU(), torch.nn.Linear(200, 256, False)
    made = torch.nn.Sequential(*layers, torch.nn.Linear(256, 40)).to(device, torch.bfloat16)
    made[4].weight = made[0].weight
    return made


@pytest.mark.parametrize("dtype", ["int4", "int8", "e4m3"])
def test_a_quantised_model_computes_with_its_dequantised_weights(dtype):
    plain, words = model(), torch.arange(12, device=DEVICE).view(3, 4)
    quantized = ops.nn.quantize_(copy.deepcopy(plain), dtype)
    assert [type(each) is ops.nn.QuantizedLinear for each in quantized] == [False, True, False, True, False]
    plain.float()
    for index in (1, 3):
        plain[index].weight.data = quantized[index].weight.dequantize()
    found, expected = quantized(words), plain(words)
    assert torch.dist(found.float(), expected) < 0.01 * expected.norm()
    torch.compiler.reset()
    compiled = torch.compile(quantized, backend="aot_eager", fullgraph=True)(words)
    assert torch.equal(compiled, found)
    for result in (found, compiled):
        with pytest.raises(ops.UnsupportedError, match="for inference"):
            result.sum().backward()
    assert {"scaled" in program.kernels[-1].name for program in ops.nn.lower(quantized, words)} == {True}
    before = quantized[1].weight.dequantize()
    assert torch.equal(quantized.half()[1].weight.dequantize(), before)


@pytest.mark.parametrize("dtype", ["int4", "e4m3"])
def test_a_state_dict_has_plain_codes_and_loads(dtype):
    source, target = (ops.nn.quantize_(model(), dtype) for _ in range(2))
    state, address = source.state_dict(), target[3].weight.data.data_ptr()
    codes, scale = state["3.codes"].double() - 8 * (dtype == "int4"), state["3.scale"]
    assert torch.equal(codes * spread(scale, (1, 128), (256, 200)), source[3].weight.dequantize(torch.float64))
    empty = ops.nn.quantize_(model("meta"), dtype)
    for loaded, assigns in ((target, False), (empty, True)):
        loaded.load_state_dict(state, assign=assigns)
        assert torch.equal(loaded[3].weight.dequantize(), source[3].weight.dequantize())
    assert target[3].weight.data.data_ptr() == address
    with pytest.raises(RuntimeError, match=r"3: codes is .* \(256, 100\)"):
        target.load_state_dict(state | {"3.codes": state["3.codes"][:, :100]})


def test_a_state_dict_keeps_zeros_and_the_order_of_columns():
    codes, zeros, scales = checkpoint(group=128)
    saved = words(codes.T, range(8)).T, scales, words(zeros, range(8)), torch.randperm(256, device=DEVICE) // 128
    source, target = (ops.nn.QuantizedLinear(w) for w in (ops.Quantized.from_gptq(*saved), four_bit(40, 256)[0]))
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize())
