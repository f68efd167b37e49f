"""CUTLASS kernels with a Python function fused in as the epilogue."""

from cutlass_ops import arguments, epilogues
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
from cutlass_ops.frameworks.pointers import from_pointer
from cutlass_ops.plans.conv import Conv2d
from cutlass_ops.plans.gemm import Gemm
from cutlass_ops.plans.grouped import GroupedGemm
from cutlass_ops.plans.grouping import per_group
from cutlass_ops.plans.program import Kernel, Program, par_compile
from cutlass_ops.plans.reduce import Reduce

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Conv2d",
    "DeviceError",
    "EpilogueError",
    "Error",
    "Gemm",
    "GroupedGemm",
    "Kernel",
    "OperandError",
    "Program",
    "Reduce",
    "TensorSpec",
    "Tile",
    "ToolchainError",
    "UnsupportedError",
    "arguments",
    "epilogues",
    "from_pointer",
    "par_compile",
    "per_group",
]
