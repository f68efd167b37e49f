"""A convolution's reference, its refusals and its choice of kernels."""

import random
import re

import pytest
import torch

import cutlass_ops as ops
from cutlass_ops import TensorSpec, Tile
from tests.convolutions import KINDS, random_geometry

X, W, Y = TensorSpec((8, 14, 12, 64), "f16"), TensorSpec((96, 3, 3, 64), "f16"), TensorSpec((8, 12, 10, 96), "f16")


def nhwc(kind="fprop", **options):
    return ops.Conv2d(kind, "NHWC", **options)


def names(program):
    return [kernel.name.removeprefix("cutlass_ops_") for kernel in program.kernels]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["cross_correlation", "convolution"])
def test_reference_agrees_with_pytorch(kind, mode):
    rng, plan = random.Random(0), ops.Conv2d(kind, mode=mode)
    for _ in range(40):
        geometry = random_geometry(rng, (1, 3, 4), (1, 2, 5), (1, 1, 3))
        a, b, shape = geometry.shapes(kind)
        A, B = torch.randint(-4, 5, a).float(), torch.randint(-4, 5, b).float()
        expected = geometry.exact(kind, A, B, is_flipped=mode == "convolution")
        assert torch.equal(plan.reference(A, B, output_shape=shape, **geometry.keywords).double(), expected), geometry


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_86"])
def test_every_geometry_has_kernels(kind, arch):
    rng = random.Random(1)
    for _ in range(60):
        geometry = random_geometry(rng, (1, 3, 8, 64, 130), (1, 8, 64, 256), (1, 1, 1, 4))
        a, b, shape = ((n, h, w, c) for n, c, h, w in geometry.shapes(kind))
        dtype, split_k = rng.choice(["f16", "bf16", "f32"]), rng.choice([None, None, 3, ("parallel", 3)])
        specs = TensorSpec(a, dtype), TensorSpec(b, dtype)
        program = nhwc(kind, split_k=split_k, arch=arch).lower(*specs, output_shape=shape, **geometry.keywords)
        assert any(name.startswith(("conv_", "gemm_", "depthwise_")) for name in names(program))


@pytest.mark.parametrize(
    ("x", "w", "keywords", "expected"),
    [
        (X.shape, W.shape, {}, "conv_3x"),
        (X.shape, (96, 1, 1, 64), {}, "gemm_3x"),
        (X.shape, (96, 1, 1, 64), {"stride": 2}, "conv_3x"),
        (X.shape, (96, 3, 3, 32), {"groups": 2}, "conv_2x.*optimized"),
        (X.shape, W.shape, {"stride": 9}, "conv_2x.*optimized"),
        ((8, 14, 12, 3), (64, 7, 7, 3), {"stride": 2}, "fold fold conv_3x"),
        ((8, 14, 12, 3), (64, 3, 3, 3), {"dilation": 2}, "conv_2x.*fewchannels"),
        ((8, 14, 12, 96), (64, 3, 3, 96), {}, r"conv_3x_f16_\d+x\d+x32_"),
        ((8, 14, 12, 48), (64, 3, 3, 48), {}, r"conv_3x_f16_\d+x\d+x48_"),
        ((8, 14, 12, 1056), (64, 3, 3, 1056), {}, r"conv_3x_f16_\d+x\d+x64_"),
        (X.shape, (64, 7, 7, 1), {"groups": 64}, "depthwise"),
        (X.shape, (128, 3, 3, 1), {"groups": 64}, "conv_2x"),
        ((8, 14, 12, 33), (64, 3, 3, 33), {}, "conv_2x.*analytic"),
    ],
)
def test_which_kernel_runs(x, w, keywords, expected):
    found = names(nhwc(arch="sm_90a").lower(TensorSpec(x, "f16"), TensorSpec(w, "f16"), **keywords))
    assert re.fullmatch(f"{expected}[^ ]*", " ".join(found))


@pytest.mark.parametrize("kind", KINDS)
def test_a_depthwise_kernel_never_gets_the_huge_stride_of_a_single_column(kind):
    column, weight = TensorSpec((2, 5, 1, 8), "f16", (40, 8, 2**31 + 8, 1)), TensorSpec((8, 3, 3, 1), "f16")
    other, shape = (column, weight.shape) if kind == "wgrad" else (weight, column.shape)
    program = nhwc(kind).lower(column, other, padding=1, groups=8, output_shape=shape)
    views = program._spec.schedule().launches[0].arguments.views
    assert views["image"].strides == (40, 8, 0, 1) and abs(views["other"].strides[2]) <= 1


def test_the_phases_of_a_strided_gradient_share_the_gpu():
    gradient, weight = TensorSpec((128, 14, 14, 256), "f16"), TensorSpec((256, 3, 3, 128), "f16")
    program = nhwc("dgrad").lower(gradient, weight, stride=2, padding=1, output_shape=(128, 28, 28, 128))
    phases = [launch.arguments.settings for launch in program._spec.schedule().launches]
    assert [each["is_beside"] for each in phases] == [False, True, True, True]
    assert 110 < sum(each["blocks"] for each in phases) <= 132 and phases[0]["blocks"] > 2 * phases[-1]["blocks"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (48, 1), (256, 1), (256, 2)])
