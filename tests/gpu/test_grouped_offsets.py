"""GroupedGemm with running totals on the device."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import Tile
from cutlass_ops.epilogues import row_index
from tests.gpu.marks import hopper_in_sweep, sweep
from tests.gpu.support import (
    DEVICE,
    E4M3,
    Guarded,
    assert_matches,
    kinds_launched,
    laid_out,
    normal,
    ones,
    product,
    quarters,
    require_hopper,
    widened,
)

pytestmark = pytest.mark.timeout(600, method="thread")


def grouped(api, **options):
    """A fixed tile, so that all sizes share one kernel."""
    tile = Tile(128, 128, 64, cluster=(1, 2)) if api == 3 else Tile(64, 64, 32)
    return ops.GroupedGemm(**{"api": api, "tile": tile, "element_D": "f32", **options})


def totals(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def spans(ends):
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def random_ends(groups, length, seed=0):
    generator = random.Random(seed)
    return sorted(generator.choice([generator.randint(0, length), length // 2]) for _ in range(groups - 1)) + [length]  # noqa: RUF005


def check_rows(plan, function, A, B, ends, slack=2e-6, **operands):
    """Compares with `function` on the whole (T, N) product, where each row has its group's operands."""
    group_of_row = torch.bucketize(torch.arange(len(A), device=DEVICE), totals(*ends), right=True)
    whole = {name: widened(getattr(value, "tensor", value)) for name, value in operands.items()}
    whole |= {n: whole[n].reshape(len(ends), -1)[group_of_row] for n, v in operands.items() if hasattr(v, "tensor")}
    expected = function(torch.cat([product(A[span], b) for span, b in zip(spans(ends), B, strict=True)]), **whole)
    expected = expected if isinstance(expected, dict) else {"D": expected}
    buffers = {name: Guarded(value.shape, pad=4) for name, value in expected.items()}
    out, offsets = {name: buffer.tensor for name, buffer in buffers.items()}, totals(*ends)
    kinds = kinds_launched(lambda: plan.run(A, B, offsets=offsets, out=out, **operands))
    for name, buffer in buffers.items():
        assert_matches(buffer.tensor, expected[name], slack)
        buffer.assert_intact()
    return [kind for kind in kinds if kind != "offsets"]


@pytest.mark.parametrize(
    ("groups", "rows", "n", "k"), [(1, 1, 8, 8), (8, 3000, 520, 264), (40, 500, 136, 64), (700, 4000, 24, 32)]
)
def test_rows_in_one_kernel(api, groups, rows, n, k):
    A, B = quarters(rows, k), quarters(groups, n, k).mT
    assert check_rows(grouped(api), lambda accum: accum, A, B, random_ends(groups, rows)) == [api]


def test_the_stock_formula_with_a_bias_for_each_group(api):
    A, B, C, bias = quarters(300, 64), quarters(4, 64, 136), normal(300, 136, dtype=torch.float32), normal(4, 136)
    plan, ends = grouped(api, activation="silu"), [100, 100, 229, 300]
    products = [product(A[span], b) * 0.5 + row for span, b, row in zip(spans(ends), B, bias, strict=True)]
    operands = {"offsets": totals(*ends), "alpha": 0.5, "bias": bias}
    assert_matches(plan.run(A, B, C * torch.nan, **operands), F.silu(torch.cat(products)))
    expected = F.silu(torch.cat(products) + 2 * C)
    assert_matches(plan.reference(A, B, C, beta=2.0, **operands), expected)
    assert_matches(plan.run(A, B, C, C, beta=2.0, **operands), expected)


def staircase(groups, k=32, n=16):
    """Group g's B is all g + 1."""
    return (torch.arange(1, groups + 1, device=DEVICE)[:, None, None] * ones(groups, n, k)).mT


