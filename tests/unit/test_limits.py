"""Past a stated limit a call is refused at once, and below it the work grows linearly."""

import functools
import sys

import pytest
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec

X = TensorSpec((64, 64), "f16")
IMAGE, FILTER = TensorSpec((1, 400, 400, 8), "f16"), TensorSpec((8, 1, 1, 8), "f16")


def chain(length):
    """Every value is used twice, so as a tree it would have 2 ** length leaves."""
    return lambda accum: functools.reduce(lambda x, _: F.relu(x) * x + 0.5, range(length // 3), accum)


def rearranged(accum):
    return functools.reduce(lambda x, _: x[:, ::2] + x[:, 1::2], range(5), chain(2400)(accum))


def doubled_size(times):
    return lambda accum: accum * functools.reduce(lambda size, _: size + size, range(times), accum.shape[-1])


def counted_size(times):
    return lambda accum: accum * functools.reduce(lambda size, _: size + 1, range(times), accum.shape[-1])


def summing(count):
    plan = ops.Gemm(epilogue=lambda accum, **others: accum + sum(others.values()))
    return plan.lower(X, X, **{f"x{index}": X for index in range(count)})


def returning(count):
    return ops.Gemm(epilogue=lambda accum: {f"y{index}": accum + index for index in range(count)}).lower(X, X)


def unmergeable(side):
    return ops.Gemm().lower(TensorSpec((side, 1, 8, 8), "f16"), TensorSpec((1, side, 8, 8), "f16"))


PAST_A_LIMIT = {
    "operations": (lambda: ops.Gemm(epilogue=chain(10**9)).lower(X, X), "over 10000 operations"),
    "operations without a product": (lambda: ops.Elementwise(chain(10**9)).lower(X), "over 10000 operations"),
    "copied operations": (lambda: ops.Elementwise(rearranged).lower(X), "repeat over 20000 operations"),
    "a shared size": (lambda: ops.Gemm(epilogue=doubled_size(300)).lower(X, X), "over 256 terms"),
    "a long size": (lambda: ops.Gemm(epilogue=counted_size(10**9)).lower(X, X), "over 256 terms"),
    "operands": (lambda: summing(3000), "3001 tensors and numbers.*limit is 128"),
    "operands without a product": (lambda: ops.Elementwise(lambda *xs: sum(xs)).lower(*[X] * 3000), "limit is 128"),
    "outputs": (lambda: returning(3000), "limit is 128"),
    "outputs without a product": (lambda: ops.Elementwise(lambda x: [x + i for i in range(999)]).lower(X), "999 out"),
    "inputs and outputs together": (lambda: summing(127), "129 inputs and outputs"),
    "rank": (lambda: TensorSpec((1,) * 17, "f16"), "17 axes"),
    "an extent": (lambda: ops.Gemm().lower(TensorSpec((2**31, 64), "f16"), X), "no extent may pass"),
    "listed groups": (lambda: ops.GroupedGemm().lower([X] * 65537, [X] * 65537), "65537 groups"),
    "groups by offsets": (
        lambda: ops.GroupedGemm().lower(X, TensorSpec((2**20, 64, 64), "f16"), offsets=TensorSpec((2**20,), "int32")),
        "1048576 groups",
    ),
    "launches for a batch": (lambda: unmergeable(20_000), "20000 launches"),
    "launches for a stride": (
        lambda: ops.Conv2d("dgrad", "NHWC").lower(TensorSpec((1, 2, 2, 8), "f16"), FILTER, D=IMAGE, stride=200),
        "40000 launches",
    ),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_comes_early(case):
    call, message = PAST_A_LIMIT[case]

    def refused():
        with pytest.raises(ops.Error, match=message):
            call()

    ops.Elementwise(chain(3)).lower(X)  # For the imports
    assert calls_made(refused) < 4_000_000


def test_calls_at_the_limits_are_planned():
    assert summing(126).kernels and returning(127).kernels
    assert ops.Gemm(epilogue=chain(9_990)).lower(X, X).source
    assert ops.Gemm(epilogue=counted_size(127)).lower(X, X).source
    assert ops.Gemm().lower(TensorSpec((2,) * 14 + (64, 64), "f16"), X).kernels
    assert ops.Gemm().lower(TensorSpec((2**31 - 2**14, 64), "f16"), X).kernels


def calls_made(work):
    """Of Python and C functions. Unlike a time, it is the same in every run."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def gated(length):
    return lambda accum: F.glu(chain(length)(accum))


def transposing(length):
    return lambda accum: functools.reduce(lambda x, _: (F.relu(x.T) * x.T + 0.5).T, range(length // 3), accum)


def in_place(length):
    return lambda accum: functools.reduce(lambda x, _: x.float().T.add_(1).T, range(length), accum)


def test_a_long_formula_is_compiled_once_and_not_for_each_element():
    sources = [ops.Gemm(epilogue=chain(length)).lower(X, X).source for length in (100, 1000)]
    assert ["__noinline__" in source for source in sources] == [False, True]


@pytest.mark.parametrize("function", [chain, gated, transposing, in_place])
@pytest.mark.parametrize("plan", [lambda f: ops.Gemm(epilogue=f).lower(X, X), lambda f: ops.Elementwise(f).lower(X)])
def test_tracing_and_emitting_grow_linearly(function, plan):
    """A usual epilogue has up to 30 operations."""
    assert plan(function(3)).source  # For the imports
    usual, tenfold, hundredfold = (calls_made(lambda n=n: plan(function(n)).source) for n in (30, 300, 3000))
    assert tenfold < 10 * usual and hundredfold < 11 * tenfold
