"""Runs the jobs that the cache cannot answer, in as many processes as cores and memory allow."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path

from cutlass_ops.arguments.errors import CompileError, ToolchainError
from cutlass_ops.compiler import guardian
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.compiler.jobs import Job

NO_COMPILE = "CUTLASS_OPS_NO_COMPILE"
_BYTES_PER_WORKER = 3_000_000_000
"""NVRTC's peak for a stock Hopper kernel. The others take far less."""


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
    needed = {each.kind: _obtain(each, cache, cancelled) for each in job.needs}
    with tempfile.TemporaryDirectory(prefix="cutlass-ops-") as folder:
        source, output, log = (Path(folder, name) for name in (f"kernel{job.suffix}", "output", "log"))
        source.write_text(job.text, encoding="utf-8")
        for name, content in needed.items():
            Path(folder, name).write_bytes(content)
        command = job.command(source, output)
        with log.open("wb") as sink:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", guardian.__file__, *command],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=sink,
                stderr=sink,
                cwd=folder,
                env={**job.environment(), "TMPDIR": folder},
                start_new_session=True,
            )
        with process:
            while process.poll() is None:
                if cancelled.wait(0.02):
                    process.communicate(b"\n")
                    raise CompileError(f"The build of {job.name} was cancelled.")
        if process.returncode == guardian.CANNOT_START:
            raise ToolchainError(f"{command[0]} cannot be started ({log.read_text().strip()}). Check it, or set CXX.")
        if process.returncode != 0 or not output.exists():
            raise job.failure(process.returncode, log.read_text(errors="replace"), cache)
        return output.read_bytes()


def compile_afresh(job: Job) -> bytes:
    """To see whether the compiler works."""
    return _compile(job, Cache.current(), threading.Event())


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


def may_compile() -> bool:
    return os.environ.get(NO_COMPILE, "").lower() in ("", "0", "false", "no", "off")


def _cached(job: Job, cache: Cache) -> bytes | None:
    """Where nothing can be built, what another machine's compiler made of the same source will do."""
    found = cache.read(job.key, job.kind)
    if found is None and not (may_compile() and job.has_compiler()):
        return cache.read_from_any_tools(job.key, job.kind)
    return found


def run_jobs(jobs: Sequence[Job], workers: int | None = None) -> list[bytes]:
    """Each job's result. The first failure, or an interrupt, stops all of them."""
    cache, unique = Cache.current(), {job.key: job for job in jobs}
    results = {key: found for key, job in unique.items() if (found := _cached(job, cache)) is not None}
    missing = [job for key, job in unique.items() if key not in results]
    if not missing:
        return [results[job.key] for job in jobs]
    if not may_compile():
        raise CompileError(
            f"{missing[0].name} is not in the cache {cache.folder}, and {NO_COMPILE} forbids compiling it. Compile the"
            " call elsewhere, and bring its kernels with `cutlass-ops cache pack` and `unpack`."
        )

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


def build_until(groups: Sequence[Sequence[Job]], deadline: float, on_built: Callable[[], object]) -> list[bool]:
    """Whether each group's jobs are all cached in the end. The first is waited for, and only its failure is raised."""
    cache, cancelled = Cache.current(), threading.Event()
    with futures.ThreadPoolExecutor(default_workers(), "cutlass-ops") as threads:

        def started(job: Job) -> futures.Future[bytes]:
            is_quick = _cached(job, cache) is not None or not may_compile()
            return threads.submit(lambda: run_jobs([job])[0] if is_quick else _obtain(job, cache, cancelled))

        try:
            each = {job.key: job for group in groups for job in group}
            work = {key: started(job) for key, job in each.items()}
            waiting = [[work[job.key] for job in group] for group in groups]
            for future in waiting[0]:
                future.result()
            for group in waiting:
                if not futures.wait(group, max(deadline - time.monotonic(), 0)).not_done:
                    on_built()
        finally:
            cancelled.set()
            threads.shutdown(cancel_futures=True)
    return [all(_cached(job, cache) is not None for job in group) for group in groups]
