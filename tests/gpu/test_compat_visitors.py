"""Visitors written for cutlass_cppgen. None of them imports its vocabulary."""

# ruff: noqa: F821

import pytest
import torch

import cutlass_ops.compat as cutlass_cppgen
from cutlass_ops.compat.backend.evt import Tensor
from tests.gpu.support import Guarded, assert_matches, product, quarters, require_hopper

ROW = cutlass_cppgen.LayoutType.RowMajor
L, M, N, K = 6, 136, 72, 64


def planned(function, visitor_args, shape, cc=80):
    examples = {"accum": Tensor(element=torch.float32, shape=shape, layout_tag=ROW), **visitor_args}
    plan = cutlass_cppgen.op.Gemm(element=torch.float16, layout=ROW, element_accumulator=torch.float32, cc=cc)
    plan.epilogue_visitor = cutlass_cppgen.epilogue.trace(function, examples)
    return plan


def check(function, A, B, inputs, expected, cc=80):
    buffers = {name: Guarded(value.shape) for name, value in expected.items()}
    visitor_args = inputs | {name: buffer.tensor for name, buffer in buffers.items()}
    plan = planned(function, visitor_args, (*A.shape[:-1], N), cc)
    for _ in range(2):  # A reduction must not add to what the first call left.
        plan.run(A, B, inputs.get("C"), visitor_args["D"], visitor_args=visitor_args)
    for name, buffer in buffers.items():
        assert_matches(buffer.tensor, expected[name], slack=1e-5)
        buffer.assert_intact()


def mixed(accum, alpha, C, beta, aux, cbias, rbias):
    F = alpha * accum + (beta * C + aux)
    F_row_max = max(F, dim=[0, 1])
    E = relu(F + 1) + cbias + rbias
    E_col_sum = sum(E, dim=[0, 2])
    D = E + F
    return D, F, F_row_max, E_col_sum


@pytest.mark.parametrize("cc", [80, 90])
def test_broadcasts_outputs_and_reductions(cc):
    if cc == 90:
        require_hopper()
    A, B, C, aux = quarters(L, M, K), quarters(L, K, N), quarters(L, M, N), quarters(L, M, N)
    cbias, rbias = quarters(M, 1), quarters(N)
    F = 0.5 * product(A, B) + 2 * C + aux
    E = (F + 1).relu() + cbias + rbias
    expected = {"D": E + F, "F": F, "F_row_max": F.amax((0, 1)), "E_col_sum": E.sum((0, 2))[:, None]}
    check(mixed, A, B, {"alpha": 0.5, "C": C, "beta": 2.0, "aux": aux, "cbias": cbias, "rbias": rbias}, expected, cc)


def test_the_rest_of_the_vocabulary():
    def function(accum, C):
        D = multiply_add(tanh(accum), sigmoid(C), exp(minimum(accum, 1.0))) / maximum(identity(C), 2)
        D += silu(accum) - hardswish(C) * gelu(accum)
        largest = max(D - 100, dim=[0, 1, 2])
        return D, largest

    A, B, C = quarters(M, K), quarters(K, N), quarters(M, N)
    x, c, nn = product(A, B), C.double(), torch.nn.functional
    D = (x.tanh() * c.sigmoid() + x.clamp(max=1).exp()) / c.clamp(min=2) + nn.silu(x) - nn.hardswish(c) * nn.gelu(x)
    check(function, A, B, {"C": C}, {"D": D, "largest": (D - 100).max().view(1)})


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2)])
def test_permute(order):
    def function(accum, alpha, C):
        F = alpha * accum
        D = permute(F, indices=order) + C
        return D, F

    A, B = quarters(L, M, K), quarters(L, K, N)
    F = 2 * product(A, B)
    C = quarters(*F.permute(order).shape)
    check(function, A, B, {"alpha": 2.0, "C": C}, {"D": F.permute(order) + C, "F": F})


def test_reshape():
    def function(accum, rows, per_head):
        D = reshape(accum + reshape(rows, new_shape=(M, 1)), new_shape=(2, 3, M, N)) + per_head
        return D

    A, B, rows, per_head = quarters(L, M, K), quarters(L, K, N), quarters(17, 8), quarters(2, 3, 1, N)
    D = (product(A, B) + rows.view(M, 1)).view(2, 3, M, N) + per_head
    check(function, A, B, {"rows": rows, "per_head": per_head}, {"D": D})


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_arrays_of_other_libraries(library):
    def function(accum, rows):
        D = permute(accum + reshape(rows, new_shape=(M, 1)), indices=(1, 0))
        return D

    arrays = pytest.importorskip(library)
    A, B, rows = quarters(M, K), quarters(K, N), quarters(17, 8)
    a, b, r = (arrays.asarray(tensor.cpu().numpy()) for tensor in (A, B, rows))
    visitor_args = {"rows": r, "D": arrays.zeros((N, M), "float32")}
    planned(function, visitor_args, (M, N)).run(a, b, visitor_args=visitor_args)
    assert_matches(torch.tensor(visitor_args["D"].tolist()), (product(A, B) + rows.view(M, 1)).T.cpu())
