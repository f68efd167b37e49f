"""The row kernel, with each way in which its threads share a row."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.layers import BF16, F64, arguments, assert_trains_as_closely_as_eager, normal


def normed(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], scale, shift), x.softmax(-1)


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 2), (5000, 24), (3001, 768), (700, 1001), (900, 4096), (300, 12288), (280, 20003)]
)
def test_norms_and_their_gradients(rows, columns):
    assert_trains_as_closely_as_eager(normed, arguments([(rows, columns), (columns,), (columns,)]))


def test_rows_that_are_padded_transposed_or_in_several_axes():
    for x in (normal(70, 1008)[:, :1001], normal(264, 70).T, normal(6, 9, 5, 264).transpose(0, 2)):
        assert_trains_as_closely_as_eager(normed, [x, normal(x.shape[-1]), normal(x.shape[-1])])


@pytest.mark.parametrize("dtype", [BF16, F64, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", [(3, 5), (9001, 264), (50, 17000)])
def test_sums_and_extrema_along_either_axis_are_exact(dtype, shape):
    def reductions(x):
        wide = x.float() if x.dtype is BF16 else x
        return wide.sum(0), x.amax(0), wide.sum(1), x.amin(1), x == x.amax(1, keepdim=True)

    x = torch.randint(-3, 4, shape, device="cuda").to(dtype)
    for each in (x, x.T.contiguous().T):
        torch.testing.assert_close(ops.jit(reductions)(each), reductions(each), rtol=0, atol=0)
