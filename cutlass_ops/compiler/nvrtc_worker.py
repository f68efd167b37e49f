"""Runs NVRTC once, in a process of its own: `python nvrtc_worker.py SOURCE CUBIN OPTION...`.

A Hopper kernel takes gigabytes that NVRTC would never give back. This is a plain script, so that starting
it imports neither this package nor the user's main module.
"""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path

NO_NVRTC = 3
"""The exit status when the library cannot be loaded."""


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent never writes; this returns when its end of the pipe closes.
    os._exit(1)


def main(source: str, cubin: str, *options: str) -> int:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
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
    image = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, image)
    Path(cubin).write_bytes(image)
    return 0


if __name__ == "__main__":
    result = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(result)  # Freeing NVRTC's memory in an orderly way would take seconds.
