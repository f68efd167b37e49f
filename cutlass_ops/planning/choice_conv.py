"""Which convolution kernels are legal for a problem, and which of them to take."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.conv import PARALLEL, SERIAL
from cutlass_ops.arguments.divisors import divisor_settings
from cutlass_ops.arguments.dtypes import F32
from cutlass_ops.arguments.gemm import RASTER_ALONG_M, RASTER_ALONG_N
from cutlass_ops.arguments.symbolic import ceil_div, example, heuristic, largest, parts_within
from cutlass_ops.arguments.views import MAX_ALIGNMENT
from cutlass_ops.emitter.conv import Conv2x, HopperConv, Iterators
from cutlass_ops.emitter.gemm import GemmKernel
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.planning import rules_2x, rules_3x
from cutlass_ops.planning.batching import MAX_GRID_BATCHES
from cutlass_ops.planning.candidate import Candidate, first_candidate
from cutlass_ops.planning.conv_pieces import FEW_CHANNELS
from cutlass_ops.planning.conv_ports import Implicit
from cutlass_ops.planning.conv_problem import PIXELS, ConvProblem, even_stride
from cutlass_ops.planning.hardware import HOPPER, Gpu
from cutlass_ops.planning.menu_3x import k_step
from cutlass_ops.planning.problem import Config, GemmProblem
from cutlass_ops.planning.routing import direct_visitor
from cutlass_ops.planning.stream_k import workspace_bytes
from cutlass_ops.planning.stripes import Columns, stripe_settings
from cutlass_ops.planning.timing_3x import blocks_of, wave_time
from cutlass_ops.planning.tma import tma_visitor

_MAX_TAPS = 32
"""Along one axis, for the optimized iterators, which keep a bit for each."""
_MAX_CORNER, _MAX_REACH, _MAX_STRIDE = 127, 254, 8
"""The limits of TMA's im2col mode in two dimensions."""
_MIN_CHANNEL_BYTES = 64
"""A 3.x step takes 128 bytes of channels. With less than half of that, 2.x is faster."""
_ROW_TIME = 1.25
"""The nanoseconds that a block waits for 128 bytes from L2 while all of them load."""


def _iterators(problem: ConvProblem) -> Iterators:
    sizes = problem.sizes
    if problem.product[2] == 0:  # The others divide by the sizes.
        return "Analytic"
    if problem.kind == "fprop" and sizes["C"] * problem.a.dtype.bytes < FEW_CHANNELS:
        return "FewChannels"
    if problem.alignment < MAX_ALIGNMENT and problem.a.dtype is not F32:
        return "Analytic"
    if problem.kind == "wgrad":
        return "Analytic" if even_stride(problem.a, PIXELS) is None else "Optimized"
    is_plain = largest(sizes["R"], sizes["S"]) <= _MAX_TAPS and even_stride(problem.b, (1, 2)) is not None
    return "Optimized" if is_plain else "Analytic"


def _candidate_2x(launch: Implicit, product: GemmProblem, config: Config, gpu: Gpu) -> Candidate | str:
    conv = launch.conv
    if conv.groups > MAX_GRID_BATCHES:
        return f"a launch has at most {MAX_GRID_BATCHES} groups, not {conv.groups}"
    kind = functools.partial(Conv2x, kind=conv.kind, iterators=_iterators(conv))
    legal = rules_2x.legal_kernels(kind, product, launch.fitted(direct_visitor(product.fusion)), config, gpu)
    if isinstance(legal, str):
        return legal
    # wgrad has few tiles at any size, and fills the GPU with slices.
    with heuristic():
        is_full = conv.kind == "wgrad" or blocks_of(legal[-1].tile, product) >= gpu.sm_count
        kernel = legal[-1 if is_full and min(product.m, product.n) > 64 else 0]
    splits = parts_within(config.splits, ceil_div(product.k, kernel.tile.k), MAX_GRID_BATCHES)
    mode = PARALLEL if config.slices > 1 else SERIAL
    settings = {"split_k_slices": largest(splits, config.slices), "split_k_mode": mode}
    workspace = workspace_bytes(kernel, blocks_of(kernel.tile, product)) if splits > 1 else 0
    return Candidate(kernel, product, legal, MAX_GRID_BATCHES, settings, workspace)


