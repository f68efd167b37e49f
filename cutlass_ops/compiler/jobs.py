"""One run of one compiler: its cache key, its command line, and what its failure means."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from cutlass_ops.arguments.errors import CompileError, Error, ToolchainError
from cutlass_ops.compiler import nvrtc_worker
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.compiler.headers import Headers, own_headers_digest

_COMMON_FLAGS = ("-std=c++17", "-DNDEBUG", "-w")
_INSTALL_NVRTC = "Run `pip install 'nvidia-cuda-nvrtc>=13,<14'`."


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
        """All that decides the result, apart from source and headers. It names no folder."""

    @abstractmethod
    def command(self, source: Path, output: Path) -> list[str]: ...

    def environment(self) -> dict[str, str]:
        # Huge pages and rarer trips to the kernel make the compilers 10 to 30% faster.
        return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=268435456", **os.environ}

    @functools.cached_property
    def key(self) -> str:
        parts = (self.source, own_headers_digest(self.source), self.headers.digest, *self._settings())
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]

    def _includes(self) -> list[str]:
        return [f"-I{directory}" for directory in self.headers.directories]

    def failure(self, status: int, log: str, cache: Cache) -> Error:
        source = cache.keep_for_reading(f"failed-{self.key}{self.suffix}", self.source)
        saved_log = cache.keep_for_reading(f"failed-{self.key}.log", log)
        errors = [line.strip()[:300] for line in log.splitlines() if re.search(r"\b(error|fatal|undefined)\b", line)]
        if status < 0:
            cause, remedy = (f"it was ended by signal {-status}.", "A Hopper kernel needs about 4 GB of free memory.")
        else:
            cause = "\n  " + "\n  ".join(errors[:3] or log.strip().splitlines()[-3:] or [f"exit status {status}"])
            remedy = "Check any `tile` and any operation of your own; otherwise report this with the two files."
            if errors and "mirror mismatch" in errors[0]:
                remedy = "The headers' argument structs are not those of CUTLASS 4.2.0. Unset CUTLASS_PATH."
        return CompileError(
            f"{self.compiler} could not build {self.name}: {cause}\n{remedy}\nSource: {source}\nLog: {saved_log}"
        )


@functools.cache
def _nvrtc_version() -> str:
    try:
        return metadata.version("nvidia-cuda-nvrtc")  # cuda.pathfinder prefers the wheel's library.
    except metadata.PackageNotFoundError:
        pass
    try:
        from cuda.bindings import nvrtc

        return "{1}.{2}".format(*nvrtc.nvrtcVersion())
    except Exception as error:
        raise ToolchainError(f"NVRTC was not found ({str(error).splitlines()[0]}). {_INSTALL_NVRTC}") from None


@dataclass(frozen=True)
class DeviceJob(Job):
    arch: str

    kind = "cubin"
    suffix = ".cu"
    compiler = "NVRTC"

    def _flags(self) -> tuple[str, ...]:
        return f"-arch={self.arch}", "-default-device", *_COMMON_FLAGS

    def _settings(self) -> tuple[str, ...]:
        return _nvrtc_version(), *self._flags()

    def command(self, source: Path, output: Path) -> list[str]:
        return [sys.executable, nvrtc_worker.__file__, str(source), str(output), *self._flags(), *self._includes()]

    def environment(self) -> dict[str, str]:
        # A notebook may have changed sys.path. The working directory is left out, as it may shadow anything.
        folders = (folder for folder in sys.path if os.path.isabs(folder) and folder != os.getcwd())
        return {**super().environment(), "PYTHONPATH": os.pathsep.join(folders)}

    def failure(self, status: int, log: str, cache: Cache) -> Error:
        if status == nvrtc_worker.NO_NVRTC:
            return ToolchainError(f"NVRTC cannot be loaded ({log.strip()[:200]}). {_INSTALL_NVRTC}")
        return super().failure(status, log, cache)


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
        # Not the compiler's version: the library has a C interface and proves its own layouts, and a cached
        # one must be usable where there is no compiler to ask.
        return self.cxx, platform.machine(), *self._FLAGS

    def command(self, source: Path, output: Path) -> list[str]:
        for words in [shlex.split(self.cxx)] if self.cxx.strip() else [["g++"], ["c++"]]:
            if found := shutil.which(words[0]):
                return [
                    os.path.abspath(found),
                    *words[1:],
                    *self._FLAGS,
                    *self._includes(),
                    str(source),
                    "-o",
                    str(output),
                ]
        cause = f"CXX is {self.cxx!r}, which was not found" if self.cxx.strip() else "Neither g++ nor c++ is on PATH"
        raise ToolchainError(
            f"{cause}. Each kernel needs a host C++17 compiler once: install one (`apt install g++`), or set CXX"
            " to its path."
        )
