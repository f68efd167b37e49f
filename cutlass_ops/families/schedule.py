"""The launches of one call, in order, with their arguments and the workspace that they share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cutlass_ops.arguments.composites import part_of
from cutlass_ops.arguments.dtypes import I32, U8, DType
from cutlass_ops.arguments.limits import MAX_EXTENT, MAX_LAUNCHES, check_limit
from cutlass_ops.arguments.operands import (
    PROGRESS,
    WINDOW_STRIDES,
    WORKSPACE,
    addend_of,
    counters_of,
    divisor_settings,
    group_of,
    own_columns_of,
    partials_of,
    pitch_of,
    second_of,
)
from cutlass_ops.arguments.sources import Deferred, LaunchArguments, Value
from cutlass_ops.arguments.symbolic import ceil_div, example, round_up, smallest
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.emitter.kernels import GemmKernel, Kernel
from cutlass_ops.emitter.visitor import Visitor
from cutlass_ops.families.fusion import Fusion, operand_views, own_columns
from cutlass_ops.families.problem import GemmProblem

ZEROED, SCRATCH = "<zeroed>", "<scratch>"
"""The workspace's two parts. The first is cleared before the first launch."""

_GRANULE = 256

MAX_GRID_BATCHES = 65535
"""The limit of a grid's y and z."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: LaunchArguments
    is_needed: bool = True
    """In an export, this may depend on the sizes."""


@dataclass
class Schedule:
    launches: list[Launch] = field(default_factory=list)
    workspace: dict[str, int] = field(default_factory=lambda: {ZEROED: 0, SCRATCH: 0})
    """Bytes in each part."""
    alternatives: list[Kernel] = field(default_factory=list)
    """The kernels that it may launch at other sizes."""
    time: float = 0
    """In nanoseconds, as far as the kernels have a model of it. It ranks the configs of one call."""
    takes_empty_groups: bool = False
    """Whether the same launches would do if any extent were 0."""

    @property
    def kernels(self) -> list[Kernel]:
        return [launch.kernel for launch in self.launches]

    def reserve(self, part: str, dtype: DType, shape: Sequence[int]) -> View:
        start = self.workspace[part]
        self.workspace[part] += round_up(math.prod(shape) * dtype.bytes, _GRANULE)
        return replace(packed(part, dtype, shape), offset=start // dtype.bytes)

    def reserve_matrices(self, dtype: DType, shape: Sequence[int]) -> View:
        """For results that a later kernel reads. Rows are padded, so that they cost it no alignment."""
        return self.reserve(SCRATCH, dtype, (*shape[:-1], round_up(shape[-1], 8))).narrowed(-1, 0, shape[-1])

    def extend(self, other: Schedule, places: Mapping[str, tuple[str, int]]) -> None:
        """Adds another's launches. `places` has the buffer and byte at which its scratch and other buffers start."""
        starts = {ZEROED: (ZEROED, self.workspace[ZEROED]), **places}

        def moved(view: View) -> View:
            buffer, start = starts.get(view.buffer, (view.buffer, 0))
            return replace(view, buffer=buffer, offset=view.offset + start // view.dtype.bytes)

        def moved_address(value: Value) -> Value:
            if not isinstance(value, Deferred) or value.name not in starts:
                return value
            return Deferred(starts[value.name][0], starts[value.name][1] + value.offset)

        for launch in other.launches:
            views = {name: moved(view) for name, view in launch.arguments.views.items()}
            scalars = {name: moved_address(value) for name, value in launch.arguments.scalars.items()}
            self.launches.append(replace(launch, arguments=replace(launch.arguments, views=views, scalars=scalars)))
        self.workspace[ZEROED] += other.workspace[ZEROED]
        self.alternatives += other.alternatives
        self.time += other.time


def batch_parts(batch: tuple[int, ...], most: int) -> Iterator[tuple[int, Callable[[View], View]]]:
    """For each launch: the number of its first batch, and what cuts its (batch, rows, columns) out of a view."""
    launches = example(math.prod(batch[:-1]) * ceil_div(batch[-1], most))
    check_limit(launches, MAX_LAUNCHES, "launches, as its batch axes do not merge", "Make the operands contiguous.")
    for count, outer in enumerate(itertools.product(*map(range, batch[:-1]))):
        for start in (index * most for index in range(ceil_div(batch[-1], most))):

            def cut(view: View, outer: tuple[int, ...] = outer, start: int = start) -> View:
                for dim, index in enumerate(outer):
                    view = view.narrowed(dim, index, 1)
                return view.narrowed(-3, start, smallest(most, batch[-1] - start)).arranged([-3, -2, -1])

            yield count * batch[-1] + start, cut


def reduction_workspace(
    schedule: Schedule,
    fusion: Fusion,
    visitor: Visitor,
    tile: tuple[int, int],
    tiles_n: int | None = None,
    *,
    is_stacked: bool = False,
) -> LaunchArguments:
    """What the reductions' operands need, for all of a problem's launches together.

    `tiles_n` is for tiles that are narrowed. With `is_stacked` the batches are groups that share one matrix's
    rows, and each adds at most one stripe.
    """
    settings: dict[str, int] = {}
    views = {}
    reducing = {operand.name for operand in visitor.outputs if operand.reduction}
    for output in fusion.outputs:
        if output.name in reducing:
            batches = math.prod(output.view.shape[:-2])
            tiles = [ceil_div(extent, step) for extent, step in zip(output.view.shape[-2:], tile, strict=True)]
            tiles[1] = tiles[1] if tiles_n is None else tiles_n
            kept = [axis for axis in (0, 1) if not output.reduced[1 + axis]]
            group = batches if output.reduced[0] else 1
            each, length = (tiles[kept[0]], tile[kept[0]]) if kept else (1, 1)
            stripes = each + batches if is_stacked else batches // group * each
            parts = group * math.prod(tiles) // each
            settings |= {group_of(output.name): group, pitch_of(output.name): 1 if is_stacked else each}
            views[partials_of(output.name)] = schedule.reserve(SCRATCH, output.partial, (stripes, parts, length))
            views[counters_of(output.name)] = schedule.reserve(ZEROED, I32, (stripes,))
    return LaunchArguments(settings, views)


def kernel_workspace(schedule: Schedule, arguments: LaunchArguments, size: int, counters: int = 0) -> LaunchArguments:
    """Adds the memory in which a kernel's blocks share sums. Launches on one stream can share it."""
    views = {WORKSPACE: schedule.reserve(SCRATCH, U8, (size,)), PROGRESS: schedule.reserve(ZEROED, I32, (counters,))}
    return replace(arguments, views={**arguments.views, **views})


def launch_arguments(
    fusion: Fusion, shared: LaunchArguments, views: Mapping[str, View], **settings: int
) -> LaunchArguments:
    """For one launch, whose views have a single batch axis. `views` are those that are not the epilogue's."""
    for output in fusion.outputs:
        settings |= {f"{output.name}.{name}": n for name, n in zip(WINDOW_STRIDES, output.column_strides, strict=False)}
    columns = {own_columns_of(name): view for name, view in own_columns(fusion).items()}
    return LaunchArguments(
        settings={**shared.settings, **settings},
        views={**views, **operand_views(fusion), **columns, **shared.views},
        scalars={s.name: s.origin for s in fusion.inputs if not isinstance(s.origin, View | str)},
        unread=frozenset(source.name for source in fusion.inputs if not source.is_read),
    )


def _of_parts(problem: GemmProblem) -> tuple[dict[str, View], dict[str, int]]:
    """The views and the settings of its scales, and of the positions that gather its operands."""
    views, settings = dict[str, View](), dict[str, int]()
    for operand, scales in zip("AB", problem.scales, strict=True):
        for name, each in zip((operand, second_of(operand)), scales, strict=False):
            views |= {part_of(name, part): view for part, view in zip(("scale", "zero"), each.views, strict=False)}
            settings |= {part_of(name, "first"): each.first, part_of(name, "step"): each.step}
            settings[part_of(operand, "last_block")] = each.scale.shape[-1] - 1
            for side, extent in zip(("rows", "columns"), each.block, strict=True):
                settings |= divisor_settings(part_of(operand, f"block_{side}"), min(extent, MAX_EXTENT))
    for operand, view, gathering in zip("AB", (problem.a, problem.b), problem.gatherings, strict=True):
        if gathering:
            views[name := part_of(operand, "positions")], axis = gathering.positions, gathering.axis
            settings |= {f"{name}.rows": gathering.extent, f"{name}.columns": view.shape[-3 - axis]}
            settings[f"{name}.pitch"] = view.strides[axis] * view.dtype.bytes
    return views, settings


def gemm_arguments(problem: GemmProblem, shared: LaunchArguments, **settings: int) -> LaunchArguments:
    extents = dict(
        zip(
            ("m", "n", "k", "batches", "slice"),
            (*problem.outputs, problem.k, problem.batch[0], problem.slice),
            strict=True,
        )
    )
    views = {"A": problem.a, "B": problem.b, second_of("A"): problem.second_a, second_of("B"): problem.second_b}
    views |= dict(zip(map(addend_of, "AB"), problem.addend, strict=False))
    parts, own = _of_parts(problem)
    parts |= {name: view for name, view in views.items() if view}
    return launch_arguments(problem.fusion, shared, parts, **(extents | own | settings))


def add_gemm_launches(
    schedule: Schedule,
    kernel: GemmKernel,
    problem: GemmProblem,
    max_batches: int,
    settings_of: Callable[[GemmProblem], Mapping[str, int]],
    *,
    workspace: int = 0,
    counters: int = 0,
    tiles_n: int | None = None,
) -> None:
    """As many as its batches need. `settings_of` takes one launch's part of the problem.

    The kernel's blocks share sums in `workspace` bytes, and its `counters` start as zeros. `tiles_n` is the number of
    tiles across, unless they all have the full width.
    """
    shared = reduction_workspace(schedule, problem.fusion, kernel.visitor, (kernel.output_m, kernel.output_n), tiles_n)
    shared = kernel_workspace(schedule, shared, workspace, counters)
    for first, cut in batch_parts(problem.batch, max_batches):
        part = problem.with_views(cut)
        schedule.launches.append(Launch(kernel, gemm_arguments(part, shared, first_batch=first, **settings_of(part))))
