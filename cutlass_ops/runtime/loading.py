"""Puts a compiled kernel on a device, ready for launching."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.errors import CompileError
from cutlass_ops.arguments.limits import MAX_KERNELS, check_limit
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.compiler.build import Binary, build, jobs_for
from cutlass_ops.emitter.kernels import BLOCKS, CLUSTER_PARTS, DirectKernel, Kernel, as_arch
from cutlass_ops.runtime.driver import Device, bindings, call, entry_point, failure
from cutlass_ops.runtime.launching import DirectLaunch

_ENTRY_POINTS = (
    "cuCtxGetCurrent",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuMemsetD8Async",
    "cuTensorMapEncodeTiled",
    "cuLaunchKernelEx",
    "cuTensorMapEncodeIm2col",
)
"""In the order of `cutlass_ops::Driver`."""
_REFUSED_BY_KERNEL = -1

LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
"""`cutlass_ops_launch(target, arguments, stream)`"""


@functools.cache
def _driver_table() -> ctypes.Array[ctypes.c_void_p]:
    addresses = [entry_point(name) for name in _ENTRY_POINTS]
    return (ctypes.c_void_p * len(addresses))(*addresses)


class LoadedKernel:
    def __init__(self, kernel: Kernel, binary: Binary, device: Device) -> None:
        self.name, self._kernel = binary.name, kernel
        shared = kernel if isinstance(kernel, DirectKernel) else binary.facts
        assert shared is not None
        with device.current():
            module = call("cuModuleLoadData", binary.cubin)
            function = call("cuModuleGetFunction", module, binary.name.encode())
            attribute = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, attribute, shared.shared_bytes)
        self._function, self._device = int(function), device
        if binary.library is None:
            return
        handles = (ctypes.addressof(_driver_table()), int(device.context), int(function))
        self._target = (ctypes.c_void_p * len(handles))(*handles)
        self._target_address = ctypes.addressof(self._target)
        """`cutlass_ops::Target`"""
        self.start = LAUNCH(("cutlass_ops_launch", binary.library))

    def for_launch(self, settings: Mapping[str, int]) -> LoadedKernel | DirectLaunch:
        """A host library works out its own grid."""
        if isinstance(self._kernel, DirectKernel):
            return DirectLaunch(
                self._kernel, self._function, self._device, settings[BLOCKS], settings.get(CLUSTER_PARTS, 1)
            )
        return self

    def prepare(self, arguments: bytes, stream: int) -> tuple[Any, ...]:
        """What `start` takes."""
        return self._target_address, arguments, stream

    def recover(self, status: int, prepared: tuple[Any, ...]) -> None:
        """After `start` has failed. The host library has already tried all there is."""
        if status == _REFUSED_BY_KERNEL:
            raise CompileError(
                f"{self.name} refused arguments that were planned for it. Please report this call's shapes."
            )
        raise failure(status, f"Launching {self.name}")


_loaded: dict[tuple[str, str, int], LoadedKernel] = {}
_described: dict[int, dict[Kernel, LoadedKernel]] = {}
"""The same by device and kernel, which spares a new size the digests of a source and its headers."""
_lock = Lock()


def _load(kernels: Sequence[Kernel], device: Device) -> list[LoadedKernel]:
    """Compiles those that are neither loaded nor cached, side by side."""
    pairs = jobs_for(kernels)
    keys = [(job.key, host.key if host else "", device.index) for job, host in pairs]
    missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in _loaded}
    check_limit(len(_loaded) + len(missing), MAX_KERNELS, "kernels in one process", "Pass changing numbers to `run`.")
    described = dict(zip(keys, kernels, strict=True))
    for key, binary in zip(missing, build(list(missing.values())), strict=True):
        with _lock:
            if key not in _loaded:
                _loaded[key] = LoadedKernel(described[key], binary, device)
    return [_loaded[key] for key in keys]


def for_device(kernels: Iterable[Kernel], device: Device) -> list[Kernel]:
    """The distinct ones. One that was chosen within an earlier GPU's limits is compiled for this one."""
    return [replace(kernel, arch=as_arch(f"sm_{device.capability}")) for kernel in dict.fromkeys(kernels)]


def load_kernels(kernels: Sequence[Kernel], device: Device) -> list[LoadedKernel]:
    known = _described.setdefault(device.index, {})
    if os.environ.get("CUTLASS_PATH"):  # A checkout gets edited, so its kernels are looked up by their headers.
        known = {}
    if not all(kernel in known for kernel in kernels):
        known |= zip(dict.fromkeys(kernels), _load(for_device(kernels, device), device), strict=True)
    return [known[kernel] for kernel in kernels]
