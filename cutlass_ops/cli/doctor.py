"""`cutlass-ops doctor`: what a kernel needs, whether it is here, and the fix if it is not."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Callable
from importlib import metadata
from typing import Any

from cutlass_ops.api.options import buildable
from cutlass_ops.arguments.errors import CompileError, DeviceError, Error, ToolchainError
from cutlass_ops.cli.caching import amount
from cutlass_ops.compiler import pool, toolchain
from cutlass_ops.compiler.build import load_library
from cutlass_ops.compiler.cache import Cache, size_limit
from cutlass_ops.compiler.jobs import DeviceJob, HostJob
from cutlass_ops.compiler.toolchain import OWN_HEADERS, library_headers
from cutlass_ops.emitter.kernels import HOPPER
from cutlass_ops.runtime import driver

_PACKAGES = {"cuda.bindings.driver": "cuda-bindings", "scipy.special": "scipy"}


def _driver() -> str:
    return f"supports CUDA {driver.driver_version()}"


def _gpu() -> str:
    try:
        devices = [driver.device(index) for index in range(driver.device_count())]
    except DeviceError:
        raise DeviceError("None is visible. Fix the driver first, and check CUDA_VISIBLE_DEVICES.") from None
    return ", ".join(f"{device.model} ({buildable(f'sm_{device.capability}')})" for device in devices)


def _nvrtc() -> str:
    pool.compile_afresh(DeviceJob("a test kernel", "__global__ void test() {}", OWN_HEADERS, "sm_80"))
    return str(toolchain.nvrtc_version())


def _linker() -> str:
    if not toolchain.can_link():
        raise ToolchainError(
            "It is missing or older than NVRTC, so each new formula compiles a whole kernel. Run `pip install"
            f" 'nvidia-nvjitlink>={toolchain.nvrtc_version() or 13},<14'`."
        )
    return "fits NVRTC"


def _headers() -> str:
    headers = library_headers()
    source = '#include "cutlass_ops/sm90/gemm.hpp"\n__global__ void test() {}'
    try:
        pool.compile_afresh(DeviceJob("a test of the headers", source, headers, HOPPER))
    except CompileError as error:
        raise ToolchainError(
            f"NVRTC refuses them. Run `pip install 'nvidia-cuda-cccl==13.0.*'`, and unset CUTLASS_PATH.\n{error}"
        ) from None
    return f"CUTLASS in {headers.directories[1]}"


def _packages() -> str:
    """Those that are imported only when a call needs them."""
    for module, package in _PACKAGES.items():
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ToolchainError(f"{module} cannot be imported ({error}). Reinstall {package}.") from None
    return ", ".join(f"{package} {metadata.version(package)}" for package in _PACKAGES.values())


def _host_compiler() -> str:
    cxx = os.environ.get("CXX", "")
    source = '#include <string_view>\n#include <vector>\nstd::vector<std::string_view> test{"C++17"};'
    load_library(pool.compile_afresh(HostJob("a test library", source, OWN_HEADERS, cxx)))
    return f"{' '.join(toolchain.host_compiler(cxx) or ())}, for 2.x and stock kernels only"


def _cache() -> str:
    cache = Cache.current()
    cache.check_private()
    nearest = next(folder for folder in (cache.folder, *cache.folder.parents) if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ToolchainError(f"{cache.folder} cannot be written. Set CUTLASS_OPS_CACHE_DIR to a folder that can.")
    switch = "" if pool.may_compile() else f"; {pool.NO_COMPILE} forbids compiling"
    return f"{cache.folder}: {amount(cache.entries())} of at most {size_limit() / 2**20:.0f} MiB{switch}"


_CHECKS: dict[str, Callable[[], str]] = {
    "packages": _packages,
    "driver": _driver,
    "GPU": _gpu,
    "NVRTC": _nvrtc,
    "nvJitLink": _linker,
    "headers": _headers,
    "host compiler": _host_compiler,
    "cache": _cache,
}
_FOR_CUTLASS_KERNELS = (_linker, _host_compiler)


def _is_hopper() -> bool:
    """Every device, or else the target that a machine without one compiles for by default."""
    try:
        return all(driver.device(index).capability == 90 for index in range(driver.device_count()))
    except Exception:  # The checks of the driver and the GPU say why.
        return True


def _doctor(flags: argparse.Namespace) -> int:
    failures = 0
    for name, check in _CHECKS.items():
        if flags.no_gpu and check in (_driver, _gpu):
            continue
        try:
            print(f"ok    {name:14} {check()}", flush=True)
        except Exception as error:
            cause = error if isinstance(error, Error) else f"The check failed with {type(error).__name__}: {error}"
            is_spare = check in _FOR_CUTLASS_KERNELS and _is_hopper()
            failures += not is_spare
            note = " Hopper's own kernels run without it; only 2.x and stock kernels use it." * (
                check in _FOR_CUTLASS_KERNELS
            )
            print(
                f"{'note' if is_spare else 'FAIL'}  {name:14} {cause}{note}".replace("\n", "\n" + " " * 21), flush=True
            )
    return min(failures, 1)


def add_commands(commands: Any) -> None:
    summary = "check the driver, the GPU, the compilers, the headers and the cache"
    parser = commands.add_parser(
        "doctor", help=summary, description="Checks all that a kernel needs, and gives each fix."
    )
    parser.add_argument("--no-gpu", action="store_true", help="for a machine that only compiles")
    parser.set_defaults(command=_doctor)
