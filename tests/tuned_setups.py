"""The calls whose records are in data/hopper_0.1.0.zip. Release 0.1.0 wrote it, with its copy kernel beside them."""

import torch.nn.functional as F

import cutlass_ops as ops
from cutlass_ops import TensorSpec, Tile

_ENDS, _IMAGE = TensorSpec((4,), "int32"), TensorSpec((8, 14, 14, 128), "f16")


def _linear(m, dtype="bf16", weights=None):
    return TensorSpec((m, 4096), dtype), TensorSpec((4096, 1024), weights or dtype, (1, 4096))


def _with_sums(accum, C):
    return {"D": accum + C, "sums": accum.sum(-1)}


CALLS = {
    "elastic": lambda: ops.Gemm().lower(*_linear(1000)),
    "swapped": lambda: ops.Gemm().lower(*_linear(16)),
    "stream-K": lambda: ops.Gemm().lower(*_linear(1008)),
    "slices": lambda: ops.Gemm().lower(*_linear(1016)),
    "gated": lambda: ops.Gemm(epilogue=lambda accum: F.glu(accum)).lower(*_linear(1000)),
    "sums": lambda: ops.Gemm(epilogue=_with_sums).lower(*_linear(1000), C=TensorSpec((1000, 1024), "bf16")),
    "fp8": lambda: ops.Gemm().lower(*_linear(1000, "e4m3")),
    "mixed": lambda: ops.Gemm().lower(*_linear(1000, "bf16", "int8")),
    "offsets": lambda: ops.GroupedGemm().lower(_linear(1000)[0], TensorSpec((4, 4096, 1024), "bf16"), offsets=_ENDS),
    "lists": lambda: ops.GroupedGemm().lower(*([spec] for spec in _linear(1000))),
    "convolution": lambda: ops.Conv2d("fprop", "NHWC").lower(_IMAGE, TensorSpec((256, 3, 3, 128), "f16")),
}
SETUPS = {
    "elastic": {"tile": Tile(128, 96, 64, 7, (2, 1), "pingpong"), "swaps": True, "width": 80, "order": (4, 2)},
    "swapped": {"tile": Tile(64, 16, 128, 10, (1, 1), "pingpong"), "swaps": True},
    "stream-K": {"tile": Tile(128, 256, 64, 4, (2, 1), "cooperative"), "scheduler": "stream_k"},
    "slices": {"tile": Tile(128, 160, 64, 5, (1, 1), "pingpong"), "slices": 4},
    "gated": {"tile": Tile(256, 128, 64, 4, (1, 2), "cooperative")},
    "sums": {"tile": Tile(128, 160, 64, 5, (2, 1), "pingpong")},
    "fp8": {"tile": Tile(128, 192, 128, 5, (1, 2), "cooperative")},
    "mixed": {"tile": Tile(128, 192, 64, 6, (1, 1), "pingpong")},
    "offsets": {"tile": Tile(128, 256, 64, 4, (2, 1), "cooperative")},
    "lists": {"tile": Tile(64, 256, 64, 5, (1, 1), "pingpong")},
    "convolution": {"tile": Tile(256, 128, 64, 4, (2, 1), "cooperative")},
}
