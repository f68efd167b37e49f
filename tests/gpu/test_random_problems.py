"""Seeded sizes over the default tiles, whose grids the scheduler pads in every way."""

import random

import pytest
import torch.nn.functional as F

import cutlass_ops as ops
from tests.gpu.support import assert_matches, product, quarters, require_hopper


def layer(accum, C):
    h = F.glu(accum) + C
    return {"D": h, "rows": h.sum(-1), "columns": h.amax(-2), "total": h.abs().sum()}


@pytest.mark.sweep
def test_gated_layer_in_place_at_random_sizes():
    require_hopper()
    plan, generator = ops.Gemm(epilogue=layer), random.Random(0)
    shapes = [[8 * round(2 ** generator.uniform(0, top)) for top in (9.5, 9.5, 9)] for _ in range(150)]
    specs = [
        ops.TensorSpec(*spec) for spec in ((("M", "K"), "f16"), (("K", "N"), "f16", (1, "K")), (("M", "d"), "f16"))
    ]
    plan.compile(*specs)
    for m, d, k in shapes:
        batch = generator.choice([(), (), (2,)])
        A, B, C = quarters(*batch, m, k), quarters(*batch, 2 * d, k).mT, quarters(*batch, m, d)
        expected = layer(product(A, B), C.double())
        for name, value in plan.run(A, B, C, C).items():
            assert_matches(value, expected[name], slack=1e-5)
