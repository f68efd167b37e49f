"""From kernel descriptions to checked binaries."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_ops.arguments.errors import ToolchainError
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.compiler.headers import library_headers
from cutlass_ops.compiler.host_library import Facts, agreed_facts, load_library
from cutlass_ops.compiler.jobs import DeviceJob, HostJob
from cutlass_ops.compiler.pool import run_jobs
from cutlass_ops.emitter.family import Description
from cutlass_ops.emitter.source import device_source, host_source


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    library: ctypes.CDLL
    facts: Facts


def jobs_for(descriptions: Sequence[Description]) -> list[tuple[DeviceJob, HostJob]]:
    headers, cxx = library_headers(), os.environ.get("CXX", "")
    return [
        (DeviceJob(d.name, device_source(d), headers, d.arch), HostJob(d.name, host_source(d), headers, cxx))
        for d in descriptions
    ]


def build(pairs: Sequence[tuple[DeviceJob, HostJob]], workers: int | None = None) -> list[Binary]:
    # Each host job goes before its kernel: it is short, and finds most faults in a tenth of the time.
    results = run_jobs([job for device, host in pairs for job in (host, device)], workers)
    binaries = []
    for (job, host), image, cubin in zip(pairs, results[0::2], results[1::2], strict=True):
        try:
            library = load_library(image)
        except ToolchainError:  # A machine with a newer C library may have filled a shared cache.
            Cache.current().discard(host.key, host.kind)
            library = load_library(run_jobs([host])[0])
        binaries.append(Binary(job.name, cubin, library, agreed_facts(job.name, cubin, library)))
    return binaries
