"""Times launches on a stream of its own, as CUDA graphs, so that the host's time is left out."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from cutlass_ops.runtime.driver import Device, bindings, call


class Stopwatch(contextlib.ExitStack):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.enter_context(device.current())
        self._stream = self._own("Stream", call("cuStreamCreate", 1))  # It does not wait for the default one.
        self.stream = int(self._stream)

    def _own(self, kind: str, handle: Any) -> Any:
        self.callback(getattr(bindings(), f"cu{kind}Destroy"), handle)
        return handle

    def _graph(self, launch: Callable[[], None]) -> Any:
        call("cuStreamBeginCapture", self._stream, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launch()
        finally:
            graph = self._own("Graph", call("cuStreamEndCapture", self._stream))
        return self._own("GraphExec", call("cuGraphInstantiate", graph, 0))

    def in_turn(self, contenders: Sequence[Callable[[], None]], goes_on: Callable[[int], bool]) -> list[float]:
        """Each one's median in microseconds. A GPU slows down as it heats up, so none is timed on its own."""
        graphs = [self._graph(launch) for launch in contenders]
        events = [[self._own("Event", call("cuEventCreate", 0)) for _ in range(2)] for _ in graphs]
        rounds: list[list[float]] = []
        while goes_on(len(rounds) - 1):
            first = len(rounds) % len(graphs)
            call("cuGraphLaunch", graphs[first - 1], self._stream)  # The GPU is busy while the others are queued.
            for index in range(first - len(graphs), first):
                call("cuEventRecord", events[index][0], self._stream)
                call("cuGraphLaunch", graphs[index], self._stream)
                call("cuEventRecord", events[index][1], self._stream)
            call("cuStreamSynchronize", self._stream)
            rounds.append([1000 * call("cuEventElapsedTime", *pair) for pair in events])
        return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
