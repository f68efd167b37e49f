"""Calls of every plan that Hypothesis draws, each with its result in PyTorch.

A family fixes what would make a new kernel: its types, tile, layouts and alignment. Sizes, strides, addresses,
batches, groups and geometries are drawn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import cutlass_ops as ops
from cutlass_ops import Tile
from tests.convolutions import KINDS, Geometry, channels_last
from tests.exports import elastic, swiglu

_GUARD = 256
_EDGES = (0, 1, 2, 7, 8, 9, 31, 63, 64, 65, 127, 128, 129, 255, 256, 257)
_BATCHES = (((), ()), ((), ()), ((3,), (3,)), ((2,), ()), ((), (5,)), ((2, 1), (3,)), ((0,), ()), ((1,), (2, 2)))
"""Of A and of B."""


def seeded(count):
    """The same cases in every run."""
    checks = list(HealthCheck)
    return settings(max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=checks)


class Drawing:
    """Aligned tensors suit TMA. The others start at an odd element, so that any size gives them one alignment."""

    def __init__(self, data, device, is_aligned):
        self.draw, self.device, self._unit = data.draw, device, 8 if is_aligned else 1
        torch.manual_seed(0)

    def among(self, *values):
        return self.draw(st.sampled_from(values))

    def size(self, most=400, least=0):
        return self.draw(st.sampled_from([n for n in _EDGES if least <= n <= most]) | st.integers(least, most))

    def line(self, most=400, least=0):
        """The size of an axis that is contiguous in some tensor."""
        return -(-self.size(most, least) // self._unit) * self._unit

    def output(self, *shape, order=None, dtype=torch.float16):
        """Full of NaN, with more of it around and between its lines. `order` lists the axes from the outermost."""
        strides, reach = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = reach
            reach = reach * max(shape[axis], 1 if reach > 1 else self._unit) + self._unit * self.among(0, 0, 1, 5)
        start = _GUARD + 8 * self.among(0, 1, 3) + (self._unit == 1)
        buffer = torch.full((start + reach + _GUARD,), torch.nan, dtype=dtype, device=self.device)
        return buffer.as_strided(shape, strides, start)

    def input(self, *shape, **keywords):
        """Reading past its ends brings NaN into the result."""
        tensor = self.output(*shape, **keywords)
        return tensor.copy_(torch.randn(shape, device=self.device))

    def matrices(self, make, *shape, letter="N"):
        """N is row-major, and T column-major."""
        *batch, rows, columns = range(len(shape))
        return make(*shape, order=(*batch, rows, columns) if letter == "N" else (*batch, columns, rows))


class Call(NamedTuple):
    plan: Any
    operands: dict
    """With the buffers of the results."""
    results: list
    formula: Callable
    """The results in PyTorch, from a function that converts each input. NaN stands where nothing is written."""

    def exact(self):
        return self.formula(torch.Tensor.double)

    def peer(self):
        """In the operands' own types, and so by cuBLAS or cuDNN on a GPU."""
        return self.formula(lambda tensor: tensor)


def _factors(d, layouts, most_k=400, widening=1):
    """`layouts` has a letter for each of A, B and D."""
    a, b, result = layouts
    m = d.line() if "T" in (a, result) else d.size()
    k = d.line(most_k) if a == "N" or b == "T" else d.size(most_k)
    n, (batch_a, batch_b) = d.line(), d.among(*_BATCHES)
    A, B = d.matrices(d.input, *batch_a, m, k, letter=a), d.matrices(d.input, *batch_b, k, widening * n, letter=b)
    return A, B, (*torch.broadcast_shapes(batch_a, batch_b), m, n)


def _stock(plan, layouts, d, most_k=400):
    A, B, shape = _factors(d, layouts, most_k)
    C, D = (d.matrices(make, *shape, letter=layouts[2]) for make in (d.input, d.output))
    bias, alpha, beta = d.input(shape[-1]), d.among(1.0, -0.5), d.among(0.0, 2.0)
    operands = {"A": A, "B": B, "C": C, "D": D, "alpha": alpha, "beta": beta, "bias": bias}
    return Call(plan, operands, [D], lambda to: [alpha * (to(A) @ to(B)) + beta * to(C) + to(bias)])


