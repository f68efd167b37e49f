import ctypes
import os
from dataclasses import dataclass

from cutlass_ops.arguments.mirror import struct
from cutlass_ops.arguments.operands import pointer
from cutlass_ops.compiler.build import load_library
from cutlass_ops.compiler.jobs import HostJob
from cutlass_ops.compiler.pool import run_jobs
from cutlass_ops.compiler.toolchain import library_headers
from cutlass_ops.emitter.kernels import Kernel


def host_library(source):
    """Builds C++ as a kernel's host library is built."""
    (image,) = run_jobs([HostJob("a test", source, library_headers(), os.environ.get("CXX", ""))])
    return load_library(image)


def numbers_from(library, function, *args):
    """Calls `int function(..., long long* out)`, which returns how many numbers it wrote."""
    out = (ctypes.c_longlong * 16384)()
    return out[: getattr(library, function)(*args, out)]


@dataclass(frozen=True)
class Smallest(Kernel):
    """A kernel with a host library that builds in a moment."""

    namespace = "fused"
    name = "cutlass_ops_smallest"
    headers = ("epilogue/operands.hpp",)

    def mirror(self):
        return struct("Arguments", target=pointer("target"))

    def types(self):
        return """\
struct Launcher {
  struct Arguments { int* target; };
  using Params = Arguments;
  static constexpr unsigned kThreads = 1, kSharedBytes = 0, kClusterM = 1, kClusterN = 1;
  static constexpr Facts kFacts = {CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params)};
  CUTLASS_DEVICE static void run(Params const& params, char*) { *params.target = 1; }
#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const&) { return true; }
  static Params params(Arguments const& arguments) { return arguments; }
  static dim3 grid(Params const&) { return dim3(1); }
#endif
};"""
