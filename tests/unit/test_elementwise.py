"""`Elementwise`: its result types, its index arithmetic and its refusals."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec

X = TensorSpec((4, 6), "f16")


@pytest.mark.parametrize(
    "function",
    [
        lambda h, b, f, s, i: h * 2.5 + s,
        lambda h, b, f, s, i: h + b,
        lambda h, b, f, s, i: b * f,
        lambda h, b, f, s, i: h.float() * 2,
        lambda h, b, f, s, i: (f.half() + h) * i,
        lambda h, b, f, s, i: i + 1,
        lambda h, b, f, s, i: i / 2,
        lambda h, b, f, s, i: torch.where(f > 0, b, 0),
        lambda h, b, f, s, i: h > b,
    ],
)
def test_result_types_are_pytorchs(function):
    args = [torch.ones(3, dtype=dtype) for dtype in (torch.half, torch.bfloat16, torch.float)]
    args += [torch.tensor(2.0), torch.ones(3, dtype=torch.int64)]
    torch.testing.assert_close(ops.jit(function).reference(*args), function(*args))


def test_narrow_integers_keep_their_type_and_wrap():
    x = np.array([100], np.int8)
    copy, doubled = ops.Elementwise(lambda x: (x, x + x)).reference(x)
    assert (copy.dtype, doubled.dtype, doubled[0]) == (np.int8, np.int8, -56)


@pytest.mark.parametrize("function", [torch.relu, F.silu, np.exp, torch.nn.GELU(), torch.zeros_like])
def test_functions_of_the_libraries(function):
    x = torch.randn(3, 4)
    expected = torch.as_tensor(function(x.numpy() if function is np.exp else x))
    torch.testing.assert_close(ops.Elementwise(function).reference(x), expected)


def test_sizes_and_numbers_compile_nothing_new():
    plan = ops.Elementwise(lambda x, scale: x * scale)
    shapes = ((8,), (16, 24), (3, 5, 8), ("M", 64))
    assert len({plan.lower(TensorSpec(shape, "f16"), 1.5 * len(shape)).source for shape in shapes}) == 1


@pytest.mark.parametrize(
    ("function", "operands", "keywords", "message"),
    [
        (lambda x, y: x + y, (X, TensorSpec((5,), "f16")), {}, r"y has shape \(5,\).*\(4, 6\)"),
        (lambda x: x, (X,), {"out": TensorSpec((6, 4), "f16")}, r"out has shape \(6, 4\).*\(4, 6\)"),
        (lambda x: x, (X,), {"out": TensorSpec((4, 6), "f16", (0, 1))}, "share one element"),
        (lambda x: x, (X,), {"out": 3}, "must be a tensor"),
        (lambda x: x.float(), (X,), {"out": X}, "conflicting types"),
        (lambda x: {"y": x}, (X,), {"out": {"z": X}}, r"only for out\['y'\]"),
        (lambda x: (x, x.T), (X,), {}, "one shape"),
        (lambda x: x, (2.0,), {}, "No operand is a tensor"),
        (lambda x: x, (X,), {"x": X}, "twice"),
        (lambda x, y: x, (X,), {}, "missing a required argument"),
        (lambda x, y: x + 1, (X, X), {}, "no output .* depends on it"),
        (lambda x: x @ x.T, (X,), {}, "@ops.jit"),
        (lambda x: x.sum(), (X,), {}, "can reduce"),
        (lambda x: F.glu(x), (TensorSpec((4, 7), "f16"),), {}, "7 is odd"),
    ],
)
def test_refusals(function, operands, keywords, message):
    with pytest.raises(ops.Error, match=message):
        ops.Elementwise(function).lower(*operands, **keywords)


def test_activations_refuse_what_they_cannot_compute():
    ones = np.ones((2, 8), np.float32)
    with pytest.raises(ops.OperandError, match="takes floats"):
        ops.activation.silu_and_mul(ones[:, :4].copy(), ones.astype(np.int32))
    with pytest.raises(ops.OperandError, match=r"\(2, 8\), but the result has shape \(2, 4\)"):
        ops.activation.gelu_and_mul(ones.copy(), ones)
    with pytest.raises(ops.OperandError, match="not on a GPU"):
        ops.activation.ops.gelu_quick(torch.ones(4), torch.ones(4))
