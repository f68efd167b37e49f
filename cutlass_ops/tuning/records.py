"""The winner for each problem and model of GPU, as an entry of the cache. docs/tuning.md has the format."""

from __future__ import annotations

import hashlib
import json
import warnings
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.errors import Error, UnsupportedError
from cutlass_ops.arguments.geometry import Geometry
from cutlass_ops.arguments.quantized import Format
from cutlass_ops.compiler.cache import PRODUCT_DIGITS, TOOL_DIGITS, TUNING, Cache
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.epilogues.operations import Operation
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.lowering.binding import Binding
from cutlass_ops.lowering.operands import Operands
from cutlass_ops.tuning.migration import earlier_records
from cutlass_ops.tuning.shortlist import ORDERS

FORMAT_VERSION = 1
_TILE_FIELDS = ("m", "n", "k", "stages", "cluster", "schedule")
_AMONG: dict[str, tuple[Any, ...]] = {
    "api": (None, 2, 3),
    "scheduler": ("auto", "data_parallel", "stream_k"),
    "swaps": (None, False, True),
    "order": (None, *ORDERS),
}
_AT_LEAST = {"splits": 1, "slices": 1, "width": 0}


def _setup(config: Config) -> dict[str, Any]:
    """Spelt out, so that a change to `Config` cannot change the format."""
    tile = config.tile and {name: getattr(config.tile, name) for name in _TILE_FIELDS}
    return {"tile": tile, **{name: getattr(config, name) for name in (*_AMONG, *_AT_LEAST)}}


def problem_of(kind: str, operands: Operands, binding: Binding, arch: str) -> str:
    """As text that names no kernel and no rule, and so stays the same in later releases."""
    views = operands.views | {view.buffer: view for view in binding.outputs}
    tensors = {
        label: [view.dtype.name, [*map(int, view.shape)], [*map(int, view.strides)], view.base_alignment]
        for label, view in views.items()
    }
    extras, config = operands.extras, binding.config
    problem: dict[str, Any] = {
        "plan": kind,
        "arch": arch,
        "tensors": tensors,
        "window": [extras.stride, extras.padding, extras.dilation, extras.groups]
        if isinstance(extras, Geometry)
        else None,
        "operations": sorted(node.op.name for node in binding.epilogue.nodes if isinstance(node.op, Operation)),
        "asked": {**_setup(config), "fast_accum": config.fast_accum, "deterministic": config.is_deterministic},
    }
    if config.is_stock:
        problem["stock"] = True
    if formats := {label: each.value for label, each in operands.fixed.items() if isinstance(each.value, Format)}:
        problem["formats"] = formats
    return json.dumps(problem, sort_keys=True, separators=(",", ":"))


def _key(problem: str, model: str) -> str:
    digests = (hashlib.sha256(text.encode()).hexdigest() for text in (problem, model))
    return next(digests)[:PRODUCT_DIGITS] + next(digests)[:TOOL_DIGITS]


def keep(problem: str, gpu: Gpu, config: Config, microseconds: float) -> None:
    record = {"version": FORMAT_VERSION, "gpu": gpu.model, "problem": json.loads(problem), "setup": _setup(config)}
    payload = json.dumps({**record, "microseconds": microseconds}, sort_keys=True)
    Cache.current().write(_key(problem, gpu.model), TUNING, payload.encode())


def _decoded(payload: bytes | None, problem: str, asked: Config) -> Config:
    if payload is None:
        raise ValueError("it is damaged")
    record = json.loads(payload)
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"it has format {record['version']!r}, and this release reads {FORMAT_VERSION}")
    setup = dict(record["setup"])
    setup["tile"], setup["order"] = setup["tile"] and Tile(**setup["tile"]), setup["order"] and tuple(setup["order"])
    is_valid = (
        record["problem"] == json.loads(problem)
        and setup.keys() == _setup(asked).keys()
        and all(setup[name] in values for name, values in _AMONG.items())
        and all(type(setup[name]) is int and setup[name] >= least for name, least in _AT_LEAST.items())
    )
    if not is_valid:
        raise ValueError("it is damaged")
    return replace(asked, **setup)


def _fitted(config: Config, binding: Binding, gpu: Gpu) -> Config:
    """Another release's epilogue may have left room for more stages."""
    try:
        binding.schedule(gpu, config)
    except UnsupportedError:
        if config.tile is None or binding.config.tile is not None:
            raise
        binding.schedule(gpu, config := replace(config, tile=replace(config.tile, stages=None)))
    return config


def has_records() -> bool:
    """Quicker than looking for one."""
    return Cache.current().may_have(TUNING)


def tuned_config(problem: str, binding: Binding, gpu: Gpu) -> Config | None:
    """With no device to go by, the record of any GPU of the architecture will do."""
    cache, key = Cache.current(), _key(problem, gpu.model)
    if not gpu.model:
        key = next((path.stem for path in sorted(cache.folder.glob(f"{key[:PRODUCT_DIGITS]}*.{TUNING}"))), key)
    if not cache.has(key, TUNING):
        found = earlier_records(cache, problem, binding.epilogue)
        mine = (each for each in found if not gpu.model or each[0][PRODUCT_DIGITS:] == key[PRODUCT_DIGITS:])
        key, problem = next(mine, (key, problem))
    payload, path = cache.read(key, TUNING), cache.folder / f"{key}.{TUNING}"
    if payload is None and not cache.has(key, TUNING):
        return None
    try:
        config = _fitted(_decoded(payload, problem, binding.config), binding, gpu)
    except (ValueError, KeyError, TypeError, Error) as error:
        reason = (
            str(error).partition("\n")[0] if type(error) is ValueError or isinstance(error, Error) else "it is damaged"
        )
        warnings.warn(
            f"cutlass-ops ignores the tuning record {path}: {reason}. Tune again.", RuntimeWarning, stacklevel=1
        )
        return None
    return config
