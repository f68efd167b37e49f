import ctypes
import os

from cutlass_ops.compiler.headers import library_headers
from cutlass_ops.compiler.host_library import load_library
from cutlass_ops.compiler.jobs import HostJob
from cutlass_ops.compiler.pool import run_jobs


def host_library(source):
    """Builds C++ as a kernel's host library is built."""
    (image,) = run_jobs([HostJob("a test", source, library_headers(), os.environ.get("CXX", ""))])
    return load_library(image)


def numbers_from(library, function, *args):
    """Calls `int function(..., long long* out)`, which returns how many numbers it wrote."""
    out = (ctypes.c_longlong * 16384)()
    return out[: getattr(library, function)(*args, out)]
