"""The Hopper convolutions: the GEMM with loads that gather the windows of an image, through TMA's im2col mode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import c_bool
from dataclasses import dataclass, replace

from cutlass_ops.arguments.cutlass_structs import (
    RASTER_ALONG_M,
    RASTER_ALONG_N,
    stride_setting,
)
from cutlass_ops.arguments.dtypes import F32, DType
from cutlass_ops.arguments.geometry import ConvKind
from cutlass_ops.arguments.mirror import Array, Field, Struct, struct
from cutlass_ops.arguments.operands import (
    KernelOperand,
    divisor,
    divisor_settings,
    pixels_of,
    setting,
)
from cutlass_ops.arguments.sources import (
    Boxes,
    ConstantValue,
    Encoded,
    LaunchArguments,
    Pointer,
    Setting,
    Stride,
    TensorMap,
)
from cutlass_ops.arguments.symbolic import ceil_div, example, largest, round_up
from cutlass_ops.arguments.views import MAX_ALIGNMENT, View
from cutlass_ops.emitter.cpp import boolean
from cutlass_ops.emitter.kernels import HOPPER
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.families.convolution import (
    PIXELS,
    ConvProblem,
    ImplicitGemm,
    add_conv_launch,
    even_stride,
)
from cutlass_ops.families.family import Estimate, Family
from cutlass_ops.families.problem import Config, GemmProblem, Gpu
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.families.sm90.candidates import CONVOLUTIONS
from cutlass_ops.families.sm90.cost import Model, Source
from cutlass_ops.families.sm90.kernels import HopperGemm, Side
from cutlass_ops.families.sm90.rules import k_step, tma_visitor, wgmma_kernel, wgmma_objection
from cutlass_ops.families.sm90.tiling import Columns, box_settings, stripe_settings, tiles_across, tiling_objection

_MAX_CORNER, _MAX_REACH, _MAX_STRIDE = 127, 254, 8
"""The limits of TMA's im2col mode in two dimensions."""
LINE = 64
"""The channels that TMA loads at once of an operand that is not K-major."""
WGRAD_CHANNELS = LINE
"""Each tap has whole lines of a tile's sums."""
MIN_CHANNEL_BYTES = 64
"""A 3.x step takes 128 bytes of channels. With less than half of that, 2.x is faster."""
_STEP_TIMES, _FILLING_TIME = {128: 19, 96: 17, 64: 11}, 10
"""For each number of bytes that a step can take of the channels, and what it adds if those end within it."""

Extent = ConstantValue | Setting


