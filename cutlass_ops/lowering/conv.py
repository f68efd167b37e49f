"""From a convolution to its launches. It may be cut into slices of the batch, and a strided gradient into phases."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.geometry import Window
from cutlass_ops.arguments.limits import MAX_LAUNCHES, check_limit
from cutlass_ops.arguments.symbolic import ceil_div, example, largest, parts_within, round_up, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.kernels import HOPPER
from cutlass_ops.families.choosing import Choice, chosen
from cutlass_ops.families.convolution import (
    FEW_CHANNELS,
    PIXELS,
    TAPS_AND_CHANNELS,
    ConvProblem,
    ImplicitGemm,
    fits_one_kernel,
    implicit_gemm,
    merged,
)
from cutlass_ops.families.depthwise import DepthwiseFamily, is_depthwise
from cutlass_ops.families.fusion import Fusion, storing_accumulator
from cutlass_ops.families.problem import ANY, Config, GemmProblem, Gpu
from cutlass_ops.families.schedule import (
    MAX_GRID_BATCHES,
    SCRATCH,
    Schedule,
)
from cutlass_ops.families.sm80.conv import Conv2x
from cutlass_ops.families.sm80.gemm import resident_blocks
from cutlass_ops.families.sm90.conv import WGRAD_CHANNELS
from cutlass_ops.lowering.elementwise import add_reduce
from cutlass_ops.lowering.folding import Adding, add_folded, is_worth_folding
from cutlass_ops.lowering.gemm import add_product
from cutlass_ops.lowering.layouts import add_copy, by_extent, zero_empty_sums

_MIN_PIXELS = 512
"""In a slice of wgrad that the library chooses."""

_STORING = 256
"""What a phase takes to store its outputs, as a length of K."""
_MAX_BESIDE = 16

_MAX_BYTES = 2**31 - 1
"""CUTLASS 2.x computes offsets in int32."""
_MAX_PIXELS = 2**30


def is_channels_last(view: View) -> bool:
    """Whether the kernels can read it in place."""
    return view.has_layout("row") and all(s >= 0 or e <= 1 for s, e in zip(view.strides, view.shape, strict=True))


def schedule_conv(problem: ConvProblem, config: Config, gpu: Gpu) -> Schedule:
    if 0 in problem.shape:
        zero_empty_sums(schedule := Schedule(), problem.fusion, gpu)
        return schedule
    may_rewrite = gpu.arch == HOPPER and config.api != 2 and problem.groups == 1 and problem.a.dtype.bytes == 2
    if may_rewrite and problem.a.size and problem.b.size and (add := _rewrite(problem)):
        with contextlib.suppress(UnsupportedError):
            add(schedule := Schedule(), problem, config, gpu)
            return schedule
    _add_conv(schedule := Schedule(), problem, config, gpu)
    return schedule


def _rewrite(problem: ConvProblem) -> Adding | None:
    """What may get a convolution onto the Hopper kernel, whose channels keep it from there or make it slow."""
    add = functools.partial(_add_conv, needs_hopper=True)
    if is_worth_folding(problem):
        return functools.partial(add_folded, add_conv=add)
    return add if problem.kind == "wgrad" and example(problem.shape[3]) % WGRAD_CHANNELS else None


def _add_conv(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu, needs_hopper: bool = False) -> None:
    problem = replace(problem, a=_channels_last(schedule, problem.a, gpu), b=_channels_last(schedule, problem.b, gpu))
    if product := _as_product(problem):
        add_product(schedule, product, config, gpu)  # With an `api`, it would not be cut into slices.
        return

    config = replace(config, api=3) if needs_hopper else config
    batches, fusion = _batch_slices(problem), problem.fusion
    pieces = [piece for images in batches for piece in _phases(images)]
    is_split, is_reduced = config.slices > 1, any(output.reduction for output in fusion.outputs)
    is_free = not is_split and config.splits == 1 and config.scheduler == "auto"
    add: Adding = _add_implicit_gemm
    if is_free and not (config.api or config.tile) and is_depthwise(problem):
        add, is_split = _add_depthwise, is_reduced or fusion.moves_columns or fusion.quantizes
        if problem.kind == "wgrad":
            config, is_split = replace(config, slices=DepthwiseFamily(batches[0], config, gpu).slices()), True
    elif problem.kind == "wgrad" and is_free:
        config, is_split = _with_slices(schedule, batches[0], config, gpu)
    # Several launches can share an epilogue only if each finishes a part of the result, and none is reduced.
    is_shared = len(pieces) > 1 and (problem.kind == "wgrad" or is_reduced)
    if is_split or is_shared or not fits_one_kernel(problem) or _with_whole_lines(problem, config) is not problem:
        _add_in_two_steps(schedule, problem, config, gpu, add)
    else:
        for images in batches:
            add(schedule, images, config, gpu)


def _add_implicit_gemm(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu) -> None:
    """On Hopper the phases of a dgrad run side by side, each on a share of the SMs that suits its work."""
    phases = sorted(_phases(problem), key=lambda phase: -example(phase.product[2]))
    works = [example(phase.product[0]) * (example(phase.product[2]) + _STORING) for phase in phases]
    is_shared = 1 < len(phases) <= _MAX_BESIDE and gpu.arch == HOPPER and config.api != 2
    start = longest = schedule.time
    for number, (phase, before, work) in enumerate(
        zip(phases, itertools.accumulate(works, initial=0), works, strict=False)
    ):
        first, end = (gpu.sm_count // 2 * (1000 * each // sum(works)) // 1000 for each in (before, before + work))
        share = replace(gpu, sm_count=2 * largest(end - first, 1)) if is_shared else gpu
        _chosen(replace(implicit_gemm(phase, config.slices), is_beside=number > 0), config, share).add_to(schedule)
        if is_shared:
            longest, schedule.time = max(longest, schedule.time), start
    schedule.time = max(longest, schedule.time)


def _add_depthwise(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu) -> None:
    for phase in _phases(problem):
        is_empty = not phase.b.size  # No tap reaches it.
        (_chosen(implicit_gemm(phase, 1), config, gpu) if is_empty else chosen(phase, config, gpu)).add_to(schedule)


def _with_whole_lines(problem: ConvProblem, config: Config) -> ConvProblem:
    """A wgrad for the Hopper kernel gets sums for further channels, which its input does not have."""
    if (
        problem.kind != "wgrad"
        or config.api != 3
        or not problem.b.size
        or not problem.a.size
        or example(problem.shape[3]) % WGRAD_CHANNELS == 0
    ):
        return problem
    return replace(problem, shape=(*problem.shape[:3], round_up(problem.shape[3], WGRAD_CHANNELS)))


def _channels_last(schedule: Schedule, view: View, gpu: Gpu) -> View:
    if is_channels_last(view):
        return view
    target = schedule.reserve(SCRATCH, view.dtype, view.shape)
    source = merged(view, (1, 2)) or view
    add_copy(schedule, source, target if source is view else merged(target, (1, 2)) or target, gpu)
    return target


def _as_product(problem: ConvProblem) -> GemmProblem | None:
    """A 1x1 filter of stride 1 gathers nothing."""
    if not problem.is_pointwise or problem.groups > 1:
        return None
    is_wgrad, fusion = problem.kind == "wgrad", problem.fusion
    own = (
        problem.b.narrowed(3, 0, problem.shape[3]) if problem.kind == "dgrad" else problem.b
    )  # A folded one is padded.
    a, b = merged(problem.a, PIXELS), merged(own, PIXELS if is_wgrad else TAPS_AND_CHANNELS)
    flat = _flattened(problem, fusion)
    if a is None or b is None or flat is None:
        return None
    a, b = a.transposed() if is_wgrad else a, b if problem.kind == "fprop" else b.transposed()
    return GemmProblem(a.arranged([None, 0, 1]), b.arranged([None, 0, 1]), problem.accumulator, flat)


def _flattened(problem: ConvProblem, fusion: Fusion) -> Fusion | None:
    """The epilogue on one matrix, unless its strides, its reductions or its pairs need the four axes."""
    if not all(problem.as_matrices(view, 1) for view in fusion.views):
        return None
    if problem.kind == "wgrad" and (fusion.pairing or any(output.reduction for output in fusion.outputs)):
        return None
    if any(output.reduced[0] != output.reduced[1] for output in fusion.outputs):
        return None
    return fusion.with_views(lambda view: problem.as_matrices(view, 1) or view)


def _with_slices(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu) -> tuple[Config, bool]:
    """wgrad's result is small and its sums are long, so slices of them are often what fills the GPU.

    Also whether it takes two steps. With a fixed tile only the filter decides, so one kernel serves every batch.
    """
    wide = _with_whole_lines(problem, config)
    storing = storing_accumulator(Schedule().reserve(SCRATCH, problem.accumulator, wide.shape))
    gemm = implicit_gemm(replace(wide, fusion=storing), 1)
    sliced = _chosen(gemm, replace(config, slices=ANY), gpu)
    if not sliced.config.width:
        kernel = sliced.kernel
        resident = resident_blocks(kernel, gpu) if isinstance(kernel, Conv2x) else gpu.sm_count
        room = example(resident // gemm.product.blocks(kernel.tile))
        return replace(config, slices=parts_within(room, ceil_div(problem.product[2], _MIN_PIXELS))), room > 1
    if wide is not problem or not fits_one_kernel(problem):
        schedule.alternatives += sliced.alternatives
        return sliced.config, True
    whole = _chosen(implicit_gemm(problem, 1), config, gpu)
    schedule.alternatives += sliced.alternatives + whole.alternatives
    is_dynamic = bool(gemm.product.example().dynamic)
    return (sliced.config, True) if is_dynamic or sliced.time < whole.time else (config, False)


def _add_in_two_steps(schedule: Schedule, problem: ConvProblem, config: Config, gpu: Gpu, add: Adding) -> None:
    """The convolution leaves its sums in the workspace, and the split-K reduction applies the epilogue."""
    shape, dtype = problem.shape, problem.accumulator
    slices = parts_within(config.slices, MAX_GRID_BATCHES, ceil_div(problem.product[2], 16))
    config = replace(config, slices=slices)
    # To the convolution, each slice is one more set of groups along its output channels.
    if problem.kind == "wgrad":
        batches = _batch_slices(_with_whole_lines(problem, config))
        partials = schedule.reserve(SCRATCH, dtype, (len(batches) * slices, *batches[0].shape))
        targets = [merged(partials.narrowed(0, i * slices, slices), (0, 1)) for i in range(len(batches))]
        pieces = [replace(b, fusion=storing_accumulator(t)) for b, t in zip(batches, targets, strict=True) if t]
        partials = partials.narrowed(-1, 0, shape[3])
    else:
        wide = schedule.reserve(SCRATCH, dtype, (*shape[:3], slices * shape[3]))
        partials = replace(wide, shape=(slices, *shape), strides=(shape[3], *wide.strides))
        batches = _batch_slices(replace(problem, fusion=storing_accumulator(wide)))
        pieces = batches
    for piece in pieces:
        add(schedule, piece, config, gpu)
    _add_sums(schedule, partials, problem, gpu)


def _add_sums(schedule: Schedule, partials: View, problem: ConvProblem, gpu: Gpu) -> None:
    """Adds up the first of five axes, and applies the epilogue."""
    fusion, first = problem.fusion, partials.arranged([1, 2, 3, 4])
    flat, matrix = _flattened(problem, fusion), problem.as_matrices(first, 1)
    if flat and not matrix:  # The channels of a wgrad are padded, so its taps go into the rows, as fprop's pixels do.
        by_taps = replace(problem, kind="fprop")
        flat, matrix = _flattened(by_taps, fusion), by_taps.as_matrices(first, 1)
    if flat and matrix:
        shape, strides = (partials.shape[0], *matrix.shape), (partials.strides[0], *matrix.strides)
        add_reduce(schedule, replace(matrix, shape=shape, strides=strides), flat, gpu)
    else:  # A launch for each index of the shorter batch axis.
        order = [*by_extent(problem.shape[:2]), 2, 3]
        fusion = fusion.with_views(lambda view: view.arranged(order))
        add_reduce(schedule, partials.arranged([0, *(1 + dim for dim in order)]), fusion, gpu)


def _chosen(gemm: ImplicitGemm, config: Config, gpu: Gpu) -> Choice:
    if gemm.conv.product[2] == 0:  # There is only an epilogue to apply, and TMA cannot describe an empty operand.
        config = replace(config, api=2, tile=None)
    return chosen(gemm, config, gpu)


def _span(view: View) -> int:
    low, high = view.byte_range()
    return high - low


def _images_at_once(problem: ConvProblem) -> int:
    """The most that one launch can take."""
    sizes = problem.sizes
    max_bytes = _MAX_BYTES
    if problem.kind == "fprop" and sizes["C"] * problem.a.dtype.bytes < FEW_CHANNELS:
        max_bytes //= 8  # Those iterators count bits.
    batched = [problem.a, problem.b] if problem.kind == "wgrad" else [problem.a]
    most = _MAX_PIXELS // largest(sizes["H"] * sizes["W"], sizes["P"] * sizes["Q"])
    for view in (problem.a, problem.b):
        one = _span(view.narrowed(0, 0, 1) if view in batched else view)
        if view.size and (one > max_bytes or most < 1):
            raise UnsupportedError(
                f"{view.buffer} takes {one} bytes for one image or filter, but the kernels can address {max_bytes}"
                f" bytes and {_MAX_PIXELS} pixels. Convolve the image in overlapping crops."
            )
        if view in batched and view.size and view.strides[0]:
            most = smallest(most, (max_bytes - one) // (view.strides[0] * view.dtype.bytes) + 1)
    return largest(most, 1)


def _batch_slices(problem: ConvProblem) -> list[ConvProblem]:
    """In wgrad each has the whole result's shape, and they have to be added."""
    images, most = problem.sizes["N"], _images_at_once(problem)
    if images <= most:
        return [problem]
    count = ceil_div(images, most)
    check_limit(example(count), MAX_LAUNCHES, "launches for its images", "Convolve fewer at a time.")
    return [_images(problem, i * images // count, (i + 1) * images // count) for i in range(count)]


def _images(problem: ConvProblem, start: int, end: int) -> ConvProblem:
    def cut(view: View) -> View:
        return view.narrowed(0, start, end - start)

    if problem.kind == "wgrad":
        return replace(problem, a=cut(problem.a), b=cut(problem.b))
    return replace(
        problem, a=cut(problem.a), shape=(end - start, *problem.shape[1:]), fusion=problem.fusion.with_views(cut)
    )


class _Phase(NamedTuple):
    """Along one axis: every `stride`-th position of the image from `start`, and the taps that reach those."""

    start: int
    positions: int
    first_tap: int
    taps: int
    tap_step: int
    padding: int
    dilation: int


def _phases_along(problem: ConvProblem, axis: int) -> Iterator[_Phase]:
    window, extent, taps = problem.window, problem.shape[1 + axis], problem.b.shape[1 + axis]
    stride, padding, dilation = window.stride[axis], window.padding[axis], window.dilation[axis]
    common = math.gcd(stride, dilation)
    for start in range(min(stride, extent)):
        reaching = [tap for tap in range(taps) if (start + padding - tap * dilation) % stride == 0]
        shift = (start + padding - reaching[0] * dilation) // stride if reaching else 0
        first = 0 if not reaching else taps - 1 - reaching[-1] if window.is_flipped else reaching[0]
        yield _Phase(
            start, ceil_div(extent - start, stride), first, len(reaching), stride // common, shift, dilation // common
        )


def _phases(problem: ConvProblem) -> Iterator[ConvProblem]:
    """A strided dgrad is one of stride 1 for each residue of the image's positions, with a part of the filter.

    That wastes no products on zeros, and unlike CUTLASS's strided kernel it allows dilation and split-K.
    """
    if problem.kind != "dgrad" or problem.window.stride == (1, 1):
        yield problem
        return
    count = math.prod(map(min, problem.window.stride, map(example, problem.shape[1:3])))
    check_limit(count, MAX_LAUNCHES, "launches, one for each residue of the stride", "Use a smaller stride.")
    for down, across in itertools.product(_phases_along(problem, 0), _phases_along(problem, 1)):
        b, fusion = problem.b, problem.fusion
        for axis, phase in enumerate((down, across)):
            b = b.narrowed(1 + axis, phase.first_tap, phase.taps, phase.tap_step)
            cut = (1 + axis, phase.start, phase.positions, problem.window.stride[axis])
            fusion = fusion.with_views(lambda view, cut=cut: view.narrowed(*cut))  # type: ignore[misc]
        window = Window(
            (1, 1), (down.padding, across.padding), (down.dilation, across.dilation), problem.window.is_flipped
        )
        shape = (problem.shape[0], down.positions, across.positions, problem.shape[3])
        yield replace(problem, b=b, shape=shape, window=window, fusion=fusion)
