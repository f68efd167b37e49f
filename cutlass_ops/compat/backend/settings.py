"""Everything that a plan of this interface has been told, and the call of a `cutlass_ops` plan that does it.

The convolution packages that `emit.pytorch` has written import `Settings` from here, and `emit.module.run_function`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.backend.gradients import detached, refusing_backward
from cutlass_ops.compat.tensors import wait_for


@dataclass(frozen=True)
class Settings:
    kind: str
    """Either "gemm", "grouped" or a convolution's kind."""
    element_A: str
    element_B: str
    element_C: str | None
    """None for void."""
    element_D: str | None
    element_accumulator: str | None = None
    arch: str | None = None
    api: int | None = None
    allow_tf32: bool = False
    fast_accum: bool = False
    activation: tuple[Any, ...] | None = None
    epilogue: Callable[..., Any] | None = None
    tile: ops.Tile | None = None
    is_tile_requested: bool = True
    """Rather than left from `compile`, so that the user would want to hear of another being used."""
    scheduler: str = "auto"
    split_k: tuple[str, int] | None = None
    data_format: str = "NCHW"

    @property
    def is_conv(self) -> bool:
        return self.kind not in ("gemm", "grouped")


def arch_of(cc: int) -> str:
    """Programs for GPUs before Ampere get its kernels, which are the earliest there are."""
    return f"sm_{max(cc, 80)}"


@functools.lru_cache(maxsize=256)
def plan_for(settings: Settings) -> Any:
    own = ("kind", "is_tile_requested", "data_format")
    keywords = {name: value for name, value in vars(settings).items() if name not in own}
    if settings.is_conv:
        kind: Any = settings.kind
        return ops.Conv2d(kind, settings.data_format, **keywords)
    return (ops.Gemm if settings.kind == "gemm" else ops.GroupedGemm)(**keywords)


@dataclass(frozen=True)
class Call:
    settings: Settings
    arguments: Mapping[str, Any]

    def changed(self, **changes: Any) -> Call:
        return Call(replace(self.settings, **changes), self.arguments)

    def lower_exactly(self) -> ops.Program:
        return plan_for(self.settings).lower(**detached(self.arguments))

    def lower(self) -> ops.Program:
        return self._invoke("lower")

    def run(self, stream: Any = None) -> Any:
        return refusing_backward(lambda: self._invoke("run", stream=stream), self.arguments)

    def _invoke(self, method: str, **options: Any) -> Any:
        """A tile only affects speed, so one that these kernels lack must not stop a program that used to run."""
        tile = self.settings.tile
        try:
            return getattr(plan_for(self.settings), method)(**detached(self.arguments), **options)
        except ops.UnsupportedError as error:
            if tile is None:
                raise
            reason = str(error)
        result = self.changed(tile=None)._invoke(method, **options)
        if self.settings.is_tile_requested:
            warnings.warn(f"Another tile is used in place of {tile.label}. {reason}", stacklevel=1)
        return result


class Arguments:
    """A call that has been queued. It holds the operands, so that none is freed while another stream reads it."""

    def __init__(self, call: Call, stream: Any, sync: bool, print_module: bool) -> None:
        if print_module:
            print(call.lower().source)
        self._call, self.stream = call, stream
        self.launch()
        if sync:
            self.sync()

    def launch(self) -> None:
        self._call.run(self.stream)

    def sync(self) -> None:
        """Waits for the device."""
        first = self._call.arguments["A"]
        for tensor in first[:1] if isinstance(first, list) else [first]:
            wait_for(tensor)
