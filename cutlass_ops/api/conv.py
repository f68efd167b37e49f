"""The two-dimensional convolution and its gradients: the plan, its checks, and its `reference` with NumPy."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.api.factors import accumulator_type, check_extents, in_product_type
from cutlass_ops.api.options import Options
from cutlass_ops.api.plan import EpiloguePlan
from cutlass_ops.arguments.dtypes import BF16, F16, F32, I8
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.geometry import (
    LETTERS,
    ConvKind,
    ConvShapes,
    Geometry,
    Shape,
    read_geometry,
    result_and_window,
)
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.products import CHANNELS_FIRST
from cutlass_ops.families.convolution import ConvProblem
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.frameworks.numpy_arrays import NUMPY
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.conv import is_channels_last, schedule_conv
from cutlass_ops.lowering.operands import Gathered, Operands, gather, is_output

CHANNELS_LAST = (0, 2, 3, 1)

_AXES = {"NCHW": (CHANNELS_LAST, CHANNELS_FIRST), "NHWC": ((0, 1, 2, 3), (0, 1, 2, 3))}
"""For each format: the order that puts its channels last, and the one that puts them back."""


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


def convolve(problem: ConvProblem, a: Any, b: Any) -> Any:
    """The accumulator in float64. All arrays have the channels last."""
    sizes, window, groups = problem.sizes, problem.window, problem.groups
    result = np.zeros(problem.shape)
    a, b = a.astype(np.float64), b.astype(np.float64)
    image, weight, output = {"fprop": (a, b, result), "dgrad": (result, b, a), "wgrad": (b, result, a)}[problem.kind]
    weight = weight[:, ::-1, ::-1] if window.is_flipped else weight

    def meeting(axis: int, tap: int) -> tuple[slice, slice]:
        """The output's positions at which this tap lies inside the image, and where it lies."""
        stride, first = window.stride[axis], tap * window.dilation[axis] - window.padding[axis]
        start = max(-(first // stride), 0)
        stop = max(min((sizes["HW"[axis]] - 1 - first) // stride + 1, sizes["PQ"[axis]]), start)
        return slice(start, stop), slice(first + start * stride, first + stop * stride, stride)

    with np.errstate(all="ignore"):
        for r, s, group in itertools.product(range(sizes["R"]), range(sizes["S"]), range(groups)):
            (p, h), (q, w) = meeting(0, r), meeting(1, s)
            c, k = (slice(group * sizes[name], (group + 1) * sizes[name]) for name in "CK")
            x, y, taps = image[:, h, w, c], output[:, p, q, k], weight[k, r, s]
            if problem.kind == "fprop":
                y += x @ taps.T
            elif problem.kind == "dgrad":
                x += y @ taps
            else:
                taps += np.tensordot(y, x, axes=((0, 1, 2), (0, 1, 2)))
    return result


class Conv2d(EpiloguePlan):
    """`D = epilogue(conv2d(A, B), ...)`, or one of the convolution's two gradients.

    `kind` says what A and B are: input and weight ("fprop"), output gradient and weight ("dgrad"), or output
    gradient and input ("wgrad"). `data_format` names the axes, and memory order is read from the strides.
    `mode="convolution"` flips the filter. The other keywords are those of `Gemm`; docs/conv.md has the rest.
    """

    _kind: ConvKind
    _KEYWORDS = ("stride", "padding", "dilation", "groups", "output_shape")
    _axes: tuple[int, ...]

    def __init__(
        self, kind: ConvKind = "fprop", data_format: str = "NCHW", *, mode: str = "cross_correlation", **keywords: Any
    ) -> None:
        allowed = {"kind": tuple(LETTERS), "data_format": tuple(_AXES), "mode": ("cross_correlation", "convolution")}
        for (name, values), value in zip(allowed.items(), (kind, data_format, mode), strict=True):
            if value not in values:
                raise OperandError(f"{name} is {value!r}. Use one of {', '.join(map(repr, values))}.")
        self._kind, self._is_flipped, self._warning = kind, mode == "convolution", ConversionWarning()
        self._to_last, self._axes = _AXES[data_format]
        super().__init__(**keywords)

    def run(
        self,
        /,
        A: Any,
        B: Any,
        C: Any = None,
        D: Any = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        output_shape: Sequence[int] | None = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        **operands: Any,
    ) -> Any:
        """Queues the convolution on the stream, and does not wait. The gradients need D or `output_shape`.

        Returns D, or a dict if the epilogue does. Outputs that are not passed are allocated channels-last.
        """
        geometry = read_geometry(stride, padding, dilation, groups, output_shape)
        return self._run(gather({"A": A, "B": B}, C, D, out, operands), stream, geometry)

    def _check_options(self) -> None:
        check_conv_options(self._options)

    def _gather(self, /, A: Any, B: Any, C: Any = None, D: Any = None, *, out: Any = None, **operands: Any) -> Gathered:
        geometry = read_geometry(
            *(operands.pop(*item) for item in zip(self._KEYWORDS, (1, 0, 1, 1, None), strict=True))
        )
        return gather({"A": A, "B": B}, C, D, out, operands), geometry

    def _bind(self, operands: Operands) -> Binding:
        a, b = self._operand(operands, "A"), self._operand(operands, "B")
        options, geometry = self._options, operands.extras
        check_types(self._kind, a, b)
        accumulator = accumulator_type(a, b, options, is_convolution=True)
        shape, window = result_and_window(
            self._kind, self._tensors(operands, a, b), geometry, self._is_flipped, self._axes
        )
        if self._kind == "fprop" and self._declared_shape(operands, geometry) not in (None, shape):
            expected = tuple(shape[dim] for dim in self._axes)
            raise OperandError(f"output_shape is {geometry.output_shape}, but the result has shape {expected}.")

        views = self._epilogue_views(operands)
        binding = self._bind_epilogue(replace(operands, views=operands.views | views), ("A", "B"), accumulator, shape)
        a, b = in_product_type(a, b, options)
        problem = ConvProblem(self._kind, a, b, shape, geometry.groups, window, accumulator, binding.fusion)

        def schedule(config: Config, gpu: Gpu) -> Schedule:
            self._warning.consider(problem, operands)
            return schedule_conv(problem, config, gpu)

        def evaluate(values: ByLabel) -> ByLabel:
            total = convolve(problem, *(values[name].transpose(self._to_last) for name in "AB"))
            shaped = {name: values[name].reshape(view.shape) for name, view in views.items()}
            return binding.evaluate({**values, **shaped, ACCUMULATOR: total})

        return replace(binding, planner=schedule, config=options.config, evaluate=evaluate)

    def _with_outputs(self, operands: Operands, outputs: Sequence[View]) -> Operands:
        operands = super()._with_outputs(operands, outputs)
        declared = self._declared_shape(operands, operands.extras)
        is_repeated = self._kind == "fprop" or (
            "D" in operands.views and self._operand(operands, "D").shape == declared
        )
        return replace(operands, extras=operands.extras._replace(output_shape=None)) if is_repeated else operands

    def _operand(self, operands: Operands, name: str) -> View:
        return conv_operand(operands.tensor(name), self._to_last)

    def _declared_shape(self, operands: Operands, geometry: Geometry) -> Shape | None:
        if geometry.output_shape is None:
            return None
        shape = [operands.dynamic.get(size, size) if isinstance(size, str) else size for size in geometry.output_shape]
        if len(shape) != 4 or any(isinstance(size, str) for size in shape):
            raise OperandError(f"output_shape is {geometry.output_shape}, but must be four sizes.")
        return tuple(shape[dim] for dim in self._to_last)  # type: ignore[misc]

    def _tensors(self, operands: Operands, a: View, b: View) -> ConvShapes:
        if self._kind == "fprop":
            return ConvShapes(a.shape, b.shape, None)
        result = self._declared_shape(operands, operands.extras)
        if result is None and "D" not in operands.views:
            what = "input" if self._kind == "dgrad" else "weight"
            raise OperandError(f"{self._kind} needs the shape of the forward call's {what}. Pass D or `output_shape`.")
        result = result or self._operand(operands, "D").shape
        return ConvShapes(result, b.shape, a.shape) if self._kind == "dgrad" else ConvShapes(b.shape, result, a.shape)

    def _epilogue_views(self, operands: Operands) -> dict[str, View]:
        """The default epilogue's bias along the channels. In NCHW any other vector would lie along the width."""
        views = {}
        for name, view in operands.views.items():
            if view.rank != 1 or is_output(name):
                continue
            is_bias, is_first = self._has_default_epilogue and name == "bias", self._axes[1] == 3
            if is_bias and self._kind == "wgrad":
                raise OperandError("A weight's gradient has no `bias`. Add one in an epilogue, with all four axes.")
            if is_first and not is_bias:
                raise OperandError(
                    f"{name} has shape {view.shape}, which in NCHW would lie along the width. For one value in each"
                    f" channel, pass {name}[:, None, None]."
                )
            if is_first:
                views[name] = view.arranged([0, None, None])
        return views
