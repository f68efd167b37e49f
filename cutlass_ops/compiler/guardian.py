"""Runs a compiler in the working folder, and ends it if its client goes: `python guardian.py COMMAND...`.

The client holds the other end of the standard input, and writes to it or dies. This is a plain script, so that it
starts quickly.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import threading

CANNOT_START = 127
KILLED = 128
"""Plus the signal's number."""


def _watch(compiler: subprocess.Popen[bytes]) -> None:
    is_orphaned = not os.read(0, 1)
    os.killpg(compiler.pid, signal.SIGKILL)  # The whole group: g++ has children.
    if is_orphaned:
        shutil.rmtree(os.getcwd(), ignore_errors=True)
    os._exit(KILLED + signal.SIGKILL)


def main(command: list[str]) -> int:
    try:
        compiler = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(error.strerror, flush=True)
        return CANNOT_START
    watcher = threading.Thread(target=_watch, args=(compiler,), daemon=True)
    watcher.start()
    status = compiler.wait()
    if status == -signal.SIGKILL:
        watcher.join(5)  # It may be clearing up.
    return status if status >= 0 else KILLED - status


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
