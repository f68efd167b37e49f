"""CUTLASS kernels with a Python function fused in as the epilogue."""

import importlib
from typing import TYPE_CHECKING, Any

from cutlass_ops import activation, arguments, epilogues
from cutlass_ops.activation import swiglu
from cutlass_ops.arguments.errors import (
    CompileError,
    DeviceError,
    EpilogueError,
    Error,
    OperandError,
    ToolchainError,
    UnsupportedError,
)
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.epilogues.named_sizes import const, dynamic
from cutlass_ops.frameworks.pointers import from_pointer
from cutlass_ops.plans.annotations import StridedTensor, Tensor, ptr
from cutlass_ops.plans.conv import Conv2d
from cutlass_ops.plans.elementwise import Elementwise
from cutlass_ops.plans.gemm import Gemm
from cutlass_ops.plans.grouped import GroupedGemm
from cutlass_ops.plans.grouping import per_group
from cutlass_ops.plans.jit import jit, make_tensor, use_tile
from cutlass_ops.plans.program import Kernel, Program, par_compile
from cutlass_ops.plans.reduce import Reduce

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
    "jit",
    "make_tensor",
    "par_compile",
    "per_group",
    "ptr",
    "swiglu",
    "use_tile",
]


def __getattr__(name: str) -> Any:
    """`nn` imports PyTorch, so it is left until its first use, and out of `__all__`."""
    if name != "nn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("cutlass_ops.nn")
