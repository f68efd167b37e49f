"""Gathers what a project is written from, and writes it with a list of its files, to tell them from a user's later."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cutlass_ops.arguments.dtypes import Kind
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.expressions import Argument, Arithmetic, Dim, Expression, leaves, symbols_in
from cutlass_ops.arguments.quantized import Format
from cutlass_ops.arguments.simplifying import substituter
from cutlass_ops.arguments.sources import Computed
from cutlass_ops.arguments.views import View
from cutlass_ops.export.example import cmake_files, resized, sample_of, shrunk
from cutlass_ops.export.library import extension_files
from cutlass_ops.export.project import Project, ProjectTensor, Variant, check_name, check_package_name, member_names
from cutlass_ops.export.variants import General, empty_problems, size_ranges, summed_axes, switched_off
from cutlass_ops.lowering.binding import CallSpec

MANIFEST, FORMAT_VERSION = ".cutlass-ops-export.json", 1

_PYTHONS = {"bool": ctypes.c_bool, "int": ctypes.c_int64, "float": ctypes.c_double}
_SAME_IN_FLOATS = frozenset(("add", "sub", "mul", "div", "neg", "pow"))
"""If only these lead from a whole number to a float, the export takes any real number for it."""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _listed(folder: Path) -> dict[str, str]:
    """Each file's digest. A list that cannot be read vouches for nothing."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == FORMAT_VERSION:
            inside = folder.resolve()
            return {
                name: digest
                for name, digest in dict(manifest["files"]).items()
                if inside in (folder / name).resolve().parents
            }
    return {}


def _is_one_of(path: Path, *digests: str | None) -> bool:
    return path.is_file() and not path.is_symlink() and _digest(path.read_bytes()) in digests


def _write(folder: Path, files: Mapping[str, bytes], overwrite: bool) -> None:
    earlier, digests = _listed(folder), {name: _digest(content) for name, content in files.items()}
    for path in (folder / name for name in (*files, MANIFEST)):
        for blocking in (p for p in (path, *path.parents) if p.exists() and p.is_dir() == (p == path)):
            raise OperandError(f"{blocking} is in the way of {path}. Export to another folder.")
    taken = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
    foreign = [name for name in taken if not _is_one_of(folder / name, earlier.get(name), digests[name])]
    if foreign and not overwrite:
        raise OperandError(
            f"{folder} has files that an export did not write, or that were edited since: {', '.join(foreign)}. Export"
            " to another folder, or pass `overwrite=True`."
        )

    for name in earlier.keys() - files.keys():
        if _is_one_of(folder / name, earlier[name]):
            (folder / name).unlink()
    manifest = json.dumps({"version": FORMAT_VERSION, "files": digests}, indent=2).encode() + b"\n"
    for name, content in {**files, MANIFEST: manifest}.items():
        if not _is_one_of(path := folder / name, _digest(content)):  # Otherwise a build need not start again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(content)


def write_project(folder: Path, files: Mapping[str, str | bytes], overwrite: bool) -> None:
    try:
        _write(
            folder, {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}, overwrite
        )
    except OSError as error:
        raise OperandError(f"The export cannot be written to {folder} ({error}). Choose another folder.") from None


def _reading_c(spec: CallSpec) -> CallSpec:
    """Whether beta is 0 is decided by each run."""
    numbers = spec.operands.numbers
    if spec.plan._has_default_epilogue and any(label.startswith("beta[") for label in numbers):
        raise UnsupportedError("An export cannot take a list of betas. Pass one number, or `per_group(tensor)`.")
    if not switched_off(spec):
        return spec
    numbers = numbers | {"beta": numbers["beta"]._replace(is_zero=False)}
    return replace(spec, operands=replace(spec.operands, numbers=numbers))


def _is_same_in_floats(value: Any) -> bool:
    return not isinstance(value, Arithmetic) or (
        value.op in _SAME_IN_FLOATS and all(map(_is_same_in_floats, value.args))
    )


