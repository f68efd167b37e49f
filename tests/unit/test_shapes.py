"""Reshapes, slices, joins and indices in `@ops.jit`, on a GPU if there is one and otherwise through `reference`."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests import stand_in
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.layers import (
    BF16,
    F64,
    arguments,
    assert_as_close_as_eager,
    assert_matches_pytorch,
    assert_trains_as_closely_as_eager,
    launch_count,
    normal,
)
from tests.unit.test_properties import assert_stays_inside_its_memory

pytestmark = pytest.mark.usefixtures("launches")


def assigns(x, rows):
    y = x.clone()
    y[1:3, :, 2:7] = x[:2, :, :5] * 2
    y[0] *= 3
    y[..., 0::2] += 1
    y.view(-1)[5:9] = 0
    return y


CASES = {
    "view": lambda x, rows: (x * 2).view(-1, 24) + x.flatten(1)[:1, :24],
    "merging what is transposed": lambda x, rows: (x.mT.reshape(4, -1), (x + 1).transpose(0, 1).flatten()),
    "unflatten": lambda x, rows: x.unflatten(-1, (2, -1)).softmax(-1).flatten(-2),
    "slices": lambda x, rows: (x[1:, ::4, -3:] * x[:-1, 1:3, 2:100:2], x[3:1], x[-1, None, ..., 2]),
    "halves and a half": lambda x, rows: (F.glu(x, 1), x[..., :4].exp(), x[:, 1::2]),
    "split": lambda x, rows: (*x.split(3, -1), *x.sin().split([1, 0, 5], 1)[::2], x.chunk(3)[1]),
    "unbind": lambda x, rows: math.prod(x.unbind()) + x.narrow(0, -2, 1) + x.select(0, 1),
    "cat": lambda x, rows: torch.cat([x, x[..., :3].cos(), rows[..., :1, None].expand(-1, 6, 1)], -1).sum(0),
    "stack": lambda x, rows: (torch.stack([x, -x], -1), torch.stack([x.sum(0), x.amax(0)])),
    "repeat": lambda x, rows: (x.repeat(2, 1, 1, 2), x.repeat_interleave(3, -1)),
    "assigning": assigns,
    "rows": lambda x, rows: (x[rows - 2], x.exp()[:, rows, 1:] * 2, x.index_select(2, rows[0])),
    "embedding": lambda x, rows: F.layer_norm(F.embedding(rows, x[0], padding_idx=-5), (8,)) @ x[0].T,
    "gather": lambda x, rows: (
        x[:, 0].gather(-1, rows),
        x[..., 0].cos().gather(1, rows[:, :1]),
        x[:, :5, 0].gather(0, rows),
    ),
    "argmax": lambda x, rows: (x.argmax(-1), x.round().argmin(1, keepdim=True), x.argmax(), rows.argmax(0), x * 1),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(name):
    torch.manual_seed(0)
    x, rows = normal(4, 6, 8, dtype=F64), torch.randint(4, (4, 5), device=DEVICE)
    function = ops.jit(lambda x, rows: CASES[name](x, rows))
    assert_matches_pytorch(function.__wrapped__, x, rows)
    for each in (x, x.mT.contiguous().mT)[: 1 if name in ("view", "assigning") else 2]:
        torch.testing.assert_close(function(each, rows), CASES[name](each, rows))
    if DEVICE == "cpu":
        with stand_in.installed() as driver:
            assert_stays_inside_its_memory(function.lower(x, rows)._spec, driver)


def test_a_reshape_of_an_operand_or_of_a_result_takes_no_kernel():
    function = lambda x, w: (x.view(-1, 64) @ w).relu().view(3, 40, 4, 16)  # noqa: E731
    given = arguments([(3, 40, 64), (64, 64)])
    assert launch_count(function, *given) == 1
    assert_as_close_as_eager(function, given, ops.jit(function)(*given))


def test_one_function_follows_its_sizes():
    function = ops.jit(lambda x, table: x[:, :4] * table[: x.shape[0], -4:] + x.reshape(-1, 2).sum())
    for rows, columns in ((3, 8), (1, 4), (6, 6), (12, 10)):
        given = normal(rows, columns, dtype=F64), normal(12, 8, dtype=F64)
        torch.testing.assert_close(function(*given), function.__wrapped__(*given))


def test_a_part_of_a_parameter_is_written():
    def function(cache, x):
        cache[:, 2:5] = x[None]
        cache.view(-1)[0] = 7

    cache, x = normal(4, 8), normal(4, 3)
    function(expected := cache.clone(), x)
    ops.jit(function)(cache, x)
    assert torch.equal(cache, expected)


def test_a_position_out_of_range_reads_nan_and_adds_nothing():
    table, rows = normal(5, 300).requires_grad_(), torch.tensor([5, 4, -1, 2**40, 4], device=DEVICE)
    found = ops.jit(lambda table, rows: F.embedding(rows, table))(table, rows)
    assert found.isnan().all(1).tolist() == [True, False, True, True, False]
    found.backward(torch.ones_like(found))
    assert table.grad.unique(dim=1).T.tolist() == [[0, 0, 0, 0, 2]]


def test_the_gradient_of_a_large_embedding_that_is_tied():
    def function(table, rows):
        return F.linear(F.embedding(rows, table), table)

    assert_trains_as_closely_as_eager(
        function, [normal(1000, 264), (torch.rand(3, 700, device=DEVICE) ** 4 * 1000).long()]
    )


def test_an_epilogue_indexes_reshapes_and_slices_its_operands():
    def epilogue(accum, table, rows, bias):
        return accum + table[rows] + bias.view(-1)[8:80]

    a, b, table, bias = arguments([(100, 64), (64, 72), (9, 72), (10, 8)])
    operands = {"table": table, "rows": torch.randint(-9, 9, (100,), device=DEVICE), "bias": bias}
    for api in (None, 2):
        assert_close(ops.Gemm(epilogue=epilogue, api=api).run(a, b, **operands), epilogue(a @ b, **operands), 0.03)


def _doubles_its_gate(accum):
    gate, _ = accum.chunk(2, -1)
    gate *= 2
    return accum + 1


@pytest.mark.parametrize(
    "epilogue",
    [
        _doubles_its_gate,
        lambda x: {"D": x[:, :4], "one": x[:, 5], "some": x[:, 1::2][:, ::2], "last": x.chunk(4, -1)[3].T, "all": x},
    ],
)
def test_an_epilogue_returns_and_changes_some_of_its_columns(epilogue):
    a, b = (torch.randint(-2, 3, shape, device=DEVICE).to(BF16) for shape in ((70, 16), (16, 160)))
    assert_close(ops.Gemm(epilogue=epilogue).run(a, b), epilogue(a @ b), 0)


@pytest.mark.parametrize("api", [None, 2])
@pytest.mark.parametrize("dtype", [BF16, torch.int8])
def test_an_epilogue_returns_logsumexp_argmax_and_gather(api, dtype):
    def epilogue(accum, target):
        found = {"lse": accum.logsumexp(-1), "own": accum.gather(-1, target), "best": accum.argmax(-1)}
        return found | {"worst": accum.argmin(-2, keepdim=True)}

    a, b = (torch.randint(-2, 3, shape, device=DEVICE).to(dtype) for shape in ((2, 150, 32), (1000, 32)))
    target = torch.randint(1000, (2, 150, 1), device=DEVICE)
    found = ops.Gemm(epilogue=epilogue, api=api).run(a, b.T, target=target)
    torch.testing.assert_close(found, epilogue(a.float() @ b.float().T, target), check_dtype=False)


def test_an_epilogues_logsumexp_and_argmax_of_special_values():
    rows = [[-math.inf] * 3, [1, math.inf, math.inf], [0, math.nan, math.inf], [60000] * 3, [-0.0, 0.0, -1]]
    values, zeros = torch.tensor(rows, device=DEVICE), torch.zeros(8, 8, device=DEVICE, dtype=BF16)
    epilogue = lambda accum, x: {"lse": (accum + x).logsumexp(-1), "best": (accum + x).argmax(-1)}  # noqa: E731
    assert_close(ops.Gemm(epilogue=epilogue).run(zeros[:5], zeros[:, :3], x=values), epilogue(0, values), 1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.view(5, -1), "reshapes 32 elements"),
        (lambda x: x[4], "position 5"),
        (lambda x: x.split([3, 3], 1), "add up to 6"),
        (lambda x: torch.cat([x, x.T]), "extents 4 and 8"),
        (lambda x: x[x > 0], "select by a mask"),
        (lambda x: x[x], "must hold integers"),
        (lambda x: x[:, ::-1], "must be positive"),
        (lambda x: x.gather(1, x[:2].long()), "extent of 2"),
        (lambda x: x.mT.reshape(-1).zero_(), "may or may not be x itself"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ops.Error, match=f"(?s){message}.*test_shapes.py"):
        ops.jit(function)(normal(4, 8))
