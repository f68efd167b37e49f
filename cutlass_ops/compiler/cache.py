"""Build results on disk, shared safely between processes.

An entry appears by one rename, and one that fails any check counts as missing. docs/cache.md has the format.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import struct
import tempfile
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cutlass_ops.arguments.errors import OperandError, ToolchainError
from cutlass_ops.arguments.locks import Lock

FORMAT_VERSION = 1
_HEADER = b"CUTLOPS\0" + struct.pack("<I", FORMAT_VERSION)

PRODUCT_DIGITS, TOOL_DIGITS = 32, 8
"""The two parts of a key."""
TUNING = "tuning"
"""The kind of entry that holds a measurement. These are small and cannot be built again, so no limit removes them."""
_ENTRY = re.compile(r"[0-9a-f]{40,64}\.[a-z]+|failed-[0-9a-f]{40}\.[a-z]+")
_LIMIT, _USUAL_LIMIT = "CUTLASS_OPS_CACHE_LIMIT", "4G"
_LONGEST_BUILD = 3600
"""In seconds."""
_LONGEST_TICK = 2 * 10**9
"""In nanoseconds."""

_MAX_UNSAVED = 256
_unsaved: dict[Path, bytes] = {}
"""Entries that a read-only or full folder would not take, so that this process builds them only once."""
_unsaved_lock = Lock()


def _checksum(name: str, compressed: bytes) -> bytes:
    return hashlib.sha256(name.encode() + compressed).digest()


def is_intact(name: str, entry: bytes) -> bool:
    return entry.startswith(_HEADER + _checksum(name, entry[len(_HEADER) + 32 :]))


def read_size(text: str, what: str) -> int:
    """In bytes, from a number that may end in K, M, G or T."""
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(i?B)?", text.strip(), re.IGNORECASE)):
        raise OperandError(f"{what} is {text!r}. Give a size such as 500M or 4G.")
    return int(float(found[1]) * 1024 ** "_KMGT".index(found[2].upper() or "_"))


def size_limit() -> int:
    return read_size(os.environ.get(_LIMIT) or _USUAL_LIMIT, _LIMIT)


@functools.lru_cache(maxsize=8)
def _kinds(folder: Path, changed: int) -> frozenset[str]:
    return frozenset(path.suffix[1:] for path in folder.glob("*.*"))


class Entry(NamedTuple):
    path: Path
    size: int
    used: float
    """When it was last read or written."""

    @property
    def kind(self) -> str:
        return "failure" if self.path.name.startswith("failed-") else self.path.suffix[1:]


@dataclass(frozen=True)
class Cache:
    folder: Path

    @staticmethod
    def current() -> Cache:
        if chosen := os.environ.get("CUTLASS_OPS_CACHE_DIR"):
            return Cache(Path(os.path.expanduser(chosen)).absolute())
        base = os.environ.get("XDG_CACHE_HOME", "")
        if not os.path.isabs(base):
            base = os.path.expanduser("~/.cache")
        # Without a home folder the path would stay relative, and land in the working directory.
        return Cache(Path(base, "cutlass-ops") if os.path.isabs(base) else Path("/nonexistent/cutlass-ops"))

    def check_private(self) -> None:
        """Whoever can write the folder can make this process run any code."""
        with contextlib.suppress(OSError):
            status = self.folder.stat()
            is_foreign = status.st_uid not in (os.geteuid(), 0)
            if self.folder.is_dir() and (is_foreign or status.st_mode & 0o022):
                remedy = "Take it over with `chown`" if is_foreign else f"Run `chmod go-w '{self.folder}'`"
                raise ToolchainError(
                    f"The cache {self.folder} holds native code, but another user can write it. {remedy}, or set"
                    " CUTLASS_OPS_CACHE_DIR to a folder of your own."
                )

    def read(self, key: str, kind: str, *, is_use: bool = True) -> bytes | None:
        self.check_private()
        path = self.folder / f"{key}.{kind}"
        with contextlib.suppress(OSError, zlib.error):
            if is_intact(path.name, entry := path.read_bytes()):
                with contextlib.suppress(OSError):
                    if is_use:  # Pruning goes by this.
                        os.utime(path)
                return zlib.decompress(entry[len(_HEADER) + 32 :])
        return _unsaved.get(path)

    def has(self, key: str, kind: str) -> bool:
        """Intact or not."""
        return os.path.exists(self.folder / f"{key}.{kind}")

    def may_have(self, kind: str) -> bool:
        """False only if it has no entry of this kind."""
        try:
            changed = self.folder.stat().st_mtime_ns
        except OSError:
            return bool(_unsaved)
        # A change within the same tick of the file system's clock would leave that time as it is.
        return bool(_unsaved) or time.time_ns() - changed < _LONGEST_TICK or kind in _kinds(self.folder, changed)

    def read_from_any_tools(self, key: str, kind: str) -> bytes | None:
        paths = sorted(self.folder.glob(f"{key[:PRODUCT_DIGITS]}*.{kind}"))
        return next(filter(None, (self.read(path.stem, kind) for path in paths)), None)

    def entries(self) -> list[Entry]:
        """The longest unused first. No other file in the folder is ours."""
        entries = []
        with contextlib.suppress(OSError):
            for name in filter(_ENTRY.fullmatch, os.listdir(self.folder)):
                with contextlib.suppress(OSError):  # Another process may be pruning.
                    status = os.stat(f"{self.folder}/{name}")
                    entries.append(Entry(self.folder / name, status.st_size, status.st_mtime))
        return sorted(entries, key=lambda entry: entry.used)

    def prune(self, max_bytes: float, unused_since: float = 0, *, keeps_tuning: bool = True) -> list[Entry]:
        """Removes the longest unused entries until the rest fit, and all that are older. Returns them."""
        for leftover in (*self.folder.glob(".*.lock"), *self.folder.glob(".*.tmp")):  # Of a process that was killed
            with contextlib.suppress(OSError):
                if leftover.stat().st_mtime < time.time() - _LONGEST_BUILD:
                    leftover.unlink()
        entries = [entry for entry in self.entries() if not (keeps_tuning and entry.kind == TUNING)]
        total, removed = sum(entry.size for entry in entries), []
        for entry in entries:
            if total > max_bytes or entry.used < unused_since:
                entry.path.unlink(missing_ok=True)
                total -= entry.size
                removed.append(entry)
        return removed

    def write(self, key: str, kind: str, payload: bytes) -> None:
        path, compressed = self.folder / f"{key}.{kind}", zlib.compress(payload)
        try:
            self.place(path, _HEADER + _checksum(path.name, compressed) + compressed)
            self.prune(size_limit())
        except OSError as error:
            with _unsaved_lock:
                if len(_unsaved) >= _MAX_UNSAVED:
                    del _unsaved[next(iter(_unsaved))]
                _unsaved[path] = payload
            warnings.warn(
                f"cutlass-ops cannot write to its cache {self.folder} ({error.strerror}), so every process will"
                " compile its kernels again. Set CUTLASS_OPS_CACHE_DIR to a writable folder.",
                RuntimeWarning,
                stacklevel=1,
            )

    def discard(self, key: str, kind: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / f"{key}.{kind}").unlink()

    def place(self, path: Path, content: bytes) -> None:
        self.check_private()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=self.folder, prefix=".", suffix=".tmp")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary, path)
        except BaseException:
            os.unlink(temporary)
            raise

    def keep_for_reading(self, name: str, text: str) -> Path:
        """Saves a failed build's source or log where the user can open it."""
        try:
            self.place(self.folder / name, text.encode())
            return self.folder / name
        except OSError:
            path = Path(tempfile.mkdtemp(prefix="cutlass-ops-"), name)
            path.write_text(text)
            return path

    @contextlib.contextmanager
    def building(self, key: str, cancelled: threading.Event) -> Iterator[None]:
        """Waits until no other process or thread builds this key. The system frees a dead holder's lock."""
        import filelock  # Slow to import, and a warm cache never needs it.

        lock = filelock.FileLock(self.folder / f".{key}.lock")
        while not lock.is_locked and not cancelled.is_set():
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock.acquire(timeout=0.2)
            except filelock.Timeout:
                continue
            except (OSError, NotImplementedError):
                break  # Without a lock, the worst outcome is that two processes build the same entry.
        try:
            yield
        finally:
            if lock.is_locked:  # Whoever waits on the removed file looks for the entry before building it.
                with contextlib.suppress(OSError):
                    os.unlink(lock.lock_file)
            lock.release()