class _Sweep(NamedTuple):
    """How the window moves over the gathered image, along one axis."""

    first: int
    stride: int
    taps: int
    dilation: int
    positions: int
    pixels: int


def _sweeps(problem: ConvProblem) -> Iterator[_Sweep]:
    sizes, window = problem.sizes, problem.window
    images, windows = ("PQ", "HW") if problem.kind == "dgrad" else ("HW", "PQ")
    for axis, taps in enumerate((sizes["R"], sizes["S"])):
        padding, dilation = window.padding[axis], window.dilation[axis]
        first = padding - (taps - 1) * dilation if problem.kind == "dgrad" else -padding
        yield _Sweep(first, window.stride[axis], taps, dilation, sizes[windows[axis]], sizes[images[axis]])


def _window_objection(problem: ConvProblem) -> str | None:
    for first, stride, taps, dilation, positions, pixels in _sweeps(problem):
        last, reach = first + (positions - 1) * stride + 1 - pixels, (taps - 1) * dilation
        if largest(abs(first), abs(last)) > _MAX_CORNER or reach > _MAX_REACH or stride > _MAX_STRIDE:
            return f"TMA takes strides up to {_MAX_STRIDE}, and paddings and dilated filters up to {_MAX_CORNER} pixels"
    return None


def _window_settings(problem: ConvProblem) -> dict[str, int]:
    settings: dict[str, int] = {"is_reversed": (problem.kind == "dgrad") != problem.window.is_flipped}
    for axis, sweep in zip("hw", _sweeps(problem), strict=True):
        settings |= {f"{axis}.{name}": value for name, value in sweep._asdict().items()}
        settings |= divisor_settings(f"{axis}.positions", sweep.positions)
    return settings


def _problem_objection(problem: ConvProblem, config: Config, gpu: Gpu) -> str | None:
    dtype = problem.a.dtype
    if gpu.arch != HOPPER:
        return f"its kernels need {HOPPER}, and the target is {gpu.arch}"
    if dtype is F32 or (problem.kind != "fprop" and dtype.bytes != 2):
        return "WGMMA takes f32 only with allow_tf32=True, and for the gradients only 16-bit floats"
    if problem.groups > 1 or config.splits > 1 or (config.slices > 1 and problem.kind != "wgrad"):
        return "its convolutions have no groups, and of split-K only wgrad's parallel one"
    if problem.alignment < MAX_ALIGNMENT:
        return f"TMA needs addresses, strides and channels in multiples of 16 bytes, not {problem.alignment}"
    if problem.kind == "wgrad" and (problem.sizes["C"] % 64 or even_stride(problem.a, PIXELS) is None):
        return "its wgrad needs a multiple of 64 input channels, and an output gradient without gaps between its lines"
    has_few = example(problem.a.shape[3]) * dtype.bytes < _MIN_CHANNEL_BYTES
    if config.api is None and problem.kind != "wgrad" and has_few:
        return "it is slow on so few channels"
    return _window_objection(problem)


def _tile_objection(kernel: HopperConv) -> str | None:
    tile, line = kernel.tile, 128 // kernel.a.dtype.bytes
    if tile.k != line:
        return f"a convolution's tile has a k of {line}, not {tile.k}"
    if kernel.kind != "fprop" and tile.n % 64:
        return f"a gradient's tile has an n that is a multiple of 64, not {tile.n}"
    if tile.cluster not in ((1, 1), (1, 2) if kernel.gathers_b else (2, 1)):
        return f"only two blocks that gather different pixels or taps can be a cluster, which {tile.cluster} is not"
    return rules_3x.objection(kernel)


