"""Where the value of an argument field comes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from cutlass_ops.arguments.expressions import Computed
from cutlass_ops.arguments.symbolic import may_hold
from cutlass_ops.arguments.views import View


@dataclass(frozen=True)
class Late:
    """A value that each call supplies: the address or the number called `name`, plus `offset`."""

    name: str
    offset: int = 0


Value = Late | Computed | float
Entry = tuple[int, Any, Any]
"""A byte offset, the ctypes type that lies there, and its `Value` or `TensorMap`."""


@dataclass(frozen=True)
class Bindings:
    """What one launch gives to the ports of its kernel."""

    settings: Mapping[str, int]
    """Extents, and run-time choices such as the raster order."""
    views: Mapping[str, View]
    scalars: Mapping[str, Value] = field(default_factory=dict)
    unread: frozenset[str] = frozenset()
    """Input ports that yield zeros without touching memory."""
    entries: Sequence[Entry] = ()


@dataclass(frozen=True)
class Constant:
    value: int = 0

    def read(self, bindings: Bindings) -> int:
        return self.value


@dataclass(frozen=True)
class Setting:
    name: str

    def read(self, bindings: Bindings) -> int:
        return bindings.settings[self.name]


@dataclass(frozen=True)
class Scalar:
    port: str

    def read(self, bindings: Bindings) -> Value:
        return bindings.scalars[self.port]


@dataclass(frozen=True)
class Pointer:
    """A port's first element, or null if the port is empty or not read."""

    port: str

    def read(self, bindings: Bindings) -> Late | int:
        view = bindings.views[self.port]
        is_null = not may_hold(view.size) or self.port in bindings.unread
        return 0 if is_null else Late(view.buffer, view.offset * view.dtype.bytes)


@dataclass(frozen=True)
class IsRead:
    port: str

    def read(self, bindings: Bindings) -> int:
        return self.port not in bindings.unread


@dataclass(frozen=True)
class Offset:
    """A port's offset in elements: the first value of an index."""

    port: str

    def read(self, bindings: Bindings) -> int:
        return bindings.views[self.port].offset


@dataclass(frozen=True)
class Extent:
    port: str
    dim: int

    def read(self, bindings: Bindings) -> int:
        return bindings.views[self.port].shape[self.dim]


@dataclass(frozen=True)
class Stride:
    """In elements. An axis of extent 1 gets 0, which suits every alignment, whatever the tensor says."""

    port: str
    dim: int

    def read(self, bindings: Bindings) -> int:
        view = bindings.views[self.port]
        return view.strides[self.dim] if view.shape[self.dim] > 1 else 0


@dataclass(frozen=True)
class Entries:
    """Fills a block of bytes with values whose places and types differ from launch to launch."""

    def read(self, bindings: Bindings) -> Sequence[Entry]:
        return bindings.entries


class Source(Protocol):
    def read(self, bindings: Bindings) -> Any: ...
