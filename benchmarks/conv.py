"""The convolution suites, in f16 and channels-last.

A shape has the images, their side, the channels, the filters and the taps, and may end in the stride and the groups.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_ops as ops
from benchmarks.layers import Shape
from benchmarks.suites import Suite


@dataclass(frozen=True)
class ConvSuite(Suite):
    kind: str = "fprop"

    def specs(self, shape: Shape) -> dict[str, Any]:
        images, side, channels, filters, taps, stride, groups = (*shape, 1, 1)[:7]
        padding = 0 if taps == stride else taps // 2
        result = (images, filters, (side + 2 * padding - taps) // stride + 1)
        x, w, y = (
            ops.TensorSpec((n, c, s, s), torch.float16, strides=(s * s * c, 1, s * c, c))
            for n, c, s in ((images, channels, side), (filters, channels // groups, taps), result)
        )
        tensors = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (y, x, w)}[self.kind]
        bias = {"bias": ops.TensorSpec((filters,), torch.float16)} if self.kind == "fprop" else {}
        return {
            **dict(zip("ABD", tensors, strict=True)),
            **bias,
            "stride": stride,
            "padding": padding,
            "groups": groups,
        }

    def exact(self, A: torch.Tensor, B: torch.Tensor, D: torch.Tensor, **extras: Any) -> torch.Tensor:
        widened = {name: value.float() if torch.is_tensor(value) else value for name, value in extras.items()}
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            return self.expected(A.float(), B.float(), D.float(), **widened)


def _fused(A: Any, B: Any, D: Any, bias: Any, stride: int, padding: int, groups: int) -> Any:
    return torch.cudnn_convolution_relu(A, B, bias, (stride, stride), (padding, padding), (1, 1), groups)


def _eager(A: Any, B: Any, D: Any, bias: Any, **window: int) -> Any:
    return F.conv2d(A, B, bias, **window).relu_()


def _gradients(dy: Any, x: Any, w: Any, wanted: tuple[bool, bool], stride: int, padding: int, groups: int) -> Any:
    window = ((stride, stride), (padding, padding), (1, 1))
    return torch.ops.aten.convolution_backward(dy, x, w, None, *window, False, (0, 0), groups, (*wanted, False))


def _dgrad(A: Any, B: Any, D: Any, **window: int) -> Any:
    return _gradients(A, D, B, (True, False), **window)[0]


def _wgrad(A: Any, B: Any, D: Any, **window: int) -> Any:
    return _gradients(A, B, D, (False, True), **window)[1]


_SHAPES = (*((128, 56 >> i, 64 << i, 64 << i, 3) for i in range(4)), (128, 56, 64, 256, 1))
_FORWARD = ops.Conv2d(activation="relu")

CONV_SUITES = {
    "conv": ConvSuite(_SHAPES, _FORWARD, "cuDNN's fused conv + bias + ReLU", _fused, _eager),
    "dgrad": ConvSuite(_SHAPES, ops.Conv2d("dgrad"), "cuDNN", _dgrad, _dgrad, kind="dgrad"),
    "wgrad": ConvSuite(_SHAPES, ops.Conv2d("wgrad"), "cuDNN", _wgrad, _wgrad, kind="wgrad"),
}
