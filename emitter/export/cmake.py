"""The export for C and C++ programs: the library, and an example that checks it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import ml_dtypes

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.emitter.cpp import SCALARS
from cutlass_ops.emitter.export.filling import fill
from cutlass_ops.emitter.export.library import library_files, readme_values
from cutlass_ops.emitter.export.project import Project, Sample


def _format(dtype: DType) -> str:
    """The example's `Format`."""
    if dtype.kind != "float":
        return f"{{{dtype.bytes}, 0, {str(dtype.numpy.kind == 'i').lower()}}}"
    return f"{{{dtype.bytes}, {ml_dtypes.finfo(dtype.numpy).nexp}, true}}"


def _number(value: float, cpp: str) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else f"{'-' * (value < 0)}INFINITY"
    return f"{cpp}({str(value).lower()})"


def _example(project: Project, members: Mapping[str, str], sample: Sample) -> str:
    shapes, tensors, operands, checks = [], [], [], []
    for slot, tensor in enumerate(project.tensors):
        view, name = sample.views[tensor.label], members[tensor.label]
        low, high = view.byte_range()
        if view.rank:
            lists = ("{" + ", ".join(map(str, sizes)) + "}" for sizes in (view.shape, view.strides))
            shapes.append(f"      {{{', '.join(lists)}}},  // {name}")
        tensors.append(f"  Memory const tensor_{slot}(read(values, {high - low}));  // {name}")
        operands.append(f"      tensor_{slot}.data{f' + {-low}' if low else ''},  // {name}")
        if tensor.is_output:
            arguments = f'"{name}", {_format(view.dtype)}, {sample.tolerances[tensor.label]:.3g}'
            checks.append(f"  wrong += tensor_{slot}.count_wrong(read(values, {high - low}), {arguments});")
    for label, ctype in project.numbers.items():
        operands.append(f"      {_number(sample.numbers[label], SCALARS[ctype])},  // {members[label]}")
    parts = {"shapes": shapes, "tensors": tensors, "operands": operands, "checks": checks}
    return fill("example.cpp", name=project.name, **{key: "\n".join(lines) for key, lines in parts.items()})


def cmake_files(project: Project, members: Mapping[str, str], sample: Sample) -> dict[str, str | bytes]:
    labels = [tensor.label for tensor in project.tensors]
    values = [*(sample.before[label] for label in labels), *(sample.after.get(label, b"") for label in labels)]
    return {
        "README.md": fill("cmake_readme.md", **readme_values(project, members)),
        **library_files(project, members),
        "example/CMakeLists.txt": fill("example.cmake", name=project.name),
        "example/main.cpp": _example(project, members, sample),
        "example/checking.hpp": fill("checking.hpp"),
        "example/values.bin": b"".join(values),
    }
