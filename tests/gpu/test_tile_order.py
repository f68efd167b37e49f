"""Whole 3.x tiles cover the product once in every order, and with a tail of narrower ones."""

import itertools
from dataclasses import replace

import pytest
import torch

import cutlass_ops as ops
from tests.exports import configured, elastic
from tests.gpu.marks import sweep
from tests.gpu.support import E4M3, assert_matches, check, laid_out, product, quarters, require_hopper, stock
from tests.gpu.test_candidates import everything

BF16, PINGPONG = torch.bfloat16, ops.Tile(128, 192, 64, cluster=(2, 1))


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


def with_tail(tile, width, swaps=True, **options):
    return configured(elastic(tile, width, swaps, **options), has_tail=True)


def check_with_tail(plan, function, A, B, types=None, **operands):
    out = check(plan, function, A, B, kernels=[3], types=types, **operands)
    (launch,) = plan.lower(A, B, out=out, **operands)._spec.schedule().launches
    settings = launch.arguments.settings
    assert settings["tail"] > 0 and settings["tail_width"] < settings["width"]


@pytest.mark.parametrize(
    "tile", [ops.Tile(128, 128, 64, cluster=(2, 1)), ops.Tile(128, 128, 64, cluster=(2, 2), schedule="cooperative")]
)
@pytest.mark.parametrize("shape", [(1, 8), (130, 4104), (4700, 2952), (3, 1300, 1416)])
def test_every_order_adds_each_tile_once(tile, shape):
    *rows, n = shape
    A, B, C = quarters(*rows, 72), quarters(*rows[:-1], 72, n), quarters(*rows, n)
    expected = product(A, B) + C
    for order in (*itertools.product((1, 2, 4, 8), (1, 2)), (3, 1), (5, 2), (100, 1), (100, 2)):
        plan, D = ops.Gemm(tile=tile, scheduler="data_parallel"), C.clone()
        plan._options = replace(plan._options, config=replace(plan._options.config, order=order))
        assert_matches(plan.run(A, B, D, D, beta=1.0), expected)


@pytest.mark.parametrize(("m", "n"), [(2811, 2312), (4301, 2312), (4133, 1544)])
def test_every_kind_of_operand_in_a_tail(m, n):
    A, B = quarters(m, 520), quarters(n, 520).T
    operands = {"bias": quarters(n), "scale": quarters(m, 1), "C": quarters(m, n), "other": quarters(m, n, dtype=BF16)}
    operands["strided"] = quarters(m, 2 * n)[:, ::2]
    check_with_tail(
        with_tail(PINGPONG, 192, epilogue=everything), everything, A, B, {"half": torch.float16}, **operands
    )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [sweep(torch.int8, {}), (E4M3, {"fast_accum": True}), sweep(torch.float32, {"allow_tf32": True})],
)
def test_other_types_in_a_tail(dtype, options):
    def halved(accum):
        return accum * 0.5

    A, B = quarters(2811, 1040, dtype=dtype), quarters(2320, 1040, dtype=dtype).T
    plan = with_tail(replace(PINGPONG, k=128 // dtype.itemsize), 192, epilogue=halved, **options)
    check_with_tail(plan, halved, A, B)


@pytest.mark.parametrize("m", [2816, 3416, 5504])
def test_a_tail_of_a_column_major_a(m):
    A, B = laid_out(quarters(m, 1032), "column"), quarters(1032, 2312)
    check_with_tail(with_tail(PINGPONG, 192), stock, A, B, {"D": torch.float16})


@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize(
    "tile",
    [
        ops.Tile(64, 128, 64, cluster=(4, 2), schedule="pingpong"),
        ops.Tile(128, 256, 64, schedule="cooperative"),
        sweep(ops.Tile(64, 64, 128, schedule="pingpong")),
        sweep(ops.Tile(128, 160, 32, cluster=(4, 1), schedule="cooperative")),
    ],
)
def test_every_width_goes_round_its_own_stages(tile, layout):
    """With more steps than stages, over several waves."""
    A, B = laid_out(quarters(2312, 1096), layout), quarters(1096, 2056)
    (kernel,) = elastic(tile, tile.n, swaps=True).lower(A, B)._spec.schedule().kernels
    for width in kernel.widths:
        check(elastic(tile, width, swaps=True), stock, A, B, kernels=[3], types={"D": torch.float16})


@pytest.mark.parametrize("m", [2711, 4611])
def test_a_tail_of_the_widest_tile(m):
    A, B = quarters(m, 520, dtype=BF16), quarters(2312, 520, dtype=BF16).T
    check_with_tail(with_tail(ops.Tile(128, 256, 64, cluster=(2, 1)), 256), stock, A, B, {"D": BF16})


@pytest.mark.parametrize(("m", "n"), [(1032, 1448), (2312, 648)])
def test_a_tail_along_the_rows_of_c_and_d(m, n):
    A, B, plan = quarters(m, 520), quarters(n, 520).T, with_tail(PINGPONG, 96, False)
    check_with_tail(plan, stock, A, B, {"D": torch.float16}, C=quarters(m, n), beta=2.0)
