"""The split-K reduction on its own."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops.epilogues import column_index, row_index
from tests.gpu.support import Guarded, assert_matches, kinds_launched, laid_out, normal, ones, quarters, widened


def test_the_stock_formula():
    plan, C, bias = ops.Reduce(activation="relu"), normal(33, 260), normal(260)
    for parts in (0, 1, 3, 8, 9, 40):
        partials, D = quarters(parts, 33, 260, dtype=torch.float32), Guarded((33, 260), torch.float16)
        assert kinds_launched(lambda p=partials, D=D: plan.run(p, C, D.tensor, alpha=2.0, beta=3.0, bias=bias)) == [
            "reduce"
        ]
        assert_matches(D.tensor, F.relu(2 * partials.double().sum(0) + 3 * C.double() + bias))
        D.assert_intact()
    assert not plan.run(partials, C * torch.nan, bias=bias).isnan().any()
    assert plan.run(partials, C, C, beta=1.0, bias=bias) is C


def test_any_sizes_strides_and_alignment():
    plan = ops.Reduce()
    for (m, n), layout, pad, out in itertools.product(
        [(1, 1), (13, 7), (70, 515)], ["row", "column"], [0, 1], ["row", "column"]
    ):
        partials = laid_out(quarters(5, m, n), layout, pad)
        for view in (
            partials,
            partials[::2],
            partials[:1].expand(4, m, n),
            partials.permute(1, 2, 0).contiguous().permute(2, 0, 1),
        ):
            D = Guarded((m, n), layout=out, pad=pad)
            plan.run(view, D=D.tensor)
            assert torch.equal(D.tensor, view.float().sum(0))
            D.assert_intact()
    assert plan.run(ones(3, 0, 5)).shape == (0, 5)


def test_parts_in_reverse():
    partials = quarters(4, 8, 8)
    reverse = ops.from_pointer(partials[3].data_ptr(), (3, 8, 8), "f16", (-64, 8, 1))
    assert torch.equal(ops.Reduce().run(reverse, D=Guarded((8, 8)).tensor), partials[1:].float().sum(0))


def causal(accum, bias, scale):
    y = torch.where(column_index(accum) <= row_index(accum), accum * scale + bias, -1.0)
    return {"D": y, "rows": y.amax(-1), "columns": y.sum(0), "total": (y + 1).sum()}


def interleaved(accum, bias, scale):
    x = accum + bias
    return {"D": F.silu(x[..., 0::2]) * x[..., 1::2] * scale, "saved": x}


@pytest.mark.parametrize("function", [causal, interleaved])
@pytest.mark.parametrize("layout", ["row", "column"])
def test_custom_epilogues(function, layout):
    partials = laid_out(quarters(6, 203, 302, dtype=torch.float32), layout)
    operands = {"bias": normal(302), "scale": normal(203, 1)}
    expected = function(partials.double().sum(0), **{name: widened(value) for name, value in operands.items()})
    plan = ops.Reduce(epilogue=function)
    for results in (plan.run(partials, **operands), plan.reference(partials, **operands)):
        assert results.keys() == expected.keys()
        for name, value in expected.items():
            assert_matches(results[name], value, slack=1e-5)


def test_sums_are_wider_than_the_parts():
    assert (ops.Reduce(element_D="f32").run(ones(4099, 2, 8)) == 4099).all()
    large = ones(3, 2, 8, dtype=torch.int32) * (2**31 - 1)
    assert (ops.Reduce(element_D="int64").run(large) == 3 * (2**31 - 1)).all()
    assert (ops.Reduce().run(np.full((3, 2, 8), 1 + 2.0**-40)) == 3 + 3 * 2.0**-40).all()
