"""Finds this machine's compilers and the headers that they read, and digests those for the cache's keys."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from cutlass_ops.arguments.errors import ToolchainError
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.emitter import INCLUDE_DIRECTORY, included_headers

NVRTC, NVJITLINK = "nvidia-cuda-nvrtc", "nvidia-nvjitlink"
_OF_EVERY_NVRTC = (80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
_LIBRARIES = {NVRTC: "libnvrtc.so.13", NVJITLINK: "libnvJitLink.so.13"}

_CUDA_INCLUDE = "nvidia/cu13/include"
_CUDA_WHEELS = ("nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-runtime")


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


@dataclass(frozen=True)
class Headers:
    directories: tuple[str, ...]
    digest: str
    """Of names and contents, never of locations, so that a cache can move between machines."""
    cuda_digest: str = ""
    """Likewise, for those that come with the compiler."""


OWN_HEADERS = Headers((str(INCLUDE_DIRECTORY),), "")
"""For a kernel that includes no library's."""


@functools.cache
def _wheel(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise ToolchainError(
            f"The package {name} is not installed, and kernels need its headers. Reinstall cutlass-ops with its"
            " dependencies."
        ) from None


def _walk(root: str, prefix: str = "") -> Iterator[str]:
    with os.scandir(os.path.join(root, prefix)) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir():
                yield from _walk(root, f"{prefix}{entry.name}/")
            elif entry.is_file():
                yield prefix + entry.name


def _contents_digest(root: str, names: list[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with open(f"{root}/{name}", "rb", buffering=0) as file:
            content = file.read()
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()


def _remembered_digest(root: str, names: list[str]) -> str:
    """Reads thousands of files only if their sizes or times have changed since a process last did."""
    stamps = ((name, os.stat(f"{root}/{name}")) for name in names)
    stamp = "".join(f"{name}\0{s.st_size}\0{s.st_mtime_ns}\0{s.st_ctime_ns}\0" for name, s in stamps)
    key, cache = hashlib.sha256(os.fsencode(f"{root}\0{stamp}")).hexdigest(), Cache.current()
    if (known := cache.read(key, "headers")) is not None:
        return known.decode()
    digest = _contents_digest(root, names)
    cache.write(key, "headers", digest.encode())
    return digest


@functools.cache
def _cuda_headers() -> Headers:
    roots, digests = [], []
    for name in _CUDA_WHEELS:
        # The wheels may share a folder with cuBLAS and others, or not even with each other.
        root = str(_wheel(name).locate_file(_CUDA_INCLUDE))
        names = sorted(re.findall(rf"^{_CUDA_INCLUDE}/([^,]+),", _wheel(name).read_text("RECORD") or "", re.MULTILINE))
        try:
            digests.append(_remembered_digest(root, names or list(_walk(root))))
        except OSError as error:
            raise ToolchainError(f"The headers of {name} cannot be read ({error}). Reinstall that package.") from None
        roots.append(root)
    return Headers(tuple(dict.fromkeys((f"{roots[0]}/cccl", *roots))), "".join(digests))


def _cutlass_at(include: str) -> Headers:
    try:
        return Headers((include,), _remembered_digest(include, list(_walk(include))))
    except OSError as error:
        raise ToolchainError(
            f"CUTLASS's headers cannot be read ({error}). Check CUTLASS_PATH, or reinstall nvidia-cutlass."
        ) from None


@functools.cache
def _installed_cutlass() -> Headers:
    return _cutlass_at(str(_wheel("nvidia-cutlass").locate_file("cutlass_library/source/include")))


def _cutlass_headers() -> Headers:
    chosen = os.environ.get("CUTLASS_PATH")
    if not chosen:
        return _installed_cutlass()
    for include in (Path(chosen, "include"), Path(chosen)):
        if (include / "cutlass" / "cutlass.h").is_file():
            return _cutlass_at(str(include.absolute()))  # Looked at every time: a checkout gets edited.
    raise ToolchainError(
        f"CUTLASS_PATH is {chosen!r}, which has no include/cutlass/cutlass.h. Point it at a CUTLASS 4.2 checkout, or"
        " unset it to use the installed headers."
    )


def library_headers() -> Headers:
    """CUTLASS's and CUDA's."""
    cutlass, cuda = _cutlass_headers(), _cuda_headers()
    return Headers((*OWN_HEADERS.directories, *cutlass.directories, *cuda.directories), cutlass.digest, cuda.digest)


def own_headers_digest(source: str) -> str:
    """Of this package's headers that `source` can reach."""
    return "".join(hashlib.sha256(text.encode()).hexdigest() for text in included_headers(source).values())
