"""Which compilers this machine has."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import shutil
from importlib import metadata


def _wheel_version(name: str) -> str | None:
    """cuda.pathfinder prefers a wheel's library to any other, and asking the library itself would load it."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


@functools.cache
def nvrtc_version() -> str | None:
    if version := _wheel_version("nvidia-cuda-nvrtc"):
        return version
    with contextlib.suppress(Exception):
        from cuda.bindings import nvrtc

        return "{1}.{2}".format(*nvrtc.nvrtcVersion())
    return None


@functools.cache
def can_link() -> bool:
    """nvJitLink reads the code of an NVRTC of its own major version that is no newer than itself."""
    versions = _wheel_version("nvidia-nvjitlink"), nvrtc_version()
    linker, compiler = ([int(part) for part in (version or "0.0").split(".")[:2]] for version in versions)
    return linker[0] == compiler[0] > 0 and linker >= compiler


def host_compiler(cxx: str) -> list[str] | None:
    """Its path and any flags, for this value of CXX."""
    with contextlib.suppress(ValueError):  # An unclosed quote
        for words in [shlex.split(cxx)] if cxx.strip() else [["g++"], ["c++"]]:
            if found := shutil.which(words[0]):
                return [os.path.abspath(found), *words[1:]]
    return None
