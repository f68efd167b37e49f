"""The default tiles at sizes of several waves, and tiles that users ask for."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import Tile
from tests.exports import elastic
from tests.gpu.marks import sweep
from tests.gpu.support import (
    E4M3,
    assert_matches,
    check,
    check_epilogue,
    laid_out,
    product,
    quarters,
    require_hopper,
    stock,
)

BF16 = torch.bfloat16


@pytest.mark.parametrize("n", [128, sweep(160), sweep(192)])
def test_large_default_tiles(n):
    require_hopper()
    plan = ops.Gemm(tile=Tile(128, n, 64, cluster=(2, 1)))
    for rows, columns in ((2200, 3080), (4100, 264), (100, 20000)):
        A, B = quarters(rows, 200, dtype=BF16), quarters(columns, 200, dtype=BF16).T
        check(plan, stock, A, B, kernels=[3], types={"D": BF16})


@pytest.mark.parametrize(
    ("dtype", "layout", "options"),
    [
        (BF16, "row", {}),
        (BF16, "column", {}),
        (E4M3, "row", {"fast_accum": True}),
        sweep(torch.int8, "row", {"element_D": "f32"}),
        sweep(torch.float32, "row", {"allow_tf32": True}),
        sweep(torch.float16, "row", {"element_accumulator": "f16"}),
    ],
)
def test_each_width_of_a_tile_that_takes_two_instructions(dtype, layout, options):
    require_hopper()
    A, B = laid_out(quarters(1000, 112, dtype=dtype), layout), quarters(392, 112, dtype=dtype).T
    for width in (272, 288, 304, 320):
        plan = elastic(Tile(128, 320, 128 // dtype.itemsize, cluster=(2, 1)), width, swaps=True, **options)
        check(plan, stock, A, B, kernels=[3])


def test_stream_k_with_a_tile_that_takes_two_instructions():
    require_hopper()
    plan = ops.Gemm(tile=Tile(128, 320, 64, cluster=(2, 1)), scheduler="stream_k")
    check(plan, stock, quarters(520, 4104), quarters(712, 4104).T, kernels=[3])


def test_c_and_d_share_a_buffer_in_different_layouts():
    require_hopper()
    plan, A, B = ops.Gemm(tile=Tile(128, 128, 64, cluster=(2, 1))), quarters(3000, 72), quarters(72, 2504)
    C = laid_out(quarters(3000, 2504), "column")
    for beta in (2.0, 0.0):
        check(plan, stock, A, B, C=C, beta=beta, kernels=[3], types={"D": torch.float16})


def mixture(accum, bias, C, scale):
    y = accum * scale + bias + C
    return {"D": y, "rows": y.sum(-1), "columns": y.amax(-2), "twice": 2 * y}


def gated_mixture(accum, bias, C, scale):
    return mixture(F.glu(accum), bias, C, scale)


@pytest.mark.parametrize(
    ("api", "tile", "function", "layout"),
    [
        (3, Tile(128, 160, 64, cluster=(2, 1)), mixture, "row"),
        (3, Tile(128, 320, 64, cluster=(2, 1)), mixture, "column"),
        sweep(3, Tile(128, 272, 64), mixture, "row"),
        (3, Tile(256, 160, 32, stages=3, cluster=(1, 2)), gated_mixture, "column"),
        sweep(3, Tile(128, 128, 64, cluster=(2, 1)), gated_mixture, "row"),
        (2, Tile(256, 64, 64, stages=2), mixture, "row"),
        (2, Tile(64, 128, 32, stages=6), gated_mixture, "column"),
        sweep(3, Tile(128, 256, 64, cluster=(4, 2)), mixture, "column"),
        sweep(3, Tile(256, 48, 128, schedule="pingpong"), mixture, "row"),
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


@pytest.mark.parametrize("pairing", ["halves", sweep("interleaved")])
def test_tiles_that_pad_a_gated_grid_do_nothing(pairing):
    """17 tiles across become 20. An epilogue that ran twice would show in place, and in the sums."""
    require_hopper()

    def interleaved(accum, bias, C, scale):
        return mixture(accum[:, ::2] * accum[:, 1::2].sigmoid(), bias, C, scale)

    function = gated_mixture if pairing == "halves" else interleaved
    options = {"tile": Tile(64, 256, 64, stages=2, cluster=(1, 4))}
    A, B, C = quarters(2300, 136), quarters(136, 2 * 2056), quarters(2300, 2056)
    operands = {"bias": quarters(2056), "scale": quarters(2300, 1)}
    types = {"D": torch.float16, "twice": BF16}
    expected = check_epilogue(function, 3, A, B, options=options, types=types, C=C, **operands)
    plan = ops.Gemm(epilogue=function, **options)
    for _ in range(20):
        in_place = C.clone()
        found = plan.run(A, B, in_place, in_place, out={"twice": torch.empty_like(C, dtype=BF16)}, **operands)
        assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def sample_of_2x_kernels():
    """Seeded picks among types, alignments, layouts and tiles. Two of them are tiles that exact f32 lacks."""
    generator = random.Random(0)
    f16, int8 = torch.float16, torch.int8
    types = [(t, t, tf32) for t, tf32 in ((BF16, 0), (torch.float32, 0), (torch.float32, 1), (torch.float64, 0))]
    types += [(int8, int8, 0), (E4M3, E4M3, 0), (f16, int8, 0)]
    for (a, b, tf32), multiple in itertools.product(types, (16, 4, 1)):
        for _ in range(3):
            depths = [64] if a != b else [8] if a == torch.float32 and not tf32 else [64 // a.itemsize]
            depths = [16] if a == torch.float64 else depths + [2 * depths[0]] * (multiple == 16 and a == b)
            tile = Tile(*generator.choice(SIDES if multiple == 16 else SIDES[:4]), generator.choice(depths))
            yield a, b, tf32, multiple, tile, generator.choices(("row", "column"), k=2)


SIDES = [(64, 64), (64, 128), (128, 64), (128, 128), (128, 256), (256, 128), (64, 256), (256, 64)]


@pytest.mark.sweep
@pytest.mark.parametrize(("a", "b", "tf32", "multiple", "tile", "layouts"), list(sample_of_2x_kernels()), ids=str)
def test_sample_of_legal_2x_kernels(a, b, tf32, multiple, tile, layouts):
    m, n, k = 320 + multiple, 288 + multiple, 160 + multiple
    A, B = laid_out(quarters(m, k, dtype=a), layouts[0]), laid_out(quarters(k, n, dtype=b), layouts[1])
    operands = {"bias": quarters(n), "C": quarters(m, n), "scale": quarters(m, 1)}
    if torch.cuda.get_device_properties(0).shared_memory_per_block_optin < 160 * 1024:
        pytest.skip("the largest tiles need 160 KiB of shared memory")
    plan = ops.Gemm(epilogue=mixture, api=2, tile=tile, allow_tf32=tf32)
    if a == torch.float32 and not tf32 and (tile.k != 8 or 256 in (tile.m, tile.n)):
        with pytest.raises(ops.UnsupportedError, match="must be among"):
            plan.run(A, B, **operands)
        return
    found = plan.run(A, B, **operands)
    expected = mixture(product(A, B).double(), **{name: value.double() for name, value in operands.items()})
    for name, value in found.items():
        assert_matches(value, expected[name])