@pytest.mark.parametrize(
    ("ends", "counts"),
    [
        ([3, 8], [3, 5]),
        ([0, 0], [0, 0]),
        ([], []),
        ([9, 4, 12], [9, 0, 3]),
        ([-5, 3, 2**31 - 1, 7], [0, 3, 13, 0]),
        ([-(2**31), -1], [0, 0]),
    ],
    ids=str,
)
def test_rows_past_the_last_group_and_totals_that_fall_or_overshoot(api, ends, counts):
    plan, A, B = grouped(api), ones(16, 32), staircase(len(ends))
    values = [32.0 * (group + 1) for group, count in enumerate(counts) for _ in range(count)]
    D = Guarded((16, 16))
    for method in (plan.run, plan.reference):
        given = method(A, B, D=D.tensor, offsets=totals(*ends))
        assert given[: len(values)].tolist() == [[value] * 16 for value in values]
        assert given[len(values) :].isnan().all()
        torch.full((16, 16), torch.nan, device=DEVICE)  # What the allocator hands out next.
        assert torch.equal(method(A, B, offsets=totals(*ends)), given.nan_to_num(0))
    D.assert_intact()


def test_every_allocated_output_is_zero_past_the_last_group():
    def many(accum):
        return {
            "D": accum,
            "t": accum.T,
            "half": accum.half(),
            "flag": accum > 0,
            "sums": accum.sum(-1),
            "e": accum + 1,
        }

    A, B, offsets = ones(3001, 32), staircase(2, n=72), totals(3, 1000)
    plan = ops.GroupedGemm(epilogue=many, api=2)
    litter = [torch.full((size,), 0x55, dtype=torch.uint8, device=DEVICE) for size in [2**19] * 8]
    del litter
    results, expected = plan.run(A, B, offsets=offsets), plan.reference(A, B, offsets=offsets)
    assert expected["D"][999, 0] == 64
    assert not expected["e"][1000:].any()
    assert all(torch.equal(results[name], expected[name]) for name in expected)


