"""A cache in one file, for a machine that should not compile. docs/cache.md has the format."""

from __future__ import annotations

import os
import re
import zipfile
from pathlib import Path

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.compiler.cache import TUNING, Cache, is_intact

FORMAT_VERSION = 1
_MARK = "cutlass-ops cache, format "
_PACKED = re.compile(rf"[0-9a-f]{{40}}\.(cubin|so|{TUNING})")
"""What running needs. Such a name cannot lead out of the folder."""
_MAX_ENTRY_BYTES = 2**28


def pack(cache: Cache, file: Path) -> int:
    """Returns the number of entries. Damaged ones are left out."""
    cache.check_private()
    unfinished, count = file.with_name(f".{file.name}.{os.getpid()}"), 0
    try:
        with zipfile.ZipFile(unfinished, "w", strict_timestamps=False) as archive:
            archive.comment = f"{_MARK}{FORMAT_VERSION}".encode()
            for path in sorted(entry.path for entry in cache.entries() if _PACKED.fullmatch(entry.path.name)):
                if is_intact(path.name, content := path.read_bytes()):
                    archive.writestr(path.name, content)
                    count += 1
        if count == 0:
            raise OperandError(f"The cache {cache.folder} has no kernels. Compile some, or set CUTLASS_OPS_CACHE_DIR.")
        unfinished.replace(file)
    except OSError as error:
        raise OperandError(f"{file} cannot be written ({error.strerror}). Choose another path.") from None
    finally:
        if os.path.exists(unfinished):
            unfinished.unlink()
    return count


def _check(archive: zipfile.ZipFile) -> None:
    mark = archive.comment.decode(errors="replace")
    if not mark.startswith(_MARK):
        raise zipfile.BadZipFile("it is some other archive")
    if (version := mark.removeprefix(_MARK)) != str(FORMAT_VERSION):
        raise OperandError(
            f"{archive.filename} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade cutlass-ops."
        )
    for member in archive.infolist():
        is_plausible = _PACKED.fullmatch(member.filename) and member.file_size <= _MAX_ENTRY_BYTES
        if not is_plausible or not is_intact(member.filename, archive.read(member)):
            raise zipfile.BadZipFile(f"{member.filename!r} is not an intact entry")


def unpack(cache: Cache, file: Path) -> int:
    """Adds every entry to the cache, or else none. Returns their number."""
    try:
        with zipfile.ZipFile(file) as archive:
            _check(archive)
            for member in archive.infolist():
                cache.place(cache.folder / member.filename, archive.read(member))
            return len(archive.infolist())
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError) as error:
        raise OperandError(f"{file} is not a packed cache, or is damaged: {error}. Pack it again.") from None
    except OSError as error:
        raise OperandError(f"{file} cannot be unpacked into {cache.folder} ({error}).") from None
