"""What a family of kernels supplies, so that compiling, caching and launching are written once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from cutlass_ops.arguments.mirror import Struct

BLOCKS = "blocks"


def capability_of(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


@dataclass(frozen=True)
class Description(ABC):
    """One kernel, without sizes or pointers."""

    arch: str

    api: ClassVar[int | None] = None
    """The CUTLASS generation, for a kernel that is built on one."""
    namespace: ClassVar[str]
    clears_barriers: ClassVar[bool] = False
    """Whether its header has the kernel `cutlass_ops_clear`."""

    @property
    def headers(self) -> tuple[str, ...]:
        return (f"{self.namespace}.hpp",)

    @property
    def starts_early(self) -> str:
        """As a template argument: whether the GPU can launch a kernel while its predecessor still runs."""
        return "true" if capability_of(self.arch) >= 90 else "false"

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
        """`Launcher::Arguments`."""

    @abstractmethod
    def types(self) -> str:
        """C++ for both compilers that ends by declaring `Launcher`."""

    def device_code(self) -> str:
        """C++ that only the device compiler sees."""
        return ""


@dataclass(frozen=True)
class Direct(Description):
    """A kernel whose `Arguments` are its parameters, so that it needs neither a host library nor CUTLASS.

    Its `types` declare `Arguments`, and each launch has the setting `BLOCKS`.
    """

    threads: ClassVar[int]

    @abstractmethod
    def body(self) -> str:
        """Of the entry point, which has `arguments`."""
