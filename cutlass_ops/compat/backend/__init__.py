"""The lower-level names that programs import beside the plans, often with a star."""

import numpy as np

from cutlass_ops.compat.backend import epilogue, evt, library, utils
from cutlass_ops.compat.backend.epilogue import gelu, hardswish, identity, leaky_relu, relu, sigmoid, silu, tanh
from cutlass_ops.compat.backend.library import TensorDescription, TileDescription
from cutlass_ops.compat.backend.utils.device import device_cc
from cutlass_ops.compat.enums import (
    ConvKind,
    ConvMode,
    DataType,
    DataTypeSize,
    EpilogueScheduleType,
    IteratorAlgorithm,
    KernelScheduleType,
    LayoutType,
    MathInstruction,
    MathOperation,
    OpcodeClass,
    SplitKMode,
    SwizzlingFunctor,
    TileSchedulerType,
)

__all__ = [
    "ConvKind",
    "ConvMode",
    "DataType",
    "DataTypeSize",
    "EpilogueScheduleType",
    "IteratorAlgorithm",
    "KernelScheduleType",
    "LayoutType",
    "MathInstruction",
    "MathOperation",
    "OpcodeClass",
    "SplitKMode",
    "SwizzlingFunctor",
    "TensorDescription",
    "TileDescription",
    "TileSchedulerType",
    "device_cc",
    "epilogue",
    "evt",
    "gelu",
    "hardswish",
    "identity",
    "leaky_relu",
    "library",
    "np",
    "relu",
    "sigmoid",
    "silu",
    "tanh",
    "utils",
]
