"""Functions that release 0.1.0 listed with other operations. tests/data/tuning_0.1.0.zip has its record of each."""

import torch
import torch.nn.functional as F

import cutlass_ops as ops

TILE = ops.Tile(256, 128, 64, 4, (1, 2), "cooperative")
_ROW = ops.TensorSpec((384,), "bf16")

_EPILOGUES = {
    "unchanged": (lambda x, b: F.gelu(x + b), {"b": _ROW}),
    "numbers": (lambda x, b, s: x * (1 - s) + b * s**2, {"b": _ROW, "s": 0.5}),
    "sizes": (lambda x: x / x.shape[-1] ** 0.5, {}),
    "a mean": (lambda x: {"D": x, "mean": x.mean(-1)}, {}),
    "a mask": (lambda x, m: x + m * -1e9, {"m": ops.TensorSpec((384,), "bool")}),
    "positions": (lambda x: x.tril() * ops.epilogues.row_index(x), {}),
    "log10": (lambda x: x.log10(), {}),
    "a truncating division": (lambda x, b: torch.div(x, b, rounding_mode="trunc"), {"b": _ROW}),
    "lerp by a constant": (lambda x, b: torch.lerp(x, b, 0.75), {"b": _ROW}),
    "lerp by a number": (lambda x, b, s: torch.lerp(x, b, s), {"b": _ROW, "s": 0.5}),
    "lerp by a tensor": (lambda x, b: torch.lerp(x, b, b), {"b": _ROW}),
    "a passed exponent": (lambda x, s: x**s, {"s": 1.5}),
}
NAMES = [*_EPILOGUES, "addmm", "scaled int8"]


def lowered(name):
    """Each has a problem of its own."""
    dtype = "int8" if name == "scaled int8" else "bf16"
    x, w = ops.TensorSpec((512 + 8 * NAMES.index(name), 256), dtype), ops.TensorSpec((256, 384), dtype, (1, 256))
    if name == "addmm":
        return ops.jit(lambda b, x, w: torch.addmm(b, x, w)).lower(_ROW, x, w)
    if name == "scaled int8":
        return ops.Gemm(activation="relu").lower(x, w, alpha=0.5, bias=_ROW)
    function, operands = _EPILOGUES[name]
    return ops.Gemm(epilogue=function).lower(x, w, **operands)
