"""Build results on disk, shared safely between processes.

An entry appears by one rename, and one that fails any check counts as missing. docs/architecture.md has the format.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
import tempfile
import threading
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FORMAT_VERSION = 1
_HEADER = b"CUTLOPS\0" + struct.pack("<I", FORMAT_VERSION)

_MOST_UNSAVED = 256
_unsaved: dict[Path, bytes] = {}
"""Entries that a read-only or full folder would not take, so that this process builds them only once."""
_unsaved_lock = threading.Lock()


def _checksum(path: Path, compressed: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + compressed).digest()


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

    def read(self, key: str, kind: str) -> bytes | None:
        path = self.folder / f"{key}.{kind}"
        with contextlib.suppress(OSError):
            entry = path.read_bytes()
            compressed = entry[len(_HEADER) + 32 :]
            if entry.startswith(_HEADER + _checksum(path, compressed)):
                return zlib.decompress(compressed)
        return _unsaved.get(path)

    def write(self, key: str, kind: str, payload: bytes) -> None:
        path, compressed = self.folder / f"{key}.{kind}", zlib.compress(payload)
        try:
            self._place(path, _HEADER + _checksum(path, compressed) + compressed)
        except OSError as error:
            with _unsaved_lock:
                if len(_unsaved) >= _MOST_UNSAVED:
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

    def _place(self, path: Path, content: bytes) -> None:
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
            self._place(self.folder / name, text.encode())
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
            lock.release()
