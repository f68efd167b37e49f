"""GroupedGemm on lists of matrices."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import Tile
from cutlass_ops.epilogues import row_index
from tests.gpu.marks import hopper_in_sweep
from tests.gpu.support import (
    Guarded,
    assert_matches,
    kinds_launched,
    laid_out,
    normal,
    ones,
    product,
    quarters,
    stock,
    widened,
)

pytestmark = pytest.mark.timeout(600, method="thread")


def grouped(api, **options):
    """A fixed tile, so that all sizes share one kernel."""
    tile = Tile(64, 128, 64, cluster=(1, 2), schedule="pingpong") if api == 3 else Tile(64, 64, 32)
    return ops.GroupedGemm(**{"api": api, "tile": tile, "element_D": "f32", **options})


def matrices(sizes, make=quarters):
    return [make(m, k) for m, _, k in sizes], [make(n, k).T for _, n, k in sizes]


def check_lists(plan, function, A, B, slack=2e-6, **operands):
    def of(group):
        own = {name: value[group] if isinstance(value, list) else value for name, value in operands.items()}
        own |= {name: value.tensor[group] for name, value in own.items() if hasattr(value, "tensor")}
        results = function(product(A[group], B[group]), **{name: widened(value) for name, value in own.items()})
        return results if isinstance(results, dict) else {"D": results}

    expected = [of(group) for group in range(len(A))]
    buffers = {name: [Guarded(each[name].shape, pad=4) for each in expected] for name in expected[0]}
    out = {name: [buffer.tensor for buffer in each] for name, each in buffers.items()}
    kinds = kinds_launched(lambda: plan.run(A, B, out=out, **operands))
    for name, each in buffers.items():
        for group, buffer in enumerate(each):
            assert_matches(buffer.tensor, expected[group][name], slack)
            buffer.assert_intact()
    return [kind for kind in kinds if kind != "upload"]


@pytest.mark.parametrize("count", [1, 5, 33, 150])
def test_any_sizes_in_one_kernel(api, count):
    generator = random.Random(count)
    sizes = [
        (generator.randint(0, 300), 8 * generator.randint(0, 40), 8 * generator.randint(0, 30)) for _ in range(count)
    ]
    sizes[0] = (130, 264, 72)
    C, bias = [normal(m, n, dtype=torch.float32) for m, n, _ in sizes], [normal(n) for _, n, _ in sizes]
    alpha = [generator.random() for _ in sizes]
    assert check_lists(grouped(api), stock, *matrices(sizes), C=C, alpha=alpha, beta=2.0, bias=bias) == [api]


def run_stock(api, A, B, fill=1.0, **factors):
    """On the same kernel as the test above."""
    C = [torch.full((len(a), b.shape[1]), fill, device=a.device) for a, b in zip(A, B, strict=True)]
    return grouped(api).run(A, B, C, bias=[0 * ones(b.shape[1]) for b in B], **factors)


@pytest.mark.parametrize("rows", [[0, 5, 0, 3], [0, 0, 0], []], ids=str)
def test_empty_groups(api, rows):
    D = run_stock(api, *matrices([(m, 16, 32) for m in rows], ones), fill=torch.nan)
    assert [d.shape for d in D] == [(m, 16) for m in rows]
    assert all((d == 32).all() for d in D)


@pytest.mark.parametrize("depths", [[0, 32, 0, 8], [0, 0]], ids=str)
def test_groups_without_a_shared_dimension(api, depths):
    D = run_stock(api, *matrices([(700, 1024, k) for k in depths], ones), beta=2.0)
    assert [d.unique().tolist() for d in D] == [[k + 2] for k in depths]


def rich(accum, gain, bias, scale, residual):
    y = F.glu(gain * accum + bias) * scale + residual + row_index(accum) / accum.shape[0]
    return {"D": y, "saved": accum, "rows": y.amax(-1), "columns": y.sum(0), "total": y.sum()}


@hopper_in_sweep
def test_a_gated_epilogue_with_operands_and_reductions_for_each_group(api):
    sizes = [(70, 144, 64), (1, 16, 8), (300, 1040, 200), (0, 32, 16), (9, 48, 0)]
    operands = {
        "gain": ops.per_group(normal(len(sizes))),
        "bias": [normal(n) for _, n, _ in sizes],
        "scale": [normal(m, 1) for m, _, _ in sizes],
        "residual": [normal(m, n // 2) for m, n, _ in sizes],
    }
    kinds = check_lists(grouped(api, epilogue=rich), rich, *matrices(sizes), slack=1e-5, **operands)
    assert [kind for kind in kinds if kind != "copy"] == ([3] if api == 3 else [2, 2])


def test_odd_sizes_and_mixed_layouts():
    A, B = matrices([(13, 7, 33), (1, 1, 1), (64, 64, 64), (5, 130, 2)])
    plan = ops.GroupedGemm(activation="gelu")
    assert check_lists(plan, F.gelu, A, B, slack=1e-5) == [2]
    A[0], B[2] = laid_out(A[0], "column"), quarters(128, 128)[::2, ::2]
    assert check_lists(plan, F.gelu, A, B, slack=1e-5) == [2, "copy", "copy"]


def test_numpy_arrays_and_the_reference():
    A, B = ([x.cpu().numpy() for x in each] for each in matrices([(13, 7, 33), (2, 5, 0)]))
    plan = ops.GroupedGemm(activation="gelu", element_D="f32")
    for ours, theirs in zip(plan.run(A, B), plan.reference(A, B), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_graph_keeps_its_tables(api):
    A, B = matrices([(5, 16, 32), (70, 24, 8)], ones)
    run_stock(api, A, B)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = run_stock(api, A, B)
    run_stock(api, *matrices([(9, 8, 8)] * 3))
    A[1].fill_(3)
    graph.replay()
    assert [d.unique().tolist() for d in D] == [[32], [24]]


@pytest.mark.parametrize("count", [2, 40])
def test_outputs_may_be_their_own_c_and_nothing_else(count):
    plan, (A, B) = grouped(2), matrices([(4, 8, 8)] * count, ones)
    C, bias = list(ones(count, 4, 8, dtype=torch.float32)), 0 * ones(8)
    plan.run(A, B, C, C, beta=1.0, bias=bias)
    for D in ([C[1], C[0], *C[2:]], [C[0], *C[:-1]]):
        with pytest.raises(ops.OperandError, match="shares memory"):
            plan.run(A, B, C, D, beta=1.0, bias=bias)
    assert all((c == 9).all() for c in C)
