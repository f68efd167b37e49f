"""The blocks of a cluster each take a stretch of K, and then a share of the tile's columns."""

import itertools

import pytest
import torch

import cutlass_ops as ops
from tests.exports import elastic, swiglu
from tests.gpu.marks import sweep
from tests.gpu.support import E4M3, check, normal, quarters, require_hopper, stock
from tests.gpu.test_candidates import everything

COOPERATIVE = ops.Tile(128, 128, 64, schedule="cooperative")
SHAPES = ((1, 8, 8), (77, 264, 136), (300, 520, 2056))


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


@pytest.mark.parametrize(
    ("tile", "swaps", "widths"),
    [
        (COOPERATIVE, True, (32, 48, 96, 128)),
        (ops.Tile(64, 64, 128, schedule="pingpong"), True, (16, 48, 64)),
        sweep(ops.Tile(128, 256, 64, schedule="cooperative"), False, (64, 128)),
        sweep(ops.Tile(128, 128, 64, schedule="pingpong"), False, (64, 128)),
    ],
)
def test_any_width_in_any_number_of_parts(tile, swaps, widths):
    for width, splits, (m, n, k) in itertools.product(widths, (2, 3, 4, 8), SHAPES):
        A, B, C = quarters(m, k), quarters(n, k).T, quarters(m, n)
        types = {"D": torch.float16}
        check(elastic(tile, width, swaps, splits), stock, A, B, C=C, beta=2.0, kernels=[3], types=types)


def with_reductions(accum):
    return {"D": accum, "rows": accum.sum(-1), "columns": accum.amax(-2), "total": accum.sum()}


@pytest.mark.parametrize("swaps", [True, sweep(False)])
def test_reductions_count_each_share_once(swaps):
    for (width, splits), (m, n, k) in itertools.product(((128, 4), (96, 2), (96, 4), (64, 3)), SHAPES):
        plan = elastic(COOPERATIVE, width, swaps, splits, epilogue=with_reductions)
        check(plan, with_reductions, quarters(2, m, k), quarters(2, n, k).mT, kernels=[3])


def test_every_kind_of_operand():
    m, n, k = SHAPES[-1]
    operands = {"bias": quarters(n), "scale": quarters(m, 1), "C": quarters(m, n), "other": quarters(m, n)}
    plan, operands["strided"] = elastic(COOPERATIVE, 96, True, 3, epilogue=everything), quarters(m, 2 * n)[:, ::2]
    check(plan, everything, quarters(m, k), quarters(n, k).T, kernels=[3], types={"half": torch.float16}, **operands)


def test_gated_pairs():
    plan = elastic(ops.Tile(128, 64, 64, schedule="pingpong"), 64, True, 4, epilogue=swiglu)
    check(plan, swiglu, quarters(77, 520) / 8, quarters(528, 520).T, kernels=[3], slack=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.int8, {}), (E4M3, {"fast_accum": True}), (torch.float16, {"element_accumulator": "f16"})],
)
def test_other_sums(dtype, options):
    def halved(accum):
        return accum * 0.5

    A, B = quarters(100, 272, dtype=dtype), quarters(144, 272, dtype=dtype).T
    tile = ops.Tile(128, 128, 128 // dtype.itemsize, schedule="cooperative")
    check(elastic(tile, 96, True, 3, epilogue=halved, **options), halved, A, B, kernels=[3])


def test_the_result_is_always_the_same_but_not_that_of_a_whole_k():
    A, B = normal(200, 4096), normal(520, 4096).T
    split, whole = (elastic(COOPERATIVE, 128, True, splits, element_D="f32") for splits in (4, 1))
    first = split.run(A, B)
    assert all(torch.equal(split.run(A, B), first) for _ in range(50))
    assert not torch.equal(first, whole.run(A, B))
    torch.testing.assert_close(first, whole.run(A, B), atol=2e-3, rtol=1e-5)
