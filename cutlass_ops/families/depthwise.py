"""The kernels for convolutions with one channel and one filter in each group."""

from __future__ import annotations

import math
from ctypes import c_int64
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass_ops.arguments.dtypes import F32, DType
from cutlass_ops.arguments.mirror import Struct, struct
from cutlass_ops.arguments.operands import divisor, divisor_settings, setting
from cutlass_ops.arguments.sources import LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div, example, is_dynamic, largest, select, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.cpp import template
from cutlass_ops.emitter.kernels import BLOCKS, DirectKernel
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.families.convolution import ConvProblem, turned
from cutlass_ops.families.elementwise import (
    Pattern,
    loading_visitor,
    member_of,
    member_type,
    node_of,
    pattern_of,
    tensor_member,
    tensors_of,
    vector_for,
)
from cutlass_ops.families.family import Family
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Launch, Schedule, launch_arguments

_THREADS, _CHANNELS = 128, 32
"""Of a block."""
_MAX_TAPS, _MAX_REACH = 81, 32
"""The sums of more taps would not fit a block's shared memory, nor a longer line a mask of bits."""
_FEW_TAPS = 16
"""Up to here memory is the limit, and a thread takes more channels of fewer outputs."""
_RESIDENT_BLOCKS = 3
_MAX_UNROLLED_COST = 2048
"""Of all of a thread's copies of the formula."""


class _Sweep(NamedTuple):
    """`Sweep` in depthwise.hpp"""

    taps: int
    stride: int
    dilation: int
    outputs: int

    @property
    def reach(self) -> int:
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def _axis(name: str) -> Struct:
    numbers = {what: setting(f"{name}.{what}") for what in ("first", "pixels", "outputs")}
    return struct("Axis", patches=divisor(f"{name}.patches"), **numbers)


_DEPTHWISE = struct(
    "Depthwise",
    image=tensor_member("image", 4),
    other=tensor_member("other", 4),
    h=_axis("h"),
    w=_axis("w"),
    groups=divisor("groups"),
    patches=setting("patches", c_int64),
    channels=setting("channels"),
)


@dataclass(frozen=True)
class Depthwise(DirectKernel):
    """For wgrad. It leaves partial sums."""

    element: DType
    vector: int
    sweeps: tuple[_Sweep, ...]

    namespace = "elementwise"
    threads = _THREADS
    uses_cutlass = False
    waits_for_predecessor = True

    @property
    def headers(self) -> tuple[str, ...]:
        return ("common/depthwise.hpp",)

    @property
    def name(self) -> str:
        return f"cutlass_ops_depthwise_{self.element.short}_wgrad"

    def mirror(self) -> Struct:
        return struct("DepthwiseArguments", convolution=_DEPTHWISE, partials=tensor_member("partials", 4))

    def _members(self) -> str:
        return "  Tensor<float, 4> partials;\n"

    def types(self) -> str:
        sweeps = (template("Sweep", sweep) for sweep in self.sweeps)
        return f"""\
// For each axis: taps, stride, dilation, outputs of a patch
using Kernel = {template("Depthwise", (self.element.short, self.vector, *sweeps))};
using Walk = Kernel::Walk;
static_assert(Kernel::kThreads == {_THREADS} && Kernel::kChannels == {_CHANNELS});

struct Arguments {{
  Kernel::Arguments convolution;
{self._members()}}};"""

    def body(self) -> str:
        return "Kernel::wgrad(arguments.convolution, arguments.partials);"


@dataclass(frozen=True)
class FusedDepthwise(Depthwise):
    """For fprop, and for dgrad, which is an fprop with the filter turned round."""

    visitor: Visitor
    patterns: tuple[Pattern, ...]

    resident_blocks = _RESIDENT_BLOCKS

    @property
    def name(self) -> str:
        return f"cutlass_ops_depthwise_{self.element.short}"

    def mirror(self) -> Struct:
        operands = {each.name: member_of(each, 4) for each in self.visitor.operands if each.kind != "accumulator"}
        return struct("DepthwiseArguments", convolution=_DEPTHWISE, **operands)

    def _members(self) -> str:
        operands = (each for each in self.visitor.operands if each.kind != "accumulator")
        return "".join(f"  {member_type(operand, 4)} {operand.name};\n" for operand in operands)

    def device_code(self) -> str:
        return self.visitor.definition()

    def body(self) -> str:
        nodes = (
            "Accumulator<Walk>{}" if operand.kind == "accumulator" else node_of(operand, self.patterns[number], number)
            for number, operand in enumerate(self.visitor.operands)
        )
        operands = "".join(f",\n      {node}" for node in nodes)
        return f"Kernel::fprop(arguments.convolution, [](auto&&... values) {{ formula(values...); }}{operands});"


def is_depthwise(problem: ConvProblem) -> bool:
    """Whether these kernels take it, with its epilogue or before one."""
    sizes, window = problem.sizes, problem.window
    is_float = problem.a.dtype.kind == "float" and problem.accumulator is F32
    if not (is_float and problem.groups > 1 and problem.a.size and problem.b.size):
        return False
    if any(is_dynamic(sizes[name]) for name in "RS") or not sizes["C"] == sizes["K"] == 1:
        return False
    reaches = ((example(sizes[name]) - 1) * step + 1 for name, step in zip("RS", window.dilation, strict=True))
    return example(sizes["R"] * sizes["S"]) <= _MAX_TAPS and max(reaches) <= _MAX_REACH


