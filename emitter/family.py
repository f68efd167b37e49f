"""What a family of kernels supplies, so that compiling, caching and launching are written once."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from cutlass_ops.arguments.mirror import Struct
from cutlass_ops.arguments.packing import Fields

BLOCKS = "blocks"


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

    threads: ClassVar[int]
    waits_for_predecessor: ClassVar[bool] = False
    private_members: ClassVar[tuple[str, ...]] = ()
    """Of CUTLASS's classes in its `Arguments`. NVRTC cannot name them, and proves those classes as wholes."""

    @property
    def shared_bytes(self) -> int:
        """That a launch has to ask for."""
        return 0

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
