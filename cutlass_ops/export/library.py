"""The files of the C library, which every export has, and of the PyTorch package around it."""

from __future__ import annotations

import ctypes
import re
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

from cutlass_ops.arguments.errors import UnsupportedError
from cutlass_ops.arguments.quantized import ROW_BLOCK, Format, Quantized
from cutlass_ops.emitter import included_headers
from cutlass_ops.emitter.cpp import SCALARS
from cutlass_ops.emitter.kernels import capability_of
from cutlass_ops.emitter.source import exported_source
from cutlass_ops.epilogues.graph import SEED
from cutlass_ops.epilogues.tracer import filled
from cutlass_ops.export.planner import planner_source, python_printer
from cutlass_ops.export.project import Project, ProjectTensor, fill

_FOR_OTHER_COMPILERS = re.compile(r"(nvrtc|host)_prelude")

_SCHEMA_TYPES: dict[Any, str] = {ctypes.c_bool: "bool", ctypes.c_int64: "int"}
_CTYPES: dict[Any, str] = {ctypes.c_int64: "c_int64"}


def _layout_text(tensor: ProjectTensor) -> str:
    view = tensor.view
    unit = [axis for axis in range(view.rank) if view.strides[axis] == 1 and view.shape[axis] > 1]
    return f"{view.dtype.storage}, rank {view.rank}" + (f", contiguous along axis {unit[-1]}" if unit else "")


def _header(project: Project, members: Mapping[str, str]) -> str:
    shapes = [
        f"  struct {{ int64_t shape[{rank}], strides[{rank}]; }} {members[tensor.label]}; /* {_layout_text(tensor)} */"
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
        f"| `{members[tensor.label]}` | {'written' if tensor.is_output else 'read'} | {_layout_text(tensor)} |"
        for tensor in project.tensors
    ]
    rows += [f"| `{members[label]}` | a number | {SCALARS[ctype]} |" for label, ctype in project.numbers.items()]
    return {"name": project.name, "arch": project.arch, "formula": project.formula, "operands": "\n".join(rows)}


def _allocation(project: Project, tensor: ProjectTensor, variables: Mapping[str, str]) -> str:
    view, shape = tensor.view, project.shapes[tensor.label]
    sizes = "output_shape" if shape is None else f"[{', '.join(map(python_printer(variables), shape))}]"
    order = sorted(range(view.rank), key=lambda axis: (-view.strides[axis], view.shape[axis] <= 1))
    like = variables[project.tensors[0].label]
    return f"torch.empty_permuted({sizes}, {order}, dtype=torch.{view.dtype.storage}, device={like}.device)"


def _as_template(result: Any) -> Any:
    """What the package's `rebuilt` takes for one result."""
    if type(result) is not Quantized:
        return result
    if result.format != Format(ROW_BLOCK):
        raise UnsupportedError(f"A package can return a `Quantized` only in blocks of {ROW_BLOCK}. Return its tensors.")
    return namedtuple("Quantized", "data scale")(*result.parts)


def _package(project: Project, members: Mapping[str, str]) -> str:
    tensors = {tensor.label: tensor for tensor in project.tensors}
    variables = {label: f"in_{member}" for label, member in members.items()}
    passed = project.labels
    # One whose shape is given comes first, as the others' may follow from it.
    allocated = sorted(
        (t for t in project.tensors if t.is_allocated), key=lambda t: project.shapes[t.label] is not None
    )
    variables |= {tensor.label: f"out_{members[tensor.label]}" for tensor in allocated}
    written = [label for label in passed if label in tensors and tensors[label].is_output]

    def schema_type(label: str) -> str:
        if label in tensors:
            return f"Tensor(a{written.index(label)}!)" if label in written else "Tensor"
        return _SCHEMA_TYPES.get(project.numbers[label], "float")

    schema = [f"{schema_type(label)} {members[label]}" for label in passed]
    parameters = [variables[label] for label in passed]
    labels = [members[label] if label == SEED else label for label in passed]
    if None in project.shapes.values():
        schema, parameters, labels = (
            [*schema, "SymInt[] output_shape"],
            [*parameters, "output_shape"],
            [*labels, "output_shape"],
        )
    returned = ", ".join(["Tensor"] * len(allocated))
    described = (
        f"        Operand({members[t.label]!r}, torch.{t.view.dtype.storage}, {t.view.rank}),\n"
        for t in project.tensors
    )
    results = ", ".join(variables[tensor.label] for tensor in allocated) or "None"
    return fill(
        "package.py",
        name=project.name,
        schema=f"({', '.join(schema)}) -> {returned if len(allocated) == 1 else f'({returned})'}",
        written=[members[label] for label in written],
        described="".join(described).rstrip("\n"),
        number_types=", ".join(f"ctypes.{_CTYPES.get(ctype, ctype.__name__)}" for ctype in project.numbers.values()),
        parameters=", ".join(parameters),
        allocations="".join(f"    {variables[t.label]} = {_allocation(project, t, variables)}\n" for t in allocated),
        results=results,
        checked=", ".join("None" if tensors[label].is_allocated else variables[label] for label in tensors),
        targets=f"{results} = " if allocated else "",
        tensors=", ".join(variables[label] for label in tensors),
        numbers=", ".join(variables[label] for label in project.numbers),
        labels=ascii(labels),
        names=ascii(list(dict.fromkeys(re.split(r"[.[]", label)[0] for label in labels))),
        allocated=ascii([tensor.label for tensor in allocated]),
        formats=ascii({label: (*format,) for label, format in project.formats.items()}),
        returned=ascii(filled(project.results, _as_template, by_parts=False)),
    )


def extension_files(project: Project, members: Mapping[str, str]) -> dict[str, str | bytes]:
    name = project.name
    return {
        "README.md": fill("extension_readme.md", **readme_values(project, members)),
        "pyproject.toml": fill("pyproject.toml", name=name),
        **library_files(project, members),
        f"{name}/__init__.py": _package(project, members),
        f"{name}/_binding.py": fill("binding.py"),
    }
