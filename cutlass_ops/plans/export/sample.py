"""The call that an export's example program makes: small, with seeded values, and with `reference`'s results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutlass_ops.arguments.expressions import Dim
from cutlass_ops.arguments.simplifying import substituter
from cutlass_ops.arguments.views import View, dense
from cutlass_ops.emitter.export.project import Sample, Variant
from cutlass_ops.plans.export.generalising import DEVICE, SM_COUNT, General, values_of
from cutlass_ops.plans.export.variants import free_extents, shapes_for
from cutlass_ops.plans.request import CallSpec
from cutlass_ops.plans.samples import sampled, tolerance, write_reference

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
    bound, before = spec.bind(), {label: each.memory.tobytes() for label, each in held.items()}
    write_reference(spec, held)
    return Sample(
        views,
        {label: spec.operands.values[label] for label in spec.operands.numbers},
        before,
        {view.buffer: held[view.buffer].memory.tobytes() for view in bound.outputs},
        {view.buffer: tolerance(view.dtype, bound.epilogue) for view in bound.outputs},
    )
