"""What a convolution asks of its options and of its two operands, in a `Conv2d` and in a `jit` function."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from cutlass_ops.arguments.conv import ConvKind
from cutlass_ops.arguments.dtypes import BF16, F16, F32, I8
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.views import View
from cutlass_ops.frameworks.numpy_arrays import NUMPY
from cutlass_ops.planning.conv import is_channels_last
from cutlass_ops.planning.conv_problem import ConvProblem
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.products import check_extents

CHANNELS_LAST = (0, 2, 3, 1)


def check_conv_options(options: Options) -> None:
    if options.layouts:
        raise OperandError("A convolution has no `layout`. Name the axes with `data_format`; strides say the rest.")
    if options.config.scheduler == "stream_k":
        raise UnsupportedError('Convolutions have no stream-K kernel. Use `split_k=n` or `split_k=("parallel", n)`.')


def conv_operand(view: View, to_last: Sequence[int]) -> View:
    if view.rank != 4:
        raise OperandError(
            f"{view.buffer} has shape {view.shape}, but must have four axes. For one image, add a first one."
        )
    check_extents(view)
    return view.arranged(to_last)


def check_types(kind: ConvKind, a: View, b: View) -> None:
    types = (F16, BF16, F32, I8) if kind == "fprop" else (F16, BF16, F32)
    if a.dtype.storage is not b.dtype.storage or a.dtype.storage not in types:
        names = ", ".join(dtype.name for dtype in types)
        raise UnsupportedError(
            f"{a.buffer} is {a.dtype} and {b.buffer} is {b.dtype}, but {kind} takes two of one type: {names}."
        )


class ConversionWarning:
    """Given at most once for a plan, and from one place, so that by default Python shows it once for all."""

    def __init__(self) -> None:
        self._is_given = False

    def consider(self, problem: ConvProblem, operands: Operands) -> None:
        copied = [name for name, tensor in operands.tensors.items() if tensor.library is NUMPY]
        if not self._is_given and not all(is_channels_last(v) or v.buffer in copied for v in (problem.a, problem.b)):
            self._is_given = True
            warnings.warn(
                "A convolution converts an operand to channels-last on every call. To avoid that copy, keep inputs and"
                " weights so, as with `tensor.to(memory_format=torch.channels_last)`.",
                stacklevel=1,
            )
