"""One run of one compiler: its cache key, its command line, and what its failure means."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from cutlass_ops.arguments.errors import CompileError, Error, ToolchainError
from cutlass_ops.arguments.locks import cached_property
from cutlass_ops.compiler import guardian, nvrtc_worker
from cutlass_ops.compiler.cache import PRODUCT_DIGITS, TOOL_DIGITS, Cache
from cutlass_ops.compiler.toolchain import (
    NVJITLINK,
    NVRTC,
    Headers,
    host_compiler,
    library_of,
    nvrtc_version,
    own_headers_digest,
)

_COMMON_FLAGS = ("-std=c++17", "-DNDEBUG", "-w")
_FOR_LINKING = ("-dlto", "-rdc=true", "-DCUTLASS_OPS_LINKED")


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@dataclass(frozen=True)
class Job(ABC):
    name: str
    source: str
    headers: Headers

    kind: ClassVar[str]
    """The cache entry's suffix."""
    suffix: ClassVar[str]
    compiler: ClassVar[str]

    @abstractmethod
    def _settings(self) -> tuple[str, ...]:
        """The flags that decide the result. They name no folder."""

    @abstractmethod
    def _toolchain(self) -> str:
        """Which compiler it is."""

    @abstractmethod
    def has_compiler(self) -> bool: ...

    @property
    def needs(self) -> tuple[Job, ...]:
        """Those whose results `command` reads, from files in its working folder that are named by their kinds."""
        return ()

    @property
    def text(self) -> str:
        """What the compiler is given."""
        return self.source

    @abstractmethod
    def command(self, source: Path, output: Path) -> list[str]: ...

    def environment(self) -> dict[str, str]:
        # Huge pages and rarer trips to the kernel make the compilers 10 to 30% faster.
        return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=268435456", **os.environ}

    @cached_property
    def key(self) -> str:
        """It starts with what is built, and ends with the tools that build it."""
        product = _digest(self.source, own_headers_digest(self.source), self.headers.digest, *self._settings())
        return product[:PRODUCT_DIGITS] + _digest(self._toolchain(), self.headers.cuda_digest)[:TOOL_DIGITS]

    def _includes(self) -> list[str]:
        return [f"-I{directory}" for directory in self.headers.directories]

    def failure(self, status: int, log: str, cache: Cache) -> Error:
        source = cache.keep_for_reading(f"failed-{self.key}{self.suffix}", self.source)
        saved_log = cache.keep_for_reading(f"failed-{self.key}.log", log)
        errors = [line.strip()[:300] for line in log.splitlines() if re.search(r"\b(error|fatal|undefined)\b", line)]
        if status > guardian.KILLED:
            cause, remedy = (
                f"it was ended by signal {status - guardian.KILLED}.",
                "A stock kernel needs up to 3 GB of free memory.",
            )
        else:
            cause = "\n  " + "\n  ".join(errors[:3] or log.strip().splitlines()[-3:] or [f"exit status {status}"])
            remedy = "Check any `tile` and any operation of your own; otherwise report this with the two files."
            if errors and "mirror mismatch" in errors[0]:
                remedy = "The headers' argument structs are not those of CUTLASS 4.2.0. Unset CUTLASS_PATH."
        return CompileError(
            f"{self.compiler} could not build {self.name}: {cause}\n{remedy}\nSource: {source}\nLog: {saved_log}"
        )


@dataclass(frozen=True)
class DeviceJob(Job):
    arch: str

    kind = "cubin"
    suffix = ".cu"
    compiler = "NVRTC"

    def _flags(self) -> tuple[str, ...]:
        return f"-arch={self.arch}", "-default-device", *_COMMON_FLAGS

    def _settings(self) -> tuple[str, ...]:
        return self._flags()

    def _toolchain(self) -> str:
        return nvrtc_version() or ""

    def has_compiler(self) -> bool:
        return nvrtc_version() is not None

    def command(self, source: Path, output: Path) -> list[str]:
        worker = sys.executable, "-I", "-S", nvrtc_worker.__file__, library_of(NVRTC)
        return [*worker, str(source), str(output), *self._flags(), *self._includes()]

    def failure(self, status: int, log: str, cache: Cache) -> Error:
        if status == nvrtc_worker.NO_LIBRARY:
            return ToolchainError(f"NVRTC cannot be loaded ({log.strip()[:300]}). Reinstall {NVRTC} and {NVJITLINK}.")
        return super().failure(status, log, cache)


@dataclass(frozen=True)
class UnitJob(DeviceJob):
    """A kernel without its formula, up to the linker's intermediate code. That is most of the compile time."""

    kind = "ltoir"

    def _flags(self) -> tuple[str, ...]:
        return *super()._flags(), *_FOR_LINKING


@dataclass(frozen=True)
class LinkJob(DeviceJob):
    """The same cubin as a `DeviceJob` makes of `source`, from a unit that other formulas share."""

    unit: UnitJob
    formula: str

    @property
    def needs(self) -> tuple[Job, ...]:
        return (self.unit,)

    @property
    def text(self) -> str:
        return self.formula

    def command(self, source: Path, output: Path) -> list[str]:
        return [
            *super().command(source, output),
            *_FOR_LINKING,
            nvrtc_worker.LINK,
            library_of(NVJITLINK),
            self.unit.kind,
        ]


@dataclass(frozen=True)
class HostJob(Job):
    cxx: str
    """The value of CXX, which may be empty."""

    kind = "so"
    suffix = ".cpp"
    compiler = "The host C++ compiler"

    _FLAGS = (
        *_COMMON_FLAGS,
        "-O1",
        "-fpermissive",  # CUTLASS's device code is parsed too, and names functions that only nvcc declares.
        "-fno-access-control",  # The layout proof names private members.
        *("-fPIC", "-shared", "-fvisibility=hidden", "-s", "-Wl,--no-undefined"),
    )

    def _settings(self) -> tuple[str, ...]:
        return platform.machine(), *self._FLAGS

    def _toolchain(self) -> str:
        """Not the compiler's version: the library has a C interface, and proves its own layouts."""
        return self.cxx

    def has_compiler(self) -> bool:
        return host_compiler(self.cxx) is not None

    def command(self, source: Path, output: Path) -> list[str]:
        if words := host_compiler(self.cxx):
            return [*words, *self._FLAGS, *self._includes(), str(source), "-o", str(output)]
        cause = f"CXX is {self.cxx!r}, which was not found" if self.cxx.strip() else "Neither g++ nor c++ is on PATH"
        raise ToolchainError(
            f"{cause}. A 2.x or stock kernel needs a host C++17 compiler once: install one (`apt install g++`),"
            " or set CXX to its path."
        )
