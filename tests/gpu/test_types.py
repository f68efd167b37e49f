"""Every pair of operand types, on each generation that has the hardware for it."""

import itertools

import pytest
import torch

import cutlass_ops as ops
from tests.gpu.marks import sweep
from tests.gpu.support import (
    DEVICE,
    E4M3,
    E5M2,
    assert_matches,
    check,
    check_epilogue,
    kinds_launched,
    laid_out,
    normal,
    ones,
    product,
    quarters,
    require_hopper,
    stock,
)

PAIRS = list(itertools.product(("row", "column"), repeat=2))


def operands(dtype_a, dtype_b, a="row", b="column", shape=(208, 144, 336), make=normal):
    m, n, k = shape
    return laid_out(make(m, k, dtype=dtype_a), a), laid_out(make(k, n, dtype=dtype_b), b)


def test_bf16_with_bias_and_gelu(api):
    plan = ops.Gemm(activation="gelu_tanh", api=api)

    def expected(accum, bias):
        return torch.nn.functional.gelu(accum + bias, approximate="tanh")

    A, B = operands(torch.bfloat16, torch.bfloat16)
    check(
        plan,
        expected,
        A,
        B,
        bias=normal(144, dtype=torch.bfloat16),
        kernels=[api],
        types={"D": torch.bfloat16},
    )


def test_a_real_layer_is_one_hopper_kernel_by_default():
    require_hopper()
    plan = ops.Gemm(activation="gelu_tanh")
    A, B = operands(torch.bfloat16, torch.bfloat16, shape=(8192, 3072, 768))
    bias, D = normal(3072, dtype=torch.bfloat16), ones(8192, 3072, dtype=torch.bfloat16)
    assert kinds_launched(lambda: plan.run(A, B, None, D, bias=bias)) == [3]
    assert_matches(D, torch.nn.functional.gelu(product(A, B) + bias.double(), approximate="tanh"))


