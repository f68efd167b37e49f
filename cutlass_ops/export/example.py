"""The export for C and C++ programs, with its example: a small call with seeded values, and `reference`'s results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import ml_dtypes

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.expressions import Dim
from cutlass_ops.arguments.simplifying import substituter
from cutlass_ops.arguments.views import View, dense
from cutlass_ops.emitter.cpp import SCALARS
from cutlass_ops.export.library import library_files, readme_values
from cutlass_ops.export.project import Project, Sample, Variant, fill
from cutlass_ops.export.variants import DEVICE, SM_COUNT, General, free_extents, shapes_for, values_of
from cutlass_ops.lowering.binding import CallSpec
from cutlass_ops.lowering.samples import sampled, tolerance, write_reference

_SIDES = (40, 48, *(2**power for power in range(6, 20)))
_OTHER_EXTENTS = (3, 5, 8, 16, 32, *_SIDES)


def resized(view: View, shape: tuple[int, ...]) -> View:
    """Packed in the same order, and broadcast along the same axes."""
    stored = [extent if stride else 1 for extent, stride in zip(shape, view.strides, strict=True)]
    packed = dense(view.buffer, view.dtype, stored, [-abs(stride) for stride in view.strides]).broadcast(shape)
    return replace(packed, base_alignment=view.base_alignment)


def shrunk(views: Mapping[str, View], general: General, variants: Sequence[Variant], sm_count: int) -> dict[str, View]:
    """Each free extent in turn becomes the least that some variant takes."""
    best, chosen = dict(views), dict[Dim, int]()
    for free in free_extents(general, views):
        view = views[free.operand]
        is_side = view.rank < 4 and free.index >= view.rank - 2
        for size in (size for size in (_SIDES if is_side else _OTHER_EXTENTS) if size < view.shape[free.index]):
            shapes = shapes_for(general, views, {**chosen, free: size})
            if any(extent < 0 for shape in shapes.values() for extent in shape):
                continue
            trial = {label: resized(views[label], shape) for label, shape in shapes.items()}
            value = substituter({**values_of(trial), SM_COUNT: sm_count, DEVICE: 0})
            if any(all(map(value, variant.requirements)) for variant in variants):
                best, chosen[free] = trial, size
                break
    return best


def sample_of(spec: CallSpec, views: Mapping[str, View]) -> Sample:
    """`views` also has any outputs that the spec leaves to be allocated."""
    spec, held = (
        spec.with_views({label: views[label] for label in spec.operands.views}),
        sampled(spec, views),
    )
    binding, before = spec.bind(), {label: each.memory.tobytes() for label, each in held.items()}
    write_reference(spec, held)
    return Sample(
        views,
        {label: spec.operands.values[label] for label in spec.operands.numbers},
        before,
        {view.buffer: held[view.buffer].memory.tobytes() for view in binding.outputs},
        {view.buffer: tolerance(view.dtype, binding.epilogues) for view in binding.outputs},
    )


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
