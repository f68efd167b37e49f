"""One call of every kind of plan, at any sizes, for the tests of exports."""

from dataclasses import replace

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops.arguments.sources import Setting

F16, BF16, F32, E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
_STRIPES = [
    f"{side}.{part}" for side in ("stripe", "breadth", "last_breadth") for part in ("value", "multiplier", "shift")
]
KEPT_FROM_THE_EXAMPLE = {
    Setting(name) for name in ("swizzle", "raster", "hint_A", "is_along_m", "length", "last_stripe", *_STRIPES)
}


def scaled(accum, s, b):
    return F.relu(accum * s + b)


def swiglu(accum):
    gate, up = accum.chunk(2, dim=-1)
    return F.silu(gate) * up


def with_sums(accum, größe, **others):
    value = accum * größe + others["class"] + accum.shape[-1]
    return {"D": value, "float": value.sum(-2), "NULL": value.amax(-1)}


@ops.jit
def layer(x: ops.Tensor[["M", "K"], "f32"], w, bias):  # noqa: F821
    return F.gelu(F.linear(x, w, bias))


@ops.jit
def block(x, gate, up, down):
    h = F.rms_norm(x, x.shape[-1:], eps=1e-5)
    return x + (F.silu(h @ gate.T) * (h @ up.T) / 64) @ down.T


@ops.jit
def rotated(x, w, a, b, turns):
    q, v = (x @ w.T + (x @ a.T / 64) @ b.T).unflatten(-1, (4, 64)).split([3, 1], -2)
    first, second = q.chunk(2, -1)
    return torch.cat((first - second * turns[:, None], second + first * turns[:, None]), -1), v


def configured(plan, **config):
    """With what only the cost model and tuning choose, and so no keyword."""
    plan._options = replace(plan._options, config=replace(plan._options.config, **config))
    return plan


def elastic(tile, width, swaps=False, splits=1, **options):
    plan = ops.Gemm(api=3, tile=tile, scheduler="data_parallel", **options)
    return configured(plan, width=width, swaps=swaps, splits=splits)


def _image(new, n, c, h, w):
    return new(n, h, w, c).permute(0, 3, 1, 2)


def _stock(new, m, n, k):
    operands = {"A": new(m, k), "B": new(n, k).T, "C": new(m, n), "D": new(m, n + 8)[:, :n]}
    return {**operands, "alpha": 0.5, "beta": 2.0, "bias": new(n, dtype=F32)}


def with_numbers(x, beta, bits):
    y = x * (1 - beta) * 1e8 / x.shape[-1] ** 0.5
    return y + (x * 64).long() % 2**bits if beta > 0 else y


def _product(new, m, n, k, **others):
    return {"A": new(m, k), "B": new(n, k).T, **others}


def _scaled(new, m, n, k, dtype):
    scales = {"s": new(m, 1, dtype=F32), "b": new(n, dtype=F32)}
    return {"A": new(m, k, dtype=dtype), "B": new(n, k, dtype=dtype).T, **scales}


def _conv(new, n, side, c, k, **others):
    return {"A": _image(new, n, c, side, side + 1), "B": _image(new, k, c, 3, 3), **others}


