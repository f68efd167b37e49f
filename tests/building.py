"""Builds exports with CMake and nvcc, and calls them through ctypes as a C program would."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cutlass_ops.arguments.composites import spread
from cutlass_ops.compiler.toolchain import library_headers
from cutlass_ops.export.project import member_names

needs_nvcc = pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")

SUCCESS, NULL_ARGUMENT, SHAPE, STRIDES, MISALIGNED, OVERLAP, _, NO_DEVICE, _ = range(9)
UNSUPPORTED_NUMBER = 9
_NUMBERS = {"float": ctypes.c_float, "double": ctypes.c_double, "int64_t": ctypes.c_int64, "bool": ctypes.c_bool}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def cutlass_dir():
    return Path(library_headers().directories[1]).parent


def build(folder, *options):
    run("cmake", "-S", folder, "-B", folder / "build", f"-DCUTLASS_DIR={cutlass_dir()}", *options)
    run("cmake", "--build", folder / "build", "-j2")
    return folder / "build"


def install(folder, site):
    """An export for torch, without the network."""
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    run(sys.executable, "-m", "pip", "install", *options, folder, env={**os.environ, "CUTLASS_DIR": str(cutlass_dir())})


class Exported:
    """It knows only what the header says."""

    def __init__(self, folder, name):
        self._name, self._library = name, ctypes.CDLL(str(folder / "build" / f"lib{name}.so"))
        header = (folder / "include" / f"{name}.h").read_text()
        self.shaped = re.findall(r"strides\[\d+\]; } (\w+);", header)
        members = re.findall(r"^  (void|float|double|int64_t|bool)(?: const)?\*? (\w+);", header, re.MULTILINE)
        fields = [(member, _NUMBERS.get(kind, ctypes.c_void_p)) for kind, member in members]
        self.members = [member for member, _ in fields]
        self._operands = type("Operands", (ctypes.Structure,), {"_fields_": fields})

    def call(self, function, *args):
        return getattr(self._library, f"{self._name}_{function}")(*args)

    def text(self, function, *args):
        getattr(self._library, f"{self._name}_{function}").restype = ctypes.c_char_p
        return self.call(function, *args).decode()

    def create(self, operands):
        """The status and the descriptor."""
        sizes = [size for name in self.shaped for size in (*operands[name].shape, *operands[name].stride())]
        descriptor = ctypes.c_void_p()
        return self.call("create", ctypes.byref(descriptor), (ctypes.c_int64 * len(sizes))(*sizes)), descriptor

    def planned(self, operands):
        """The descriptor and its workspace's size."""
        (status, descriptor), size = self.create(operands), ctypes.c_size_t()
        assert status == SUCCESS, self.text("last_error")
        assert self.call("workspace_size", descriptor, ctypes.byref(size)) == SUCCESS
        return descriptor, size.value

    def run(self, descriptor, operands, workspace, stream):
        given = (operands[name] for name in self.members)
        values = self._operands(*(item.data_ptr() if torch.is_tensor(item) else item for item in given))
        return self.call("run", descriptor, ctypes.byref(values), ctypes.c_void_p(workspace), ctypes.c_void_p(stream))

    def bind(self, operands):
        """A function that launches on the current stream. Its keywords replace members, or the workspace."""
        descriptor, size = self.planned(operands)
        scratch = torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")

        def launch(workspace=scratch, **changes):
            address = None if workspace is None else workspace.data_ptr()
            return self.run(descriptor, operands | changes, address, torch.cuda.current_stream().cuda_stream)

        return launch


def with_outputs(plan, operands, device):
    """By their labels, with a buffer full of NaN for each output that `run` would allocate. Then the outputs."""
    objects, form = plan._gather(**operands)
    outputs = plan._bind(plan._read(objects, form)).outputs
    objects = {label: item for label, item in spread(objects).items() if not label.endswith(".format")}
    for view in (view for view in outputs if view.buffer not in objects):
        buffer = torch.empty_strided(view.shape, view.strides, dtype=getattr(torch, view.dtype.name), device=device)
        objects[view.buffer] = buffer.fill_(float("nan"))
    return objects, [objects[view.buffer] for view in outputs]


def as_members(objects):
    return {member: objects[label] for label, member in member_names(objects).items()}
