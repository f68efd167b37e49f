"""What describes a kernel, without sizes or pointers. Compiling, caching and launching know only this."""

from __future__ import annotations

import functools
import operator
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.packing import Fields
from cutlass_ops.arguments.views import Layout
from cutlass_ops.emitter.visitor import Visitor

HOPPER = "sm_90a"

SCHEDULES = ("pingpong", "cooperative")

BLOCKS = "blocks"
CLUSTER_PARTS = "cluster_parts"
"""A setting that multiplies the size of a kernel's clusters, if a launch has it."""


def as_arch(value: Any) -> str:
    """Reads "sm_80", "sm_90a" and the like. Hopper's own instructions need the "a", so it always has it."""
    found = re.fullmatch(r"sm_?(\d+)[af]?", value) if isinstance(value, str) else None
    if found is None:
        raise OperandError(f'arch is {value!r}. Use a name such as "sm_80", "sm_89" or "sm_90a".')
    if int(found[1]) < 80:
        raise UnsupportedError(f"There are no kernels for {value}. They need sm_80 or later.")
    return HOPPER if found[1] == "90" else f"sm_{found[1]}"


def _positive(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise OperandError(f"A tile's {what} is {value!r}, but must be a positive integer.")
    return operator.index(value)


@dataclass(frozen=True)
class Tile:
    """A block's share of the product, in elements.

    `stages` is the depth of the mainloop's pipeline; None takes a default that fits shared memory.
    `cluster` and `schedule` ("pingpong" or "cooperative") belong to CUTLASS 3.x.
    """

    m: int
    n: int
    k: int
    stages: int | None = None
    cluster: tuple[int, int] = (1, 1)
    schedule: str | None = None

    def __post_init__(self) -> None:
        for name in ("m", "n", "k") if self.stages is None else ("m", "n", "k", "stages"):
            object.__setattr__(self, name, _positive(getattr(self, name), name))
        # torch.compile traces this, and in PyTorch 2.9 it knows no unions of types.
        if not isinstance(self.cluster, (tuple, list)) or len(self.cluster) != 2:
            raise OperandError(f"A tile's cluster is {self.cluster!r}, but must be a pair such as (2, 1).")
        object.__setattr__(self, "cluster", tuple(_positive(blocks, "cluster") for blocks in self.cluster))
        if self.schedule is not None and self.schedule not in SCHEDULES:
            raise OperandError(f'A tile\'s schedule is {self.schedule!r}. Use "pingpong", "cooperative" or None.')

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def capability_of(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


@dataclass(frozen=True)
class Kernel(ABC):
    """One kernel, without sizes or pointers."""

    arch: str

    api: ClassVar[int | None] = None
    """The CUTLASS generation, for a kernel that is built on one."""
    namespace: ClassVar[str]
    uses_cutlass: ClassVar[bool] = True

    @property
    def headers(self) -> tuple[str, ...]:
        return (f"common/{self.namespace}.hpp",)

    @property
    def macros(self) -> tuple[str, ...]:
        """Defined before any header."""
        return ()

    @property
    @abstractmethod
    def name(self) -> str:
        """The entry point, as profilers show it."""

    @abstractmethod
    def mirror(self) -> Struct:
        """Of its `Arguments`."""

    @abstractmethod
    def types(self) -> str:
        """C++ for both compilers that ends by declaring `Launcher`."""

    def device_code(self) -> str:
        """C++ that only the device compiler sees."""
        return ""


@functools.lru_cache(maxsize=256)
def fields_of(kernel: Kernel) -> Fields:
    return Fields(kernel.mirror())


@dataclass(frozen=True)
class DirectKernel(Kernel):
    """A kernel whose `Arguments` are its parameters, so that it needs no host library.

    Its `types` declare `Arguments`, and each launch has the setting `BLOCKS`.
    """

    waits_for_predecessor: ClassVar[bool] = False
    private_members: ClassVar[tuple[str, ...]] = ()
    """Of CUTLASS's classes in its `Arguments`. NVRTC cannot name them, and proves those classes as wholes."""

    @property
    @abstractmethod
    def threads(self) -> int:
        """Of a block."""

    @property
    def shared_bytes(self) -> int:
        """That a launch has to ask for."""
        return 0

    @property
    def resident_blocks(self) -> int:
        """That must fit on an SM at once. With 0, the compiler chooses."""
        return int(self.api == 3)

    @property
    def cluster_size(self) -> int:
        return 1

    @property
    def starts_early(self) -> bool:
        """Whether the GPU may launch it while its predecessor still runs."""
        return self.waits_for_predecessor and capability_of(self.arch) >= 90

    @abstractmethod
    def body(self) -> str:
        """Of the entry point, which has `arguments`."""


@dataclass(frozen=True)
class Matrix:
    """What a GEMM kernel requires of A, an (M, K) matrix, or of B, which it sees as (N, K)."""

    dtype: DType
    layout: Layout
    """So "row" means K-major for both."""
    alignment: int
    """In bytes, of the address, the contiguous extent and every other stride."""

    @property
    def vector(self) -> int:
        return self.alignment // self.dtype.bytes


@dataclass(frozen=True)
class GemmKernel(Kernel):
    a: Matrix
    b: Matrix
    accumulator: DType
    fast_accum: bool
    tile: Tile
    visitor: Visitor

    @property
    def output_m(self) -> int:
        """The height of the tile that the epilogue sees."""
        return self.tile.m

    @property
    def output_n(self) -> int:
        return self.tile.n

    def device_code(self) -> str:
        return self.visitor.definition()
