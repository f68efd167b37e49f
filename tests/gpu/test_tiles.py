"""The default tiles at sizes of several waves, and tiles that users ask for."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import Tile
from tests.gpu.support import check, check_epilogue, laid_out, quarters, require_hopper, stock

BF16 = torch.bfloat16


@pytest.mark.parametrize("n", [128, 160, 192])
def test_large_default_tiles(n):
    require_hopper()
    plan = ops.Gemm(tile=Tile(128, n, 64, cluster=(2, 1)))
    for rows, columns in ((2200, 3080), (4100, 264), (100, 20000)):
        A, B = quarters(rows, 200, dtype=BF16), quarters(columns, 200, dtype=BF16).T
        check(plan, stock, A, B, kernels=[3], types={"D": BF16})


def mixture(accum, bias, C, scale):
    y = accum * scale + bias + C
    return {"D": y, "rows": y.sum(-1), "columns": y.amax(-2), "twice": 2 * y}


def gated_mixture(accum, bias, C, scale):
    return mixture(F.glu(accum), bias, C, scale)


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("api", "tile", "function", "layout"),
    [
        (3, Tile(128, 160, 64, cluster=(2, 1)), mixture, "row"),
        (3, Tile(256, 160, 32, stages=3, cluster=(1, 2)), gated_mixture, "column"),
        (3, Tile(128, 128, 64, cluster=(2, 1)), gated_mixture, "row"),
        (2, Tile(256, 64, 64, stages=2), mixture, "row"),
        (2, Tile(64, 128, 32, stages=6), gated_mixture, "column"),
        sweep(3, Tile(128, 256, 64, cluster=(4, 2)), mixture, "column"),
        sweep(3, Tile(256, 48, 128, schedule="pingpong"), mixture, "row"),
        sweep(3, Tile(64, 256, 64, stages=2, cluster=(1, 4)), gated_mixture, "row"),
        sweep(2, Tile(256, 128, 64), mixture, "column"),
        sweep(2, Tile(64, 256, 32), mixture, "row"),
    ],
)
def test_chosen_tiles(api, tile, function, layout):
    if api == 3:
        require_hopper()
    is_gated = function is gated_mixture
    m, n = 2300, 2056
    A, B = quarters(m, 136), laid_out(quarters(136, 2 * n if is_gated else n), layout)
    operands = {"bias": quarters(n), "C": quarters(m, n), "scale": quarters(m, 1)}
    kernels = [2, 2] if is_gated and api == 2 else [api]
    types = {"D": torch.float16, "twice": BF16}
    check_epilogue(function, api, A, B, options={"tile": tile}, kernels=kernels, types=types, **operands)
