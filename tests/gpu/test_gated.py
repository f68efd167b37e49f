"""Gated activations: one kernel on Hopper, and two of ours where that cannot be."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops.epilogues import column_index
from tests.gpu.marks import hopper_in_sweep, sweep
from tests.gpu.support import (
    DEVICE,
    E4M3,
    assert_matches,
    check_epilogue,
    laid_out,
    normal,
    ones,
    product,
    quarters,
    require_hopper,
)

BF16 = torch.bfloat16


def halves(x):
    d = x.shape[-1] // 2
    return x[..., :d], x[..., d:]


def interleaved(x):
    return x[..., 0::2], x[..., 1::2]


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


def launches(api):
    return [3] if api == 3 else [2, 2]


@pytest.mark.parametrize("layout", ["column", "row"])
@pytest.mark.parametrize("pair", [halves, interleaved])
def test_gates_with_a_bias_on_weights_as_they_lie(api, pair, layout):
    def gates(accum, bias, which):
        gate, up = pair(accum + bias)
        limited = gate.clamp(max=2.0)
        formulas = [
            F.silu(gate) * up,
            F.gelu(gate) * up,
            F.threshold(gate, 0.5, 0.0) * up,
            limited * torch.sigmoid(1.702 * limited) * (up.clamp(-2.0, 2.0) + 1),
        ]
        return sum((which == index) * formula for index, formula in enumerate(formulas))

    for which, (batch, m, d) in enumerate((((), 75, 200), ((), 130, 8), ((2,), 40, 72), ((), 300, 64))):
        A, B = quarters(*batch, m, 56), laid_out(quarters(*batch, 56, 2 * d), layout)
        check_epilogue(gates, api, A, B, kernels=launches(api), bias=quarters(2 * d), which=which)


@pytest.mark.parametrize("d", [8, 1, 7, 12])
def test_gate_and_up_are_not_swapped_at_any_width(d):
    require_hopper()
    A = ones(16, 8, dtype=BF16) / 8
    B = torch.tensor([3.0] * d + [-5.0] * d, device=DEVICE, dtype=BF16)[:, None].expand(-1, 8).contiguous().T
    D = check_epilogue(swiglu, None, A, B, kernels=[3])["D"]
    assert D.shape == (16, d)
    assert ((D + 14.2886).abs() < 1e-4).all()


def test_swiglu_at_full_size_allocates_only_its_output():
    require_hopper()
    A, B = normal(2048, 2048, dtype=BF16), normal(2 * 5632, 2048, dtype=BF16).T / 45
    check_epilogue(swiglu, 3, A, B, types={"D": BF16}, slack=2e-5)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    D = ops.Gemm(epilogue=swiglu).run(A, B)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * D.nbytes


@pytest.mark.parametrize("pair", [halves, interleaved])
def test_wide_outputs_and_reductions_beside_a_gate(api, pair):
    def training(accum, C, scale, residual):
        pre = accum * scale + C + column_index(accum)
        gate, up = pair(pre)
        D = torch.tanh(gate / 64) * up + residual
        return {"D": D, "pre": pre, "rows": pre.sum(-1), "columns": pre.amax(0), "amax": D.abs().amax()}

    operands = {"C": quarters(75, 272), "scale": quarters(75, 1), "residual": quarters(75, 136)}
    check_epilogue(training, api, quarters(75, 40), quarters(272, 40).T, kernels=launches(api), **operands)


@pytest.mark.parametrize("dtype", [E4M3, sweep(torch.int8)])
def test_gate_on_8_bit_products_with_scales(api, dtype):
    def scaled(accum, row_scale, column_scale):
        return swiglu(accum * row_scale * column_scale)

    A, B = quarters(75, 96, dtype=dtype), quarters(272, 96, dtype=dtype).T
    scales = {
        "row_scale": normal(75, 1, dtype=torch.float32),
        "column_scale": normal(272, dtype=torch.float32),
    }
    check_epilogue(scaled, api, A, B, kernels=launches(api), **scales)


@hopper_in_sweep
def test_gate_on_int8_weights(api):
    A, B = quarters(40, 96), quarters(272, 96, dtype=torch.int8).T
    check_epilogue(swiglu, api, A, B, kernels=[api, api])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {"allow_tf32": True}), (torch.float16, {"element_accumulator": "f16"})]
)
def test_gate_on_other_accumulations(api, dtype, options):
    A, B = (
        laid_out(quarters(72, 24, dtype=dtype), "row" if dtype.itemsize == 4 else "column"),
        quarters(272, 24, dtype=dtype).T,
    )
    check_epilogue(swiglu, api, A, B, kernels=launches(api), options=options)


def test_split_operand_without_a_gate():
    def swiglu_backward(accum, saved):
        gate, up = saved.chunk(2, -1)
        return {"up": accum * F.silu(gate), "gate": accum * up}

    check_epilogue(swiglu_backward, 2, quarters(30, 16), quarters(16, 24), saved=normal(30, 48))


@pytest.mark.parametrize(
    ("m", "d", "layouts", "skipped"),
    [
        (75, 200, ("column", "column"), 0),
        (8, 512, ("column", "column"), 0),
        (300, 64, ("row", "row"), 0),
        (75, 72, ("row", "column"), 0),
        (75, 72, ("column", "column"), 1),
    ],
    ids=["linear", "decode", "transposed", "unlike", "misaligned"],
)
def test_two_weights_are_the_two_halves(api, m, d, layouts, skipped):
    def biased(accum, bias):
        return swiglu(accum + bias)

    A, bias = quarters(m, 56), quarters(2 * d)
    gate, up = laid_out(quarters(56, d), layouts[0]), laid_out(quarters(56 + skipped, d), layouts[1])[skipped:]
    D = ops.Gemm(epilogue=biased, api=None if api == 3 else 2, element_D="f32").run(A, (gate, up), bias=bias)
    assert_matches(D, biased(product(A, torch.cat([gate, up], -1)), bias), slack=2e-5)
