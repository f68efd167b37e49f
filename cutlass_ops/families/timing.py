"""How long a launch of the Hopper kernel takes, from what it uses of the GPU.

Times are in nanoseconds, and only have to rank the kernels. `benchmarks/fitting.py` fits the constants by calling
these functions on arrays, so they have no branch.
"""

from __future__ import annotations

from typing import NamedTuple


class Constants(NamedTuple):
    # A step along K
    product: float = 0.00013
    """For each multiply-add, times the bytes of an element."""
    step: float = 88.7
    instruction: float = 5.85
    """However narrow the tile, a warpgroup takes so long for a step's barriers, and for each WGMMA."""
    shared_byte: float = 0.00259
    line: float = 0.708
    gathering: float = 0.159
    straddling: float = 1.56
    """What a line adds if it is an image's, or starts unaligned."""
    latency: float = 981
    cluster_latency: float = 59.5
    """Of a stage's load. The stages hide it between them."""
    queueing: float = 0.437
    """It grows by so many times what device memory takes for a step of all SMs."""
    step_power: float = 9.59
    # An epilogue
    epilogue: float = 246
    subtile: float = 58.9
    element: float = 1.98
    operation: float = 0.285
    """For each element that a lane has."""
    flushing: float = 4.58
    scattering: float = 30
    epilogue_power: float = 2.13
    exposed: float = 1.06
    """The share of a cooperative epilogue that the next tile's loads do not hide."""
    refilling: float = 0.0191
    """How much longer a further wave takes with four stages. With fewer it is twice that."""
    lockstep: float = 0.0261
    """The same in clusters of four or more, where each block waits for the slowest."""
    # The whole launch
    start: float = 1330
    crowding: float = 180
    """With more than half of the SMs, a launch cannot set itself up beside one of its size."""
    cluster_start: float = 79.1
    elastic_start: float = 113
    split_start: float = 243
    sent_byte: float = 0.0399
    tail: float = 312
    read_byte: float = 0.000265
    unevenness: float = 0.208
    """A single wave on more than half of the SMs takes longer to read them, by so many times the share that is idle."""
    written_byte: float = 0.000302
    reread_byte: float = 4.62e-5
    """For each doubling of the clusters that read it."""
    split_reread_byte: float = 7.23e-5
    """What that adds if clusters split K, so that no two neighbouring SMs read the same bytes."""
    received_byte: float = 5.67e-5
    """Into any SM. A cluster of two saves none of it."""
    quartering: float = 0.417
    """The share of that which a cluster of four saves."""
    droop: float = 0.108
    """How much longer a mainloop takes if all SMs are busy."""
    power: float = 3.72
    # Parallel split-K's second kernel
    reduce_start: float = 1490
    reduce_byte: float = 0.000613
    reduce_part: float = 28.2


FITTED = Constants()

_HEAT, _HEATING = 1.2e-5, 1e5
"""What a byte from L2 costs at the power limit, and the length of a launch that is half at it. They break the tie for
clusters, which load less. No fit can show them, as kernels that are timed in turn share the throttling."""


class Step(NamedTuple):
    """What one block does for a step along K."""

    products: float
    instructions: float
    shared_bytes: float
    lines: float
    gathered: float
    straddling: float
    stages: float
    doublings: float
    """Of its cluster."""


class Tiles(NamedTuple):
    """Those of one width that the busiest SM has."""

    waves: float
    steps: float
    subtiles: float
    elements: float
    """For each lane of an SM."""
    step: Step


class Usage(NamedTuple):
    wide: Tiles
    tail: Tiles
    idle: float
    """The share of the SMs that have no tile in the last wave."""
    operations: float
    """Of the epilogue, for each element."""
    is_pingpong: float
    is_flushed: float
    scattered: float
    """Whether the threads store an output by lines, and how many matrices go straight between memory and registers."""
    is_elastic: float
    is_split: float
    has_four: float
    sent_bytes: float
    # These are scaled to a GPU of the size that was measured.
    read_bytes: float
    tail_bytes: float
    written_bytes: float
    reread_bytes: float
    l2_bytes: float
    received_bytes: float


