"""A traced function gives what it gives in eager PyTorch. tests/gpu runs the same cases on kernels."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cutlass_ops as ops
from cutlass_ops import TensorSpec
from tests.meanings import CASES, check_case, tensor

X, W = TensorSpec((64, 64), "bf16"), TensorSpec((64, 64), "bf16", (1, 64))


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_eager_pytorchs_result(name):
    check_case(name, "cpu")


def test_the_reference_gets_numbers_as_the_kernel_does():
    plan, one = ops.Elementwise(lambda x, s: (x - s) * 1e30 * 1e30 / 1e30), tensor([1.0])
    assert plan.reference(one, 0.99999999) == 0 and plan.reference(one, 0.5) == torch.inf


def test_an_epilogue_sees_pytorchs_types_and_the_accumulators():
    seen = []

    def epilogue(accum, bias, codes):
        seen.extend((accum.dtype, (bias * 2).dtype, (accum + bias).dtype, (codes << 4).dtype))
        return accum + bias + ((codes << 4) >> 4)

    zeros, codes = torch.zeros(1, 1).half(), tensor([0x1A], torch.int8)
    assert ops.Gemm(epilogue=epilogue).reference(zeros, zeros, bias=zeros[0], codes=codes) == -6
    assert seen == [torch.float32, torch.float16, torch.float32, torch.int8]


def test_an_output_of_64_bit_integers_keeps_them():
    A = tensor([[100]], torch.int8)
    assert ops.Gemm(epilogue=lambda accum: accum.long() * 2**30).reference(A, A).item() == 10_000 * 2**30


def test_the_stock_formula_does_not_wrap_at_the_type_of_c():
    A = tensor([[100]], torch.int8)
    result = ops.Gemm().reference(A, A, A, beta=3, bias=A[0])
    assert result.dtype is torch.int32 and result.item() == 10_400


def test_the_default_dtype_is_watched():
    plan, x = ops.jit(lambda x: x / 2), tensor([1], torch.int32)
    assert plan.reference(x).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert plan.reference(x).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, s: x.long().add_(0.5), "does not store in place"),
        (lambda x, s: (x > 0) - (x > 1), "no `-` for bools"),
        (lambda x, s: x.long() ** -1, "negative power"),
        (lambda x, s: x.half().masked_fill(x > 0, -1e9), "does not fit in float16"),
        (lambda x, s: x.char().clamp(max=s + 300), "does not fit in int8"),
        (lambda x, s: x.char().sub(1, alpha=-128), "does not fit in int8"),
        (lambda x, s: x.expand(2, 2).add_(s), "expanded from 1 to 2"),
        (lambda x, s: x * (1 / (s - 2)), "division by zero"),
        (lambda x, s: x * s.exp(), "no attribute 'exp'"),
        (lambda x, s: x if type(x) is torch.Tensor else -x, "isinstance"),
        (lambda x, s: x * getattr(x, "scale", 1), "`scale` cannot be fused"),
        (lambda x, s: x if x.requires_grad else -x, "`requires_grad` cannot be fused"),
        (lambda x, s: x * torch.rand(()).item(), "Make it a parameter"),
        (lambda x, s: x.cpu(), "cannot be fused"),
        (lambda x, s: x.to("cpu"), "stay on the GPU"),
        (lambda x, s: torch.ops.aten.cumsum.default(x, 0), "cannot be fused"),
    ],
)
def test_what_would_differ_is_refused_at_its_line(function, message):
    with pytest.raises(ops.EpilogueError, match=rf"(?s)({message}).*test_meaning.py.*lambda x, s"):
        ops.Elementwise(function).lower(TensorSpec((2,), "f32"), 2)


def test_an_operator_of_another_library_does_not_pass_for_torchs():
    library = torch.library.Library("meaning", "DEF")
    library.define("relu(Tensor x) -> Tensor")
    with pytest.raises(ops.EpilogueError, match=r"meaning\.relu` cannot be fused"):
        ops.jit(lambda x: torch.ops.meaning.relu(x)).lower(X)


def test_a_named_size_is_an_int_in_the_body():
    M, N = ops.dynamic("M"), ops.const("N")

    @ops.jit
    def function(x: ops.Tensor[[M, N]]):
        return x + torch.arange(N) * isinstance(N, int) + torch.arange(M)[:, None] * -N

    assert function.reference(torch.zeros(2, 2)).tolist() == [[0, 1], [-2, -1]]


def test_5000_changes_in_place():
    def function(accum):
        for _ in range(5000):
            accum = accum.float().add_(1)
        return accum

    assert ops.Gemm(epilogue=function).reference(tensor([[1.0]]), tensor([[1.0]])) == 5001


def test_a_later_number_that_fails_shows_the_line():
    plan, x = ops.Elementwise(lambda x, s: x * (1 / s)), tensor([1.0])
    assert plan.reference(x, 2.0) == 0.5
    with pytest.raises(ops.OperandError, match=r"(?s)division by zero. s is 0.0.*x \* \(1 / s\)"):
        plan.reference(x, 0.0)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}])
def test_a_caller_that_is_being_recorded_is_refused(options):
    with pytest.raises(ops.UnsupportedError, match="make_fx"):
        make_fx(ops.jit(lambda x: x + 1).reference, **options)(torch.ones(2))


@pytest.mark.parametrize(("offset", "left"), [(0, 0), (4, 0), (4, 16)])
def test_a_tensor_whose_storage_has_shrunk_is_refused(offset, left):
    bias = torch.ones(8)[offset:]
    bias.untyped_storage().resize_(left)
    with pytest.raises(ops.OperandError, match=f"bias needs 32 bytes of storage, but has {left}"):
        ops.Gemm().reference(torch.ones(1, 1), torch.ones(1, 8 - offset), bias=bias)


def test_names_and_the_kind_of_function_do_not_change_the_kernel():
    def first(accum, scale, bias, C):
        return {"pre": accum * scale + bias, "D": (accum * scale + bias).relu() + C}

    def second(h, residual, b, s):
        return {"y": h * s + b, "z": (h * s + b).relu() + residual}

    @ops.jit
    def third(b, x, r, w, factor):
        h = x @ w * factor + b
        return h, h.relu() + r

    bias = TensorSpec((64,), "bf16")
    sources = {
        ops.Gemm(epilogue=first).lower(X, W, X, scale=2.0, bias=bias).source,
        ops.Gemm(epilogue=second).lower(X, W, residual=X, b=bias, s=3).source,
        third.lower(bias, X, X, W, 0.5).source,
    }
    assert len(sources) == 1
    assert (
        ops.Elementwise(lambda a, b: a - b).lower(X, bias).source == ops.jit(lambda q, p: p - q).lower(bias, X).source
    )


_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np, cutlass_ops as ops

def function(x, mask, s):
    assert isinstance(x, np.ndarray) and x.dtype == np.float16 and x.dtype is np.dtype("f2")
    return np.where(mask, np.finfo(x.dtype).min, np.tanh(x) / np.sqrt(x.shape[-1]) * (1 - s)).astype(x.dtype)

x, mask = np.array([0, 100, 3, 4], np.float16), np.array([0, 0, 1, 1], bool)
print(ops.jit(function).reference(x, mask, 0.5).tolist())
"""


