"""Launches a kernel that has no host library, straight through the driver."""

from __future__ import annotations

import ctypes
import functools
import struct
from ctypes import byref, c_char_p, c_void_p
from typing import Any

from cutlass_ops.arguments.errors import DeviceError
from cutlass_ops.runtime.driver import Device, entry_point, failure

_CONFIG = struct.Struct("7I2QI4x")
"""`CUlaunchConfig`: the grid, the block, the shared memory, the stream, and no attributes."""


@functools.cache
def _functions() -> tuple[Any, Any]:
    """Without argument types, which cost time to check. Only a launch can block, so only it releases the GIL."""
    current, launch = ctypes.PYFUNCTYPE(ctypes.c_int), ctypes.CFUNCTYPE(ctypes.c_int)
    functions = current(entry_point("cuCtxGetCurrent")), launch(entry_point("cuLaunchKernelEx"))
    for function in functions:
        function.argtypes = None  # type: ignore[assignment]
    return functions


class DirectLaunch:
    """A kernel with its grid. It is called as a host library's kernel is, but has no workspace to clear."""

    def __init__(self, name: str, function: int, device: Device, blocks: int, threads: int) -> None:
        self.target = c_void_p(function)
        self._name, self._device, self._context = name, device, int(device.context)
        self._config = functools.partial(_CONFIG.pack, blocks, 1, 1, threads, 1, 1, 0)
        self._current_context, self._launch = _functions()

    def launch(self, function: Any, arguments: bytes, stream: int, zeroed: int | None, zeroed_bytes: int) -> int:
        current = c_void_p()
        self._current_context(byref(current))
        if current.value == self._context:
            return self._launch(self._config(stream, 0, 0), function, byref(c_char_p(arguments)), None)
        with self._device.current():
            return self.launch(function, arguments, stream, zeroed, zeroed_bytes)

    def error(self, status: int) -> DeviceError:
        return failure(status, f"Launching {self._name}")
