"""Runs NVRTC once, in a process of its own: `python nvrtc_worker.py LIBRARY SOURCE OUTPUT OPTION...`.

A stock kernel takes gigabytes that NVRTC would never give back. This is a plain script, so that starting it imports
neither this package nor the user's main module. It loads the libraries by their paths, because the `cuda.bindings`
that PyTorch for CUDA 12 pins would load those of CUDA 12.
"""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

NO_LIBRARY = 3
"""The exit status when one cannot be loaded."""
LINK = "--link"
"""Ends the options. After it come nvJitLink's library, and the file of intermediate code to join the result to."""
_LTO_IR = 3
"""`NVJITLINK_INPUT_LTOIR`"""


def _load(path: str | Path) -> Any:
    try:
        return ctypes.CDLL(os.fspath(path))
    except OSError as error:
        print(error)
        sys.exit(NO_LIBRARY)


def _counted(options: list[str]) -> tuple[int, Any]:
    return len(options), (c_char_p * len(options))(*map(os.fsencode, options))


def _fetch(library: Any, getter: str, handle: c_void_p) -> bytes:
    getattr(library, f"{getter}Size")(handle, byref(size := c_size_t()))
    getattr(library, getter)(handle, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


def _check(status: int, log: bytes) -> None:
    print(log.rstrip(b"\0").decode(errors="replace"))
    if status:
        sys.exit(f"error: the compiler returned status {status}")


def _compiled(library: Path, source: Path, options: list[str]) -> bytes:
    for builtins in library.parent.glob("libnvrtc-builtins.so.13*"):  # NVRTC asks for it by name alone.
        _load(builtins)
    nvrtc, program = _load(library), c_void_p()
    status = nvrtc.nvrtcCreateProgram(byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    status = status or nvrtc.nvrtcCompileProgram(program, *_counted(options))
    _check(status, _fetch(nvrtc, "nvrtcGetProgramLog", program))
    return _fetch(nvrtc, "nvrtcGetLTOIR" if "-dlto" in options else "nvrtcGetCUBIN", program)


def _linked(library: str, arch: str, *units: bytes) -> bytes:
    nvjitlink, linker = _load(library), c_void_p()
    status = nvjitlink.nvJitLinkCreate(byref(linker), *_counted([arch, "-lto"]))
    for unit in units:
        status = status or nvjitlink.nvJitLinkAddData(linker, _LTO_IR, unit, c_size_t(len(unit)), b"unit")
    status = status or nvjitlink.nvJitLinkComplete(linker)
    _check(status, _fetch(nvjitlink, "nvJitLinkGetErrorLog", linker))
    return _fetch(nvjitlink, "nvJitLinkGetLinkedCubin", linker)


def main(library: str, source: str, output: str, *rest: str) -> None:
    options = [*rest[: rest.index(LINK)]] if LINK in rest else [*rest]
    image = _compiled(Path(library), Path(source), options)
    if LINK in rest:
        arch = next(each for each in options if each.startswith("-arch="))
        image = _linked(rest[-2], arch, Path(rest[-1]).read_bytes(), image)
    Path(output).write_bytes(image)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # Freeing NVRTC's memory in an orderly way would take seconds.