def test_numpy_code_is_traced_without_torch():
    assert (
        subprocess.check_output([sys.executable, "-c", _WITHOUT_TORCH], text=True)
        == "[0.0, 0.25, -65504.0, -65504.0]\n"
    )


def test_a_function_sees_the_dtypes_of_the_library_that_it_is_written_for():
    x = np.ones(2, np.float16)
    assert ops.jit(lambda x: x * np.finfo(x.dtype).max).reference(x)[0] == 65504
    assert ops.jit(lambda x: x * torch.finfo(x.dtype).max).reference(x)[0] == 65504
    assert "65504" in ops.jit(lambda x: x * np.finfo(x.dtype).max).lower(TensorSpec((2,), "f16")).source


@pytest.mark.parametrize("function", [lambda x, s: x.sub(x, alpha=s), lambda x, s: torch.rsub(x, x, alpha=128)])
def test_a_subtraction_takes_a_factor_whose_opposite_its_integers_hold(function):
    x = torch.tensor([1, -2, 101], dtype=torch.int8)
    assert ops.jit(function).reference(x, 128).tolist() == function(x, 128).tolist() == [-127, -2, -27]


def test_addcmul_wraps_a_factor_that_its_integers_cannot_hold():
    """As PyTorch does on a GPU. On a CPU it refuses."""
    x = torch.tensor([1, -2, 100], dtype=torch.int8)
    found = ops.jit(lambda x: torch.addcmul(x, x, x, value=2**40 + 3)).reference(x)
    assert (found.dtype, found.tolist()) == (torch.int8, [4, 10, -108])
