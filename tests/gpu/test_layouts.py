"""Layouts, padding, batches and sizes. Each parametrised case is one kernel, run on many problems."""

import itertools

import pytest
import torch

import cutlass_ops as ops
from tests.gpu.support import DEVICE, Guarded, check, kinds_launched, laid_out, normal, ones, quarters, stock

LAYOUTS = list(itertools.product(("row", "column"), repeat=3))


@pytest.mark.parametrize(("a", "b", "d"), LAYOUTS)
def test_every_layout(api, a, b, d):
    plan = ops.Gemm(api=api)
    c = "row" if (a == b) == (d == "row") else "column"  # Each layout of C meets each of every other operand.

    i, k, j = (torch.arange(extent, device=DEVICE) for extent in (8, 16, 24))
    A = laid_out(((i[:, None] ** 2 + 3 * k + i[:, None] * k) % 7 - 2).half(), a)
    B = laid_out(((k[:, None] ** 2 + 2 * j + k[:, None] * j) % 5 - 1).half(), b)
    nan = laid_out(ones(8, 24) * torch.nan, c)
    D = check(plan, stock, A, B, C=nan, kernels=[api], layouts={"D": d})["D"]
    assert D[0, :4].tolist() == [14, 32, 20, 18]
    assert D.sum() == 3992

    for batch_a, batch_b, (m, n, depth), pad in [
        ((), (), (200, 136, 328), 0),
        ((), (), (72, 264, 8), 24),
        ((3,), (3,), (40, 56, 72), 8),
        ((), (2,), (136, 24, 64), 0),
        ((2, 2), (), (24, 40, 16), 8),
    ]:
        A, B = laid_out(normal(*batch_a, m, depth), a, pad), laid_out(normal(*batch_b, depth, n), b, pad)
        C = laid_out(normal(*(batch_a or batch_b), m, n), c, pad)
        check(plan, stock, A, B, C=C, alpha=0.5, beta=-2.0, kernels=[api], layouts={"D": d}, pad=pad)


def test_padded_rows_are_neither_read_nor_written(api):
    for pads in ((32, 0, 0), (0, 48, 0), (0, 0, 48)):
        A, B = laid_out(ones(16, 32), pad=pads[0]), laid_out(ones(32, 16), pad=pads[1])
        assert (check(ops.Gemm(api=api), stock, A, B, kernels=[api], pad=pads[2])["D"] == 32).all()


@pytest.mark.parametrize(
    ("a", "b", "launches"),
    [((2, 1), (1, 3), 2), ((2, 3), (3,), 2), ((1,), (4, 1), 1), ((2, 3, 2), (2, 3, 2), 1), ((5, 1), (), 1)],
)
def test_batch_axes_broadcast_as_in_matmul(api, a, b, launches):
    check(ops.Gemm(api=api), stock, quarters(*a, 24, 32), quarters(*b, 32, 40), kernels=[api] * launches)


def test_permuted_heads_are_read_in_place(api):
    queries, values = quarters(2, 24, 3, 32).transpose(1, 2), quarters(2, 32, 3, 40).transpose(1, 2)
    check(ops.Gemm(api=api), stock, queries, values, kernels=[api] * 2)


@pytest.mark.parametrize("m", [1, 13, 65, 129])
def test_any_number_of_rows(api, m):
    check(ops.Gemm(api=api), stock, quarters(m, 72), quarters(72, 40), kernels=[api])


def test_more_batches_than_a_grid_has(api):
    A, B = quarters(65536, 8, 8), quarters(65536, 8, 8)
    check(ops.Gemm(api=api), stock, A, B, kernels=[3] if api == 3 else [2, 2])


def test_batch_stride_past_int32(api):
    A = torch.empty(2**31 + 1024, dtype=torch.float16, device=DEVICE).as_strided((2, 16, 32), (2**31 + 64, 32, 1))
    A.copy_(quarters(2, 16, 32))
    check(ops.Gemm(api=api), stock, A, quarters(2, 32, 16), kernels=[api])


def test_more_column_tiles_than_a_grid_has():
    A, B = quarters(2, 8), quarters(8, 65535 * 8 * 64 + 72)
    D = torch.empty(2, B.shape[1], device=DEVICE)
    ops.Gemm(api=2).run(A, B, D=D)
    assert torch.equal(D, A.float() @ B.float())


@pytest.mark.parametrize(
    ("m", "n", "k", "offset"),
    [(16, 16, 32, 1), (16, 16, 33, 0), (13, 1, 33, 0), (70, 50, 34, 0), (70, 52, 36, 4)],
)
@pytest.mark.parametrize("layout", ["row", "column"])
def test_what_tma_cannot_address_runs_on_a_narrower_kernel(m, n, k, offset, layout):
    A = quarters(m * k + offset)[offset:].view(m, k)
    B = laid_out(quarters(k, n), layout)
    check(ops.Gemm(), stock, A, B, C=quarters(m, n), beta=1.0, kernels=[2])


def test_narrow_kernel_at_full_size():
    A, B = laid_out(quarters(1501, 131), "column"), quarters(131, 1703)
    check(ops.Gemm(), stock, A, B, kernels=[2], types={"D": torch.float16})


def test_operands_without_a_unit_stride(api):
    plan, B = ops.Gemm(api=api), quarters(32, 24)
    check(plan, stock, quarters(70, 64)[:, ::2], B, kernels=[api, "copy"])
    check(plan, stock, quarters(3, 70, 64)[..., ::2], B, kernels=[api, "copy"])


def test_expanded_operand_and_strided_output():
    A, B = quarters(1, 32).expand(20, 32), quarters(32, 24)
    D = Guarded((20, 48))
    assert kinds_launched(lambda: ops.Gemm().run(A, B, D=D.tensor[:, ::2])) == [2]
    assert torch.equal(D.tensor[:, ::2], A.float() @ B.float())
    assert D.tensor[:, 1::2].isnan().all()


def test_empty_problems(api):
    plan = ops.Gemm(api=api)
    for m, n in ((0, 16), (16, 0)):
        assert plan.run(ones(m, 8), ones(8, n)).shape == (m, n)
    assert plan.run(ones(0, 16, 8), ones(8, 16)).shape == (0, 16, 16)
    D = check(plan, stock, ones(16, 0), ones(0, 24), C=ones(16, 24), beta=2.0, kernels=[api])["D"]
    assert (D == 2).all()