def _with_short_stride(view: View) -> View:
    """The kernel steps along a line in 32 bits. Only a line of one pixel can have a longer stride, and needs none."""
    images, lines, pixels, channels = view.strides
    return replace(view, strides=(images, lines, select(view.shape[2] > 1, pixels, 0), channels))


class DepthwiseFamily(Family[ConvProblem]):
    """A dgrad has a stride of 1. The one output of a wgrad has `slices` times the filters."""

    def __init__(self, problem: ConvProblem, asked: Config, gpu: Gpu) -> None:
        super().__init__(problem, asked, gpu)
        self._sweeps, self._is_wgrad = problem.sweeps, problem.kind == "wgrad"
        self._image, self._other = (problem.b, problem.a) if self._is_wgrad else (problem.a, problem.b)
        self._kernel = self._only_kernel()

    def _patch(self, vector: int) -> tuple[_Sweep, ...]:
        """Its sides divide those of the usual images, and it leaves registers for a line."""
        down, across = (_Sweep(int(each.taps), each.stride, each.dilation, 1) for each in self._sweeps)
        lines, positions = (example(each.positions) for each in self._sweeps)
        width = 4 if across.stride > 1 or vector > 2 else 7 if positions % 7 == 0 else 8
        is_low = (down.stride > 1 and not self._is_wgrad) or lines <= 2 or down.taps * across.taps > 49
        height = 2 if is_low else 4
        if self.problem.fusion.formula.cost * width * height * vector > _MAX_UNROLLED_COST:
            width, height = 4, 1
        sweeps = down._replace(outputs=height), across._replace(outputs=width)
        return tuple(sweep if sweep.reach <= _MAX_REACH else sweep._replace(outputs=1) for sweep in sweeps)

    def _only_kernel(self) -> Depthwise:
        problem, image = self.problem, self._image
        views = {"image": image} | ({"other": self._other} if self._is_wgrad else tensors_of(problem.fusion))
        patterns = {name: pattern_of(view) for name, view in views.items()}
        taps = math.prod(int(each.taps) for each in self._sweeps)
        most = 4 if taps <= _FEW_TAPS else 2
        vector = math.gcd(most, vector_for(views, patterns), problem.groups)
        fields = self.gpu.arch, image.dtype.storage, vector, self._patch(vector)
        if self._is_wgrad:
            return Depthwise(*fields)
        visitor = loading_visitor(problem.fusion)
        return FusedDepthwise(*fields, visitor, tuple(patterns.get(each.name, "Repeated") for each in visitor.operands))

    def kernel(self, config: Config) -> Depthwise:
        return self._kernel

    def _patches(self) -> list[int]:
        """Along the images, their lines and their positions."""
        pairs = zip(self._sweeps, self._kernel.sweeps, strict=True)
        return [self._image.shape[0], *(ceil_div(whole.positions, patch.outputs) for whole, patch in pairs)]

    def _rounds(self) -> int:
        """Of one block for each group of channels."""
        return ceil_div(math.prod(self._patches()), _THREADS * self._kernel.vector // _CHANNELS)

    def slices(self) -> int:
        """Of wgrad: one wave of blocks, which all take equally many patches."""
        resident = _RESIDENT_BLOCKS - (math.prod(each.taps for each in self._kernel.sweeps) > _FEW_TAPS)
        room = largest(resident * self.gpu.sm_count // ceil_div(self.problem.groups, _CHANNELS), 1)
        return ceil_div(self._rounds(), ceil_div(self._rounds(), smallest(room, self._rounds())))

    def launches(self, schedule: Schedule, config: Config) -> None:
        problem, patches, groups = self.problem, self._patches(), ceil_div(self.problem.groups, _CHANNELS)
        settings = {"patches": math.prod(patches), "channels": problem.groups, **divisor_settings("groups", groups)}
        for axis, sweep, count in zip("hw", self._sweeps, patches[1:], strict=True):
            settings |= {f"{axis}.first": sweep.first, f"{axis}.pixels": sweep.pixels}
            settings |= {f"{axis}.outputs": sweep.positions, **divisor_settings(f"{axis}.patches", count)}
        views = {"image": _with_short_stride(self._image), "other": _with_short_stride(self._other)}
        if self._is_wgrad:
            target, filters = problem.fusion.outputs[0].view, problem.groups
            shape, strides = (config.slices, filters, *target.shape[1:3]), target.strides[:3]
            partials = replace(target, shape=shape, strides=(filters * strides[0], *strides))
            views["partials"] = turned(partials, (2, 3)) if problem.is_reversed else partials
            arguments = LaunchArguments(settings | {BLOCKS: groups * config.slices}, views)
        else:
            views["other"] = turned(self._other, (1, 2)) if problem.is_reversed else self._other
            shared = LaunchArguments(settings | {BLOCKS: groups * self._rounds()}, {})
            arguments = launch_arguments(problem.fusion, shared, views)
        schedule.launches.append(Launch(self._kernel, arguments))
