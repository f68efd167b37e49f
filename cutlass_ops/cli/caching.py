"""`cutlass-ops cache`"""

from __future__ import annotations

import argparse
import collections
import json
import math
import re
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.compiler import packs
from cutlass_ops.compiler.cache import TUNING, Cache, Entry, read_size

_KINDS = {"cubin": "kernels", "so": "host libraries", "ltoir": "kernels without a formula", TUNING: "tuning records"}


def amount(entries: Sequence[Entry]) -> str:
    return (
        f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {sum(e.size for e in entries) / 2**20:.1f} MiB"
    )


def _title(cache: Cache, entry: Entry) -> str:
    if entry.kind not in ("cubin", TUNING):
        return ""
    payload = cache.read(entry.path.stem, entry.kind, is_use=False)
    if payload is None:
        return "damaged"
    if entry.kind == "cubin":
        names = re.findall(rb"\.text\.(cutlass_ops_(?!clear\0)\w+)\0", payload)
        return names[0].decode() if names else ""
    try:
        record = json.loads(payload)
        shapes = ", ".join(f"{label} {tuple(tensor[1])}" for label, tensor in record["problem"]["tensors"].items())
        return f"{record['problem']['plan']} of {shapes} on {record['gpu']}"
    except (ValueError, KeyError, TypeError):
        return "of another format"


def _list(_: argparse.Namespace) -> None:
    cache = Cache.current()
    for entry in reversed(cache.entries()):
        used, key = f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}", entry.path.stem.removeprefix("failed-")[:12]
        print(f"{used} {entry.size / 1024:8.0f} KiB  {entry.kind:8} {key}  {_title(cache, entry)}".rstrip())


def _size(_: argparse.Namespace) -> None:
    cache, kinds = Cache.current(), collections.defaultdict(list)
    for entry in (entries := cache.entries()):
        kinds[_KINDS.get(entry.kind, "other")].append(entry)
    print(f"{cache.folder}: {amount(entries)}")
    for kind, some in sorted(kinds.items()):
        print(f"  {kind}: {amount(some)}")


def _prune(flags: argparse.Namespace) -> None:
    if not flags.all and flags.max_size is None and flags.older_than is None:
        raise OperandError("Say what to remove, with --max-size, --older-than or --all.")
    if flags.older_than is not None and not flags.older_than >= 0:
        raise OperandError(f"--older-than is {flags.older_than}, but must be a number of days.")
    most = math.inf if flags.max_size is None else read_size(flags.max_size, "--max-size")
    since = 0 if flags.older_than is None else time.time() - flags.older_than * 86400
    print(
        f"Removed {amount(Cache.current().prune(most, math.inf if flags.all else since, keeps_tuning=not flags.all))}"
    )


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "cache",
        help="list, size, prune, pack or unpack the kernel cache",
        description="Looks after the kernel cache, which CUTLASS_OPS_CACHE_DIR can move. The default is `size`.",
    )
    parser.set_defaults(command=_size)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")

    def action(name: str, run: Any, summary: str) -> Any:
        each = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        each.set_defaults(command=run)
        return each.add_argument

    def pack(flags: argparse.Namespace) -> None:
        print(f"Packed {packs.pack(Cache.current(), flags.file)} entries into {flags.file}")

    def unpack(flags: argparse.Namespace) -> None:
        print(f"Unpacked {packs.unpack(Cache.current(), flags.file)} entries into {Cache.current().folder}")

    action("list", _list, "print every entry, the latest used first")
    action("size", _size, "print the folder and how much it holds")
    add = action("prune", _prune, "remove entries, the longest unused first")
    add("--max-size", metavar="SIZE", help="until the rest fit, as in 500M")
    add("--older-than", type=float, metavar="DAYS", help="those unused for so long")
    add("--all", action="store_true", help="everything; only this removes tuning records")
    add = action("pack", pack, "write the kernels and tuning records to one file")
    add("file", type=Path, help="the file to write")
    add = action("unpack", unpack, "add a packed file's entries to the cache")
    add("file", type=Path, help="it holds native code, so take only one that you trust")