def _axes(arguments: LaunchArguments, operand: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The extents, and the strides in bytes of all but the first, from the channels outward."""
    view = arguments.views[operand]
    return view.shape[::-1], tuple(
        arguments.settings[stride_setting(operand, dim)] * view.dtype.bytes for dim in (2, 1, 0)
    )


@dataclass(frozen=True)
class Gathered:
    """The im2col map of an image, whose boxes have so many channels of so many pixels."""

    operand: str
    dtype: DType
    line: int
    channels: Extent
    pixels: Extent

    def read(self, arguments: LaunchArguments) -> TensorMap:
        (extents, strides), settings = _axes(arguments, self.operand), arguments.settings
        lower, steps = (tuple(settings[f"{axis}.{what}"] for axis in "wh") for what in ("first", "stride"))
        upper = tuple(
            first + (settings[f"{axis}.positions.value"] - 1) * step + 1 - extent
            for axis, first, step, extent in zip("wh", lower, steps, extents[1:], strict=False)
        )
        address = Pointer(self.operand).read(arguments)
        box = self.channels.read(arguments), self.pixels.read(arguments)
        return TensorMap(address, self.dtype, extents, strides, box, (1, *steps, 1), lower, upper, self.line)


@dataclass(frozen=True)
class Scattered:
    """The im2col map through which the `boxes` of an output are stored, if its pixels are not evenly spaced."""

    boxes: Boxes

    def read(self, arguments: LaunchArguments) -> TensorMap:
        name, dtype = pixels_of(self.boxes.operand), self.boxes.dtype
        strides = tuple(Stride(name, dim).read(arguments) * dtype.bytes for dim in (2, 1, 0))
        extents, box = arguments.views[name].shape[::-1], (self.boxes.line, self.boxes.lines.read(arguments))
        return TensorMap(Pointer(name).read(arguments), dtype, extents, strides, box, (1, 1, 1, 1), (0, 0), (0, 0))


@dataclass(frozen=True)
class Taps:
    """The map of a filter, whose boxes have `lines` of `channels` from one tap."""

    operand: str
    dtype: DType
    line: int
    channels: Extent
    lines: Extent

    def read(self, arguments: LaunchArguments) -> TensorMap:
        extents, strides = _axes(arguments, self.operand)
        if self.operand == "A":  # The output gradient's pixels are evenly spaced, so it passes for one tap of a filter.
            extents, strides = (extents[0], 1, 1, math.prod(extents[1:])), (0, 0, strides[0])
        address = Pointer(self.operand).read(arguments)
        box = self.channels.read(arguments), 1, 1, self.lines.read(arguments)
        return TensorMap(address, self.dtype, extents, strides, box, (1, 1, 1, 1), line=self.line)


def im2col_loads(gathered: Sequence[Gathered], other: Sequence[Taps]) -> Struct:
    def axis(name: str) -> Struct:
        numbers = {what: setting(f"{name}.{what}") for what in ("first", "stride", "taps", "dilation")}
        return struct("Axis", positions=divisor(f"{name}.positions"), **numbers)

    return struct(
        "Im2colLoads",
        gathered=Array(tuple(Field(Encoded, each) for each in gathered)),
        other=Array(tuple(Field(Encoded, each) for each in other)),
        h=axis("h"),
        w=axis("w"),
        channels=setting("channels"),
        last_box=setting("last_channels"),
        is_reversed=setting("is_reversed", c_bool),
        is_beside=setting("is_beside", c_bool),
    )


@dataclass(frozen=True)
class HopperConv(HopperGemm):
    kind: ConvKind
    gathers_b: bool
    """Whether the image is the GEMM's B, as in wgrad or in a transposed fprop."""

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "sm90/im2col.hpp")

    @property
    def name(self) -> str:
        return f"{super().name.replace('_gemm_', '_conv_')}_{self.kind}"

    @property
    def _granule(self) -> int:
        """A box of wgrad's image lies within one tap."""
        return self.tile.k if self.kind == "wgrad" and self.gathers_b else super()._granule

    @property
    def depths(self) -> tuple[int, ...]:
        steps = tuple(size // self.a.dtype.bytes for size in _STEP_TIMES)
        return steps[:1] if self.kind == "wgrad" else steps

    def _boxes(self, side: Side, last: str) -> list[tuple[Extent, Extent]]:
        """The channels and the lines of the usual box, and of the one that has only the `last` rows."""
        if not side.is_k_major:
            return [(channels, ConstantValue(side.lines)) for channels in (ConstantValue(side.line), Setting(last))]
        usual = Setting("B.wide_box") if self.is_elastic and side.operand == "B" else ConstantValue(side.lines)
        return [(ConstantValue(side.depth), lines) for lines in (usual, Setting(last))]

    def _mirror_of(self, operand: KernelOperand) -> Struct:
        if self._map_kind(operand) != "kPixelMap" or operand not in self._staged_maps:
            return super()._mirror_of(operand)
        pixels = {"lines": divisor("h.positions"), "positions": divisor("w.positions")}
        return struct("Scattered", map=Field(Encoded, Scattered(self._staged_maps[operand])), **pixels)

    def _loads(self) -> tuple[str, Struct]:
        gathered, other = self.sides[::-1] if self.gathers_b else self.sides
        image, rest = "BA" if self.kind == "wgrad" else "AB"  # The operands keep the convolution's names.
        dtype, windows = self.a.dtype, self._boxes(gathered, "last_channels")[: 1 + (self.kind == "wgrad")]
        last = f"{other.operand}.last_{'box' if other.is_k_major else 'line'}"
        maps = (
            [Gathered(image, dtype, gathered.line, *box) for box in windows],
            [Taps(rest, dtype, other.line, *box) for box in self._boxes(other, last)],
        )
        return f"Im2colLoads<Tile, A, B, k{self.kind.capitalize()}, {boolean(self.gathers_b)}>", im2col_loads(*maps)


def _window_objection(problem: ConvProblem) -> str | None:
    for first, stride, taps, dilation, positions, pixels in problem.sweeps:
        last, reach = first + (positions - 1) * stride + 1 - pixels, (taps - 1) * dilation
        if largest(abs(first), abs(last)) > _MAX_CORNER or reach > _MAX_REACH or stride > _MAX_STRIDE:
            return f"TMA takes strides up to {_MAX_STRIDE}, and paddings and dilated filters up to {_MAX_CORNER} pixels"
    return None


def _window_settings(problem: ConvProblem) -> dict[str, int]:
    settings: dict[str, int] = {"is_reversed": problem.is_reversed}
    for axis, sweep in zip("hw", problem.sweeps, strict=True):
        settings |= {f"{axis}.{name}": value for name, value in sweep._asdict().items()}
        settings |= divisor_settings(f"{axis}.positions", sweep.positions)
    return settings


def _source(view: View, is_gathered: bool) -> Source:
    """The windows of a folded image overlap."""
    (low, high), size = view.byte_range(), view.dtype.bytes
    pitch = math.gcd(*(stride for stride, extent in zip(view.strides[:3], view.shape, strict=False) if extent > 1))
    return Source(min(view.size * size, high - low), pitch * size, is_gathered)


def _step(image: View) -> int:
    """The channels that fprop and dgrad take at once."""
    size, channels = image.dtype.bytes, example(image.shape[3]) * image.dtype.bytes
    times = {n: ceil_div(channels, n) * time + _FILLING_TIME * (channels % n > 0) for n, time in _STEP_TIMES.items()}
    return min(times, key=times.__getitem__) // size


class HopperConvFamily(Family[ImplicitGemm]):
    api = 3

    def __init__(self, problem: ImplicitGemm, asked: Config, gpu: Gpu) -> None:
        super().__init__(problem, asked, gpu)
        self._sides: dict[tuple[bool, int], tuple[GemmProblem, Visitor]] = {}

    def _channels(self, step: int) -> int:
        """Of each tap, as the kernel counts them."""
        conv = self.problem.conv
        return conv.sizes["C"] if conv.kind == "wgrad" else round_up(conv.a.shape[3], step)

    def _seen(self, config: Config) -> tuple[GemmProblem, Visitor]:
        """The product as the kernel sees it, with a K of whole steps."""
        assert config.tile is not None
        conv, product, step = self.problem.conv, self.problem.product, config.tile.k
        if (key := (bool(config.swaps), step)) not in self._sides:
            slices = product.batch[0]
            length = round_up(ceil_div(conv.product[2], slices), step) if conv.kind == "wgrad" else 0
            k = length * slices if conv.kind == "wgrad" else conv.sizes["R"] * conv.sizes["S"] * self._channels(step)
            a, b = (
                view.narrowed(-2, 0, rows).narrowed(-1, 0, k)
                for view, rows in zip((product.a, product.b), conv.product, strict=False)
            )
            seen = replace(product, a=a, b=b, slice=length)
            seen = seen.transposed() if config.swaps else seen
            self._sides[key] = seen, self.problem.fitted(tma_visitor(seen.fusion, stores_lines=True))
        return self._sides[key]

    def _can_swap(self) -> bool:
        """Of the operands with uneven pixels, only what TMA stores can have them along its columns."""
        if not self.problem.uneven:
            return True
        operands = self.problem.fitted(tma_visitor(self.problem.product.fusion, stores_lines=True)).operands
        return all(operand.kind == "tma_store" for operand in operands if operand.name in self.problem.uneven)

    def configs(self) -> list[Config]:
        conv, asked, step, can_swap = self.problem.conv, self.asked, k_step(self.problem.product), self._can_swap()
        if (tile := asked.tile) and asked.width:
            return [replace(asked, swaps=bool(asked.swaps) and can_swap)]
        if tile:  # WGMMA is fastest on a wide tile, so few channels make its rows.
            swaps = conv.kind != "wgrad" and (tile.cluster == (1, 2) or self.problem.product.n <= tile.m < tile.n)
            return [replace(asked, swaps=swaps and can_swap)]
        step = step if conv.kind == "wgrad" else _step(conv.a)
        may_split = asked.scheduler == "auto" and asked.slices == 1
        allowed = (each for each in CONVOLUTIONS[conv.kind] if may_split or not each.is_split)
        return [each._replace(swaps=each.swaps and can_swap).config(asked, step) for each in allowed]

    def kernel(self, config: Config) -> HopperConv:
        (seen, visitor), kind = self._seen(config), self.problem.conv.kind
        own = {"gathers_b": bool(config.swaps) != (kind == "wgrad"), "is_elastic": bool(config.width)}
        return wgmma_kernel(HopperConv, seen, visitor, config, kind=kind, is_split=config.splits != 1, **own)

    def problem_objection(self) -> str | None:
        conv, asked, dtype = self.problem.conv, self.asked, self.problem.conv.a.dtype
        if self.gpu.arch != HOPPER:
            return f"its kernels need {HOPPER}, and the target is {self.gpu.arch}"
        if dtype is F32 or (conv.kind != "fprop" and dtype.bytes != 2):
            return "WGMMA takes f32 only with allow_tf32=True, and for the gradients only 16-bit floats"
        if conv.groups > 1 or asked.splits_k or (asked.slices > 1 and conv.kind != "wgrad"):
            return "its convolutions have no groups, and of split-K only wgrad's parallel one"
        if conv.alignment < MAX_ALIGNMENT:
            return f"TMA needs addresses, strides and channels in multiples of 16 bytes, not {conv.alignment}"
        if conv.kind == "wgrad" and even_stride(conv.a, PIXELS) is None:
            return "its wgrad needs an output gradient without gaps between its lines"
        if conv.kind == "wgrad" and conv.sizes["C"] % WGRAD_CHANNELS:
            return f"its wgrad needs sums for a multiple of {WGRAD_CHANNELS} input channels"
        has_few = example(conv.a.shape[3]) * dtype.bytes < MIN_CHANNEL_BYTES
        if asked.api is None and conv.kind != "wgrad" and has_few:
            return "it is slow on so few channels"
        return _window_objection(conv)

    def objection(self, config: Config) -> str | None:
        kernel = self.kernel(config)
        if not kernel.sides[1].is_k_major and kernel.tile.n % LINE:
            return f"a gradient's tile has an n that is a multiple of {LINE}, not {kernel.tile.n}"
        return wgmma_objection(kernel) or tiling_objection(kernel, config)

    def cost(self, config: Config, limit: float) -> Estimate:
        kernel, conv = self.kernel(config), self.problem.conv
        sources = _source(conv.a, conv.kind != "wgrad"), _source(conv.b, conv.kind == "wgrad")
        model = Model(kernel, self._seen(config)[0], self.gpu, sources[::-1] if config.swaps else sources)
        order = 1, RASTER_ALONG_M if kernel.gathers_b else RASTER_ALONG_N  # Consecutive blocks take the same pixels.
        return model.fastest(replace(config, has_tail=False, order=config.order or order), limit)

    def launches(self, schedule: Schedule, config: Config) -> None:
        kernel, (seen, _), conv = self.kernel(config), self._seen(config), self.problem.conv
        _, m, n = shape = seen.fusion.outputs[0].view.shape
        columns = Columns.even(config.width or kernel.tile.n, n)
        settings = stripe_settings(kernel, shape, columns, config, self.gpu) | _window_settings(conv)
        settings |= {"k": seen.k, "slice": seen.slice, "channels": self._channels(kernel.tile.k)}
        settings |= box_settings(kernel, m, n, columns) | {"is_beside": self.problem.is_beside}
        ends = {"A.last_line": m, "B.last_line": (n - 1) % columns.width + 1, "last_channels": conv.b.shape[3]}
        settings |= {name: rows % LINE for name, rows in ends.items()}
        across = tiles_across(kernel, columns, config, n)
        add_conv_launch(schedule, kernel, self.problem, seen, settings, tiles_n=across)
