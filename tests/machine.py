import ctypes
import functools


@functools.cache
def has_gpu():
    """Asks the driver itself, so that a broken library or a CPU build of torch fails tests and skips none."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
