"""What cannot be fused is an EpilogueError that shows the user's line and says what to write."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec, epilogues

A, B = TensorSpec((6, 8), "f16"), TensorSpec((8, 16), "f16")
CAPTURED = torch.ones(16)


def branching(accum):
    y = accum + 1
    if y > 0:
        return y
    return accum


def assigning(accum):
    accum[accum < 0] = 0
    return accum


def changing_what_may_be_a_copy(accum):
    x = accum * 2
    y = x.contiguous()
    y += 1
    return {"D": y, "raw": x * 1}


@pytest.mark.parametrize(
    ("function", "advice", "line"),
    [
        (branching, "where(condition, a, b)", "if y > 0:"),
        (assigning, "where(mask, new, x)", "accum[accum < 0] = 0"),
        (changing_what_may_be_a_copy, "changed in place", "x * 1"),
        (lambda x: max(x, 0), "maximum(a, b)", "max(x, 0)"),
        (lambda x: math.exp(x), "in place of `math`'s", "math.exp"),
        (lambda x: x - x.amax(-1, keepdim=True), "only complete when the kernel ends", "x - x.amax"),
        (lambda x: x.sum(-1).sqrt(), "only complete when the kernel ends", ".sqrt()"),
        (lambda x: x.sum(-1, keepdim=True).T, "only complete when the kernel ends", ").T"),
        (lambda x: x.max(-1), "x.amax(dim)", "x.max(-1)"),
        (lambda x: torch.softmax(x, -1), "Use `@ops.jit`", "torch.softmax"),
        (lambda x: x.cumsum(-1), "before the call or after it", "x.cumsum"),
        (lambda x: torch.cat([x, x]), "or to the result", "torch.cat"),
        (lambda x: F.rms_norm(x, (16,)), "can return a `sum`", "F.rms_norm"),
        (lambda x: torch.atan(x), "define_operation", "torch.atan"),
        (lambda x: np.cumsum(x), "before the call or after it", "np.cumsum"),
        (lambda x: x.sigmod(), "Did you mean `sigmoid`", "sigmod"),
        (lambda x: x + CAPTURED, "Make it a parameter", "x + CAPTURED"),
        (lambda x: CAPTURED * x, "Make it a parameter", "CAPTURED * x"),
        (lambda x: np.ones(16) + x, "Make it a parameter", "np.ones"),
        (lambda x: x @ x.T, "second plan", "x @ x.T"),
        (lambda x: torch.exp(x, out=x), "`out=`", "torch.exp"),
        (lambda x: x.sum(-1, initial=3), "with these arguments", "initial=3"),
        (lambda x: x & 1, "needs bools or integers", "x & 1"),
        (lambda x: x[:3], "among nearby columns", "x[:3]"),
        (lambda x: x.reshape(-1), "among nearby columns", "reshape"),
        (lambda x: x.view(12, 8), "among nearby columns", "x.view"),
        (lambda x: x.unflatten(-1, (4, 4)).mT.flatten(-2), "among nearby columns", "x.unflatten"),
        (lambda x: x[:, :4].sum(-1), "among nearby columns", "x[:, :4]"),
        (lambda x: x.sum(2), "dim is 2", "x.sum(2)"),
        (lambda x: x + x.T, "transposed copy", "x + x.T"),
        (lambda x: x + x[:, ::2], "differ in width", "x + x["),
        (lambda x: x[:, :8] * x[:, ::2], "one of the two", "x[:, :8]"),
        (lambda x: (x, x), "dict of named outputs", "(x, x)"),
        (lambda x: None, "returned None", "None"),
        (lambda x: 1.0, "does not depend on the accumulator", "1.0"),
        (lambda x: {0: x}, "must be a string", "{0: x}"),
        (lambda x: x + undefined, "NameError", "undefined"),  # noqa: F821
    ],
)
def test_unfusable_code(function, advice, line):
    with pytest.raises(ops.EpilogueError) as caught:
        ops.Gemm(epilogue=function).lower(A, B)
    message, where = str(caught.value).split("\n  File ")
    assert advice in message
    assert __file__ in where
    assert line in where


@pytest.mark.parametrize(
    ("function", "operands", "message"),
    [
        (lambda x, bias: x + bias, {}, "needs the operand 'bias'"),
        (lambda x, bias: x + bias, {"bais": 1}, "Did you mean 'bias'"),
        (lambda x, bias: x, {"bias": 1}, "no output of <lambda> depends on it"),
        (lambda x: x, {"C": TensorSpec((6, 16), "f16")}, "'C' was passed"),
        (lambda x: x, {"alpha": 2}, "takes no operands"),
        (lambda x, **more: x + more["options"], {"options": 2}, "'options' was passed"),
        (None, {"gamma": 2}, "takes alpha, beta, C, bias"),
    ],
)
def test_missing_and_unused_operands(function, operands, message):
    with pytest.raises(ops.EpilogueError, match=message):
        ops.Gemm(epilogue=function).lower(A, B, **operands)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epilogue": lambda x, stream: x}, "keyword of `run`"),
        ({"epilogue": lambda x, workspace: x}, "keyword of `run`"),
        ({"epilogue": lambda: 1}, "first positional parameter"),
        ({"epilogue": "relu"}, "must be a function"),
        ({"epilogue": F.relu, "activation": "relu"}, "whole formula"),
        ({"activation": "swish"}, "Use one of"),
        ({"activation": ("relu", 2)}, "takes no settings"),
        ({"activation": ("leaky_relu", "steep")}, r"the numbers \(negative_slope\)"),
    ],
)
def test_refused_when_the_plan_is_made(keywords, message):
    with pytest.raises(ops.EpilogueError, match=message):
        ops.Gemm(**keywords)


def test_odd_width_is_refused_after_an_even_one_was_traced():
    plan = ops.Gemm(epilogue=F.glu)
    plan.lower(A, B)
    with pytest.raises(ops.EpilogueError, match="extent of 15 is odd"):
        plan.lower(A, TensorSpec((8, 15), "f16"))


def test_reducing_only_some_batch_axes():
    for function in (lambda x: x.sum(0), lambda x: x.sum((0, -1))):
        with pytest.raises(ops.EpilogueError, match="either all batch axes or none"):
            ops.Gemm(epilogue=function).lower(TensorSpec((2, 3, 6, 8), "f16"), B)


def test_a_dynamic_size_cannot_be_forced():
    plan = ops.Gemm(epilogue=lambda x: x * int(x.shape[0]))
    plan.lower(TensorSpec((512, 8), "f16"), B)
    with pytest.raises(ops.EpilogueError, match="'M' is dynamic"):
        plan.lower(TensorSpec(("M", 8), "f16"), B)


def test_a_value_kept_from_an_earlier_trace():
    kept = []
    ops.Gemm(epilogue=lambda x: kept.append(x) or x).lower(A, B)
    with pytest.raises(ops.EpilogueError, match="earlier trace"):
        ops.Gemm(epilogue=lambda x: x + kept[0]).lower(A, B)


@pytest.mark.parametrize("arguments", [("a b", "{0}", abs), ("f", "x + 1", abs), ("f", "{0}", None)])
def test_ill_formed_operations(arguments):
    with pytest.raises(ops.EpilogueError):
        epilogues.define_operation(*arguments)


def test_expanding_never_enlarges_the_accumulator():
    with pytest.raises(ops.EpilogueError, match="repeats the accumulator 3 times"):
        ops.Gemm(epilogue=lambda x: x.expand(3, -1, -1).sum()).lower(A, B)
