"""What a call compiles to, for inspection and for building ahead of time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.mirror import ctype_of
from cutlass_ops.compiler.build import build, jobs_for
from cutlass_ops.emitter import kernels as emitted
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.emitter.source import device_source
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.export.exporting import export
from cutlass_ops.lowering.binding import CallSpec
from cutlass_ops.tuning.tuner import Timing, tune


class Kernel:
    """One CUDA kernel. Which is chosen, its source and its arguments may change between releases."""

    def __init__(self, kernel: emitted.Kernel) -> None:
        self._kernel = kernel
        self.name: str = kernel.name
        """As profilers show it."""
        self.api: int | None = kernel.api
        """The CUTLASS generation, or None for a kernel that only copies or fills tables."""
        self.arch: str = kernel.arch
        self.tile: Tile | None = getattr(kernel, "tile", None)
        self.cubin: bytes | None = None
        """Set by compiling."""

    @property
    def source(self) -> str:
        return device_source(self._kernel)

    @property
    def arguments(self) -> Any:
        """The ctypes mirror of the kernel's `Arguments`."""
        return ctype_of(self._kernel.mirror())

    def __repr__(self) -> str:
        return f"<Kernel {self.name} for {self.arch}>"


class Program:
    """The kernels of a call. `plan.lower(...)` makes one."""

    def __init__(
        self, kernels: Sequence[emitted.Kernel], epilogue: Epilogue | None, spec: CallSpec | None = None
    ) -> None:
        self._spec = spec
        self.kernels: list[Kernel] = [Kernel(kernel) for kernel in dict.fromkeys(kernels)]
        """Every kernel that the call launches or, with dynamic sizes, can select."""
        self.epilogue = epilogue
        """The traced function, which prints readably and draws itself in a notebook. None if it takes several steps."""

    @property
    def source(self) -> str:
        """The emitted C++: one translation unit after another."""
        return "\n".join(kernel.source for kernel in self.kernels)

    def compile(self) -> Program:
        """Builds whatever the cache lacks. Needs no GPU."""
        par_compile([self])
        return self

    def export(
        self, directory: str | os.PathLike[str], name: str, target: str = "cmake", overwrite: bool = False
    ) -> Path:
        """Writes a CMake project with a C interface, or for `target="torch"` a package with a PyTorch operator.

        It keeps this call's types, ranks, layouts and alignment, and takes any sizes. Files that an export did not
        write, or that were edited since, are replaced only with `overwrite`. Returns the folder.
        """
        return export(self._call_spec(), directory, name, target, overwrite)

    def tune(self, budget_s: float = 60.0) -> list[Timing]:
        """Times candidates on scratch buffers, and returns them with the best first. Needs a GPU.

        The winner is kept on disk. This program, later calls of the same problem and exports of it then use it.
        Candidates that have not compiled within the budget are left out.
        """
        if self._call_spec().bind().is_joined:
            raise UnsupportedError("The function takes several steps, and only one can be tuned. Cut it in parts.")
        timings, self._spec = tune(self._call_spec(), budget_s)
        self.kernels = [*map(Kernel, dict.fromkeys(self._spec.kernels(self._spec.bind())))]
        return timings

    def _call_spec(self) -> CallSpec:
        if self._spec is None:
            raise UnsupportedError("The call has no groups, and so no kernel. Lower one that has.")
        return self._spec

    def __str__(self) -> str:
        """For a `jit` function, a table of its steps."""
        if self._spec is None or not (steps := self._spec.bind().steps):
            return repr(self)
        rows, config = [("Step", "Lines", "Kernels")], self._spec.tuned().config
        for number, step in enumerate(steps, 1):
            kernels = step.schedule(self._spec.gpu, config).kernels
            rows.append((str(number), ", ".join(map(str, step.lines)), " + ".join(each.name for each in kernels)))
        width = max(len(lines) for _, lines, _ in rows)
        return "\n".join(f"{number:<4}  {lines:<{width}}  {names}" for number, lines, names in rows)

    def __repr__(self) -> str:
        return f"<Program of {', '.join(kernel.name for kernel in self.kernels) or 'no kernels'}>"


def par_compile(programs: Iterable[Program], workers: int | None = None) -> list[Program]:
    """Builds many programs at once, by default in as many processes as cores and memory allow."""
    listed: list[Any] = list(programs) if isinstance(programs, Iterable) else [None]
    if not all(isinstance(program, Program) for program in listed):
        raise OperandError(f"programs is {programs!r}, but must be a list of what `plan.lower(...)` returns.")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise OperandError(f"workers is {workers!r}, but must be a positive integer or None.")
    kernels = [kernel for program in listed for kernel in program.kernels]
    for kernel, binary in zip(kernels, build(jobs_for([kernel._kernel for kernel in kernels]), workers), strict=True):
        kernel.cubin = binary.cubin
    return listed
