"""The compute capability of the GPU."""

from __future__ import annotations

import numpy as np

import cutlass_ops as ops


def device_cc(device: int = -1) -> int:
    """Such as 80 or 90, of the current device by default. With no GPU it is 90, which plans then compile for."""
    # A lowered call names the architecture of the device that it would run on.
    matrix = np.zeros((8, 8), np.float16) if device == -1 else ops.from_pointer(256, (8, 8), "f16", device=device)
    arch = ops.Gemm(api=2).lower(matrix, matrix).kernels[0].arch
    return int(arch.removeprefix("sm_").rstrip("af"))