def _tiles_3x(launch: Implicit, config: Config) -> Iterator[tuple[Tile, bool]]:
    """With whether the product is transposed. WGMMA is fastest on a wide tile, so few channels make its rows."""
    k, channels = k_step(launch.product), example(launch.product.n)
    can_swap = launch.conv.kind != "wgrad" and not launch.uneven
    if tile := config.tile:
        yield tile, can_swap and (tile.cluster == (1, 2) or channels <= tile.m < tile.n)
    elif launch.conv.kind == "wgrad":
        yield from ((Tile(m, n, k, schedule="pingpong"), False) for m, n in ((64, 192), (128, 128), (128, 192)))
    elif channels <= 64:
        yield (
            (Tile(64, 256, k, schedule="pingpong"), True)
            if can_swap
            else (Tile(128, 64, k, schedule="pingpong"), False)
        )
    else:
        yield Tile(64, 128, k, schedule="pingpong"), False
        yield Tile(128, 128, k, cluster=(2, 1)), False
        if can_swap:
            yield Tile(128, 192, k, schedule="pingpong"), True


def _rows_read(tile: Tile) -> float:
    """From L2, for one step of one block."""
    return tile.m / tile.cluster[1] + tile.n / tile.cluster[0]


def _candidate_3x(launch: Implicit, product: GemmProblem, config: Config, gpu: Gpu) -> Candidate | str:
    conv = launch.conv
    if reason := _problem_objection(conv, config, gpu):
        return reason
    sizes, line = conv.sizes, k_step(product)
    if conv.kind == "wgrad":
        steps = ceil_div(conv.product[2], line * config.slices)
    else:
        steps = sizes["R"] * sizes["S"] * ceil_div(conv.a.shape[3], line)
    a, b = (view.narrowed(-1, 0, steps * line) for view in (product.a, product.b))

    products: dict[HopperConv, GemmProblem] = {}
    for tile, swaps in _tiles_3x(launch, config):
        seen = replace(product, a=a, b=b).transposed() if swaps else replace(product, a=a, b=b)
        visitor, gathers_b = launch.fitted(tma_visitor(seen.fusion)), swaps or conv.kind == "wgrad"
        form = rules_3x.Form(seen, uses_registers=False)
        products[rules_3x.kernel_for(HopperConv, form, visitor, tile, config, kind=conv.kind, gathers_b=gathers_b)] = (
            seen
        )
    legal = tuple(kernel for kernel in products if _tile_objection(kernel) is None)
    if not legal:
        return _tile_objection(next(iter(products))) or ""

    def time(kernel: HopperConv) -> float:
        if conv.kind == "wgrad":  # Slices fill the GPU, so only padding and the tile's shape count.
            return blocks_of(kernel.tile, product) * (kernel.tile.m + 32) * (kernel.tile.n + 32)
        tiles, seen = blocks_of(kernel.tile, products[kernel]), products[kernel]
        step = max(wave_time(kernel, seen.k), steps * _rows_read(kernel.tile) * _ROW_TIME)
        return (ceil_div(tiles, gpu.sm_count) + 0.1) * step

    with heuristic():
        kernel = min(legal, key=time)
        estimate = float(time(kernel))
    seen = products[kernel]
    shape = seen.fusion.outputs[0].view.shape
    order = 1, RASTER_ALONG_M if kernel.gathers_b else RASTER_ALONG_N  # Consecutive blocks take the same pixels.
    settings = stripe_settings(kernel, shape, Columns.even(kernel.tile.n, shape[2]), order, gpu)
    return Candidate(
        kernel, seen, legal, shape[0], {**settings, **_window_settings(conv), "k": steps * line}, time=estimate
    )


def conv_candidate(launch: Implicit, config: Config, gpu: Gpu) -> Candidate | list[str]:
    """The kernel to use, or why each generation has none."""
    if launch.conv.product[2] == 0:  # There is only an epilogue to apply, and TMA cannot describe an empty operand.
        config = replace(config, api=2, tile=None)
    offers = {3: functools.partial(_candidate_3x, launch), 2: functools.partial(_candidate_2x, launch)}
    return first_candidate(offers, launch.product, config, gpu)


def resident_blocks(kernel: GemmKernel, gpu: Gpu) -> int:
    return rules_2x.resident_blocks(kernel, gpu) if isinstance(kernel, Conv2x) else gpu.sm_count
