"""How long a launch of the Hopper kernel takes, from what it uses of the GPU.

Times are in nanoseconds, and only have to rank the kernels. `benchmarks/fitting.py` fits the constants by calling
these functions on arrays, so they have no branch.
"""

from __future__ import annotations

from typing import NamedTuple


class Constants(NamedTuple):
    # A step along K
    product: float = 0.000127
    """For each multiply-add, times the bytes of an element."""
    instruction: float = 17.9
    """Each WGMMA of a warpgroup waits for the one before."""
    shared_byte: float = 0.00286
    line: float = 0.774
    gathering: float = 0.2
    straddling: float = 1.54
    filling: float = 1
    """What a line adds if it is an image's, starts unaligned, or ends past the matrix."""
    latency: float = 929
    cluster_latency: float = 177
    """Of a stage's load. The stages hide it between them."""
    step_power: float = 8.73
    # An epilogue
    epilogue: float = 240
    element: float = 2.05
    operation: float = 0.919
    """For each element that a thread has."""
    flushing: float = 8
    along_rows: float = 0.2
    epilogue_power: float = 2.77
    exposed: float = 1.24
    """The share of a cooperative epilogue that the next tile's loads do not hide."""
    # The whole launch
    start: float = 1670
    cluster_start: float = 70.2
    elastic_start: float = 113
    split_start: float = 500
    sent_byte: float = 0.04
    tail: float = 300
    read_byte: float = 0.000352
    written_byte: float = 0.000386
    reread_byte: float = 1.3e-6
    l2_byte: float = 2e-5
    received_byte: float = 6e-5
    """Both are counted for each byte that blocks load, but the first only once if they share it."""
    droop: float = 0.203
    """How much longer a mainloop takes if all SMs are busy."""
    power: float = 4.11
    heat: float = 5.98e-6
    """For each byte from L2, once the card is at its power limit."""
    # Parallel split-K's second kernel
    reduce_start: float = 1500
    reduce_byte: float = 0.0003
    reduce_part: float = 20


FITTED = Constants()

_HEATING = 1e5
"""After so long a launch is half at the power limit."""


class Step(NamedTuple):
    """What one block does for a step along K."""

    products: float
    instructions: float
    shared_bytes: float
    lines: float
    gathered: float
    straddling: float
    filled: float
    stages: float
    has_cluster: float


class Tiles(NamedTuple):
    """Those of one width that the busiest SM has."""

    count: float
    steps: float
    elements: float
    """Of a thread."""
    step: Step


class Usage(NamedTuple):
    wide: Tiles
    tail: Tiles
    idle: float
    """The share of the SMs that have no tile in the last wave."""
    operations: float
    """Of the epilogue, for each element."""
    is_pingpong: float
    flushes: float
    """For outputs that the threads store themselves."""
    is_along_rows: float
    is_elastic: float
    is_split: float
    sent_bytes: float
    # These are scaled to a GPU of the size that was measured.
    read_bytes: float
    written_bytes: float
    reread_bytes: float
    l2_bytes: float
    received_bytes: float


def _slowest(power: float, *limits: float) -> float:
    """Limits that are close to each other slow each other down."""
    return sum([limit**power for limit in limits]) ** (1 / power)


def mainloop_time(tiles: Tiles, c: Constants = FITTED) -> float:
    products, instructions, shared_bytes, lines, gathered, straddling, filled, stages, has_cluster = tiles.step
    loading = lines * c.line + gathered * c.gathering + straddling * c.straddling + filled * c.filling
    waiting = (c.latency + has_cluster * c.cluster_latency) / stages
    limits = products * c.product, instructions * c.instruction, shared_bytes * c.shared_byte, loading, waiting
    return tiles.steps * _slowest(c.step_power, *limits)


def epilogue_time(usage: Usage, tiles: Tiles, c: Constants = FITTED) -> float:
    each = c.element + usage.operations * c.operation + usage.flushes * c.flushing + usage.is_along_rows * c.along_rows
    return c.epilogue + tiles.elements * each


def launch_time(usage: Usage, busy: float, last: float, c: Constants = FITTED) -> float:
    """If the busiest SM takes so long before its last epilogue, and so long for that."""
    start = c.start + usage.wide.step.has_cluster * c.cluster_start + usage.is_elastic * c.elastic_start
    memory = usage.read_bytes * c.read_byte + usage.written_bytes * c.written_byte + usage.reread_bytes * c.reread_byte
    middle = _slowest(c.power, busy, memory, usage.l2_bytes * c.l2_byte + usage.received_bytes * c.received_byte)
    middle += usage.l2_bytes * c.heat * middle / (middle + _HEATING)
    return start + middle + usage.is_split * c.split_start + usage.sent_bytes * c.sent_byte + last


def time_of(usage: Usage, c: Constants = FITTED) -> float:
    """With whole tiles."""

    def times(tiles: Tiles) -> tuple[float, float, float]:
        mainloop, epilogue = mainloop_time(tiles, c), epilogue_time(usage, tiles, c)
        hidden, exposed = _slowest(c.epilogue_power, mainloop, epilogue), mainloop + c.exposed * epilogue
        return mainloop, epilogue, exposed + usage.is_pingpong * (hidden - exposed)

    wide, tail, has_tail = usage.wide, usage.tail, usage.tail.count > 0
    mainloop, _, wave = times(wide)
    _, tail_epilogue, tail_wave = times(tail)
    busy = (wide.count - 1) * wave + mainloop + tail.count * tail_wave + has_tail * c.tail
    busy *= 1 + c.droop * (1 - usage.idle / (wide.count + tail.count))
    return launch_time(usage, busy, tail_epilogue, c)


def reduce_time(size: float, parts: float, c: Constants = FITTED) -> float:
    """For so many bytes of partial products."""
    return c.reduce_start + size * c.reduce_byte + parts * c.reduce_part