def test_a_dynamic_batch_lists_every_kernel_that_it_can_select(kind, channels, stride):
    def sources(images):
        x, y = (TensorSpec((images, side, side, c), "f16") for side, c in ((28, channels), (28 // stride, 256)))
        w = TensorSpec((256, 3, 3, channels), "f16")
        A, B, D = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (y, x, w)}[kind]
        return {kernel.source for kernel in nhwc(kind).lower(A, B, D=D, stride=stride, padding=1).kernels}

    assert all(sources(images) <= sources("N") for images in (1, 4, 64, 512))


@pytest.mark.parametrize(
    ("kind", "operands", "keywords", "message"),
    [
        ("fprop", (X, TensorSpec((96, 3, 3, 48), "f16")), {}, "64 channels.*96 filters of 48"),
        ("fprop", (X, TensorSpec((97, 3, 3, 32), "f16")), {"groups": 2}, "97 filters.*multiple of 2"),
        ("fprop", (X, W), {"dilation": 6}, r"covers \(13, 13\).*\(14, 12\)"),
        ("fprop", (X, W), {"stride": 0}, "stride is 0"),
        ("fprop", (X, W), {"padding": (1, -1)}, r"padding is \(1, -1\)"),
        ("fprop", (X, W), {"dilation": 1.5}, "dilation is 1.5"),
        ("fprop", (X, W), {"groups": 0}, "groups is 0"),
        ("fprop", (X, W), {"padding": "same", "stride": 2}, "stride of 1"),
        ("fprop", (X, W), {"output_shape": (8, 12, 12, 96)}, r"\(8, 12, 10, 96\)"),
        ("fprop", (X, W), {"D": X}, r"\(8, 12, 10, 96\)"),
        ("fprop", (X, W), {"bias": TensorSpec((64,), "f16")}, "96"),
        ("fprop", (TensorSpec((14, 12, 64), "f16"), W), {}, "four axes"),
        ("dgrad", (Y, W), {}, "D or `output_shape`"),
        ("dgrad", (Y, W), {"D": X, "padding": 1}, r"\(8, 12, 10, 96\).*\(8, 14, 12, 96\)"),
        ("wgrad", (Y, X), {"output_shape": (96, 3, 3)}, "four sizes"),
        ("wgrad", (Y, X), {"D": W, "bias": TensorSpec((64,), "f16")}, "no `bias`"),
    ],
)
def test_impossible_calls_are_refused_with_their_numbers(kind, operands, keywords, message):
    with pytest.raises(ops.OperandError, match=message):
        nhwc(kind).lower(*operands, **keywords)


def test_a_vector_is_not_laid_along_the_width_in_silence():
    x, w = torch.ones(1, 4, 4, 4), torch.ones(4, 4, 1, 1)
    with pytest.raises(ops.OperandError, match=r"scale\[:, None, None\]"):
        ops.Conv2d(epilogue=lambda accum, scale: accum * scale).reference(x, w, scale=torch.ones(4))


@pytest.mark.parametrize("options", [{"kind": "forward"}, {"data_format": "CHW"}, {"mode": "flip"}, {"layout": "row"}])
def test_unknown_options(options):
    with pytest.raises(ops.OperandError, match=next(iter(options))):
        ops.Conv2d(**options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nhwc(scheduler="stream_k"), "split_k"),
        (lambda: nhwc().lower(X, TensorSpec(W.shape, "bf16")), "two of one type"),
        (lambda: nhwc("dgrad").lower(*(TensorSpec(s.shape, "int8") for s in (Y, W)), output_shape=X.shape), "float16"),
        (lambda: nhwc(api=3).lower(X, TensorSpec((96, 3, 3, 32), "f16"), groups=2), "no groups"),
        (lambda: nhwc(api=3, tile=Tile(128, 128, 128)).lower(X, W), r"k must be among \(64, 48, 32\)"),
        (lambda: nhwc().lower(TensorSpec((1, 5000, 5000, 64), "f16"), W), "crops"),
    ],
)
def test_what_cannot_be_built(call, message):
    with pytest.raises(ops.UnsupportedError, match=message):
        call()


@pytest.mark.parametrize(("channels", "side"), [(3, 4), (96, 1)])
def test_a_wgrad_that_is_a_product_has_its_long_sums_cut_into_slices(channels, side):
    dy, x = TensorSpec((32, 56, 56, 128), "f16"), TensorSpec((32, 56 * side, 56 * side, channels), "f16")
    program = nhwc("wgrad", arch="sm_90a").lower(dy, x, output_shape=(128, side, side, channels), stride=side)
    assert "reduce_f32" in names(program)