def _elastic(tile, layouts, d):
    step = 32 if layouts[2] == "N" else 16
    return _stock(elastic(tile, d.among(*range(tile.n, tile.n // 4, -step))), layouts, d)


def _gated(plan, d):
    A, B, shape = _factors(d, "NTN", most_k=100, widening=2)
    D = d.output(*shape)
    return Call(plan, {"A": A, "B": B, "D": D}, [D], lambda to: [swiglu(to(A) @ to(B))])


def _two_weights(plan, d):
    m, n, k = d.size(), d.line(), d.line()
    A, D = d.input(m, k), d.output(m, n)
    gate, up = (d.matrices(d.input, k, n, letter="T") for _ in range(2))
    return Call(plan, {"A": A, "B": (gate, up), "D": D}, [D], lambda to: [F.silu(to(A) @ to(gate)) * (to(A) @ to(up))])


def _with_sums(accum, scale):
    y = accum * scale + 1
    return {"D": y, "rows": y.sum(-1), "columns": y.sum(-2)}


def _reductions(plan, d):
    A, B, (*batch, m, n) = _factors(d, "NTN", most_k=100)
    scale, f32 = d.input(m, 1), torch.float32
    out = {"D": d.output(*batch, m, n), "rows": d.output(*batch, m, dtype=f32)}
    out["columns"] = d.output(*batch, n, dtype=f32)
    operands = {"A": A, "B": B, "scale": scale, "out": out}
    return Call(plan, operands, [*out.values()], lambda to: [*_with_sums(to(A) @ to(B), to(scale)).values()])


def _lists(plan, d):
    sizes = [(d.size(200), d.line(200), d.line(200)) for _ in range(d.size(7))]
    A, B = [d.input(m, k) for m, _, k in sizes], [d.input(n, k).T for _, n, k in sizes]
    D = [d.output(m, n) for m, n, _ in sizes]
    return Call(plan, {"A": A, "B": B, "D": D}, D, lambda to: [to(a) @ to(b) for a, b in zip(A, B, strict=True)])


def _spans(d, length):
    """Totals that may fall or overshoot, and the groups that they stand for."""
    ends = [d.draw(st.integers(-3, length + 3)) for _ in range(d.size(9, least=1))]
    ends = sorted(ends) if d.among(True, True, False) else ends
    edges = [min(max([0, *ends[:count]]), length) for count in range(len(ends) + 1)]
    return torch.tensor(ends, dtype=torch.int32, device=d.device), list(map(slice, edges, edges[1:]))


def _cut_rows(plan, d):
    rows, n, k = d.size(700), d.line(200), d.line(200)
    ends, spans = _spans(d, rows)
    A, B, D = d.input(rows, k), d.input(len(spans), n, k).mT, d.output(rows, n)

    def formula(to):
        products = [to(A[span]) @ to(b) for span, b in zip(spans, B, strict=True)]
        return [F.pad(torch.cat(products), (0, 0, 0, rows - spans[-1].stop), value=torch.nan) if n else to(D)]

    return Call(plan, {"A": A, "B": B, "D": D, "offsets": ends}, [D], formula)


def _cut_sums(plan, d):
    length, m, n = d.size(700), d.line(200), d.line(200)
    ends, spans = _spans(d, length)
    A, B, D = d.input(length, m).T, d.input(length, n), d.output(len(spans), m, n)
    operands = {"A": A, "B": B, "D": D, "offsets": ends}
    return Call(plan, operands, [D], lambda to: [torch.stack([to(A[:, span]) @ to(B[span]) for span in spans])])


def _conv(plan, kind, channels, d, groups=(1,)):
    def pair(*values):
        return d.among(*values), d.among(*values)

    taps, stride, padding, dilation = pair(3, 2, 5), pair(1, 1, 2, 3), pair(0, 1, 2), pair(1, 1, 2)
    least = (max((t - 1) * gap + 1 - 2 * pad, 1) for t, gap, pad in zip(taps, dilation, padding, strict=True))
    size, count = tuple(d.size(20, each) for each in least), d.among(*groups)
    geometry = Geometry(d.size(4), *(count * c for c in pair(*channels)), size, taps, stride, padding, dilation, count)
    (a, b, result), order = geometry.shapes(kind), (0, 2, 3, 1)
    A, B, D = d.input(*a, order=order), d.input(*b, order=order), d.output(*result, order=order)
    if kind == "wgrad" and groups == (1,):  # The 3.x kernel takes no gaps in the output's gradient.
        A = channels_last(A)
    operands = {"A": A, "B": B, "D": D, **geometry.keywords}
    return Call(plan, operands, [D], lambda to: [geometry.in_torch(kind, to(A), to(B))])


def _reduce(plan, d):
    parts, m, n = d.size(9), d.size(), d.line()
    partials, bias, D = d.input(parts, m, n, dtype=torch.float32), d.input(n), d.output(m, n)
    return Call(plan, {"partials": partials, "bias": bias, "D": D}, [D], lambda to: [to(partials).sum(0) + to(bias)])


def _blend(x, crossing, row, number):
    return F.silu(x) * crossing.mT + row * number


def _elementwise(plan, d):
    batch, m, n = d.size(5), d.line(200), d.line(200)
    x, crossing, row, out = d.input(batch, m, n), d.input(n, m), d.input(n), d.output(batch, m, n)
    operands = {"x": x, "crossing": crossing, "row": row, "number": 0.5, "out": out}
    return Call(plan, operands, [out], lambda to: [_blend(to(x), to(crossing), to(row), 0.5)])


def _layer(x, w, bias, out):
    out[...] = F.relu(F.linear(x, w, bias))
    return out


def _jit(plan, d):
    batch, m, n, k = d.size(3), d.size(), d.line(), d.line()
    x, w, bias, out = d.input(batch, m, k), d.input(n, k), d.input(n), d.output(batch, m, n)
    operands = {"x": x, "w": w, "bias": bias, "out": out}
    return Call(plan, operands, [out], lambda to: [F.relu(to(x) @ to(w).T + to(bias))])


class Family(NamedTuple):
    make: Callable
    api: int | None
    is_aligned: bool = True

    def draw(self, data, device):
        return self.make(Drawing(data, device, self.is_aligned))


_WHOLE_3X = {"api": 3, "tile": Tile(128, 128, 64, cluster=(2, 1)), "scheduler": "data_parallel"}
_SHARED_3X = {"api": 3, "tile": Tile(128, 128, 64, cluster=(1, 2), schedule="cooperative")}
_2X = {"api": 2, "tile": Tile(64, 64, 32)}
_WHOLE_2X = {**_2X, "scheduler": "data_parallel"}

FAMILIES = {
    "gemm_3x": Family(partial(_stock, ops.Gemm(**_WHOLE_3X), "NTN"), 3),
    "gemm_3x_transposed": Family(partial(_stock, ops.Gemm(**_SHARED_3X, scheduler="data_parallel"), "TNT"), 3),
    "decode_3x": Family(partial(_stock, ops.Gemm(**_WHOLE_3X | {"tile": Tile(64, 32, 128)}), "NTN"), 3),
    "elastic_3x": Family(partial(_elastic, Tile(128, 192, 64, cluster=(2, 1)), "NNN"), 3),
    "elastic_3x_transposed": Family(partial(_elastic, Tile(64, 96, 128), "NTT"), 3),
    "gated_3x": Family(partial(_gated, ops.Gemm(epilogue=swiglu, **_WHOLE_3X)), 3),
    "reductions_3x": Family(partial(_reductions, ops.Gemm(epilogue=_with_sums, **_WHOLE_3X)), 3),
    "stream_k_3x": Family(partial(_stock, ops.Gemm(**_SHARED_3X, scheduler="stream_k"), "NTN", most_k=3000), 3),
    "gated_elastic_3x": Family(
        partial(_gated, elastic(Tile(128, 192, 64, cluster=(2, 1)), -1, True, epilogue=swiglu)), 3
    ),
    "two_weights_3x": Family(partial(_two_weights, ops.Gemm(epilogue=swiglu)), 3),
    "reductions_elastic_3x": Family(partial(_reductions, elastic(Tile(128, 192, 64), 64, epilogue=_with_sums)), 3),
    "reductions_swapped_3x": Family(partial(_reductions, elastic(Tile(64, 128, 64), 48, True, epilogue=_with_sums)), 3),
    "serial_3x": Family(partial(_stock, ops.Gemm(**_SHARED_3X, split_k=3), "NNN", most_k=1000), 3),
    "stock_3x": Family(partial(_stock, ops.Gemm(stock=True), "NTN"), 3),
    "stock_stream_k_3x": Family(partial(_stock, ops.Gemm(stock=True, scheduler="stream_k"), "TNT", most_k=3000), 3),
    "lists_3x": Family(partial(_lists, ops.GroupedGemm(**_SHARED_3X)), 3),
    "cut_rows_3x": Family(partial(_cut_rows, ops.GroupedGemm(**_SHARED_3X)), 3),
    "cut_sums_3x": Family(partial(_cut_sums, ops.GroupedGemm(**_SHARED_3X)), 3),
    **{
        f"{kind}_3x": Family(partial(_conv, ops.Conv2d(kind, api=3, tile=Tile(128, 128, 64)), kind, (64, 192)), 3)
        for kind in KINDS
    },
    "gemm_2x": Family(partial(_stock, ops.Gemm(**_WHOLE_2X), "NTN"), 2),
    "gemm_2x_unaligned": Family(partial(_stock, ops.Gemm(**_WHOLE_2X), "NNN"), 2, False),
    "gated_2x": Family(partial(_gated, ops.Gemm(epilogue=swiglu, **_WHOLE_2X)), 2),
    "reductions_2x": Family(partial(_reductions, ops.Gemm(epilogue=_with_sums, **_WHOLE_2X)), 2),
    "stream_k_2x": Family(partial(_stock, ops.Gemm(**_2X, scheduler="stream_k"), "NTN", most_k=3000), 2),
    "parallel_2x": Family(partial(_stock, ops.Gemm(**_2X, split_k=("parallel", 3)), "NTN", most_k=1000), 2),
    "lists_2x": Family(partial(_lists, ops.GroupedGemm(**_2X)), 2),
    "cut_rows_2x": Family(partial(_cut_rows, ops.GroupedGemm(**_2X)), 2, False),
    "cut_sums_2x": Family(partial(_cut_sums, ops.GroupedGemm(**_2X)), 2),
    **{
        f"{kind}_2x": Family(partial(_conv, ops.Conv2d(kind, **_2X), kind, (3, 10, 33), groups=(1, 1, 3)), 2, False)
        for kind in KINDS
    },
    "reduce": Family(partial(_reduce, ops.Reduce()), None, False),
    "elementwise": Family(partial(_elementwise, ops.Elementwise(_blend)), None),
    "elementwise_unaligned": Family(partial(_elementwise, ops.Elementwise(_blend)), None, False),
    "jit": Family(partial(_jit, ops.jit(**_WHOLE_2X)(_layer)), 2),
}
