"""CUTLASS kernels with a Python function fused in as the epilogue."""

import importlib
from typing import TYPE_CHECKING, Any

from cutlass_ops import activation, arguments, epilogues
from cutlass_ops.activation import swiglu
from cutlass_ops.api.annotations import StridedTensor, Tensor, const, dynamic, ptr
from cutlass_ops.api.conv import Conv2d
from cutlass_ops.api.elementwise import Elementwise
from cutlass_ops.api.gathering import gather
from cutlass_ops.api.gemm import Gemm, Reduce
from cutlass_ops.api.grouped import GroupedGemm, per_group
from cutlass_ops.api.jit import jit, make_tensor, use_tile
from cutlass_ops.api.program import Kernel, Program, par_compile
from cutlass_ops.api.quantizing import quantize
from cutlass_ops.arguments.errors import (
    CompileError,
    DeviceError,
    EpilogueError,
    Error,
    OperandError,
    ToolchainError,
    UnsupportedError,
)
from cutlass_ops.arguments.quantized import Quantized
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.frameworks.pointers import from_pointer

if TYPE_CHECKING:
    from cutlass_ops import nn as nn

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Conv2d",
    "DeviceError",
    "Elementwise",
    "EpilogueError",
    "Error",
    "Gemm",
    "GroupedGemm",
    "Kernel",
    "OperandError",
    "Program",
    "Quantized",
    "Reduce",
    "StridedTensor",
    "Tensor",
    "TensorSpec",
    "Tile",
    "ToolchainError",
    "UnsupportedError",
    "activation",
    "arguments",
    "const",
    "dynamic",
    "epilogues",
    "from_pointer",
    "gather",
    "jit",
    "make_tensor",
    "par_compile",
    "per_group",
    "ptr",
    "quantize",
    "swiglu",
    "use_tile",
]


def __getattr__(name: str) -> Any:
    """`nn` imports PyTorch, so it is left until its first use, and out of `__all__`."""
    if name != "nn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("cutlass_ops.nn")
