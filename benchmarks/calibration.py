"""Times many kernels on many shapes, for `benchmarks.fitting`: `python -m benchmarks.calibration times.jsonl`.

Several processes plan and capture side by side, and take turns at the GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import math
import multiprocessing
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import cutlass_ops as ops
from benchmarks import architectures, layers
from benchmarks.conv import CONV_SUITES
from benchmarks.layers import Shape
from benchmarks.suites import SUITES, Suite
from benchmarks.timing import Operands, rotating
from cutlass_ops.compiler.build import jobs_for
from cutlass_ops.compiler.jobs import Job
from cutlass_ops.compiler.pool import run_jobs
from cutlass_ops.families.problem import ANY, Config
from cutlass_ops.families.schedule import Launch, Schedule
from cutlass_ops.families.sm90.candidates import ACROSS, ALONE, DOWN
from cutlass_ops.families.sm90.kernels import HopperGemm
from cutlass_ops.runtime import driver

Case = tuple[str, Shape]

MEASURED: dict[str, Suite] = {
    **{layout: replace(SUITES["dense"], layout=layout) for layout in ("NT", "NN", "TN")},
    **{name: SUITES[name] for name in ("gelu_tanh", "fp8", "swiglu")},
    **{name: CONV_SUITES[name] for name in ("conv", "dgrad", "wgrad")},
}
_WHOLE = (
    *((64, n, steps, ALONE, "pingpong") for n, steps in ((32, 2), (64, 2), (128, 1), (256, 1))),
    *((64, 128, 1, cluster, "pingpong") for cluster in (DOWN, ACROSS, (4, 1), (4, 2))),
    *((64, 256, 1, cluster, "pingpong") for cluster in (ACROSS, (4, 1), (4, 2))),
    (128, 128, 1, ALONE, "pingpong"),
    *((128, 192, 1, cluster, "pingpong") for cluster in (ALONE, DOWN, ACROSS, (4, 2), (2, 4))),
    *((128, 64, 1, cluster, "cooperative") for cluster in (ALONE, DOWN, (1, 4))),
    *((128, n, 1, cluster, "cooperative") for n in (128, 256, 320) for cluster in (ALONE, DOWN, ACROSS)),
    *((128, n, 1, cluster, "cooperative") for n in (128, 160, 256) for cluster in ((1, 4), (4, 2), (2, 4))),
    (128, 128, 1, (2, 2), "cooperative"),
    *((128, 160, 1, cluster, "cooperative") for cluster in (ALONE, DOWN, (4, 1))),
    (256, 128, 1, DOWN, "cooperative"),
)
_SPLIT = (
    *((64, n, steps, ALONE, "pingpong") for n, steps in ((32, 2), (64, 2), (128, 1))),
    *((128, n, 1, ALONE, "cooperative") for n in (128, 256)),
)
"""The sides, the steps along K that a stage holds, the cluster and the schedule."""
_MAX_CONFIGS, _WORST_ESTIMATE, _MAX_NANOSECONDS = 45, 1.5, 8e5
_LONG_K = 2048
"""From which a product is also sliced."""
_ROUNDS, _GRAPH_NANOSECONDS = 3, 3e5
_MAX_SPREAD = 1.05
"""Past it a round was disturbed, as by another process that loaded a kernel."""


def cases(seed: int) -> list[Case]:
    """Half are from other models than those of the `drawn_` suites."""
    others = layers.drawn(layers.OTHERS, 120, seed)
    fixed = (*SUITES["dense"].shapes, *SUITES["short_m"].shapes, *SUITES["decode"].shapes)
    shapes = {layout: architectures.products(layout, 60, seed) for layout in ("NT", "NN", "TN")}
    long = [shape for shape in others if shape[0] >= 64]
    shapes["NT"] += (*others[::2], *fixed)
    shapes["NN"] += (*others[1::6], *((m, k, n) for m, n, k in long[::3]))
    shapes["TN"] += tuple((n, k, m) for m, n, k in long[1::2])
    shapes |= {name: (*SUITES[name].shapes, *long[i::5]) for i, name in enumerate(("gelu_tanh", "fp8", "swiglu"))}
    images = (*architectures.convolutions(40, seed), *layers.drawn_convolutions(30, seed))
    shapes |= dict.fromkeys(("conv", "wgrad"), tuple(shape for shape in images if shape[6] == 1 and shape[2] > 4))
    shapes["dgrad"] = tuple(shape for shape in shapes["conv"] if shape[5] == 1)  # The others take several launches.
    return [(name, shape) for name, each in shapes.items() for shape in dict.fromkeys(each)]


def planner(case: Case) -> Callable[[Config | None], Schedule]:
    spec = MEASURED[case[0]].plan.lower(**MEASURED[case[0]].specs(case[1]))._spec
    return functools.partial(spec.bind().schedule, spec.gpu)


def setup_of(config: Config) -> dict[str, Any]:
    numbers = {name: getattr(config, name) for name in ("swaps", "width", "splits", "slices", "has_tail")}
    return {"tile": config.tile and astuple(config.tile), **numbers}


def config_of(name: str, setup: dict[str, Any]) -> Config:
    asked = MEASURED[name].plan._options.config
    return replace(asked, api=3, scheduler="data_parallel", **(setup | {"tile": ops.Tile(*setup["tile"])}))


def _main_launch(schedule: Schedule) -> Launch:
    return next(launch for launch in schedule.launches if isinstance(launch.kernel, HopperGemm))


def _variations(case: Case, plan: Callable[[Config | None], Schedule], generator: random.Random) -> Iterator[Config]:
    """Each tile at the width that the model likes and at another, with its K whole, split and sliced."""
    name = case[0]
    step, asked = 128 // MEASURED[name].dtype.itemsize, MEASURED[name].plan._options.config
    if name in CONV_SUITES:
        step = _main_launch(plan(None)).kernel.tile.k
    for (m, n, steps, cluster, schedule), swaps in itertools.product(_WHOLE, (False, True)):
        if n == 160 and name != "TN" and math.prod(cluster) < 4:  # Those are for a B whose lines run across the tile.
            continue
        tile = ops.Tile(m, n, step * (1 if name in CONV_SUITES else steps), None, cluster, schedule)
        whole = replace(asked, api=3, scheduler="data_parallel", tile=tile, swaps=swaps, width=ANY)
        with contextlib.suppress(ops.UnsupportedError):
            settings = _main_launch(plan(replace(whole, width=n, has_tail=False))).arguments.settings
            blocks = settings["count"] * math.prod(cluster)
            configs, room = [whole], 132 // blocks
            if (m, n, steps, cluster, schedule) in _SPLIT:
                configs += [replace(whole, splits=splits) for splits in (2, 3, 4, 6, 8) if splits <= max(room, 2)]
            if name == "wgrad" or (room > 0 and n >= 128 and name in ("NT", "NN", "TN") and case[1][2] >= _LONG_K):
                counts = {room // 2, *(132 * waves // blocks for waves in (1, 2, 3, 4))}
                configs += [replace(whole, slices=slices) for slices in sorted(counts) if slices > 1]
            for config in configs:
                with contextlib.suppress(ops.UnsupportedError, StopIteration):
                    launch = _main_launch(plan(config))
                    width, tail = (launch.arguments.settings[key] for key in ("width", "tail"))
                    yield replace(config, width=width, has_tail=tail > 0)
                    other = width + generator.choice((-32, -16, 16, 32))
                    if generator.random() < 0.5:
                        yield replace(config, width=other if 0 < other <= n else n, has_tail=False)


def candidates(case: Case) -> list[Config]:
    """The model's favourites, and a seeded sample of those that it finds not far behind."""
    plan, generator, times = planner(case), random.Random(str(case)), {}
    if plan(None).time > _MAX_NANOSECONDS:
        return []
    for config in _variations(case, plan, generator):
        with contextlib.suppress(ops.UnsupportedError):
            times[config] = plan(config).time
    likely = sorted(
        (each for each in times if times[each] < _WORST_ESTIMATE * min(times.values())), key=times.__getitem__
    )
    best, rest = likely[: _MAX_CONFIGS * 2 // 3], likely[_MAX_CONFIGS * 2 // 3 :]
    return best + generator.sample(rest, min(len(rest), _MAX_CONFIGS // 3))


def _captured(launch: Callable[[int], object], count: int, pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    for index in range(count):
        launch(index)
    graph.capture_end()
    return graph


def _launches(
    suite: Suite, calls: Sequence[Operands], configs: Sequence[Config | None]
) -> Iterator[Callable[[int], Any]]:
    plan, device = suite.plan, driver.device(0)
    read = [plan._read(*plan._gather(**operands)) for operands in calls]
    binding = plan._bind(read[0])
    for config in configs:
        call = plan._launcher(read[0], binding, binding.schedule(plan._gpu_for(device), config), device)
        yield lambda index, call=call: call(dict(read[index].objects), [*read[index].values.values()], None)  # type: ignore[misc]


def _errors(suite: Suite, operands: Operands, launches: Sequence[Callable[[int], Any]]) -> list[float]:
    expected, distances = suite.exact(**operands).to(operands["D"].dtype), []
    for launch in launches:
        operands["D"].fill_(math.nan)
        launch(0)
        distances.append(torch.linalg.vector_norm(operands["D"] - expected, dtype=torch.float32))
    return (torch.stack(distances) / torch.linalg.vector_norm(expected, dtype=torch.float32)).tolist()


def _medians(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """In another order each round, as a kernel's power slows down the next one."""
    events: list[list[Any]] = [[] for _ in graphs]
    for _ in range(_ROUNDS + 1):
        for index in random.sample(range(len(graphs)), len(graphs)):
            events[index].append(pair := [torch.cuda.Event(enable_timing=True) for _ in range(2)])
            pair[0].record()
            graphs[index].replay()
            pair[1].record()
    torch.cuda.synchronize()
    times = ([1000 * start.elapsed_time(end) for start, end in pairs[1:]] for pairs in events)
    return [min(statistics.median(each), _MAX_SPREAD * min(each)) for each in times]


def measure(case: Case, configs: Sequence[Config], turn: FileLock) -> dict[str, Any]:
    suite, pool = MEASURED[case[0]], torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        with turn:
            calls = rotating(lambda: suite.operands(case[1]))
            torch.cuda.synchronize()
        calls = calls[: max(round(_GRAPH_NANOSECONDS / max(planner(case)(configs[0]).time, 1)), 3)]
        launches = [*_launches(suite, calls, [None, *configs])]
        graphs = [_captured(launch, len(calls), pool) for launch in launches]
        with turn:
            errors = _errors(suite, calls[0], launches)
            suite.peer(**calls[0])
            graphs.append(_captured(lambda index: suite.peer(**calls[index]), len(calls), pool))
            default, *times, peer = (time / len(calls) for time in _medians(graphs))
    setups = [(setup_of(config), time, error) for config, time, error in zip(configs, times, errors[1:], strict=True)]
    card = torch.cuda.get_device_properties(0)
    found = {"suite": case[0], "shape": case[1], "bandwidth": card.memory_clock_rate * card.memory_bus_width / 4e6}
    return found | {"default": (default, errors[0]), "peer": peer, "setups": setups}


def _measure(work: tuple[Case, list[Config]], lock: Path) -> dict[str, Any]:
    found = measure(*work, FileLock(lock))
    torch.cuda.empty_cache()
    return found


def jobs_of(work: tuple[Case, list[Config]]) -> set[Job]:
    plan = planner(work[0])
    kernels = {kernel for config in (None, *work[1]) for kernel in plan(config).kernels}
    return {job for pair in jobs_for([*kernels]) for job in pair if job}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("output", type=Path, help="gets a line for each shape")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=8, help="default: %(default)s")
    flags = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(flags.processes) as pool, flags.output.open("w") as file:
        every = cases(flags.seed)
        works = [work for work in zip(every, pool.map(candidates, every), strict=True) if work[1]]
        run_jobs([*set().union(*pool.map(jobs_of, works))])
        for found in pool.imap_unordered(functools.partial(_measure, lock=flags.output.with_suffix(".lock")), works):
            print(json.dumps(found), file=file, flush=True)


if __name__ == "__main__":
    main()
