"""`Elementwise` over ranks, strides, alignments and types."""

import math
import random
import threading

import numpy as np
import pytest
import torch

import cutlass_ops as ops
from cutlass_ops.epilogues import column_index, row_index
from tests.gpu.support import DEVICE, E4M3, E5M2, Guarded, assert_matches, launched, normal, quarters, widened
from tests.vocabulary import FLOAT_CASES

COPY = ops.Elementwise(lambda x: x)
TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, E4M3, E5M2)
TYPES += (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def scattered(rng, shape, dtype):
    """A view with a random order of axes, random gaps and a random start, and the buffer of 7s that it lies in."""
    order = sorted(range(len(shape)), key=lambda dim: rng.random() if rng.random() < 0.4 else dim / len(shape))
    strides, reach = [0] * len(shape), rng.choice([1, 1, 1, 1, 2])
    for dim in reversed(order):
        strides[dim] = reach
        reach = reach * shape[dim] + rng.choice([0, 0, 3, -reach * shape[dim] % 8])
    start = rng.choice([0, 0, 0, 1, 4])
    buffer = torch.full((reach + start + 16,), 7, device=DEVICE, dtype=dtype)
    return buffer.as_strided(shape, strides, start), buffer


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_strides(seed):
    rng = random.Random(seed)
    plan = ops.Elementwise(lambda x, y, scale: {"sum": x * scale + y, "difference": x - y})
    for _ in range(12):
        shape = [rng.choice([1, 2, 3, 8, 16, 37, 64, 136]) for _ in range(rng.randint(0, 5))]
        while math.prod(shape) > 2**20:
            shape.pop()
        smaller = [rng.choice([1, extent, extent]) for extent in shape[rng.randint(0, min(len(shape), 1)) :]]
        x, y = (scattered(rng, s, torch.float16)[0].copy_(quarters(*s) if s else 0.25) for s in (shape, smaller))
        (first, around), (second, beside) = scattered(rng, shape, torch.float16), scattered(rng, shape, torch.float32)
        plan.run(x, y, 2.0, out={"sum": first, "difference": second})
        layout = [(t.shape, t.stride(), t.storage_offset()) for t in (x, y, first, second)]
        assert torch.equal(first, x * 2 + y) and torch.equal(second, (x - y).float()), layout
        assert (around != 7).sum() == (beside != 7).sum() == math.prod(shape), layout


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_copies_and_transposes_are_exact(dtype):
    bits = torch.randint(0, 2 if dtype == torch.bool else 256, (144, 208 * dtype.itemsize), device=DEVICE)
    x = bits.to(torch.uint8).view(dtype)
    x = torch.where(x.double().isfinite(), x.double(), 1).to(dtype) if dtype.is_floating_point else x
    for source in (x, x.T, x[:139, :201].T):
        copy = COPY.run(source)
        assert copy.dtype == dtype and copy.is_contiguous()
        assert torch.equal(copy.view(torch.uint8), source.contiguous().view(torch.uint8))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_fp8_value_and_every_rounding_to_one(dtype):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)
    assert_matches(COPY.run(codes, out=torch.empty(256, device=DEVICE)), codes.double(), 0)
    halves = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(torch.float16)
    largest = torch.finfo(dtype).max
    rounded = COPY.run(halves, out=torch.empty(2**16, device=DEVICE, dtype=dtype))
    assert_matches(rounded.float(), halves.float().clamp(-largest, largest).to(dtype).double(), 0)


@pytest.mark.parametrize(
    ("view", "name"),
    [
        (lambda x: x, "vectors_of_8"),
        (lambda x: x[:, :61], "vectors_of_8"),
        (lambda x: x[:, 4:], "vectors_of_4"),
        (lambda x: x[:, 1:], "vectors_of_8"),  # It loads single elements.
        (lambda x: x.T, "tiles_of_8"),
    ],
)
def test_the_widest_access_that_fits(view, name):
    x = view(normal(72, 64))
    out = Guarded(x.shape, x.dtype, pad=-x.shape[1] % 8)
    assert launched(lambda: COPY.run(x, out=out.tensor)) == [f"cutlass_ops_elementwise_{name}"]
    assert torch.equal(out.tensor, x)
    out.assert_intact()


def test_more_transposed_operands_than_shared_memory_holds():
    def total(*terms):
        return sum(term.T for term in terms)

    terms = [quarters(100, 72, dtype=torch.float32) for _ in range(5)]
    assert torch.equal(ops.Elementwise(total).run(*terms), total(*terms))


