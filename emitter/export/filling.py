"""Fills the fixed files of a project, which lie in `templates`."""

from __future__ import annotations

import re
from pathlib import Path

_TEMPLATES = Path(__file__).parent / "templates"


def fill(template: str, /, **values: object) -> str:
    """Each `@key@` gets its value. `@NAME@` is `@name@` in capitals."""
    values |= {"NAME": str(values.get("name")).upper()}
    return re.sub(r"@(\w+)@", lambda match: str(values[match[1]]), (_TEMPLATES / f"{template}.in").read_text())
