"""The lower-level names that programs import beside the plans."""

from cutlass_ops.compat.backend import evt, library, utils
from cutlass_ops.compat.backend.library import TensorDescription, TileDescription
from cutlass_ops.compat.backend.utils.device import device_cc
from cutlass_ops.compat.enums import MathInstruction

__all__ = ["MathInstruction", "TensorDescription", "TileDescription", "device_cc", "evt", "library", "utils"]