def slowest(power: float, *limits: float) -> float:
    """Limits that are close to each other slow each other down."""
    total = 0.0
    for limit in limits:  # Twice as quick as `sum`, and a new size comes here some hundred times.
        total = total + limit**power
    return total ** (1 / power)


def mainloop_time(usage: Usage, tiles: Tiles, c: Constants = FITTED) -> float:
    products, instructions, shared_bytes, lines, gathered, straddling, stages, doublings = tiles.step
    loading = lines * c.line + gathered * c.gathering + straddling * c.straddling
    fetching = usage.read_bytes * c.read_byte / (tiles.steps * (usage.wide.waves + usage.tail.waves))
    waiting = (c.latency + doublings * c.cluster_latency + fetching * c.queueing) / stages
    issuing = c.step + instructions * c.instruction
    limits = products * c.product, issuing, shared_bytes * c.shared_byte, loading, waiting
    return tiles.steps * slowest(c.step_power, *limits)


def epilogue_time(usage: Usage, tiles: Tiles, c: Constants = FITTED) -> float:
    storing = usage.is_flushed * c.flushing + usage.scattered * c.scattering
    each = c.element + usage.operations * c.operation + storing
    return c.epilogue + tiles.subtiles * c.subtile + tiles.elements * each


def further_waves_time(tiles: Tiles, wave: float, c: Constants = FITTED) -> float:
    """Of all but one, if a wave on its own takes so long."""
    stages = tiles.step.stages
    return (tiles.waves - 1) * wave * (1 + (stages <= 4) * c.refilling + (stages <= 3) * c.refilling)


def receiving_time(size: float, has_four: float, c: Constants = FITTED) -> float:
    return size * c.received_byte * (1 - has_four * c.quartering)


def throttled_time(time: float, l2_bytes: float) -> float:
    return time + l2_bytes * _HEAT * time / (time + _HEATING)


def launch_time(usage: Usage, busy: float, last: float, c: Constants = FITTED) -> float:
    """If the busiest SM takes so long before its last epilogue, and so long for that."""
    start = c.start + usage.wide.step.doublings * c.cluster_start + usage.is_elastic * c.elastic_start
    waves = usage.wide.waves + usage.tail.waves
    is_crowded = waves - usage.idle > 0.5
    start += is_crowded * c.crowding
    reading = usage.read_bytes * c.read_byte * (1 + is_crowded * (waves == 1) * usage.idle * c.unevenness)
    memory = reading + usage.written_bytes * c.written_byte + usage.reread_bytes * c.reread_byte
    middle = slowest(c.power, busy, memory, receiving_time(usage.received_bytes, usage.has_four, c))
    splitting = c.split_start + usage.reread_bytes * c.split_reread_byte + usage.sent_bytes * c.sent_byte
    return start + throttled_time(middle, usage.l2_bytes) + usage.is_split * splitting + last


def time_of(usage: Usage, c: Constants = FITTED) -> float:
    """With whole tiles."""

    def times(tiles: Tiles) -> tuple[float, float, float]:
        mainloop, epilogue = mainloop_time(usage, tiles, c), epilogue_time(usage, tiles, c)
        hidden, exposed = slowest(c.epilogue_power, mainloop, epilogue), mainloop + c.exposed * epilogue
        return mainloop, epilogue, exposed + usage.is_pingpong * (hidden - exposed)

    wide, tail, has_tail = usage.wide, usage.tail, usage.tail.waves > 0
    mainloop, _, wave = times(wide)
    _, tail_epilogue, tail_wave = times(tail)
    ending = slowest(c.power, tail.waves * tail_wave, usage.tail_bytes * c.read_byte) + has_tail * c.tail
    busy = further_waves_time(wide, wave, c) * (1 + usage.has_four * c.lockstep) + mainloop + ending
    busy *= 1 + c.droop * (1 - usage.idle / (wide.waves + tail.waves))
    return launch_time(usage, busy, tail_epilogue, c)


def reduce_time(size: float, parts: float, c: Constants = FITTED) -> float:
    """For so many bytes of partial products."""
    return c.reduce_start + size * c.reduce_byte + parts * c.reduce_part
