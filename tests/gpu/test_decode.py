"""A short M swaps the operands on Hopper, which neither the caller nor the epilogue may notice."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops.epilogues import column_index, row_index
from tests.gpu.support import E4M3, check, check_epilogue, normal, quarters, require_hopper, stock

N, K = 4104, 1032


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


def assert_swapped(plan, A, B, **operands):
    (launch,) = plan.lower(A, B, **operands)._spec.schedule().launches
    assert launch.arguments.settings["m"] > launch.arguments.settings["n"] == A.shape[-2]


@pytest.mark.parametrize("m", [1, 2, 7, 16, 17, 32])
def test_the_stock_formula(m):
    plan, A, B = ops.Gemm(), quarters(m, K), quarters(N, K).T
    operands = {"C": normal(m, N), "alpha": 0.5, "beta": 2.0, "bias": normal(N)}
    assert_swapped(plan, A, B, **operands)
    check(plan, stock, A, B, kernels=[3], types={"D": torch.float16}, pad=8, **operands)
    assert plan.run(A, B, **operands).is_contiguous()


def knows_its_axes(accum, bias, scale, residual):
    y = accum * scale + bias + residual + 3 * row_index(accum) - column_index(accum) / accum.shape[-1]
    return {"D": y, "half": F.relu(y).half(), "rows": y.amax(-1), "columns": y.sum(0), "total": y.amin()}


@pytest.mark.parametrize("m", [3, 16])
def test_rows_columns_indices_and_reductions_keep_their_meaning(m):
    A, B = quarters(m, K), quarters(N, K).T
    operands = {"bias": normal(N), "scale": normal(m, 1), "residual": normal(m, N)}
    assert_swapped(ops.Gemm(epilogue=knows_its_axes, element_D="f32"), A, B, **operands)
    check_epilogue(knows_its_axes, 3, A, B, types={"half": torch.float16}, **operands)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (torch.float16, torch.int8, {}),
        (torch.int8, torch.int8, {}),
        (E4M3, E4M3, {}),
        (E4M3, E4M3, {"fast_accum": True}),
        (torch.float32, torch.float32, {"allow_tf32": True}),
    ],
)
def test_other_types(a, b, options):
    A, B = quarters(8, 2 * K, dtype=a), quarters(N, 2 * K, dtype=b).T
    assert_swapped(ops.Gemm(**options), A, B)
    check_epilogue(lambda accum: accum * 0.5, 3, A, B, options=options)


@pytest.mark.sweep
def test_other_layouts_and_a_batch():
    A, B = quarters(2, K, 8).mT, quarters(2, K, N // 2 + 4)
    assert_swapped(ops.Gemm(), A, B)
    check(ops.Gemm(), stock, A, B, kernels=[3], layouts={"D": "column"})
