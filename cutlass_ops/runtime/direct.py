"""Launches a kernel that has no host library, straight through the driver."""

from __future__ import annotations

import ctypes
import functools
import struct
from ctypes import byref, c_char_p, c_void_p
from typing import Any

from cutlass_ops.runtime.driver import Device, call, entry_point, failure

_CONFIG = struct.Struct("7I2QI4x")
"""`CUlaunchConfig`: the grid, the block, the shared memory, the stream, and no attributes."""
_WRONG_CONTEXT = (201, 400)
"""`CUDA_ERROR_INVALID_CONTEXT` and `CUDA_ERROR_INVALID_HANDLE`"""


@functools.cache
def _functions() -> tuple[Any, Any]:
    """Without argument types, which cost time to check. Only a launch can block, so only it releases the GIL."""
    current, launch = ctypes.PYFUNCTYPE(ctypes.c_int), ctypes.CFUNCTYPE(ctypes.c_int)
    functions = current(entry_point("cuCtxGetCurrent")), launch(entry_point("cuLaunchKernelEx"))
    for function in functions:
        function.argtypes = None  # type: ignore[assignment]
    return functions


class DirectLaunch:
    """A kernel with its grid. It is used as a `LoadedKernel` is, but has no workspace to clear."""

    def __init__(self, name: str, function: int, device: Device, blocks: int, threads: int) -> None:
        self._name, self._function, self._device = name, c_void_p(function), device
        self._grid = (blocks, 1, 1, threads, 1, 1)
        self._current_context, self._launch = _functions()
        self._context = int(device.context)
        # With one device, the context is wrong only in a thread that has none, where a launch fails without harm.
        self.start = self._launch if call("cuDeviceGetCount") == 1 else self._start_in_context

    def prepare(self, arguments: bytes, stream: int, zeroed: int | None, zeroed_bytes: int) -> tuple[Any, ...]:
        return _CONFIG.pack(*self._grid, 0, stream, 0, 0), self._function, byref(c_char_p(arguments)), None

    def _start_in_context(self, *prepared: Any) -> int:
        current = c_void_p()
        self._current_context(byref(current))
        if current.value == self._context:
            return self._launch(*prepared)
        with self._device.current():
            return self._launch(*prepared)

    def recover(self, status: int, prepared: tuple[Any, ...]) -> None:
        if status not in _WRONG_CONTEXT or (status := self._start_in_context(*prepared)):
            raise failure(status, f"Launching {self._name}")
