"""From kernels to checked binaries."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_ops.arguments.errors import ToolchainError
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.compiler.headers import OWN_HEADERS, Headers, library_headers
from cutlass_ops.compiler.host_library import Facts, agreed_facts, load_library
from cutlass_ops.compiler.jobs import DeviceJob, HostJob, LinkJob, UnitJob
from cutlass_ops.compiler.pool import run_jobs
from cutlass_ops.compiler.tools import can_link
from cutlass_ops.emitter.family import DirectKernel, Kernel
from cutlass_ops.emitter.source import device_source, formula_source, host_source


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    library: ctypes.CDLL | None = None
    facts: Facts | None = None
    """A kernel that is launched directly has neither."""


Jobs = tuple[DeviceJob, HostJob | None]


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
