"""The timing method: CUDA graphs of a few calls each, replayed in turn."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cutlass_ops.arguments.composites import spread

ROUNDS = 21
CALLS = 8
ROTATED_BYTES = 160 * 2**20
"""Operands rotate through at least this much memory, which is about three times a Hopper's L2."""

Operands = dict[str, Any]


def rotating(make: Callable[[], Operands]) -> list[Operands]:
    """One set of operands for each call of a graph."""
    sets = [make()]
    size = sum(tensor.nbytes for tensor in spread(sets[0]).values() if torch.is_tensor(tensor))
    sets += [make() for _ in range(min(ROTATED_BYTES // size, 63))]
    return [sets[call % len(sets)] for call in range(len(sets) * -(-CALLS // len(sets)))]


def microseconds(
    contenders: Mapping[Any, Callable[..., object]], calls: Sequence[Operands], rounds: int = ROUNDS
) -> dict[Any, float]:
    """The median time of one call. The card throttles under load, so no contender is timed on its own."""
    graphs = {}
    for name, contender in contenders.items():
        contender(**calls[0])
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for operands in calls:
                contender(**operands)

    events: dict[Any, list[tuple[Any, Any]]] = {name: [] for name in graphs}
    for _ in range(rounds + 2):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs[2:]) / len(calls)
        for name, pairs in events.items()
    }
