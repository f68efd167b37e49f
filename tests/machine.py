import ctypes
import functools
import gc
import os
from pathlib import Path


@functools.cache
def has_gpu():
    """Asks the driver itself, so that a broken library or a CPU build of torch fails tests and skips none."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
