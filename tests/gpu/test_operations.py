"""Every operation against PyTorch. One kernel computes them all, and a run-time number picks the result."""

import math

import pytest
import torch

import cutlass_ops as ops
from cutlass_ops import epilogues
from tests.gpu.support import DEVICE, E4M3, E5M2, assert_matches, kinds_launched, ones
from tests.vocabulary import FLOAT_CASES, INTEGER_CASES, SPECIAL_VALUES


def choosing(cases):
    def epilogue(accum, x, y, which):
        x = x + accum.to(x.dtype) if not x.dtype.is_floating_point else x * (accum + 1)  # The product is zero.
        result = x
        for index, case in enumerate(cases.values()):
            result = torch.where(which == index, case(x, y), result)
        return result

    return epilogue


def run_all(cases, api, x, y, dtype):
    # The smallest 3.x tile, since each of its elements has its own copy of the whole formula.
    plan = ops.Gemm(epilogue=choosing(cases), api=api, tile=ops.Tile(64, 16, 64) if api == 3 else None)
    A, B = ones(x.shape[0], 8) * 0, ones(x.shape[1], 8).T
    results = {name: torch.empty(x.shape, dtype=dtype, device=DEVICE) for name in cases}
    for index, D in enumerate(results.values()):
        plan.run(A, B, D=D, x=x, y=y, which=index)
    assert kinds_launched(lambda: plan.run(A, B, D=D, x=x, y=y, which=index)) == [api]
    return results


