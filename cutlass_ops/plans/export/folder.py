"""Writes a project's files, and keeps a list of them so that a later export can tell them from a user's."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from cutlass_ops.arguments.errors import OperandError

MANIFEST, FORMAT_VERSION = ".cutlass-ops-export.json", 1


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _listed(folder: Path) -> dict[str, str]:
    """Each file's digest. A list that cannot be read vouches for nothing."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == FORMAT_VERSION:
            inside = folder.resolve()
            return {
                name: digest
                for name, digest in dict(manifest["files"]).items()
                if inside in (folder / name).resolve().parents
            }
    return {}


def _is_one_of(path: Path, *digests: str | None) -> bool:
    return path.is_file() and not path.is_symlink() and _digest(path.read_bytes()) in digests


def _write(folder: Path, files: Mapping[str, bytes], overwrite: bool) -> None:
    earlier, digests = _listed(folder), {name: _digest(content) for name, content in files.items()}
    for path in (folder / name for name in (*files, MANIFEST)):
        for blocking in (p for p in (path, *path.parents) if p.exists() and p.is_dir() == (p == path)):
            raise OperandError(f"{blocking} is in the way of {path}. Export to another folder.")
    taken = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
    foreign = [name for name in taken if not _is_one_of(folder / name, earlier.get(name), digests[name])]
    if foreign and not overwrite:
        raise OperandError(
            f"{folder} has files that an export did not write, or that were edited since: {', '.join(foreign)}. Export"
            " to another folder, or pass `overwrite=True`."
        )

    for name in earlier.keys() - files.keys():
        if _is_one_of(folder / name, earlier[name]):
            (folder / name).unlink()
    manifest = json.dumps({"version": FORMAT_VERSION, "files": digests}, indent=2).encode() + b"\n"
    for name, content in {**files, MANIFEST: manifest}.items():
        if not _is_one_of(path := folder / name, _digest(content)):  # Otherwise a build need not start again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(content)


def write_project(folder: Path, files: Mapping[str, str | bytes], overwrite: bool) -> None:
    try:
        _write(
            folder, {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}, overwrite
        )
    except OSError as error:
        raise OperandError(f"The export cannot be written to {folder} ({error}). Choose another folder.") from None
