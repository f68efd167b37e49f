"""Writes what tracing has made as text, and reads it back. Equal traces give equal texts in every process.

Format version 1 is "1:" and then JSON, compressed with zlib, in base 64. A value other than None, a bool, a number or a
string is a list: the name of its type, and then its items or fields.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

from cutlass_ops.api.options import Options
from cutlass_ops.arguments import errors
from cutlass_ops.arguments.dtypes import DType, as_dtype
from cutlass_ops.arguments.expressions import Argument, Arithmetic, Dim, Variable
from cutlass_ops.arguments.quantized import Format
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.epilogues.diagnostics import Line
from cutlass_ops.epilogues.differentiation import Passes
from cutlass_ops.epilogues.graph import Graph, Node, Op, Requirement, Span
from cutlass_ops.epilogues.operations import Operation, known_operation
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.problem import Config

_VERSION = "1"
_RECORDS = (Trace, Passes, Graph, Node, Requirement, Span, Dim, Variable, Argument, Options, Config, Tile, TensorSpec)
_READERS: dict[str, Any] = {
    **{each.__name__: each for each in (*_RECORDS, *Op.__subclasses__(), Arithmetic, Format)},
    "Operation": known_operation,
    "DType": as_dtype,
    "Error": lambda name: getattr(errors, name),
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *pairs: dict(pairs),
}
"""Reading calls nothing else."""


def _written(value: Any) -> Any:
    """Without the lines of the user's files, and without derivatives, which have done their work."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, type):
        return ["Error", value.__name__]
    if isinstance(value, Operation):
        return ["Operation", *value.description]
    if value is None or isinstance(value, Line) or callable(value):
        return None
    if isinstance(value, DType):
        return ["DType", value.name]
    if isinstance(value, Arithmetic):
        return ["Arithmetic", value.op, *map(_written, value.args)]
    if isinstance(value, Mapping):
        return ["dict", *map(_written, value.items())]
    if dataclasses.is_dataclass(value):
        return [type(value).__name__, *(_written(getattr(value, each.name)) for each in dataclasses.fields(value))]
    name = "tuple" if isinstance(value, list) else type(value).__name__
    return [name, *map(_written, sorted(value) if isinstance(value, frozenset) else value)]


def _read(value: Any) -> Any:
    return _READERS[value[0]](*map(_read, value[1:])) if isinstance(value, list) else value


def to_text(value: Any) -> str:
    packed = zlib.compress(json.dumps(_written(value), separators=(",", ":")).encode())
    return f"{_VERSION}:{base64.b64encode(packed).decode()}"


def from_text(text: str) -> Any:
    version, _, packed = text.partition(":")
    if version != _VERSION:
        raise errors.UnsupportedError("The graph holds a function that a later cutlass-ops traced. Upgrade this one.")
    return _read(json.loads(zlib.decompress(base64.b64decode(packed))))
