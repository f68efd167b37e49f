# ruff: noqa: F821

import itertools

import numpy as np
import pytest

import cutlass_ops as ops
import cutlass_ops.compat as cutlass_cppgen
from cutlass_ops.compat import LayoutType, Tensor, epilogue
from cutlass_ops.compat.tensors import Layout

M, N = 8, 12
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    """`run` chooses its kernels, and then fills the buffers from `reference`."""

    def run(self, *, out, **arguments):
        self.lower(out=out, **arguments)
        for name, result in self.reference(out=out, **arguments).items():
            out[name][...] = result

    monkeypatch.setattr(ops.Gemm, "run", run)


def values(*shape):
    return RANDOM.integers(-4, 5, shape).astype(np.float32)


def traced(function, accum=(M, N), **shapes):
    examples = {name: Tensor(element="f32", shape=s, layout_tag=LayoutType.RowMajor) for name, s in shapes.items()}
    return epilogue.trace(function, {"accum": values(*accum), **examples})


def run(visitor, accum, **visitor_args):
    plan = cutlass_cppgen.Gemm(element=np.float32, cc=80)
    plan.epilogue_visitor = visitor
    plan.run(accum, np.eye(accum.shape[-1], dtype=np.float32), visitor_args=visitor_args)


def evaluated(function, accum, outputs, **inputs):
    given = inputs | {name: np.full(shape, np.nan, np.float32) for name, shape in outputs.items()}
    run(epilogue.trace(function, {"accum": accum, **given}), accum, **given)
    return [given[name] for name in outputs]


def heads(accum, bias, R):
    split = epilogue.reshape(accum + R, new_shape=(2, M, 3, 4)) + bias
    D = epilogue.permute(split, indices=(0, 2, 1, 3))
    return D


def merged(accum, bias, R):
    D = epilogue.reshape(epilogue.permute(accum * R, indices=(0, 2, 1)), new_shape=(-1, M)) - epilogue.reshape(
        R, (24, M)
    )
    return D


def there_and_back(accum, bias, R):
    D = epilogue.permute(epilogue.permute(accum, (2, 0, 1)) * epilogue.reshape(bias, (N, 1, 1)), (1, 2, 0)) + accum
    return D


def test_layout_operations_move_into_strides():
    accum, inputs = values(2, M, N), {"bias": values(3, 4), "R": values(2, M, N)}
    assert (evaluated(there_and_back, accum, {"D": (2, M, N)}, **inputs)[0] == there_and_back(accum, **inputs)).all()
    assert (evaluated(merged, accum, {"D": (24, M)}, **inputs)[0] == merged(accum, **inputs)).all()
    D = np.empty((2, M, 3, 4), np.float32).transpose(0, 2, 1, 3)
    run(epilogue.trace(heads, {"accum": accum, "D": D, **inputs}), accum, D=D, **inputs)
    assert (heads(accum, **inputs) == D).all()


