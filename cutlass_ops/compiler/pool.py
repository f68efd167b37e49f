"""Runs the jobs that the cache cannot answer, in as many processes as cores and memory allow."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

from cutlass_ops.arguments.errors import CompileError, ToolchainError
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.compiler.jobs import Job

_BYTES_PER_WORKER = 3_500_000_000
"""NVRTC's peak for a Hopper kernel."""


def _free_memory() -> int:
    free = 2 * _BYTES_PER_WORKER
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text()):
            free = int(found[1]) * 1024
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where it has one.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def default_workers() -> int:
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // _BYTES_PER_WORKER))


def _compile(job: Job, cache: Cache, cancelled: threading.Event) -> bytes:
    with tempfile.TemporaryDirectory(prefix="cutlass-ops-") as folder:
        source, output, log = (Path(folder, name) for name in (f"kernel{job.suffix}", "output", "log"))
        source.write_text(job.source, encoding="utf-8")
        command = job.command(source, output)
        with log.open("wb") as sink:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=sink,
                    stderr=sink,
                    cwd=folder,
                    env=job.environment(),
                    start_new_session=True,
                )
            except OSError as error:
                raise ToolchainError(
                    f"{command[0]} cannot be started ({error.strerror}). Check it, or set CXX."
                ) from None
        with process:
            while process.poll() is None:
                if cancelled.wait(0.02):
                    os.killpg(process.pid, signal.SIGKILL)  # The whole group: g++ has children.
                    raise CompileError(f"The build of {job.name} was cancelled.")
        if process.returncode != 0 or not output.exists():
            raise job.failure(process.returncode, log.read_text(errors="replace"), cache)
        return output.read_bytes()


def _obtain(job: Job, cache: Cache, cancelled: threading.Event) -> bytes:
    with cache.building(job.key, cancelled):
        result = cache.read(job.key, job.kind)  # Another process may have built it while we waited.
        if result is None:
            result = _compile(job, cache, cancelled)
            cache.write(job.key, job.kind, result)
        return result


def _show(text: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def run_jobs(jobs: Sequence[Job], workers: int | None = None) -> list[bytes]:
    """Each job's result. The first failure, or an interrupt, stops all of them."""
    cache, unique = Cache.current(), {job.key: job for job in jobs}
    results = {key: found for key, job in unique.items() if (found := cache.read(key, job.kind)) is not None}
    missing = [job for key, job in unique.items() if key not in results]
    if not missing:
        return [results[job.key] for job in jobs]

    cancelled, start = threading.Event(), time.monotonic()
    with futures.ThreadPoolExecutor(workers or default_workers(), "cutlass-ops") as threads:
        pending = {threads.submit(_obtain, job, cache, cancelled): job for job in missing}
        try:
            while pending:
                name, done = next(iter(pending.values())).name, len(missing) - len(pending)
                _show(f"Compiling {name} ({done}/{len(missing)} parts, {time.monotonic() - start:.0f} s)")
                for future in futures.wait(pending, timeout=0.5, return_when=futures.FIRST_COMPLETED).done:
                    results[pending.pop(future).key] = future.result()
        finally:
            cancelled.set()
            threads.shutdown(cancel_futures=True)
            _show("")
    return [results[job.key] for job in jobs]
