"""Convolutions with one channel in each group."""

import random

import pytest
import torch

import cutlass_ops as ops
from tests.convolutions import KINDS, Geometry, random_geometry
from tests.gpu.conv_support import check_conv, tensor
from tests.gpu.marks import sweep
from tests.gpu.support import quarters
from tests.gpu.test_conv_epilogues import block, block_operands, gated, per_channel

each_kind = pytest.mark.parametrize("kind", KINDS)


def depthwise(images, channels, size, *window):
    return Geometry(images, channels, channels, size, *window)._replace(groups=channels)


def check_depthwise(kind, geometry, function=None, mode="cross_correlation", **keywords):
    plan, is_flipped = ops.Conv2d(kind, mode=mode, epilogue=function), mode == "convolution"
    ran = check_conv(plan, kind, geometry, function or (lambda accum: accum), is_flipped=is_flipped, **keywords)
    assert "depthwise" in ran
    return ran


@each_kind
@pytest.mark.parametrize(
    ("geometry", "dtype"),
    [
        (depthwise(5, 96, (14, 28), (7, 7), (1, 1), (3, 3)), torch.float16),
        (depthwise(3, 72, (21, 18), (3, 3), (2, 2)), torch.bfloat16),
        sweep(depthwise(2, 35, (9, 33), (5, 5), (1, 1), (2, 2)), torch.float16),
        sweep(depthwise(40, 144, (30, 30)), torch.float32),
        sweep(depthwise(2, 40, (12, 12), (9, 9), (1, 1), (4, 4)), torch.bfloat16),
        sweep(depthwise(2, 48, (1, 300), (1, 31), (1, 1), (0, 15)), torch.float16),
    ],
)
def test_usual_layers(kind, geometry, dtype):
    ran = check_depthwise(kind, geometry, dtype=dtype)
    assert ran == ({"depthwise", "reduce"} if kind == "wgrad" else {"depthwise"})


@each_kind
@pytest.mark.parametrize("count", [4, sweep(30)])
def test_random_geometries(kind, count):
    rng = random.Random(count)
    for _ in range(count):
        geometry = random_geometry(rng, (1,), (1,), groups=(2, 7, 36, 70))
        plan = ops.Conv2d(kind, mode=(mode := rng.choice(["cross_correlation", "convolution"])))
        check_conv(plan, kind, geometry, is_flipped=mode == "convolution")


def test_any_operands_of_an_epilogue_are_one_kernel():
    def varied(accum, image, pixel, crop, plain):
        return {
            "D": accum * image + pixel + crop - plain + torch.arange(accum.shape[-1], device=accum.device),
            "raw": accum,
        }

    geometry = depthwise(3, 40, (13, 10))
    n, k, p, q = shape = geometry.shapes("fprop")[2]
    assert check_depthwise("fprop", geometry, block, **block_operands(shape)) == {"depthwise"}
    operands = {"image": tensor((n, k, 1, 1)), "pixel": quarters(n, 1, p, q), "plain": quarters(*shape)}
    operands["crop"] = tensor((n, k, p + 1, q + 2))[:, :, 1:, 2:]
    assert check_depthwise("fprop", geometry, varied, mode="convolution", **operands) == {"depthwise"}


@pytest.mark.parametrize(("kind", "function"), [("fprop", gated), ("fprop", per_channel), ("dgrad", per_channel)])
def test_pairs_and_reductions_take_a_second_kernel(kind, function):
    assert check_depthwise(kind, depthwise(3, 40, (13, 10)), function) == {"depthwise", "reduce"}


@each_kind
def test_an_infinity_reaches_only_its_own_sums(kind):
    """The patches stick out past the last outputs, and those that they have there must not meet it."""
    geometry = depthwise(2, 40, (11, 9), (3, 3), (1, 1), (0, 0))
    ab = [tensor(shape).abs() + 1 for shape in geometry.shapes(kind)[:2]]
    ab[kind == "wgrad"][1, 3, -1, -1] = torch.inf
    check_depthwise(kind, geometry, ab=ab)
