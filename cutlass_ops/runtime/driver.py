"""The CUDA driver: devices, their contexts, and failures as `DeviceError`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.errors import DeviceError, OperandError
from cutlass_ops.arguments.locks import cached_property

LEGACY_STREAM = 1
"""The handle that names the default stream where 0 would be ambiguous."""

_NO_GPU = (
    "To run or tune a kernel, install an NVIDIA driver for CUDA 13 (580 or later) on a machine with a GPU. `lower`,"
    " `compile`, `export` and `reference` need none."
)


@functools.cache
def _initialised() -> tuple[Any, str]:
    """The bindings, or why they cannot be used."""
    try:
        from cuda.bindings import driver
    except Exception as error:
        return None, f"cuda.bindings cannot be imported ({error}). Reinstall cuda-bindings."
    try:
        (status,) = driver.cuInit(0)
    except Exception:
        return None, "No CUDA driver was found (libcuda.so.1 cannot be loaded)."
    if status != 0:
        return None, f"The CUDA driver found no usable GPU ({status.name})."
    if (version := driver.cuDriverGetVersion()[1]) < 13000:
        return None, f"The driver supports only CUDA {version // 1000}.{version % 1000 // 10}."
    return driver, ""


def bindings() -> Any:
    driver, reason = _initialised()
    if driver is None:
        raise DeviceError(f"{reason} {_NO_GPU}")
    return driver


def failure(status: int, doing: str) -> DeviceError:
    driver = bindings()
    known, text = driver.cuGetErrorString(driver.CUresult(status))
    name = driver.CUresult(status).name
    hint = " CUDA cannot be used in a forked child; start workers with 'spawn'." if "NOT_INITIALIZED" in name else ""
    return DeviceError(f"{doing} failed with {name}{f': {text.decode()}' if known == 0 else ''}.{hint}")


def call(function: str, *args: Any) -> Any:
    """Calls the driver, and returns its one result if it has one."""
    status, *results = getattr(bindings(), function)(*args)
    if status != 0:
        raise failure(int(status), function)
    return results[0] if results else None


def entry_point(name: str) -> int:
    return int(call("cuGetProcAddress", name.encode(), 13000, 0))


@functools.cache
def c_function(name: str) -> Any:
    """Without argument types, which cost time to check. Only work on a stream can block, and so releases the GIL."""
    may_block = name in ("cuLaunchKernelEx", "cuMemsetD8Async")
    function = (ctypes.CFUNCTYPE if may_block else ctypes.PYFUNCTYPE)(ctypes.c_int)(entry_point(name))
    function.argtypes = None  # type: ignore[assignment]
    return function


@dataclass(frozen=True)
class Device:
    index: int
    capability: int
    """Such as 90."""
    sm_count: int
    handle: Any
    model: str

    @cached_property
    def context(self) -> Any:
        """The primary one, which PyTorch, CuPy and JAX use too."""
        return call("cuDevicePrimaryCtxRetain", self.handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def synchronize(self, stream: int) -> None:
        with self.current():
            call("cuStreamSynchronize", stream)

    def synchronize_all(self) -> None:
        with self.current():
            call("cuCtxSynchronize")

    def make_wait(self, stream: int, earlier: int) -> None:
        """Orders what comes next on `stream` after all that the stream `earlier` has so far."""
        with self.current():
            event = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            try:
                call("cuEventRecord", event, earlier)
                call("cuStreamWaitEvent", stream, event, 0)
            finally:
                call("cuEventDestroy", event)

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return int(call("cuStreamIsCapturing", stream)) != 0


@functools.cache
def device(index: int) -> Device:
    if not 0 <= index < (count := device_count()):
        raise OperandError(f"An operand is on device {index}, but the visible devices are 0 to {count - 1}.")
    handle, attributes = call("cuDeviceGet", index), bindings().CUdevice_attribute
    major, minor, sm_count = (
        call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    model = call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(errors="replace")
    return Device(index, 10 * major + minor, sm_count, handle, model)


def device_count() -> int:
    return call("cuDeviceGetCount")


def driver_version() -> str:
    version = call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


def device_of(address: int) -> int | None:
    """The index of the device whose memory this is, if it is any's."""
    driver = bindings()
    attributes = driver.CUpointer_attribute
    wanted = [attributes.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, attributes.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    kind, index = call("cuPointerGetAttributes", len(wanted), wanted, address)
    return int(index) if kind == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE else None


def current_device_index() -> int:
    """Of the calling thread's context, or 0 if it has none."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
