"""Seeded sizes and batches over a few kernels, whose grids the scheduler pads in every way."""

import random

import pytest
import torch.nn.functional as F

import cutlass_ops as ops
from tests.gpu.support import assert_matches, check, laid_out, product, quarters, require_hopper
from tests.gpu.test_epilogues import statistics


def test_reductions_at_random_sizes_and_batches(api):
    plan = ops.Gemm(epilogue=statistics, api=api, tile=ops.Tile(64, 128, 64) if api == 3 else ops.Tile(64, 64, 32))
    generator = random.Random(1)
    batches = [((), (), 1), ((3,), (), 1), ((), (5,), 1), ((2, 3), (2, 3), 1), ((2, 1), (3,), 2), ((3, 2), (3, 1), 2)]
    for _ in range(120):
        m, n, k = (round(2 ** generator.uniform(low, top)) for low, top in ((1, 11), (0, 8), (0, 6)))
        a, b, launches = generator.choice(batches)
        pad = generator.choice([0, 8, 40])
        A, B = laid_out(quarters(*a, m, 8 * k), pad=pad), laid_out(quarters(*b, 8 * k, 8 * n), pad=pad)
        check(plan, statistics, A, B, kernels=[api] * launches, pad=pad, slack=1e-4)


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
