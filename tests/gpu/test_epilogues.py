"""Loads, outputs and reductions of custom epilogues."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops.epilogues import column_index, row_index
from tests.gpu.marks import only
from tests.gpu.support import (
    DEVICE,
    E4M3,
    E5M2,
    Guarded,
    check_epilogue,
    laid_out,
    normal,
    ones,
    quarters,
    require_hopper,
)
from tests.random_graphs import random_epilogue, random_operands

F32 = torch.float32


def test_shared_values_and_an_output_that_feeds_another(api):
    def epilogue(accum, s, b):
        r = F.relu(accum)
        D = accum
        return {"D": D, "E": 2 * D + 1, "shared": r * r + r, "scaled": F.relu(accum * s + b)}

    ramp = torch.arange(-3, 5, device=DEVICE).half().expand(16, 8).contiguous()
    vectors = {"s": torch.arange(1.0, 17, device=DEVICE)[:, None], "b": torch.arange(8.0, device=DEVICE)}
    out = check_epilogue(epilogue, api, ramp, torch.eye(8, device=DEVICE).half(), **vectors)
    assert out["shared"][5].tolist() == [0, 0, 0, 0, 2, 6, 12, 20]
    assert out["E"][5].tolist() == [-5, -3, -1, 1, 3, 5, 7, 9]
    assert out["scaled"][1].tolist() == [0, 0, 0, 3, 6, 9, 12, 15]


def test_broadcast_axes(api):
    i, j = torch.arange(16.0, device=DEVICE)[:, None], torch.arange(40.0, device=DEVICE)
    operands = {"u": j, "v": 64 * i, "R": 1024 * (40 * i + j)}
    D = check_epilogue(lambda acc, u, v, R: acc + u + v + R, api, ones(16, 8), ones(8, 40), slack=0, **operands)["D"]
    assert (D[0, 1], D[1, 0], D[15, 39]) == (1033, 41032, 655343)


def every_load(accum, number, scalar, row, column, C, by_columns, flipped, strided, mask, codes, wide):
    y = accum * number + scalar * row - column[..., None] + C + by_columns + flipped.mT + strided
    y = torch.where(mask, y, codes) + wide
    return torch.where(column_index(y) <= row_index(y) + 30, y / accum.shape[-1], -1.0)


@pytest.mark.parametrize("per_batch", [False, True])
def test_every_kind_of_load(api, per_batch):
    m, n, batch = 136, 200, (3,) if per_batch else ()
    operands = {
        "number": 2,
        "scalar": quarters(*batch, 1, 1, dtype=torch.bfloat16),
        "row": quarters(*batch, 1, 2 * n, dtype=E4M3)[..., ::2],
        "column": quarters(*batch, m, dtype=torch.int16),
        "C": quarters(*batch, m, n, dtype=F32),
        "by_columns": laid_out(quarters(*batch, m, n), "column", pad=8),
        "flipped": quarters(*batch, n, m, dtype=torch.bfloat16),
        "strided": quarters(*batch, m, 3 * n + 1, dtype=E5M2)[..., 1::3],
        "mask": quarters(*batch, m, n) > 0,
        "codes": laid_out(normal(*batch, m, n, dtype=torch.int8), pad=3),
        "wide": quarters(*batch, m, n, dtype=torch.int64),
    }
    check_epilogue(every_load, api, quarters(3, m, 40), quarters(3, 40, n), **operands)


def test_outputs_of_many_types_and_orders(api):
    def epilogue(accum):
        return {
            "D": accum,
            "half": accum + 1,
            "transposed": (accum * 2).mT,
            "batch last": accum.permute(1, 2, 0),
            "fp8": accum / 2,
            "bytes": (accum * 16).clamp(-128, 127),
            "sign": accum > 0,
            "wide": accum * 16,
        }

    types = {
        "D": torch.bfloat16,
        "half": torch.float16,
        "fp8": E4M3,
        "bytes": torch.int8,
        "sign": torch.bool,
        "wide": torch.int64,
    }
    check_epilogue(epilogue, api, quarters(2, 80, 24), quarters(2, 24, 144), types=types, layouts={"half": "column"})


def every_reduction(accum):
    negative, shifted = -accum.abs() - 1, accum + 1
    return {
        "row sums": shifted.sum(-1),
        "column sums": shifted.sum(-2, keepdim=True),
        "batch sums": shifted.sum((-2, -1)),
        "total": shifted.sum(),
        "rows of all": negative.amax((0, -1)),
        "columns of all": (-negative).amin((0, -2)),
        "largest": negative.amax(),
        "positives": (accum > 0).sum(-1),
        "mean": accum.mean(-2),
    }


TILES = {
    3: [None, ops.Tile(128, 64, 64, cluster=(2, 2), schedule="cooperative")],
    2: [None, ops.Tile(128, 256, 32)],
}


@pytest.mark.parametrize("tile", [0, 1])
def test_reductions_leave_out_padding(api, tile):
    types = {"positives": torch.int64, "columns of all": torch.bfloat16}
    for batch, m, n in ((3, 200, 136), (2, 5, 8), (2, 333, 520)):
        A, B = quarters(batch, m, 24), quarters(batch, 24, n)
        check_epilogue(every_reduction, api, A, B, options={"tile": TILES[api][tile]}, types=types)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [(75, 131), (1101, 1030)])
def test_reductions_on_the_other_2x_thread_maps(dtype, size):
    A, B = quarters(2, size[0], 9, dtype=dtype), quarters(2, 9, size[1], dtype=dtype)
    check_epilogue(every_reduction, 2, A, B, types={"positives": torch.int64})


def statistics(accum):
    return {
        "D": accum,
        "rows": accum.sum(-1),
        "columns": accum.amax(-2),
        "total": accum.sum(),
        "least": accum.amin(),
    }


def test_reductions_are_repeatable_and_carry_nan(api):
    plan, A, B = ops.Gemm(epilogue=statistics, api=api), normal(1000, 64), normal(64, 520)
    first = plan.run(A, B, D=Guarded((1000, 520)).tensor)
    again = {name: value.clone() for name, value in first.items()}
    for _ in range(5):
        plan.run(A, B, out=again)  # Over the previous results, none of which may be left in the new ones.
        assert all(torch.equal(first[name], again[name]) for name in first)
    A[777, 3] = torch.nan
    plan.run(A, B, out=again)
    assert again["rows"].isnan().nonzero().flatten().tolist() == [777]
    assert again["columns"].isnan().all() and again["total"].isnan() and again["least"].isnan()


def test_reductions_span_launches_and_merged_batches(api):
    check_epilogue(statistics, api, quarters(2, 1, 40, 16), quarters(3, 16, 24), kernels=[api] * 2)
    check_epilogue(statistics, api, quarters(40, 0), quarters(0, 24))


def test_reductions_of_a_transposed_problem():
    check_epilogue(statistics, 2, quarters(70, 16), quarters(16, 200), layouts={"D": "column"})
    check_epilogue(statistics, 2, quarters(5, 1, 16), quarters(16, 200))


@pytest.mark.sweep
def test_reductions_with_int8_weights(api):
    check_epilogue(statistics, api, quarters(2100, 80), quarters(2504, 80, dtype=torch.int8).T)


def test_sum_over_nothing_is_zero():
    def sums(accum):
        return {"rows": accum.sum(-1), "columns": accum.sum(-2), "total": accum.sum()}

    out = check_epilogue(sums, None, ones(0, 8), ones(8, 24), kernels=["copy", "copy"])
    assert out["columns"].tolist() == [0] * 24


def test_residual_with_statistics_in_place_at_full_size():
    require_hopper()

    def residual(accum, bias, C):
        h = accum + bias + C
        return {"D": h, "squares": (h * h).sum(-1)}

    bf16 = torch.bfloat16
    A, B, bias = (
        quarters(4100, 512, dtype=bf16),
        quarters(4104, 512, dtype=bf16).T,
        quarters(4104, dtype=bf16),
    )
    C = quarters(4100, 4104, dtype=bf16)
    out = check_epilogue(residual, 3, A, B, bias=bias, C=C, types={"D": bf16})
    in_place = ops.Gemm(epilogue=residual).run(A, B, C, C, bias=bias)
    assert torch.equal(C, out["D"])
    assert torch.equal(in_place["squares"], out["squares"])


@pytest.mark.parametrize("seed", only([0], range(14)))
def test_random_graphs(api, seed):
    for batch, m, n in (((), 72, 200), ((2,), 136, 40)):
        A, B = quarters(*batch, m, 48), quarters(*batch, 48, n)
        check_epilogue(random_epilogue(seed), api, A, B, slack=2e-5, **random_operands(normal, batch, m, n))
