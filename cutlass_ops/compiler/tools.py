"""Which compilers this machine has."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
from importlib import metadata

from cutlass_ops.arguments.errors import ToolchainError

NVRTC, NVJITLINK = "nvidia-cuda-nvrtc", "nvidia-nvjitlink"
_OF_EVERY_NVRTC = (80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
_LIBRARIES = {NVRTC: "libnvrtc.so.13", NVJITLINK: "libnvJitLink.so.13"}


def _wheel_version(name: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def library_of(wheel: str) -> str:
    if _wheel_version(wheel) is None:
        raise ToolchainError(f"The package {wheel} is not installed. Run `pip install '{wheel}>=13,<14'`.")
    return str(metadata.distribution(wheel).locate_file(f"nvidia/cu13/lib/{_LIBRARIES[wheel]}"))


@functools.cache
def nvrtc_version() -> str | None:
    return _wheel_version(NVRTC)


@functools.cache
def _nvrtc_capabilities() -> tuple[int, ...]:
    try:
        nvrtc, count = ctypes.CDLL(library_of(NVRTC)), ctypes.c_int()
    except OSError as error:
        raise ToolchainError(f"NVRTC cannot be loaded ({error}). Reinstall {NVRTC}.") from None
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    nvrtc.nvrtcGetSupportedArchs(capabilities := (ctypes.c_int * count.value)())
    return tuple(capabilities)


def compiles_for(capability: int) -> bool:
    """Asking NVRTC loads it into this process, which the usual GPUs can do without."""
    return capability in _OF_EVERY_NVRTC or capability in _nvrtc_capabilities()


@functools.cache
def can_link() -> bool:
    """nvJitLink reads the code of an NVRTC of its own major version that is no newer than itself."""
    versions = _wheel_version(NVJITLINK), nvrtc_version()
    linker, compiler = ([int(part) for part in (version or "0.0").split(".")[:2]] for version in versions)
    return linker[0] == compiler[0] > 0 and linker >= compiler


def host_compiler(cxx: str) -> list[str] | None:
    """Its path and any flags, for this value of CXX."""
    with contextlib.suppress(ValueError):  # An unclosed quote
        for words in [shlex.split(cxx)] if cxx.strip() else [["g++"], ["c++"]]:
            if found := shutil.which(words[0]):
                return [os.path.abspath(found), *words[1:]]
    return None
