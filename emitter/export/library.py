"""The files that every export has: the C library, and what CMake builds it with."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cutlass_ops.emitter import included_headers
from cutlass_ops.emitter.cpp import SCALARS
from cutlass_ops.emitter.export.filling import fill
from cutlass_ops.emitter.export.planner import planner_source
from cutlass_ops.emitter.export.project import Project, ProjectTensor
from cutlass_ops.emitter.family import capability_of
from cutlass_ops.emitter.source import exported_source

_FOR_OTHER_COMPILERS = re.compile(r"(nvrtc|host)_prelude")


def layout_of(tensor: ProjectTensor) -> str:
    view = tensor.view
    unit = [axis for axis in range(view.rank) if view.strides[axis] == 1 and view.shape[axis] > 1]
    return f"{view.dtype.storage}, rank {view.rank}" + (f", contiguous along axis {unit[-1]}" if unit else "")


def _header(project: Project, members: Mapping[str, str]) -> str:
    shapes = [
        f"  struct {{ int64_t shape[{rank}], strides[{rank}]; }} {members[tensor.label]}; /* {layout_of(tensor)} */"
        for tensor in project.tensors
        if (rank := tensor.view.rank)
    ]
    operands = [
        f"  void{'' if tensor.is_output else ' const'}* {members[tensor.label]};"
        f" /* {tensor.view.dtype.storage}, aligned to {tensor.view.base_alignment} bytes */"
        for tensor in project.tensors
    ]
    operands += [f"  {SCALARS[ctype]} {members[label]};" for label, ctype in project.numbers.items()]
    shapes = shapes or ["  int unused; /* No tensor has an axis. */"]
    return fill("library.h", name=project.name, shapes="\n".join(shapes), operands="\n".join(operands))


def _own_headers(sources: list[str]) -> dict[str, str]:
    headers = included_headers("".join(sources))
    return {f"src/{name}": text for name, text in headers.items() if not _FOR_OTHER_COMPILERS.search(name)}


def library_files(project: Project, members: Mapping[str, str]) -> dict[str, str]:
    name, kernels = project.name, project.kernels
    sources = {f"src/kernel_{n}.cu": exported_source(kernel, f"kernel_{n}") for n, kernel in enumerate(kernels)}
    sources = {f"src/{name}.cpp": planner_source(project, members), **sources}
    # Only Hopper's own instructions rule out later GPUs.
    architecture = "90a-real" if any(kernel.api == 3 for kernel in kernels) else capability_of(project.arch)
    uses_cutlass = any(kernel.uses_cutlass for kernel in kernels)
    lists = fill(
        "CMakeLists.txt",
        name=name,
        architecture=architecture,
        sources=" ".join(sources),
        cutlass=fill("use_cutlass.cmake", name=name) if uses_cutlass else "",
    )
    return {
        "CMakeLists.txt": lists,
        **({"cmake/locate_cutlass.cmake": fill("locate_cutlass.cmake")} if uses_cutlass else {}),
        f"include/{name}.h": _header(project, members),
        f"include/{name}.hpp": fill("library.hpp", name=name),
        **sources,
        **_own_headers(list(sources.values())),
    }


def readme_values(project: Project, members: Mapping[str, str]) -> dict[str, str]:
    rows = [
        f"| `{members[tensor.label]}` | {'written' if tensor.is_output else 'read'} | {layout_of(tensor)} |"
        for tensor in project.tensors
    ]
    rows += [f"| `{members[label]}` | a number | {SCALARS[ctype]} |" for label, ctype in project.numbers.items()]
    return {"name": project.name, "arch": project.arch, "formula": project.formula, "operands": "\n".join(rows)}
