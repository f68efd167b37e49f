"""Each kernel that the library itself chooses for a layer on Hopper, at ragged sizes that select it."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops.epilogues import column_index, row_index
from tests.gpu.marks import sweep
from tests.gpu.support import E4M3, check, check_epilogue, laid_out, normal, quarters, require_hopper, stock

BF16 = torch.bfloat16
SELECTING = {
    "64x32x128_pingpong": (21, 2312, 1032),
    "64x64x128_pingpong_elastic": (45, 6152, 1032),
    "64x128x64_pingpong_elastic": (205, 2312, 1032),
    "128x192x64_pingpong_elastic": (2711, 2312, 1032),
    "128x128x64_cooperative_elastic": (365, 4104, 4104),
}


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


def everything(accum, bias, scale, C, other, strided):
    y = accum * scale + bias + C - other + strided + (row_index(accum) - column_index(accum)) / 64
    return {"D": y, "half": F.relu(y).half()}


def assert_chosen(ending, plan, A, B, **operands):
    assert plan.lower(A, B, **operands).kernels[-1].name.endswith(ending)


@pytest.mark.parametrize("kernel", SELECTING)
def test_the_stock_formula(kernel):
    m, n, k = SELECTING[kernel]
    plan, A, B = ops.Gemm(), quarters(m, k, dtype=BF16), quarters(n, k, dtype=BF16).T
    assert_chosen(kernel, plan, A, B)
    check(plan, stock, A, B, kernels=[3], types={"D": BF16}, pad=8)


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


@pytest.mark.parametrize(("m", "k", "kernels"), [(5, 8192, 2), (70, 8192, 2), (45, 16376, 3)])
def test_a_narrow_layer_with_a_long_k_is_sliced(m, k, kernels):
    A, B, bias = quarters(m, k), quarters(392, k).T, normal(392)
    assert_chosen("reduce_f32", ops.Gemm(), A, B, bias=bias)
    check(ops.Gemm(), stock, A, B, kernels=[3] * (kernels - 1) + ["reduce"], types={"D": torch.float16}, bias=bias)


@pytest.mark.parametrize(("m", "n", "k"), [(2, 1032, 520), (7, 1032, 520), (61, 1032, 520), (24, 4104, 2056)])
def test_a_small_column_major_a_is_copied(m, n, k):
    A, B = laid_out(quarters(m, k), "column"), quarters(k, n)
    check(ops.Gemm(), stock, A, B, kernels=[3, "copy"], types={"D": torch.float16})
