"""The arrays in device memory from which a grouped kernel reads each group's sizes, addresses and strides."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence

from cutlass_ops.arguments.dtypes import I64
from cutlass_ops.arguments.grouped import UPLOAD_WORDS
from cutlass_ops.arguments.mirror import Table, ctype_of, tables_of
from cutlass_ops.arguments.packing import entries_of
from cutlass_ops.arguments.sources import Bindings, Entry
from cutlass_ops.emitter.family import Description
from cutlass_ops.emitter.grouped import Upload
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.rounding import ceil_div
from cutlass_ops.planning.schedule import SCRATCH, Launch, Schedule

_PIECE_BYTES = UPLOAD_WORDS * I64.bytes


class Tables:
    """All of one kernel's, back to back in the workspace."""

    def __init__(self, schedule: Schedule, kernel: Description, groups: int) -> None:
        self.tables: dict[str, Table] = {table.port: table for table in tables_of(kernel.mirror()).values()}
        self._sizes = {name: ctypes.sizeof(ctype_of(table.element)) for name, table in self.tables.items()}
        words = {name: ceil_div(groups * size, I64.bytes) for name, size in self._sizes.items()}
        self._whole = schedule.reserve(SCRATCH, I64, (sum(words.values()),))
        self._starts = dict(zip(words, itertools.accumulate(words.values(), initial=0), strict=False))
        self.views = {name: self._whole.narrowed(0, self._starts[name], count) for name, count in words.items()}

    def upload(self, schedule: Schedule, groups: Sequence[Bindings], gpu: Gpu) -> None:
        """Fills them with what the host knows of each group."""
        pieces: list[list[Entry]] = [[] for _ in range(ceil_div(self._whole.size, UPLOAD_WORDS))]
        for name, table in self.tables.items():
            start = self._starts[name] * I64.bytes
            for index, group in enumerate(groups):
                for offset, ctype, value in entries_of(table.element, group, start + index * self._sizes[name]):
                    pieces[offset // _PIECE_BYTES].append((offset % _PIECE_BYTES, ctype, value))
        for index, entries in enumerate(pieces):
            first = index * UPLOAD_WORDS
            target = self._whole.narrowed(0, first, min(UPLOAD_WORDS, self._whole.size - first))
            bindings = Bindings({}, {"target": target}, entries=entries)
            schedule.launches.append(Launch(Upload(gpu.arch), bindings))