def test_a_graph_replays_with_new_offsets(api):
    plan, A, B, offsets = grouped(api), ones(600, 32), staircase(3), totals(1, 2, 3)
    plan.run(A, B, offsets=offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = plan.run(A, B, offsets=offsets)
    for ends in ([200, 400, 600], [0, 599, 599], [0, 0, 0], [130, 131, 300]):
        offsets.copy_(totals(*ends))
        plan.run(A, B, offsets=totals(7, 8, 9))
        graph.replay()
        expected = torch.zeros_like(D)
        for group, span in enumerate(spans(ends)):
            expected[span] = 32 * (group + 1)
        assert torch.equal(D, expected)


def test_nothing_waits_for_the_offsets(api):
    plan, A, B, offsets = grouped(api), ones(16, 32), staircase(2), totals(0, 9, 0, 9)[::2]
    plan.run(A, B, offsets=offsets.add_(0))  # Loading a kernel for the first time would wait for the device.
    torch.cuda.synchronize()
    torch.cuda._sleep(400_000_000)
    offsets += 16
    D = plan.run(A, B, offsets=offsets)
    assert not torch.cuda.current_stream().query()
    assert (D == 32).all()


def expert(accum, gain, bias, weight, residual):
    gate, up = (accum * gain + bias).chunk(2, dim=-1)
    y = F.silu(gate) * up * weight + residual
    return {"D": y, "saved": accum + row_index(accum), "largest": y.abs().amax(-1)}


def interleaved_expert(accum, gain, bias, weight, residual):
    x = accum * gain + bias
    return F.gelu(x[..., 0::2]) * x[..., 1::2] * weight + residual


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        (expert, "column"),
        sweep(expert, "row"),
        sweep(interleaved_expert, "column"),
        sweep(interleaved_expert, "row"),
    ],
)
def test_a_gated_expert(api, function, layout):
    for groups, rows, n in ((6, 1500, 784), (50, 90, 16)):
        A, B = quarters(rows, 72), laid_out(quarters(groups, 72, n), layout)
        operands = {"gain": ops.per_group(normal(groups)), "bias": ops.per_group(normal(groups, n))}
        operands |= {"weight": normal(rows, 1), "residual": normal(rows, n // 2)}
        plan = grouped(api, epilogue=function)
        kinds = check_rows(plan, function, A, B, random_ends(groups, rows), slack=1e-5, **operands)
        assert [kind for kind in kinds if kind != "copy"] == ([3] if api == 3 else [2, 2])


@hopper_in_sweep
@pytest.mark.parametrize("fast_accum", [False, sweep(True)])
def test_fp8_with_scales(api, fast_accum):
    def scaled(accum, token_scale, channel_scale):
        return accum * token_scale * channel_scale

    A, B = quarters(900, 400, dtype=E4M3), quarters(5, 264, 400, dtype=E4M3).mT
    scales = {"token_scale": normal(900, 1).float(), "channel_scale": ops.per_group(normal(5, 264).float())}
    plan = ops.GroupedGemm(epilogue=scaled, api=api, fast_accum=fast_accum)
    assert check_rows(plan, scaled, A, B, random_ends(5, 900), **scales) == [api]


def test_rows_with_no_alignment_and_no_depth():
    plan = ops.GroupedGemm()
    A, B = laid_out(quarters(77, 33), "column"), quarters(3, 33, 5)
    assert check_rows(plan, lambda accum: accum, A, B, [20, 21, 77]) == [2, "copy"]
    assert check_rows(grouped(2), lambda accum: accum, ones(77, 0), ones(3, 0, 8), [20, 21, 77]) == [2]


def test_ends_that_cut_the_shared_dimension(api):
    plan = grouped(api)
    for layouts in itertools.product(["row", "column"], repeat=2):
        A, B = (laid_out(ones(*shape), layout) for shape, layout in zip([(8, 20), (20, 16)], layouts, strict=True))
        for ends, sums in (([3, 3, 20], [3, 0, 17]), ([5, 2, 99, -1], [5, 0, 15, 0]), ([], [])):
            D = plan.run(A, B, offsets=totals(*ends))
            assert D.tolist() == [[[value] * 16] * 8 for value in sums]
    assert plan.run(ones(8, 0), ones(0, 16), offsets=totals(0, 0)).tolist() == [[[0] * 16] * 8] * 2


def test_a_weight_gradient_reads_its_operands_in_place(api):
    x, dy, ends = quarters(3000, 520), quarters(3000, 264), random_ends(30, 3000)
    x[ends[3] : ends[4]] = torch.nan  # It must stay within its group.
    plan, D, offsets = grouped(api), Guarded((30, 520, 264)), totals(*ends)
    assert kinds_launched(lambda: plan.run(x.T, dy, D=D.tensor, offsets=offsets)) == (
        [3] if api == 3 else [2, "offsets"]
    )
    assert_matches(D.tensor, torch.stack([product(x[span].T, dy[span]) for span in spans(ends)]))
    D.assert_intact()


@hopper_in_sweep
def test_an_epilogue_on_cuts_of_the_shared_dimension(api):
    def update(accum, C, rate, shift):
        return {"D": C - rate * accum + shift, "norms": (accum * accum).sum((-2, -1)), "largest": accum.amax()}

    A, B, ends = quarters(200, 136).T, quarters(200, 72), [50, 50, 199]
    C, rate, shift = normal(3, 136, 72), normal(3), normal(3, 72)
    products = torch.stack([product(A[:, span], B[span]) for span in spans(ends)])
    expected = update(products, C.double(), rate.double()[:, None, None], shift.double()[:, None])
    plan = grouped(api, epilogue=update)
    for method in (plan.run, plan.reference):
        results = method(A, B, C, offsets=totals(*ends), rate=ops.per_group(rate), shift=ops.per_group(shift))
        for name, value in expected.items():
            assert_matches(results[name], value, slack=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        *((dtype, dtype, {}) for dtype in (torch.bfloat16, torch.int8, E4M3, torch.float32, torch.float64)),
        (torch.float16, torch.int8, {}),
        (torch.float32, torch.float32, {"allow_tf32": True}),
    ],
)
def test_other_types_in_both_forms(a, b, options):
    plan, ends = ops.GroupedGemm(element_D="f32", **options), [7, 7, 150, 203]
    check_rows(plan, lambda accum: accum, quarters(203, 48, dtype=a), quarters(4, 80, 48, dtype=b).mT, ends)
    A, B = quarters(48, 203, dtype=a), quarters(203, 80, dtype=b)
    expected = torch.stack([product(A[:, span], B[span]) for span in spans(ends)])
    assert_matches(plan.run(A, B, offsets=totals(*ends)), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "tile",
    [*(Tile(128, n, 64, cluster=(2, 1)) for n in (256, 320)), Tile(128, 192, 64, cluster=(2, 2)), Tile(64, 64, 128)],
    ids=str,
)
def test_other_tiles(tile):
    require_hopper()
    A, B = quarters(5000, 264), quarters(9, 1032, 264).mT
    assert check_rows(grouped(3, tile=tile), lambda accum: accum, A, B, random_ends(9, 5000)) == [3]
