"""Quantised operands: block-scaled fp8 against PyTorch's, and weights of 8 or 4 bits against bf16."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks import models
from benchmarks.layers import Shape
from benchmarks.results import Row
from benchmarks.timing import Operands, microseconds, rotating
from benchmarks.training import check

ROWS, BLOCKS = (1, 128), (128, 128)
GEMM = ops.Gemm()


def _drawn(seed: int, heights: tuple[int, ...], count: int) -> list[Shape]:
    draw = random.Random(seed)
    return [(draw.choice(heights), 128 * draw.randint(16, 96), 512 * draw.randint(3, 16)) for _ in range(count)]


FP8_SHAPES = [
    *((8192, 3072, 768), (4096, 4096, 4096), (8192, 28672, 4096)),
    *((512, 4096, 4096), (128, 12288, 7168), (16, 14336, 4096)),
]
FP8_DRAWN = _drawn(1, (64, 256, 1000, 2048, 6000), 6)
MLP_SHAPES = [(8192, 14336, 4096), (4096, 2048, 7168), (512, 8960, 1536)]
WEIGHT_SHAPES = [(m, n, 4096) for n in (14336, 4096) for m in (1, 16, 64, 4096)]
WEIGHT_DRAWN = _drawn(2, (1, 4, 8, 32, 128), 6)


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _weight(n: int, k: int) -> torch.Tensor:
    return _normal(n, k) * k**-0.5


def _row(suite: str, peer: str, shape: Shape, contenders: dict[str, Any], calls: list[Operands]) -> Row:
    check(suite, *([each(**calls[0]).float()] for each in contenders.values()))
    times = microseconds(contenders, calls)
    return Row(suite, peer, "x".join(map(str, shape)), times["ours"], times["peer"])


def _for_peer(w: ops.Quantized) -> torch.Tensor:
    """Without the padding PyTorch's result is wrong."""
    return F.pad(w.scale.contiguous(), (0, -w.scale.shape[1] % 4))


def _scaled_mm(x: Any, x_scale: Any, w: Any, w_scale: Any) -> Any:
    kinds = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return F.scaled_mm(x, w.T, x_scale, kinds[0], w_scale.T, kinds[1], output_dtype=torch.bfloat16)


def fp8_operands(m: int, n: int, k: int) -> Operands:
    x, w = ops.quantize(_normal(m, k), "e4m3", ROWS), ops.quantize(_weight(n, k), "e4m3", BLOCKS)
    return {"x": x, "w": w, "w_scale": _for_peer(w)}


FP8 = {
    "ours": lambda x, w, w_scale: GEMM.run(x, w.T),
    "peer": lambda x, w, w_scale: _scaled_mm(x.data, x.scale, w.data, w_scale),
}


def block_scaled() -> Iterator[Row]:
    for suite, shapes in (("block-scaled fp8", FP8_SHAPES), ("block-scaled fp8, drawn", FP8_DRAWN)):
        yield from (_row(suite, "F.scaled_mm", shape, FP8, rotating(partial(fp8_operands, *shape))) for shape in shapes)


@ops.jit
def mlp(x: Any, gate_up: Any, down: Any) -> Any:
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return ops.quantize(F.silu(gate) * up, "e4m3", ROWS) @ down.T


def _peer_mlp(x: Any, x_scale: Any, gate_up: Any, first: Any, down: Any, second: Any) -> Any:
    gate, up = _scaled_mm(x, x_scale, gate_up, first).float().chunk(2, -1)
    blocks = (F.silu(gate) * up).unflatten(-1, (-1, 128))
    scale = (blocks.abs().amax(-1) / 448).clamp(min=1e-30)
    return _scaled_mm((blocks / scale[..., None]).flatten(1).to(x.dtype), scale.T.contiguous().T, down, second)


def _mlp_operands(m: int, n: int, k: int) -> Operands:
    first, down = fp8_operands(m, 2 * n, k), ops.quantize(_weight(k, n), "e4m3", BLOCKS)
    return {**first, "down": down, "down_scale": _for_peer(down)}


def gated_mlp() -> Iterator[Row]:
    peer = torch.compile(_peer_mlp, dynamic=False)
    contenders = {
        "ours": lambda x, w, w_scale, down, down_scale: mlp(x, w, down),
        "peer": lambda x, w, w_scale, down, down_scale: peer(x.data, x.scale, w.data, w_scale, down.data, down_scale),
    }
    for shape in MLP_SHAPES:
        yield _row("fp8 gated MLP", "torch.compile", shape, contenders, rotating(partial(_mlp_operands, *shape)))


def weight_operands(dtype: str, m: int, n: int, k: int) -> Operands:
    """The peer's weight is not counted, so that the smaller one does not stay in L2 either."""
    w = ops.quantize(_weight(n, k), dtype, ROWS)
    return {"x": _normal(m, k), "w": w, "wide": [w.dequantize(torch.bfloat16)]}


WEIGHTS: dict[str, Callable[..., Any]] = {
    "ours": lambda x, w, wide: GEMM.run(x, w.T),
    "peer": lambda x, w, wide: x @ wide[0].T,
}


def weights() -> Iterator[Row]:
    suites = [("int4", "", WEIGHT_SHAPES), ("int4", ", drawn", WEIGHT_DRAWN)]
    for dtype, suffix, shapes in (*suites, *((dtype, "", WEIGHT_SHAPES[:4]) for dtype in ("int8", "e4m3"))):
        for shape in shapes:
            calls = rotating(partial(weight_operands, dtype, *shape))
            yield _row(f"{dtype} weights{suffix}", "bf16 cuBLAS", shape, WEIGHTS, calls)


def linear_bytes(model: torch.nn.Module) -> int:
    layers = (each for each in model.modules() if isinstance(each, torch.nn.Linear | ops.nn.QuantizedLinear))
    return sum(tensor.nbytes for layer in layers for tensor in (*layer.parameters(), *layer.buffers()))


def decode() -> Iterator[Row]:
    """Both models are compiled by Inductor."""
    torch.compiler.reset()
    works = [models.WORK[case := "Llama decode, batch 8"]() for _ in range(2)]
    ops.nn.quantize_(works[0].model, "int4")
    steps = [models.compiled(work, "inductor") for work in works]
    (ours, peer), gpu = models.median_times(steps), models.gpu_times(steps)
    share = linear_bytes(works[0].model) / linear_bytes(works[1].model)
    note = f"the linear layers take {share:.3f} of their memory; on the GPU {gpu[0]:.2f} ms, against {gpu[1]:.2f}"
    yield Row("int4 decode", "bf16", case, ours, peer, "ms", note)
