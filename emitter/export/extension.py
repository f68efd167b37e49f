"""The export for PyTorch: the library, and a package that registers it as an operator."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from cutlass_ops.emitter.export.expressions import python_printer
from cutlass_ops.emitter.export.filling import fill
from cutlass_ops.emitter.export.library import library_files, readme_values
from cutlass_ops.emitter.export.project import Project, ProjectTensor

_SCHEMA_TYPES: dict[Any, str] = {ctypes.c_bool: "bool", ctypes.c_int64: "int"}
_CTYPES: dict[Any, str] = {ctypes.c_int64: "c_int64"}


def _allocation(project: Project, tensor: ProjectTensor, variables: Mapping[str, str]) -> str:
    view, shape = tensor.view, project.shapes[tensor.label]
    sizes = "output_shape" if shape is None else f"[{', '.join(map(python_printer(variables), shape))}]"
    order = sorted(range(view.rank), key=lambda axis: (-view.strides[axis], view.shape[axis] <= 1))
    like = variables[project.tensors[0].label]
    return f"torch.empty_permuted({sizes}, {order}, dtype=torch.{view.dtype.storage}, device={like}.device)"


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
    parameters, labels = [variables[label] for label in passed], list(passed)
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
        names=ascii(list(dict.fromkeys(label.partition("[")[0] for label in labels))),
        allocated=ascii([tensor.label for tensor in allocated]),
        returned=ascii(project.results),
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
