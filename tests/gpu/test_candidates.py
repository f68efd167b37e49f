"""Each kernel that the library itself chooses on Hopper, at ragged sizes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops.epilogues import column_index, row_index
from cutlass_ops.families.sm90.candidates import COLUMN_MAJOR, CONVOLUTIONS, GATED, ROW_MAJOR, SLICED
from tests.convolutions import Geometry
from tests.exports import swiglu
from tests.gpu.conv_support import check_conv
from tests.gpu.marks import sweep
from tests.gpu.support import E4M3, check, check_epilogue, laid_out, normal, quarters, require_hopper, stock

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


def everything(accum, bias, scale, C, other, strided):
    y = accum * scale + bias + C - other + strided + (row_index(accum) - column_index(accum)) / 64
    return {"D": y, "half": F.relu(y).half()}


def assert_chosen(ending, plan, A, B, **operands):
    assert plan.lower(A, B, **operands).kernels[-1].name.endswith(ending)


def choosing(plan, candidate, **asked):
    """The cost model still chooses its width, its order and how it is split."""
    config = replace(plan._options.config, api=3, **asked)
    plan._options = replace(plan._options, config=candidate.config(config, 64))
    return plan


@pytest.mark.parametrize(
    ("layout", "candidate"), [*(("row", each) for each in ROW_MAJOR), *(sweep("column", each) for each in COLUMN_MAJOR)]
)
def test_the_stock_formula(layout, candidate):
    for m, n, k in [(24, 520, 1032), (208, 392, 4104), *[(2712, 2312, 136)] * (not candidate.is_split)]:
        A, B = laid_out(quarters(m, k, dtype=BF16), layout), quarters(n, k, dtype=BF16).T
        check(choosing(ops.Gemm(), candidate), stock, A, B, kernels=[3], types={"D": BF16}, pad=8)


@pytest.mark.parametrize(("layout", "candidate"), [(layout, each) for layout in SLICED for each in SLICED[layout]])
def test_slices(layout, candidate):
    for m, n in [(200, 328), (648, 136)]:
        A, B = laid_out(quarters(m, 4104, dtype=BF16), layout), quarters(4104, n, dtype=BF16)
        plan = choosing(ops.Gemm(scheduler="data_parallel"), candidate, slices=5)
        check(plan, stock, A, B, kernels=[3, "reduce"], types={"D": BF16}, pad=8)


@pytest.mark.parametrize("candidate", GATED)
def test_a_gated_formula(candidate):
    A, B = quarters(77, 2056) / 8, quarters(528, 2056).T
    check(choosing(ops.Gemm(epilogue=swiglu), candidate), swiglu, A, B, kernels=[3], slack=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "candidate"), [(kind, each) for kind in CONVOLUTIONS for each in CONVOLUTIONS[kind]])
def test_a_convolution(kind, candidate):
    for geometry in [Geometry(3, 136, 200, (13, 10)), *[Geometry(9, 136, 200, (45, 38))] * (not candidate.is_split)]:
        assert "conv_3x" in check_conv(choosing(ops.Conv2d(kind), candidate), kind, geometry)


@pytest.mark.parametrize(("m", "n"), [(453, 2312), (2711, 2312), (9001, 392)])
def test_every_kind_of_operand_in_narrowed_tiles(m, n):
    A, B = quarters(m, 1032), quarters(n, 1032).T
    operands = {"bias": quarters(n), "scale": quarters(m, 1), "C": quarters(m, n), "other": quarters(m, n, dtype=BF16)}
    operands["strided"] = quarters(m, 2 * n)[:, ::2]
    assert_chosen("elastic", ops.Gemm(epilogue=everything, element_D="f32"), A, B, **operands)
    check_epilogue(everything, 3, A, B, types={"half": torch.float16}, **operands)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        sweep(torch.int8, {}),
        (E4M3, {"fast_accum": True}),
        sweep(torch.float32, {"allow_tf32": True}),
        sweep(torch.float16, {"element_accumulator": "f16"}),
    ],
)
@pytest.mark.parametrize("m", [sweep(333), 2711])
def test_other_types_in_narrowed_tiles(m, dtype, options):
    A, B = quarters(m, 112, dtype=dtype), quarters(2320, 112, dtype=dtype).T
    assert_chosen("elastic", ops.Gemm(epilogue=lambda accum: accum * 0.5, element_D="f32", **options), A, B)
    check_epilogue(lambda accum: accum * 0.5, 3, A, B, options=options)


def test_a_batch_of_column_major_matrices():
    A, B = laid_out(quarters(5, 728, 200), "column"), quarters(5, 200, 1160)
    assert_chosen("elastic", ops.Gemm(), A, B)
    check(ops.Gemm(), stock, A, B, kernels=[3], types={"D": torch.float16})


@pytest.mark.parametrize(("m", "n", "k"), [(256, 392, 16384), (392, 392, 24001), (136, 2312, 24001)])
def test_a_small_gradient_with_a_long_k_is_sliced(m, n, k):
    A, B, bias = quarters(k, m).T, quarters(k, n), normal(n)
    check(ops.Gemm(), stock, A, B, kernels=[3, "reduce"], types={"D": torch.float16}, bias=bias)


@pytest.mark.parametrize(("m", "n", "k"), [(2, 1032, 520), (7, 1032, 520), (61, 1032, 520), (24, 4104, 2056)])
def test_a_small_column_major_a_is_copied(m, n, k):
    A, B = laid_out(quarters(m, k), "column"), quarters(k, n)
    check(ops.Gemm(), stock, A, B, kernels=[3, "copy"], types={"D": torch.float16})