@pytest.mark.parametrize("transposed", [False, True])
def test_in_place(transposed):
    x, y = quarters(136, 200), quarters(200, 136).T if transposed else quarters(136, 200)
    expected = x + y, x - y
    ops.Elementwise(lambda x, y: (x + y, x - y)).run(x, y, out=(x, y))
    assert torch.equal(x, expected[0]) and torch.equal(y, expected[1])


def test_partial_overlap_is_refused_before_anything_is_written():
    x = quarters(64, 64)
    before = x.clone()
    for source, out in ((x.view(-1)[:-1], x.view(-1)[1:]), (x.T, x), (x[:1].expand(64, 64), x)):
        with pytest.raises(ops.OperandError, match="shares memory"):
            COPY.run(source, out=out)
    assert torch.equal(x, before)


def test_positions_pairs_and_numbers():
    def function(x, step, flag):
        position = row_index(x) * step + column_index(x)
        return torch.where((position[..., 0::2] % 3 == 0) == flag, x[..., 0::2], x[..., 1::2] / x.shape[-1]).mT

    plan = ops.Elementwise(function)
    for shape, step, flag in (((3, 40, 64), 5, True), ((3, 24, 128), -2, False)):
        x = quarters(*shape)
        assert torch.equal(plan.run(x, step, flag=flag), function(x, step, flag))


def test_every_operation_agrees_with_the_reference():
    plan = ops.Elementwise(lambda x, y: {name: case(x, y) for name, case in FLOAT_CASES.items()})
    x, y = normal(33, 40, dtype=torch.float64), normal(40, dtype=torch.float64).expand(33, 40)
    expected = plan.reference(x, y)
    for name, actual in plan.run(x, y).items():
        assert_matches(actual, widened(expected[name]), 1e-12)


def test_more_than_two_to_the_32_elements():
    rows, columns = 2**16 + 8, 2**16 + 24
    a, b = ((torch.arange(n, device=DEVICE) % 61).to(torch.int8) for n in (rows, columns))
    out = torch.zeros(rows, columns, device=DEVICE, dtype=torch.int8)
    ops.Elementwise(lambda a, b: a[:, None] + b).run(a, b, out=out)
    assert torch.equal(out[-3:], a[-3:, None] + b) and torch.equal(out[:, -1], a + b[-1])
    back = COPY.run(out.T)
    assert torch.equal(back[-3:], b[-3:, None] + a) and torch.equal(back[:, -1], b + a[-1])


def test_a_repeated_call_follows_its_numbers_and_is_checked_again():
    plan, x = ops.Elementwise(lambda x, y: x / y), torch.ones(72, device=DEVICE)
    out = torch.empty(64, device=DEVICE)
    for y, expected in ((2.0, 0.5), (4.0, 0.25), (2.0, 0.5), (0.0, math.inf), (-0.0, -math.inf)):
        version = out._version
        assert (plan.run(x[:64], y, out=out) == expected).all() and out._version > version
    for _ in range(2):
        with pytest.raises(ops.OperandError, match="shares memory"):
            plan.run(x[:64], 2.0, out=x[8:])


def test_empty_tensors_launch_nothing():
    assert COPY.run(quarters(0, 5)).shape == (0, 5) and COPY.lower(quarters(5, 0)).kernels == []


def test_numpy_arrays_with_negative_strides():
    x = np.arange(60, dtype=np.float32).reshape(6, 10)[::-1, ::2]
    np.testing.assert_array_equal(ops.Elementwise(np.negative).run(x), -x)


def test_negative_strides_on_the_device():
    x = quarters(6, 16)
    flipped = ops.from_pointer(x.data_ptr() + x.nbytes - 2, x.shape, x.dtype, (-16, -1))
    assert torch.equal(COPY.run(flipped, out=torch.empty_like(x)), x.flip(0, 1))


def test_streams_graphs_and_a_thread_without_a_context():
    x, out, stream = quarters(64, 64), quarters(64, 64), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        x.fill_(3)
    COPY.run(x, out=out, stream=stream)
    stream.synchronize()
    assert (out == 3).all()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = COPY.run(x)
    x.fill_(4)
    graph.replay()
    assert (y == 4).all()

    raw = [ops.from_pointer(t.data_ptr(), t.shape, t.dtype) for t in (x, out)]
    thread = threading.Thread(target=lambda: COPY.run(raw[0], out=raw[1]))
    thread.start()
    thread.join()
    assert (out == 4).all()
