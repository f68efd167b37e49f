"""Runs NVRTC once, in a process of its own: `python nvrtc_worker.py SOURCE OUTPUT OPTION...`.

A stock kernel takes gigabytes that NVRTC would never give back. This is a plain script, so that starting
it imports neither this package nor the user's main module.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

NO_NVRTC = 3
"""The exit status when the library cannot be loaded."""
LINK_WITH = "--link-with="
"""As the last option: the file of intermediate code that nvJitLink joins the result to."""


def _linked(arch: str, *units: bytes) -> bytes:
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(2, [arch, "-lto"])
    try:
        for unit in units:
            nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, unit, len(unit), "unit")
        nvjitlink.complete(linker)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        print(log.rstrip(b"\0").decode(errors="replace"))
        raise
    cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, cubin)
    return bytes(cubin)


def main(source: str, output: str, *options: str) -> int:
    unit = options[-1].removeprefix(LINK_WITH) if options[-1].startswith(LINK_WITH) else None
    options = options[:-1] if unit else options
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(Path(source).read_bytes(), Path(source).name.encode(), 0, [], [])
    except Exception as error:
        print(error)
        return NO_NVRTC
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    print(log.rstrip(b"\0").decode(errors="replace"))
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        return 1
    form = "LTOIR" if "-dlto" in options else "CUBIN"
    image = b" " * getattr(nvrtc, f"nvrtcGet{form}Size")(program)[1]
    getattr(nvrtc, f"nvrtcGet{form}")(program, image)
    if unit:
        image = _linked(next(each for each in options if each.startswith("-arch=")), Path(unit).read_bytes(), image)
    Path(output).write_bytes(image)
    return 0


if __name__ == "__main__":
    result = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(result)  # Freeing NVRTC's memory in an orderly way would take seconds.
