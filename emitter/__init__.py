"""Turns frozen kernel descriptions into C++ text. It needs no compiler and no GPU."""

import functools
import os
import re
from pathlib import Path

INCLUDE_DIRECTORY = Path(__file__).parent / "include"
"""The headers that emitted source includes as "cutlass_ops/..."."""


@functools.lru_cache(maxsize=256)
def _read(path: str, changed: int) -> str:
    return Path(path).read_text()


@functools.lru_cache(maxsize=256)
def _included(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r'^#include "(cutlass_ops/\w+/\w+\.hpp)"', text, re.MULTILINE))


def included_headers(source: str) -> dict[str, str]:
    """The text of each of this package's headers that `source` can reach, in the order of their names."""
    texts: dict[str, str] = {}
    pending = [*_included(source)]
    while pending:
        if (name := pending.pop()) not in texts:
            path = f"{INCLUDE_DIRECTORY}/{name}"
            texts[name] = _read(path, os.stat(path).st_mtime_ns)
            pending += _included(texts[name])
    return dict(sorted(texts.items()))