@pytest.mark.parametrize(("a", "b"), [sweep(a, b) if a == b else (a, b) for a, b in PAIRS])
@pytest.mark.parametrize(("dtype", "slack"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_exact_floats(dtype, slack, a, b):
    for shape, d in (((131, 77, 45), a), ((1700, 1500, 19), "row")):
        A, B = operands(dtype, dtype, a, b, shape)
        C = laid_out(normal(*shape[:2], dtype=dtype), b)
        keywords = {"C": C, "bias": normal(shape[1], dtype=dtype), "alpha": 1 / 3, "beta": 0.7}
        check(
            ops.Gemm(),
            stock,
            A,
            B,
            kernels=[2],
            types={"D": dtype},
            layouts={"D": d},
            slack=slack,
            **keywords,
        )


def test_f32_is_rounded_only_on_request(api):
    A, identity = ones(16, 16, dtype=torch.float32) + 2**-12, torch.eye(16, device=DEVICE).T
    assert (ops.Gemm().run(A, identity) == 1.000244140625).all()
    assert (ops.Gemm(allow_tf32=True, api=api).run(A, identity) == 1).all()


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_tf32(api, a, b):
    kernels = [3, "copy"] if (api, a, b) == (3, "column", "row") else [api]
    plan = ops.Gemm(element="tf32", api=api)
    check(plan, stock, *operands(torch.float32, torch.float32, a, b), kernels=kernels, slack=1e-3)
    check(plan, stock, *operands(torch.float32, torch.float32, a, b, make=quarters), kernels=kernels, slack=0)


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_int8_is_exact(api, a, b):
    A, B = operands(torch.int8, torch.int8, a, b)
    C = torch.randint(-(2**29), 2**29, (208, 144), device=DEVICE, dtype=torch.int32)
    kernels = [api] + ["copy"] * ((a != "row") + (b != "column"))
    check(ops.Gemm(api=api), stock, A, B, C=C, alpha=3.0, beta=1.0, kernels=kernels, types={"D": torch.int32})


def test_int8_beyond_f32s_whole_numbers():
    A, B = 127 * ones(16, 2049, dtype=torch.int8), (127 * ones(16, 2049, dtype=torch.int8)).T
    assert kinds_launched(lambda: ops.Gemm().run(A, B)) == [2]
    D = ops.Gemm().run(A, B)
    assert D.dtype == torch.int32
    assert (D == 33048321).all()


def scaled(accum, row_scale, column_scale, C):
    return accum * row_scale * column_scale + C


def scales(m, n):
    f32 = torch.float32
    return {
        "row_scale": normal(m, 1, dtype=f32),
        "column_scale": normal(n, dtype=f32),
        "C": laid_out(normal(m, n, dtype=f32), "column"),
    }


def test_int8_with_scales_keeps_a_float_c_whole(api):
    A, B = operands(torch.int8, torch.int8, make=quarters)
    check_epilogue(scaled, api, A, B, **scales(208, 144))


@pytest.mark.parametrize(("dtype_a", "dtype_b", "fast_accum"), [(E4M3, E4M3, False), (E5M2, E4M3, True)])
def test_fp8_with_scales_and_amax(api, dtype_a, dtype_b, fast_accum):
    def linear(accum, row_scale, column_scale, scale):
        y = accum * row_scale * column_scale * scale
        return {"D": y, "amax": y.abs().amax()}

    f32, options = torch.float32, {"fast_accum": fast_accum}
    keywords = {
        "row_scale": normal(208, 1, dtype=f32),
        "column_scale": normal(144, dtype=f32),
        "scale": normal(dtype=f32),
    }
    for make, slack in (
        (quarters, 2e-6),
        (normal, 2e-3),
    ):  # The tensor cores keep about 14 bits of an fp8 sum.
        A, B = operands(dtype_a, dtype_b, make=make)
        check_epilogue(linear, api, A, B, options=options, types={"D": torch.bfloat16}, slack=slack, **keywords)


@pytest.mark.parametrize(("k", "a", "copies"), [(36, "row", 0), (33, "row", 2), (48, "column", 1)])
def test_fp8_in_awkward_layouts(k, a, copies):
    A, B = operands(E4M3, E4M3, a, shape=(50, 37, k), make=quarters)
    check(ops.Gemm(api=2), stock, A, B, kernels=[2] + ["copy"] * copies)
    if copies:  # They are aligned, and the output need not be.
        require_hopper()
        check(ops.Gemm(), stock, A, B, kernels=[3] + ["copy"] * copies)


def test_fp8_for_a_gpu_without_it_goes_through_f16():
    check(ops.Gemm(arch="sm_80"), stock, *operands(E4M3, E5M2), kernels=[2, "copy", "copy"])


@pytest.mark.parametrize(("dtype", "shape"), [(torch.bfloat16, (40, 144, 336)), (torch.float16, (1608, 1712, 80))])
def test_int8_weights_against_16_bit_activations(api, dtype, shape):
    def dequantised(accum, scale, bias):
        return accum * scale + bias

    A, B = operands(dtype, torch.int8, shape=shape)
    keywords = {"scale": normal(shape[1], dtype=torch.float32), "bias": normal(shape[1], dtype=dtype)}
    check_epilogue(dequantised, api, A, B, types={"D": dtype}, **keywords)


@pytest.mark.parametrize(("k", "copies"), [(36, 0), (35, 2)])
def test_mixed_types_unaligned_and_in_either_order(k, copies):
    for types in ((torch.float16, torch.int8), (torch.int8, torch.float16)):
        check(ops.Gemm(api=2), stock, *operands(*types, shape=(21, 37, k)), kernels=[2] + ["copy"] * copies)


def test_f16_accumulator(api):
    A, B = operands(torch.float16, torch.float16, shape=(72, 136, 32), make=quarters)
    check(ops.Gemm(element_accumulator="f16", api=api), stock, A, B, kernels=[api], types={"D": torch.float16})
