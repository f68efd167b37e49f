"""From kernels to checked binaries: a cubin, and any host library, which is loaded from memory."""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_ops.arguments.errors import CompileError, ToolchainError
from cutlass_ops.arguments.limits import MAX_KERNELS, check_limit
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.compiler.jobs import DeviceJob, HostJob, LinkJob, UnitJob
from cutlass_ops.compiler.pool import run_jobs
from cutlass_ops.compiler.toolchain import OWN_HEADERS, Headers, can_link, library_headers
from cutlass_ops.emitter.kernels import DirectKernel, Kernel
from cutlass_ops.emitter.source import device_source, formula_source, host_source

_MARKER = b"cutlass_ops layout facts"
_CLOSE_ON_EXEC = 1


_loaded: dict[bytes, ctypes.CDLL] = {}
_lock = Lock()


Jobs = tuple[DeviceJob, HostJob | None]


class Facts(ctypes.Structure):
    """`cutlass_ops::Facts`"""

    _fields_ = (
        ("marker", ctypes.c_char * 32),
        ("shared_bytes", ctypes.c_uint32),
        ("params_bytes", ctypes.c_uint32),
        ("offsets", ctypes.c_uint32 * 6),
    )

    def __str__(self) -> str:
        return (
            f"{self.params_bytes} bytes with members at {list(self.offsets)}, and {self.shared_bytes} bytes of"
            " shared memory"
        )


def _memory_file() -> int:
    """By the C library, since a Python that was built for an old one, as conda's are, lacks `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"cutlass-ops", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def load_library(image: bytes) -> ctypes.CDLL:
    """Loads exactly the bytes that were checked, and needs no folder that allows execution."""
    digest = hashlib.sha256(image).digest()
    with _lock:
        if digest not in _loaded:
            check_limit(len(_loaded) + 1, MAX_KERNELS, "host libraries in one process", "Start another.")
            # The loader knows libraries by path, and a descriptor's number comes round again. So no spelling does.
            detour = f"{len(_loaded):b}".replace("0", "/").replace("1", "./")
            try:
                with open(_memory_file(), "wb") as file:
                    file.write(image)
                    file.flush()
                    _loaded[digest] = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
            except OSError as error:
                raise ToolchainError(
                    f"A kernel's host library cannot be loaded ({error}). Set CXX to a compiler that builds for this"
                    " Python's C and C++ libraries, such as its conda environment's own."
                ) from None
        return _loaded[digest]


def agreed_facts(name: str, cubin: bytes, library: ctypes.CDLL) -> Facts:
    """Refuses a kernel whose `Params` the two compilers have laid out differently."""
    host, position = Facts.in_dll(library, "cutlass_ops_facts"), cubin.find(_MARKER)
    device = Facts.from_buffer_copy(cubin, position) if position >= 0 else Facts()
    if bytes(host) != bytes(device):
        raise CompileError(
            f"The compilers disagree about the parameters of {name}: the host has {host}, and NVRTC has {device}."
            " Unset CXX and CUTLASS_PATH to use the supported toolchain."
        )
    return host


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    library: ctypes.CDLL | None = None
    facts: Facts | None = None
    """A kernel that is launched directly has neither."""


def _device_job(kernel: Kernel, headers: Headers) -> DeviceJob:
    name, source, arch = kernel.name, device_source(kernel), kernel.arch
    if not kernel.device_code() or not can_link():
        return DeviceJob(name, source, headers, arch)
    unit = UnitJob(name, device_source(kernel, with_formula=False), headers, arch)
    return LinkJob(name, source, headers, arch, unit, formula_source(kernel))


def jobs_for(kernels: Sequence[Kernel]) -> list[Jobs]:
    headers = library_headers() if any(d.uses_cutlass for d in kernels) else OWN_HEADERS
    cxx = os.environ.get("CXX", "")
    return [
        (DeviceJob(d.name, device_source(d), headers if d.uses_cutlass else OWN_HEADERS, d.arch), None)
        if isinstance(d, DirectKernel)
        else (_device_job(d, headers), HostJob(d.name, host_source(d), headers, cxx))
        for d in kernels
    ]


def build(pairs: Sequence[Jobs], workers: int | None = None) -> list[Binary]:
    # Each host job goes before its kernel: it is short, and finds most faults in a tenth of the time.
    results = iter(run_jobs([job for device, host in pairs for job in (host, device) if job], workers))
    binaries = []
    for job, host in pairs:
        if host is None:
            binaries.append(Binary(job.name, next(results)))
            continue
        image, cubin = next(results), next(results)
        try:
            library = load_library(image)
        except ToolchainError:  # A machine with a newer C library may have filled a shared cache.
            Cache.current().discard(host.key, host.kind)
            library = load_library(run_jobs([host])[0])
        binaries.append(Binary(job.name, cubin, library, agreed_facts(job.name, cubin, library)))
    return binaries