def test_reshaping_strides_agrees_with_numpy():
    shapes = [(24,), (2, 12), (6, 4), (4, 6), (2, 3, 4), (3, 1, 8), (2, 2, 3, 2)]
    base = np.arange(48)
    for before, after in itertools.product(shapes, repeat=2):
        for order, step in itertools.product(itertools.permutations(range(len(before))), (1, 2)):
            array = base[: 24 * step : step].reshape(before).transpose(order)
            layout = Layout(array.shape, tuple(stride // 8 for stride in array.strides)).reshaped(after)
            assert (layout is not None) == np.shares_memory(array.reshape(after), base)
            if layout is not None:
                view = np.lib.stride_tricks.as_strided(base, after, [8 * stride for stride in layout.strides])
                assert (view == array.reshape(after)).all()


@pytest.mark.parametrize(
    ("shape", "dim", "buffer", "axes"),
    [
        ((3, M, N), [0, 1], (N,), (0, 1)), ((3, M, N), [0, 2], (M, 1), (0, 2)), ((3, M, N), [0, 2], (M,), (0, 2)),
        ((3, M, N), [2], (3, M, 1), 2), ((3, M, N), [1], (3, N), 1), ((3, M, N), [1, 2], (3, 1, 1), (1, 2)),
        ((3, M, N), [0, 1, 2], (1,), None), ((3, M, N), None, (M, 1), (0, 2)), ((3, 1, N), [0, 1], (N,), (0, 1)),
        ((M, N), [0, 1], (N,), 0), ((M, N), [0, 1], (1,), None), ((M, N), [0, 2], (M, 1), 1), ((M, N), -1, (M,), 1),
        ((M, M), [1], (M, 1), 1), ((M, M), [0], (M,), 0), ((M, M), [0, 1], (M,), 0), ((1, N), [0], (N,), 0),
    ],
)  # fmt: skip
def test_reductions(shape, dim, buffer, axes):
    def function(accum):
        total = sum(accum, dim=dim)
        largest = max(accum - 9, dim=dim)
        return total, largest

    accum = values(*shape)
    total, largest = evaluated(function, accum, {"total": buffer, "largest": buffer})
    assert (total.ravel() == accum.sum(axes).ravel()).all()
    assert (largest.ravel() == (accum - 9).max(axes).ravel()).all()


def test_outputs_are_named_by_their_variables_and_parameters_may_have_any_name():
    def function(A, accum, out, unused, D):
        F = accum * A
        F += out
        same = F
        D = -F + D
        return same, D, F

    accum, D, out = values(M, N), values(M, N), values(N)
    given = {"A": 2.0, "out": out, "unused": 1.0, "D": D.copy(), "F": values(M, N), "same": values(M, N)}
    run(epilogue.trace(function, {"accum": accum, **given}), accum, **given)
    F = accum * 2 + out
    assert (given["F"] == F).all() and (given["same"] == F).all() and (given["D"] == D - F).all()


def test_the_vocabulary_hides_other_functions_of_its_names():
    from torch import max, relu

    def function(accum):
        top = max(relu(accum), dim=[0, 1])
        return top

    accum = values(M, N)
    assert evaluated(function, accum, {"top": (1,)})[0] == accum.max()


@pytest.mark.parametrize("function", ["def f(accum):\n    D = relu(accum)\n    return D", lambda accum: relu(accum)])
def test_a_text_or_a_lambda(function):
    accum = values(M, N)
    assert (evaluated(function, accum, {"D": (M, N)})[0] == accum.clip(0)).all()


def test_the_example_says_how_a_vector_broadcasts_at_any_size():
    visitor = traced(lambda accum, v: accum + v, v=(M, 1), D=(M, N))
    accum, v, D = values(16, 16), values(16), values(16, 16)
    run(visitor, accum, v=v, D=D)
    assert (accum + v[:, None] == D).all()


def test_an_integer_output_is_rounded_to_the_nearest():
    accum, D = values(M, N), np.zeros((M, N), np.int8)
    run(epilogue.trace(lambda accum: accum * 0.4, {"accum": accum, "D": D}), accum, D=D)
    assert (np.round(accum * 0.4) == D).all()


def test_construct_and_print_show_the_visitor():
    plan = cutlass_cppgen.Gemm(element="f16", layout_A=LayoutType.ColumnMajor, cc=90)
    plan.epilogue_visitor = traced(lambda accum, v: tanh(accum + v), (2, 256, 256), v=(256,), D=(2, 256, 256))
    assert "tanh" in str(plan.epilogue_visitor) and "tanh" in plan.construct().rt_module.emit()
    with pytest.raises(ops.UnsupportedError, match="visitor's operands"):
        cutlass_cppgen.emit.pytorch(plan.construct(), "m", 90, jit=True)
    plan.activation = "relu"
    assert plan.epilogue_visitor is None and "tanh" not in plan.construct().rt_module.emit()


def unnamed(accum):
    return accum + 1, accum


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (lambda acc: acc, {}, "no parameter called `accum`"),
        (lambda accum, v: accum + v, {}, "takes 'v'"),
        (unnamed, {}, "distinct variables"),
        ("def f(accum):\n F = accum\n return F", {}, "returns 'F'"),
        ("D = accum", {}, "does not define"),
        (lambda accum: erf(accum), {}, "may use arithmetic and gelu"),
        (lambda accum: accum if accum else 0, {}, "cannot decide"),
        (lambda accum: max(accum, 0.0), {}, "maximum"),
        (lambda accum: accum + np.ones(N), {}, "not among its parameters"),
        (lambda accum: accum - max(accum, dim=[1]), {}, "not used further"),
        (lambda accum: sum(accum, dim=[0]), {"D": (M, 1)}, "does not fit"),
        (lambda accum: sum(accum, dim=[1]), {"accum": (M, M), "D": (M,)}, "either its rows or its columns"),
        (lambda accum: sum(accum, dim=[0]), {"accum": (2, M, N), "D": (M, N)}, "A fused reduction runs over"),
        (lambda accum, v: accum + v, {"v": (M,)}, r"v of shape \(8,\), which do not broadcast"),
        (lambda accum, v: accum + v, {"v": (2, M, N)}, "enlarges"),
        (lambda accum: accum, {"D": (N, M)}, "the epilogue makes it"),
        (lambda accum: reshape(accum, (5, -1)), {}, "cannot turn"),
        (lambda accum: permute(accum, (0, 0)), {}, "not an order"),
        (lambda accum: accum + permute(accum, (1, 0)), {"accum": (M, M), "D": (M, M)}, "rearranged copy"),
        (lambda accum, v: reshape(accum, (M, 3, 4)) + v, {"v": (3, 1), "D": (M, 3, 4)}, "without a copy"),
    ],
)
def test_trace_refuses(function, shapes, message):
    with pytest.raises(ops.Error, match=message):
        traced(function, **{"D": (M, N), **shapes})


def test_a_call_that_does_not_fit_writes_nothing():
    visitor, D = traced(lambda accum, v: accum + v, v=(N,), D=(M, N)), np.zeros((M, N), np.float32)
    for given, message in [({}, "needs 'v'"), ({"v": values(M)}, "do not broadcast"), ({"v": "x"}, "v is a str")]:
        with pytest.raises(ops.Error, match=message):
            run(visitor, values(M, N), D=D, **given)
    assert not D.any()


def test_a_visitor_is_its_own_reference():
    def function(accum, bias):
        D = relu(accum + bias)
        top = max(D, dim=[0])
        return D, top

    visitor, accum, bias = traced(function, bias=(N,), D=(M, N), top=(N,)), values(M, N), values(N)
    D, top = visitor(accum=accum, bias=bias)
    np.testing.assert_array_equal(D, np.maximum(accum + bias, 0))
    np.testing.assert_array_equal(top, D.max(0))
