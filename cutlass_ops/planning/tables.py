"""The arrays in device memory from which a grouped kernel reads each group's sizes, addresses and strides."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence

from cutlass_ops.arguments.dtypes import I64
from cutlass_ops.arguments.mirror import Table, ctype_of, tables_of
from cutlass_ops.arguments.packing import Fields
from cutlass_ops.arguments.sources import Entry, LaunchArguments
from cutlass_ops.arguments.symbolic import ceil_div, round_up
from cutlass_ops.arguments.tensor_maps import Encoded
from cutlass_ops.emitter.family import BLOCKS, Kernel
from cutlass_ops.emitter.grouped import Upload
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.schedule import SCRATCH, Launch, Schedule

_MAP_WORDS = ctypes.sizeof(Encoded) // I64.bytes
"""Tables and pieces start at multiples of it, so that a TMA descriptor is aligned and lies in one piece."""
_SMALL_PIECE, _LARGE_PIECE = 31 * _MAP_WORDS, 255 * _MAP_WORDS
"""In words. A launch costs more with 32 KiB of parameters than with 4, but less than several do."""


class Tables:
    """All of one kernel's, back to back in the workspace."""

    def __init__(self, schedule: Schedule, kernel: Kernel, groups: int) -> None:
        self.tables: dict[str, Table] = {table.operand: table for table in tables_of(kernel.mirror()).values()}
        self._sizes = {name: ctypes.sizeof(ctype_of(table.element)) for name, table in self.tables.items()}
        words = {name: round_up(ceil_div(groups * size, I64.bytes), _MAP_WORDS) for name, size in self._sizes.items()}
        self._whole = schedule.reserve(SCRATCH, I64, (sum(words.values()),))
        self._starts = dict(zip(words, itertools.accumulate(words.values(), initial=0), strict=False))
        self.views = {name: self._whole.narrowed(0, self._starts[name], count) for name, count in words.items()}

    def upload(self, schedule: Schedule, groups: Sequence[LaunchArguments], gpu: Gpu) -> None:
        """Fills them with what the host knows of each group."""
        words = _SMALL_PIECE if self._whole.size <= 2 * _SMALL_PIECE else _LARGE_PIECE
        pieces: list[list[Entry]] = [[] for _ in range(ceil_div(self._whole.size, words))]
        for name, table in self.tables.items():
            start, fields = self._starts[name] * I64.bytes, Fields(table.element)
            for index, group in enumerate(groups):
                for offset, ctype, value in fields.entries(group, start + index * self._sizes[name]):
                    piece, within = divmod(offset, words * I64.bytes)
                    pieces[piece].append((within, ctype, value))
        for index, entries in enumerate(pieces):
            first = index * words
            target = self._whole.narrowed(0, first, min(words, self._whole.size - first))
            arguments = LaunchArguments({BLOCKS: 1}, {"target": target}, entries=entries)
            schedule.launches.append(Launch(Upload(gpu.arch, words), arguments))