def grid(values):
    """Every value against every other."""
    column = torch.tensor(values, device=DEVICE)[: len(values) // 8 * 8]
    return column[:, None].expand(-1, len(column)).contiguous(), column


def collect_failures(results, compare):
    failures = {}
    for name, actual in results.items():
        try:
            compare(name, actual)
        except AssertionError as error:
            failures[name] = str(error)
    assert not failures


def test_float_operations(api):
    x, y = grid(SPECIAL_VALUES + (3 * torch.randn(104)).tolist())

    def compare(name, actual):
        # PyTorch's own f32 shows where NaN and infinity belong; float64 gives the digits.
        case = FLOAT_CASES[name]
        single, double = case(x, y).float().expand_as(x), case(x.double(), y.double()).double().expand_as(x)
        is_close = torch.isclose(actual.double(), double, rtol=4e-6, atol=1e-6)
        wrong = ~(is_close | torch.isclose(actual, single, rtol=1e-6, atol=0, equal_nan=True))
        assert not wrong.any(), [
            (x[i, j].item(), y[j].item(), actual[i, j].item(), single[i, j].item()) for i, j in wrong.nonzero()[:4]
        ]

    collect_failures(run_all(FLOAT_CASES, api, x, y, torch.float32), compare)


def test_integer_operations_are_exact(api):
    x, y = grid([1, -1, 2, -2, 3, 7, -7, 30, 127, -128, 255, 1000, -4097, 2**24 + 1, 2**31 - 1, -(2**31)])
    results = run_all(INTEGER_CASES, api, x, y, torch.int64)
    collect_failures(results, lambda name, actual: assert_matches(actual, INTEGER_CASES[name](x, y).expand_as(x)))


FAST_FORMS = {
    "sigmoid": (lambda x, y: torch.sigmoid(x), 1e-7),
    "silu": (lambda x, y: torch.nn.functional.silu(x), 1e-7),
    "gelu_tanh": (lambda x, y: torch.nn.functional.gelu(x, approximate="tanh"), 6e-6),
    "gelu": (lambda x, y: torch.nn.functional.gelu(x), 6e-6),
}


def test_fast_forms_stay_within_their_stated_errors(api):
    # Subtracting the exact value inside the kernel brings the f32 error out through an f16 output.
    cases = {name: (lambda x, y, f=f: (f(x, y) - y) * 1024) for name, (f, _) in FAST_FORMS.items()}
    cases |= {f"plain {name}": f for name, (f, _) in FAST_FORMS.items()}
    x = torch.linspace(-12, 12, 4096, device=DEVICE).expand(8, -1).contiguous()
    for name, (function, absolute) in FAST_FORMS.items():
        exact = function(x.double(), None)
        error = run_all(cases, api, x, exact[0].float(), torch.float16)[name].double() / 1024
        assert (error.abs() <= absolute + 4e-7 * exact.abs()).all(), (name, error.abs().max())

    x, y = grid(SPECIAL_VALUES)
    results = run_all(cases, api, x, y, torch.float16)
    for name, (function, _) in FAST_FORMS.items():
        torch.testing.assert_close(results[f"plain {name}"], function(x, y).half(), equal_nan=True)


def saturated(x, dtype):
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return (x.double() if dtype.is_floating_point else x.double().nan_to_num(0)).clamp(limits.min, limits.max).to(dtype)


CAST_TYPES = {
    "e4m3": E4M3,
    "e5m2": E5M2,
    "s8": torch.int8,
    "u8": torch.uint8,
    "s16": torch.int16,
    "s32": torch.int32,
}


def test_casts_round_as_pytorch_and_saturate(api):
    def casts(accum, x):
        x = x + accum
        outputs = {name: x.to(dtype) for name, dtype in CAST_TYPES.items()} | {
            "f16": x.half(),
            "bf16": x.bfloat16(),
        }
        return outputs | {f"{name} inside": value * 1.0 for name, value in outputs.items()}

    ties = [sign * 2.0**e * (1 + m / 16) for sign in (1, -1) for e in range(-18, 18) for m in range(16)]
    x = torch.tensor([*SPECIAL_VALUES, *ties, *(300 * torch.randn(400)).tolist()], device=DEVICE)[:1536].view(32, 48)
    plan = ops.Gemm(epilogue=casts, api=api, tile=ops.Tile(64, 16, 64) if api == 3 else None)
    expected = {name: saturated(x, dtype) for name, dtype in CAST_TYPES.items()} | {
        "f16": x.half(),
        "bf16": x.bfloat16(),
    }
    inside = {f"{name} inside": torch.empty_like(x) for name in expected}
    results = plan.run(ones(32, 8) * 0, ones(48, 8).T, x=x, out=inside)
    for name, value in expected.items():
        assert results[name].dtype == value.dtype
        for found in (results[name], results[f"{name} inside"]):
            torch.testing.assert_close(
                found.float(),
                value.float(),
                rtol=0,
                atol=0,
                equal_nan=True,
                msg=lambda m, n=name: f"{n}: {m}",
            )


def test_an_operation_of_the_users_own_with_odd_names_and_constants(api):
    hypot = epilogues.define_operation("hypot", "hypot({0}, {1})", lambda a, b: (a * a + b * b) ** 0.5)

    def epilogue(accum, **operands):
        x = hypot(accum, operands["class"]) + operands["float"] * operands["größe"]
        return torch.where(accum > 5, math.nan, torch.where(accum < 0, -math.inf, x))

    A = torch.tensor([[3.0], [-1.0], [6.0]], device=DEVICE).half() * ones(3, 8) / 8
    for dtype in (torch.float32, torch.float64) if api == 2 else (torch.float32,):
        operands = {"class": 4, "float": 0.5, "größe": ones(1, dtype=dtype)}
        D = ops.Gemm(epilogue=epilogue, api=api).run(A, ones(8, 8), **operands)
        torch.testing.assert_close(D[:, 0].tolist(), [5.5, -math.inf, math.nan], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_the_absolute_value_of_the_least_integer_stays_negative(dtype):
    def function(x):
        size = x.abs()
        return torch.where(size < 0, 7, size), torch.pow(x | 3, size), size.clamp(min=0), size // 2

    x = torch.tensor([torch.iinfo(dtype).min, -3, 0, 2], dtype=dtype, device=DEVICE)
    torch.testing.assert_close([each.cpu() for each in ops.Elementwise(function).run(x)], [*function(x.cpu())])
