"""Loads a host library from memory, and checks it against its cubin."""

from __future__ import annotations

import ctypes
import hashlib
import os

from cutlass_ops.arguments.errors import CompileError, ToolchainError
from cutlass_ops.arguments.limits import MAX_KERNELS, check_limit
from cutlass_ops.arguments.locks import Lock

_MARKER = b"cutlass_ops layout facts"
_CLOSE_ON_EXEC = 1


class Facts(ctypes.Structure):
    """`cutlass_ops::Facts`"""

    _fields_ = (
        ("marker", ctypes.c_char * 32),
        ("shared_bytes", ctypes.c_uint32),
        ("params_bytes", ctypes.c_uint32),
        ("offsets", ctypes.c_uint32 * 6),
    )

    def __str__(self) -> str:
        return (
            f"{self.params_bytes} bytes with members at {list(self.offsets)}, and {self.shared_bytes} bytes of"
            " shared memory"
        )


_loaded: dict[bytes, ctypes.CDLL] = {}
_lock = Lock()


def _memory_file() -> int:
    """By the C library, since a Python that was built for an old one, as conda's are, lacks `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"cutlass-ops", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def load_library(image: bytes) -> ctypes.CDLL:
    """Loads exactly the bytes that were checked, and needs no folder that allows execution."""
    digest = hashlib.sha256(image).digest()
    with _lock:
        if digest not in _loaded:
            check_limit(len(_loaded) + 1, MAX_KERNELS, "host libraries in one process", "Start another.")
            # The loader knows libraries by path, and a descriptor's number comes round again. So no spelling does.
            detour = f"{len(_loaded):b}".replace("0", "/").replace("1", "./")
            try:
                with open(_memory_file(), "wb") as file:
                    file.write(image)
                    file.flush()
                    _loaded[digest] = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
            except OSError as error:
                raise ToolchainError(
                    f"A kernel's host library cannot be loaded ({error}). Set CXX to a compiler that builds for this"
                    " Python's C and C++ libraries, such as its conda environment's own."
                ) from None
        return _loaded[digest]


def agreed_facts(name: str, cubin: bytes, library: ctypes.CDLL) -> Facts:
    """Refuses a kernel whose `Params` the two compilers have laid out differently."""
    host, position = Facts.in_dll(library, "cutlass_ops_facts"), cubin.find(_MARKER)
    device = Facts.from_buffer_copy(cubin, position) if position >= 0 else Facts()
    if bytes(host) != bytes(device):
        raise CompileError(
            f"The compilers disagree about the parameters of {name}: the host has {host}, and NVRTC has {device}."
            " Unset CXX and CUTLASS_PATH to use the supported toolchain."
        )
    return host
