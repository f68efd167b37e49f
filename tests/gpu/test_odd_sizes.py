"""Products whose lines TMA cannot address, as an odd vocabulary gives them."""

import pytest
import torch

import cutlass_ops as ops
from tests.exports import elastic
from tests.gpu.marks import sweep
from tests.gpu.support import DEVICE, E4M3, check, check_epilogue, laid_out, quarters, require_hopper, stock
from tests.gpu.test_candidates import everything

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


@pytest.mark.parametrize(
    ("tile", "swaps", "dtype", "layout"),
    [
        (ops.Tile(128, 192, 64, cluster=(2, 1), schedule="pingpong"), True, BF16, "row"),
        (ops.Tile(128, 128, 64, schedule="cooperative"), False, torch.float32, "row"),
        sweep(ops.Tile(128, 192, 64, schedule="pingpong"), True, F16, "column"),
        sweep(ops.Tile(128, 256, 64, schedule="cooperative"), True, E4M3, "row"),
        sweep(ops.Tile(64, 32, 128, schedule="pingpong"), False, F16, "row"),
    ],
)
@pytest.mark.parametrize("rest", [1, sweep(2)])
def test_the_threads_store_an_unaligned_output(tile, swaps, dtype, layout, rest):
    for m, n, width, pad in ((5, 8, tile.n, 0), (300, 1000, max(tile.n // 2, 32), 4), (2704, 2312, tile.n, 0)):
        A, B = quarters(m + rest, 72), quarters(n + rest, 72).T
        check(elastic(tile, width, swaps), stock, A, B, kernels=[3], types={"D": dtype}, layouts={"D": layout}, pad=pad)


def test_every_kind_of_operand_beside_unaligned_outputs():
    m, n = 453, 2311
    operands = {"bias": quarters(n), "scale": quarters(m, 1), "C": quarters(m, n), "other": quarters(m, n, dtype=BF16)}
    operands["strided"] = quarters(m, 2 * n)[:, ::2]
    check_epilogue(everything, 3, quarters(m, 136), quarters(n, 136).T, types={"half": F16}, **operands)


def test_an_unaligned_batch_in_place():
    A, B, C = quarters(3, 70, 72), quarters(3, 203, 72).mT, quarters(3, 70, 203)
    expected = (A.double() @ B.double() + C).half()
    assert torch.equal(ops.Gemm(api=3).run(A, B, C, C, beta=1.0), expected)


@pytest.mark.parametrize("layouts", [("row", "column"), ("column", "row")])
def test_what_follows_the_lines_of_an_operand_is_not_read(layouts):
    def padded(rows, columns, layout):
        if layout == "column":
            return padded(columns, rows, "row").T
        whole = torch.full((rows, -(-columns // 8) * 8), torch.nan, device=DEVICE, dtype=F16)
        return whole[:, :columns].copy_(quarters(rows, columns))

    for m, n, k in ((77, 131, 69), (131, 77, 3)):
        check(ops.Gemm(api=3), stock, padded(m, k, layouts[0]), padded(k, n, layouts[1]), kernels=[3])


@pytest.mark.parametrize(
    ("shape", "layouts", "copies"),
    [
        ((600, 264, 5027), ("row", "row"), 1),
        ((5027, 264, 600), ("column", "row"), 1),
        sweep((600, 1001, 1030), ("row", "column"), 2),
    ],
)
def test_a_large_product_takes_aligned_copies(shape, layouts, copies):
    m, n, k = shape
    A, B = (laid_out(quarters(*each), layout) for each, layout in zip(((m, k), (k, n)), layouts, strict=True))
    check(ops.Gemm(scheduler="data_parallel"), stock, A, B, kernels=[3, *["elementwise"] * copies])