def _number_types(spec: CallSpec, variant: Variant) -> dict[str, Any]:
    """Of those that are read. One that is used in several ways takes the widest type of them."""
    numbers, types = spec.operands.numbers, dict[str, list[Any]]()
    uses = [(each.value, each.ctype) for step in variant.steps for each in step.assignments]
    for value, ctype in (*uses, *((condition, ctypes.c_bool) for condition, _ in variant.conditions)):
        for leaf in leaves(value.expression) if isinstance(value, Computed) else [value]:
            if isinstance(leaf, Argument):
                is_real = ctype in (ctypes.c_float, ctypes.c_double) and _is_same_in_floats(
                    getattr(value, "expression", value)
                )
                own = ctypes.c_double if is_real else _PYTHONS[numbers[leaf.name].kind]
                types.setdefault(leaf.name, []).append(ctype if leaf is value else own)
    return {label: _widest(types[label], numbers[label].kind) for label in numbers if label in types}


def _widest(types: Sequence[Any], kind: Kind) -> Any:
    order = (ctypes.c_bool, ctypes.c_float, ctypes.c_double, ctypes.c_int64)
    widest = max(types, key=order.index)
    return ctypes.c_double if kind == "float" and len(set(types) - {ctypes.c_bool}) > 1 else widest


def _shapes(general: General, allocated: Sequence[View]) -> dict[str, Sequence[Expression] | None]:
    resolve, shapes = substituter(general.known), dict[str, Sequence[Expression] | None]()
    for view in allocated:
        shape = [resolve(Dim(view.buffer, axis)) for axis in range(view.rank)]
        shapes[view.buffer] = (
            None if view.buffer in {each.operand for each in symbols_in(shape) if isinstance(each, Dim)} else shape
        )
    return shapes


def _in_place(spec: CallSpec) -> list[tuple[str, str]]:
    """Each output and input that may be one tensor, whatever padding the example gave them."""
    packed = {label: resized(view, view.shape) for label, view in spec.operands.views.items()}
    binding = spec.with_views(packed).bind()
    strides = {view.buffer: view.strides for view in (*binding.outputs, *packed.values())}
    pairs = (pair for pair in binding.in_place if pair[0] != pair[1] and strides.keys() >= set(pair))
    return sorted((output, other) for output, other in pairs if strides[output] == strides[other])


def describe(spec: CallSpec, name: str) -> tuple[Project, CallSpec, Mapping[str, View]]:
    """With the spec for the largest sizes, and its tensors made small."""
    lowered = _reading_c(spec.tuned())
    *smaller, (spec, general) = size_ranges(lowered)
    if not general.variant.steps:
        raise UnsupportedError(
            "The call is empty and launches nothing, so there is no kernel to export. Give it sizes."
        )
    binding = spec.bind()
    outputs = {view.buffer: view for view in binding.outputs}
    views = {**spec.operands.views, **outputs}
    variants = [*(each.variant for _, each in smaller), general.variant]
    small = shrunk(views, general, variants, spec.gpu.sm_count)
    allocated = [view for label, view in outputs.items() if label not in lowered.operands.views]
    numbers = _number_types(spec, general.variant)
    project = Project(
        name=name,
        arch=spec.gpu.arch,
        formula="\n\n".join(map(str, binding.epilogues)),
        tensors=[ProjectTensor(view, label in outputs, view in allocated) for label, view in views.items()],
        numbers=numbers,
        labels=[label for label in lowered.operands.objects if label in views or label in numbers],
        variants=[*(each.variant for each in empty_problems(spec, general)), *variants],
        in_place=_in_place(spec),
        switched_off=switched_off(spec),
        sums=[(axes, small[axes[0].operand].shape[axes[0].index]) for axes in summed_axes(general, views)],
        shapes=_shapes(general, allocated),
        results=binding.results({label: label for label in views}),
        formats={
            label.rpartition(".")[0]: f.value for label, f in spec.operands.fixed.items() if type(f.value) is Format
        },
    )
    return project, spec, small


def export(spec: CallSpec, directory: Any, name: str, target: str, overwrite: bool) -> Path:
    if target not in ("cmake", "torch"):
        raise OperandError(f'target is {target!r}. Use "cmake" or "torch".')
    if not isinstance(directory, str | os.PathLike) or directory == "":
        raise OperandError(f"directory is {directory!r}, but must be a path.")
    check_name(name)
    if target == "torch":
        check_package_name(name)
    project, spec, small = describe(spec, name)
    members = member_names([*(tensor.label for tensor in project.tensors), *project.numbers])
    if target == "torch":
        files = extension_files(project, members)
    else:
        files = cmake_files(project, members, sample_of(spec, small))
    write_project(folder := Path(directory), files, overwrite)
    return folder
