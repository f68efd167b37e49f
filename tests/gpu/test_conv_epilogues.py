"""Epilogues on convolutions."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_ops import Tile
from tests.convolutions import KINDS, Geometry
from tests.gpu.conv_support import check_conv, fixed, tensor
from tests.gpu.marks import hopper_in_sweep
from tests.gpu.support import assert_matches, quarters, require_hopper

pytestmark = pytest.mark.timeout(600, method="thread")

GEOMETRIES = (Geometry(3, 64, 72, (13, 10)), Geometry(5, 128, 136, (20, 23), (2, 3), (2, 3), (2, 1), (2, 1)))


def block(accum, scale, shift, residual, alpha):
    return torch.relu(accum * scale + shift + alpha * residual)


def block_operands(shape):
    vectors = {name: quarters(shape[1], 1, 1, dtype=torch.float32) for name in ("scale", "shift")}
    return {**vectors, "residual": tensor(shape), "alpha": 0.5}


def linear(accum, alpha, beta, C):
    return alpha * accum + beta * C


def test_batch_norm_residual_and_relu_are_one_kernel(api):
    for geometry in GEOMETRIES:
        operands = block_operands(geometry.shapes("fprop")[2])
        assert check_conv(fixed("fprop", api, epilogue=block), "fprop", geometry, block, **operands) == {f"conv_{api}x"}


@pytest.mark.sweep
def test_a_transposed_product_is_invisible_to_the_epilogue():
    require_hopper()
    plan = fixed("fprop", 3, epilogue=block, tile=Tile(64, 256, 64, schedule="pingpong"))
    geometry = Geometry(7, 64, 56, (13, 10))
    assert check_conv(plan, "fprop", geometry, block, **block_operands(geometry.shapes("fprop")[2])) == {"conv_3x"}


@pytest.mark.parametrize("split_k", [None, 2, ("parallel", 2)], ids=["whole", "serial", "parallel"])
def test_the_epilogue_is_applied_once_with_groups(split_k):
    plan, geometry = fixed("fprop", 2, epilogue=block, split_k=split_k), Geometry(3, 216, 72, (9, 10), groups=3)
    check_conv(plan, "fprop", geometry, block, **block_operands(geometry.shapes("fprop")[2]))


def test_bias_lies_along_the_channels():
    x, w, bias = tensor((2, 16, 8, 8)), tensor((8, 16, 3, 3)), quarters(8)
    y = fixed("fprop", 2, activation="relu").run(x, w, bias=bias, padding=1)
    assert_matches(y, F.conv2d(x.double(), w.double(), bias.double(), padding=1).relu())


@pytest.mark.parametrize("kind", KINDS)
@hopper_in_sweep
def test_alpha_beta_and_c(api, kind):
    for geometry in GEOMETRIES:
        C = tensor(geometry.shapes(kind)[2])
        check_conv(fixed(kind, api), kind, geometry, linear, alpha=2.0, beta=-0.5, C=C)


def test_a_mask_for_the_gradient_of_relu(api):
    def masked(accum, y):
        return torch.where(y > 0, accum, 0)

    for geometry in GEOMETRIES[: 1 if api == 3 else 2]:
        y = tensor(geometry.shapes("dgrad")[2])
        assert check_conv(fixed("dgrad", api, epilogue=masked), "dgrad", geometry, masked, y=y) == {f"conv_{api}x"}


@hopper_in_sweep
def test_operands_that_vary_with_some_axes(api):
    def varied(accum, image, pixel, line, crop):
        return accum * image + pixel * line + crop + torch.arange(accum.shape[-1], device=accum.device)

    for geometry in GEOMETRIES:
        n, k, p, q = geometry.shapes("fprop")[2]
        operands = {"image": tensor((n, k, 1, 1)), "pixel": quarters(n, 1, p, q), "line": quarters(p, 1)}
        operands["crop"] = tensor((n, k, p + 1, q + 2))[:, :, 1:, 2:]
        assert check_conv(fixed("fprop", api, epilogue=varied), "fprop", geometry, varied, **operands) == {
            f"conv_{api}x"
        }


@hopper_in_sweep
def test_statistics_for_batch_norm(api):
    def statistics(accum):
        return {"D": accum, "sums": accum.sum((0, 2, 3)), "largest": accum.amax(1)}

    for geometry in GEOMETRIES:
        check_conv(fixed("fprop", api, epilogue=statistics), "fprop", geometry, statistics)


def pooled(accum):
    return {"D": accum, "pooled": accum.sum(3)}


def per_channel(accum):
    return {"D": accum, "sums": accum.sum((0, 2, 3))}


def gated(accum):
    gate, up = accum.chunk(2, dim=1)
    return torch.relu(gate) * up


@pytest.mark.parametrize(
    ("kind", "function"), [("fprop", pooled), ("fprop", gated), ("dgrad", per_channel), ("wgrad", per_channel)]
)
def test_epilogues_that_take_a_second_kernel(kind, function):
    check_conv(fixed(kind, 2, epilogue=function), kind, GEOMETRIES[1], function)


def test_a_reduction_over_the_channels_of_all_groups():
    def brightest(accum):
        return {"largest": accum.amax(1), "sums": accum.sum((0, 2, 3)), "total": accum.sum()}

    check_conv(fixed("fprop", 2, epilogue=brightest), "fprop", Geometry(3, 48, 72, (9, 10), groups=3), brightest)
