"""The interface of NVIDIA's `cutlass_cppgen`, on this library's plans. docs/migrating.md lists what differs."""

import logging

from cutlass_ops.compat import backend, emit, epilogue, op, shape, swizzle, utils
from cutlass_ops.compat.backend.evt import Tensor
from cutlass_ops.compat.backend.utils.device import device_cc
from cutlass_ops.compat.emit import pytorch
from cutlass_ops.compat.enums import (
    DataType,
    EpilogueScheduleType,
    KernelScheduleType,
    LayoutType,
    MathOperation,
    OpcodeClass,
    TileDescription,
    TileSchedulerType,
)
from cutlass_ops.compat.op import Conv2d, Conv2dDgrad, Conv2dFprop, Conv2dWgrad, Gemm, GroupedGemm, OperationBase

__version__ = "4.2.0"
"""Of the interface, for programs that check it."""

logger = logging.getLogger(__name__)


def set_log_level(level: int) -> None:
    """At `logging.INFO`, the logger names each kernel that `compile` builds."""
    logger.setLevel(level)


__all__ = [
    "Conv2d",
    "Conv2dDgrad",
    "Conv2dFprop",
    "Conv2dWgrad",
    "DataType",
    "EpilogueScheduleType",
    "Gemm",
    "GroupedGemm",
    "KernelScheduleType",
    "LayoutType",
    "MathOperation",
    "OpcodeClass",
    "OperationBase",
    "Tensor",
    "TileDescription",
    "TileSchedulerType",
    "backend",
    "device_cc",
    "emit",
    "epilogue",
    "logger",
    "op",
    "pytorch",
    "set_log_level",
    "shape",
    "swizzle",
    "utils",
]
