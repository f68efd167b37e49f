"""Finds a tuning record of release 0.1.0 for a function whose operations that release listed differently.

It counted conversions, did a function's arithmetic on Python numbers in the kernel, and built a few operations from
other ones. A record is the same function's if its list differs only in those ways.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections import Counter
from typing import Any

from cutlass_ops.arguments.expressions import Arithmetic, Expression
from cutlass_ops.compiler.cache import TUNING, Cache
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.graph import Scalar

_REWRITTEN = {
    "log10": ("log2 mul", "log10"),
    "a truncating division": ("floor_divide fmod sub", "div trunc"),
    "lerp by a large number": ("add", "sub"),
    "lerp by a tensor": ("", "abs lt mul sub where"),
    "lerp by a passed number": ("", "mul sub where"),
    "a passed exponent": ("", "rsqrt sqrt where"),
    "addmm": ("mul where", ""),
}
"""The operations that only that release had for each, and those that only this one has."""


def _operators(expression: Expression) -> set[str]:
    if not isinstance(expression, Arithmetic):
        return set()
    in_kernels = {"mul", "div", "sqrt", "rsqrt"} if expression.op in ("pow", "div") else set()
    return {expression.op, *in_kernels}.union(*map(_operators, expression.args))


def _is_same_function(stored: list[str], operations: list[str], epilogue: Epilogue) -> bool:
    old, new = set(Counter(stored) - Counter(operations)), set(Counter(operations) - Counter(stored))
    for before, after in ((set(a.split()), set(b.split())) for a, b in _REWRITTEN.values()):
        if before <= old and after <= new and (before != {"add"} or {"sub", "mul"} <= {*stored}):
            old, new = old - before, new - after
    on_numbers = (_operators(node.op.expression) for node in epilogue.nodes if isinstance(node.op, Scalar))
    return not new and old <= {"convert"}.union(*on_numbers)


@functools.lru_cache(maxsize=8)
def _problems(cache: Cache, changed: int) -> dict[str, list[tuple[str, Any]]]:
    """Each record's key and operations, by the rest of its problem. `changed` is the time of the folder."""
    found: dict[str, list[tuple[str, Any]]] = {}
    for path in sorted(cache.folder.glob(f"*.{TUNING}")):
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # It is damaged.
            problem = json.loads(cache.read(path.stem, TUNING, is_use=False) or b"")["problem"]
            operations = [*map(str, problem.pop("operations"))]
            found.setdefault(json.dumps(problem, sort_keys=True), []).append((path.stem, operations))
    return found


def earlier_records(cache: Cache, problem: str, epilogue: Epilogue) -> list[tuple[str, str]]:
    """The key and the problem of each, for any GPU."""
    try:
        known = _problems(cache, cache.folder.stat().st_mtime_ns)
    except OSError:
        return []
    rest = json.loads(problem) if known else {}
    operations = rest.pop("operations", [])
    return [
        (key, json.dumps(rest | {"operations": stored}))
        for key, stored in known.get(json.dumps(rest, sort_keys=True), ())
        if _is_same_function(stored, operations, epilogue)
    ]