def _dgrad(new, n, side, c, k):
    gradient = _image(new, n, k, (side + 1) // 2, (side + 1) // 2)
    return {"A": gradient, "B": _image(new, k, c, 3, 3), "stride": 2, "padding": 1, "output_shape": (n, c, side, side)}


def _wgrad(new, n, side, c, k):
    gradient, image = _image(new, n, k, side, side), _image(new, n, c, side, side)
    return {"A": gradient, "B": image, "padding": 1, "output_shape": (k, c, 3, 3)}


def _depthwise(new, n, side, c):
    return {"A": _image(new, n, c, side, side + 1), "B": _image(new, c, 1, 3, 3), "padding": 1, "groups": c}


def _depthwise_wgrad(new, n, side, c):
    return {**_wgrad(new, n, side, c, c), "output_shape": (c, 1, 3, 3), "groups": c}


def _offsets(new, groups, t, n, k):
    ends = new(groups, dtype=torch.int32)
    ends.copy_(torch.arange(1, groups + 1) ** 2 * t // (groups**2 + 1))
    return {"A": new(t, k), "B": new(groups, n, k).mT, "offsets": ends}


def _cut_sums(new, groups, t, m, n):
    return {"A": new(t, m).T, "B": new(t, n), "offsets": _offsets(new, groups, t, 8, 8)["offsets"]}


def _lists(new, *sizes):
    return {"A": [new(m, k) for m, _, k in sizes], "B": [new(n, k).T for _, n, k in sizes], "alpha": 2.0}


def _block_scaled(new, m, n, k):
    def quantized(rows, height):
        return ops.Quantized(new(rows, k, dtype=E4M3), new(-(-rows // height), -(-k // 128), dtype=F32), (height, 128))

    return {"A": quantized(m, 1), "B": quantized(n, 128).T}


def _four_bit(new, m, n, k):
    weight = ops.Quantized.from_codes(new(n, k, dtype=torch.uint8) % 16, new(n, -(-k // 128), dtype=F32), group=128)
    return {"A": new(m, k), "B": weight.T}


def _gathered(new, groups, t, n, k):
    """Some rows are out of range."""
    rows, operands = new(t, dtype=torch.int32), _offsets(new, groups, t, n, k)
    return {**operands, "A": ops.gather(operands["A"], rows.copy_(torch.arange(t) * 7 % (t + 5) - 2))}


def _in_place(new, rows, d):
    up, gate = new(rows, 2 * d + 8)[:, : 2 * d].chunk(2, dim=-1)
    return {"up": up, "gate": gate, "out": up}


_WHOLE, _DOWN = ops.Tile(128, 128, 64, schedule="cooperative"), ops.Tile(128, 192, 64, cluster=(2, 1))
_PRODUCTS = [(256, 128, 64), (1, 8, 8), (77, 264, 520), (0, 8, 8), (16, 0, 8), (24, 16, 0)]
_WITH_TAILS = [(1032, 1448, 520), (2312, 648, 72), (17000, 104, 64)]
_LONG = [(256, 256, 2048), (8, 128, 64), (1000, 2176, 1040), (16, 384, 8192), (2048, 1536, 1024), (8, 8, 0)]
_LISTS = [((8, 16, 32), (100, 8, 8), (5, 72, 64)), ((0, 8, 8), (130, 264, 40), (1, 8, 0))]

CASES = {
    "gemm_3x": (ops.Gemm(activation="relu", api=3), _stock, _PRODUCTS),
    "gemm_2x": (ops.Gemm(activation="relu", api=2), _stock, _PRODUCTS),
    "elastic": (elastic(ops.Tile(128, 192, 64, cluster=(2, 1)), 96), _stock, [*_WITH_TAILS, *_PRODUCTS]),
    "wide": (elastic(ops.Tile(128, 320, 64, cluster=(2, 1)), 304, True), _product, [*_WITH_TAILS, *_PRODUCTS]),
    "split": (elastic(_WHOLE, 96, True, 3), _stock, [_LONG[2], *_PRODUCTS]),
    "odd_output": (ops.Gemm(api=3), _product, [(136, 201, 72), (1, 3, 8), (300, 1001, 136)]),
    "fp8": (ops.Gemm(epilogue=scaled), lambda *a: _scaled(*a, E4M3), [(128, 128, 128), (3, 48, 16), (300, 16, 1024)]),
    "int8": (ops.Gemm(epilogue=scaled, api=2), lambda *a: _scaled(*a, torch.int8), [(16, 16, 16), (130, 48, 64)]),
    "batch": (
        ops.Gemm(api=2),
        lambda new, b, m, n, k: {"A": new(b, m, k, dtype=BF16), "B": new(b, k, n, dtype=BF16)},
        [(3, 64, 64, 64), (1, 9, 8, 16), (70, 1, 24, 8), (0, 8, 8, 8)],
    ),
    "gated": (ops.Gemm(epilogue=swiglu), _product, [(256, 256, 128), (5, 16, 8), (300, 528, 72)]),
    "sums": (
        ops.Gemm(epilogue=with_sums, api=2),
        lambda new, m, n, k: _product(new, m, n, k, größe=new(n), **{"class": 0.25}),
        [(130, 72, 33), (1, 1, 1), (500, 200, 7)],
    ),
    "copied": (ops.Gemm(api=2), lambda new, m, n, k: {"A": new(m, 2 * k)[:, ::2], "B": new(k, n)}, _PRODUCTS[::2]),
    # An export keeps its example's number of parts, and this K can have only two.
    "stream_k_3x": (ops.Gemm(api=3, scheduler="stream_k"), _product, [(256, 256, 1024), *_LONG]),
    "serial_3x": (ops.Gemm(api=3, split_k=3), _product, _LONG[:4]),
    "sliced": (configured(elastic(_WHOLE, 96, True), slices=4), _product, [(16, 24, 520), (100, 72, 8), (8, 8, 1000)]),
    "parallel_3x": (
        ops.Gemm(api=3, tile=_WHOLE, split_k=("parallel", 4)),
        _product,
        [(16, 24, 256), (100, 72, 8), (8, 8, 1000)],
    ),
    "stock": (ops.Gemm(activation="relu", stock=True), _stock, _PRODUCTS),
    "stock_stream_k": (ops.Gemm(stock=True, scheduler="stream_k"), _product, _LONG),
    "transposed_3x": (
        elastic(ops.Tile(128, 256, 64, cluster=(1, 2), schedule="cooperative"), 160),
        lambda new, b, m, n, k: {"A": new(b, k, m).mT, "B": new(b, k, n)},
        [(3, 264, 200, 72), (1, 8, 8, 8), (5, 136, 1000, 520)],
    ),
    "mixed": (
        ops.Gemm(api=3),
        lambda new, m, n, k: {"A": new(m, k), "B": new(n, k, dtype=torch.int8).T},
        [(40, 128, 128), (3, 48, 16), (300, 200, 1040)],
    ),
    "two_weights": (
        ops.Gemm(epilogue=swiglu),
        lambda new, m, n, k: {"A": new(m, k), "B": (new(n, k).T, new(n, k + 8)[:, :k].T)},
        [(264, 128, 128), (5, 8, 8), (300, 264, 72)],
    ),
    "sums_3x": (
        ops.Gemm(epilogue=with_sums, api=3),
        lambda new, m, n, k: _product(new, m, n, k, größe=new(n), **{"class": 0.25}),
        [(136, 72, 32), (1, 8, 8), (500, 200, 72)],
    ),
    "stream_k_2x": (ops.Gemm(api=2, scheduler="stream_k"), _product, _LONG),
    "serial": (ops.Gemm(api=2, split_k=3), _product, [(16, 24, 256), (100, 72, 8), (8, 8, 1000)]),
    "parallel": (ops.Gemm(api=2, split_k=("parallel", 4)), _product, [(16, 24, 256), (100, 72, 8), (8, 8, 1000)]),
    "offsets": (ops.GroupedGemm(), _offsets, [(4, 256, 128, 64), (9, 1000, 72, 200), (1, 5, 8, 8), (3, 0, 8, 8)]),
    "gathered": (ops.GroupedGemm(), _gathered, [(4, 256, 128, 64), (9, 1000, 72, 200), (1, 5, 8, 8)]),
    "block_scaled": (
        ops.Gemm(epilogue=lambda accum: ops.quantize(accum, "e4m3", (1, 128))),
        _block_scaled,
        [(272, 400, 272), (3, 48, 16), (700, 144, 1040)],
    ),
    "four_bit": (ops.Gemm(), _four_bit, [(8, 320, 2112), (1, 8, 32), (300, 200, 1056)]),
    "cut_sums": (ops.GroupedGemm(), _cut_sums, [(4, 200, 128, 64), (9, 1000, 72, 200), (1, 5, 8, 8)]),
    "lists_3x": (ops.GroupedGemm(), _lists, _LISTS),
    "lists": (ops.GroupedGemm(api=2), _lists, _LISTS),
    "conv_3x": (
        configured(ops.Conv2d(activation="relu", api=3, tile=_WHOLE), width=96, swaps=True, splits=2),
        lambda new, n, side, c, k: _conv(new, n, side, c, k, padding=1, bias=new(k)),
        [(2, 14, 64, 128), (1, 1, 8, 8), (5, 9, 72, 200), (0, 4, 8, 8)],
    ),
    "conv_2x": (ops.Conv2d(api=2), lambda *a: _conv(*a, stride=2), [(2, 14, 16, 32), (1, 3, 8, 8), (3, 20, 40, 72)]),
    "dgrad": (ops.Conv2d("dgrad", api=2), _dgrad, [(2, 8, 16, 32), (1, 5, 8, 8), (3, 21, 40, 72)]),
    "wgrad": (ops.Conv2d("wgrad", api=2), _wgrad, [(8, 14, 16, 32), (1, 2, 8, 8), (3, 30, 40, 72), (0, 4, 8, 8)]),
    "dgrad_3x": (
        configured(ops.Conv2d("dgrad", api=3, tile=_DOWN), width=96, swaps=True),
        _dgrad,
        [(2, 8, 72, 64), (1, 5, 8, 8), (3, 21, 72, 200)],
    ),
    "wgrad_3x": (
        configured(ops.Conv2d("wgrad", api=3, tile=_DOWN), width=192, slices=3),
        _wgrad,
        [(8, 14, 64, 32), (1, 2, 64, 8), (3, 30, 128, 72)],
    ),
    "stem": (
        ops.Conv2d(api=3, tile=_WHOLE),
        lambda new, n, side, k: _conv(new, n, side, 3, k, stride=2),
        [(2, 16, 64), (3, 5, 8), (5, 41, 72)],
    ),
    "stem_wgrad": (
        ops.Conv2d("wgrad", api=3, tile=_WHOLE),
        lambda new, n, side, k: _wgrad(new, n, side, 3, k),
        [(8, 16, 32), (2, 2, 8), (3, 30, 72)],
    ),
    "depthwise": (ops.Conv2d(activation="relu"), lambda *a: _depthwise(*a, 40), [(2, 16), (1, 1), (5, 23)]),
    "depthwise_wgrad": (ops.Conv2d("wgrad"), lambda *a: _depthwise_wgrad(*a, 40), [(8, 16), (1, 2), (5, 23)]),
    "reduce": (
        ops.Reduce(activation="relu"),
        lambda new, p, m, n: {"partials": new(p, m, n, dtype=F32), "bias": new(n, dtype=F32)},
        [(4, 16, 24), (1, 1, 4), (7, 100, 333), (0, 8, 8)],
    ),
    "in_place": (ops.Elementwise(lambda up, gate: up * F.silu(gate)), _in_place, [(16, 64), (1, 8), (999, 2056)]),
    "numbers": (
        ops.Elementwise(with_numbers),
        lambda new, m, n: {"x": new(m, n, dtype=F32), "beta": 0.99999999, "bits": 5},
        [(16, 64), (3, 8), (99, 200)],
    ),
    "transpose": (ops.Elementwise(lambda x: x.T * 2), lambda new, m, n: {"x": new(m, n)}, [(64, 72), (8, 200), (0, 8)]),
    "layer": (
        layer,
        lambda new, m, n, k: {"x": new(m, k, dtype=F32), "w": new(n, k, dtype=F32), "bias": new(n, dtype=F32)},
        [(64, 64, 64), (1, 3, 5), (200, 130, 77)],
    ),
    "steps": (
        block,
        lambda new, m, n, k: {"x": new(m, k), "gate": new(n, k), "up": new(n, k), "down": new(k, n)},
        [(16, 112, 72), (72, 136, 128), (3, 16, 8)],
    ),
    "rope": (
        rotated,
        lambda new, m, k: {"x": new(m, k), "w": new(256, k), "a": new(16, k), "b": new(256, 16), "turns": new(m, 32)},
        [(40, 72), (201, 136), (3, 8)],
    ),
}
"""The plan, what makes its keywords from `new` and some sizes, and sizes. The first are those that are exported."""


SCHEDULES_AND_LOADS = (
    *("elastic", "transposed_3x", "stream_k_3x", "offsets", "cut_sums", "lists_3x"),
    *("two_weights", "mixed", "fp8", "conv_3x", "wgrad_3x", "gathered", "block_scaled", "four_bit"),
    *("split", "odd_output"),
)
"""With "gemm_3x", they have every schedule of the Hopper kernel, every kind of load and every way to multiply."""
ON_HOPPER = {case for case, (plan, *_) in CASES.items() if plan._options.config.api == 3} | {"steps", "rope"}
ON_HOPPER |= {"block_scaled", "four_bit"}


def larger_sizes(case):
    """Than those that are exported, but so near that `run` chooses the same kernels."""
    first = CASES[case][2][0]
    if case.startswith("lists"):
        return [tuple(size + 8 for size in group) for group in first]
    if case == "wgrad_3x":
        return [10, 14, 64, 40]
    step = 32 if case == "four_bit" else 16 if case in ("fp8", "int8", "gated", "mixed", "block_scaled") else 8
    return [size + step if size >= 16 else size + 2 for size in first]


def called(plan, operands):
    return getattr(plan, "run", plan)(**operands)


def on_host(*shape, dtype=F16):
    return torch.zeros(shape, dtype=dtype)


def export(case, folder, new=on_host, **keywords):
    plan, operands, sizes = CASES[case]
    return plan.lower(**operands(new, *sizes[0])).export(folder, case, **keywords)
