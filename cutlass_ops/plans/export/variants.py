"""Which calls an export plans for, beside the example: other ranges of a dynamic size, and empty problems."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cutlass_ops.arguments.errors import Error
from cutlass_ops.arguments.expressions import Dim, as_python, symbols_in
from cutlass_ops.arguments.simplifying import simplified, substituter
from cutlass_ops.arguments.symbolic import as_expression, example, is_dynamic
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.copy import Copy
from cutlass_ops.plans.export.generalising import General, generalise, values_of
from cutlass_ops.plans.request import CallSpec

_LADDER = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
"""The values of a dynamic size at which the choice of kernels is looked at."""


def with_buffers(spec: CallSpec) -> CallSpec:
    """In C every output is the caller's, and so has any strides."""
    allocated = [view for view in spec.bind().outputs if view.buffer not in spec.operands.views]
    return spec.with_outputs(allocated)


def size_ranges(spec: CallSpec) -> Iterator[tuple[CallSpec, General]]:
    """One for each choice of kernels and tile widths as the first dynamic size grows. The last has no upper limit."""
    objects, views = spec.operands.objects, spec.operands.views
    named = ((Dim(label, axis), size) for label in views for axis, size in enumerate(views[label].shape))
    first = next((item for item in named if is_dynamic(item[1]) and objects.get(item[0].operand)), None)
    base = spec.at({})
    if first is None:
        yield (buffered := with_buffers(base)), generalise(buffered, "Any size.")
        return
    symbol, name, most = first[0], as_python(as_expression(first[1])), len(base.schedule().launches) + 2
    chosen = {}
    for size in _LADDER:
        with contextlib.suppress(Error):
            launches = spec.at({name: size}).schedule().launches
            kernels = [(launch.kernel, launch.arguments.settings.get("width")) for launch in launches]
            if len(kernels) <= most:  # Otherwise it is cut in pieces, whose number suits few other sizes.
                chosen[size] = tuple(dict.fromkeys(kernels))
    limits = [[*sizes][-1] for _, sizes in itertools.groupby(chosen, chosen.get)] or [
        example(views[symbol.operand].shape[symbol.index])
    ]
    for size in limits:
        buffered, is_last = with_buffers(spec.at({name: size})), size == limits[-1]
        purpose = "Any size." if is_last else f"Sizes up to {size}."
        yield buffered, generalise(buffered, purpose, 1 if is_last else simplified("le", symbol, size))


def free_extents(general: General, views: Mapping[str, View]) -> list[Dim]:
    return [symbol for symbol in values_of(views) if symbol.field == "shape" and symbol not in general.known]


def shapes_for(general: General, views: Mapping[str, View], free: Mapping[Dim, int]) -> dict[str, tuple[int, ...]]:
    """With these values for some free extents, and the example's for the others."""
    value = substituter({**values_of(views), **general.known, **free})
    return {label: tuple(value(Dim(label, axis)) for axis in range(view.rank)) for label, view in views.items()}


def summed_axes(general: General, views: Mapping[str, View]) -> Iterator[list[Dim]]:
    """Each set of equal extents, such as those of K, on which nothing but the length of the sums depends."""
    for free in free_extents(general, views):
        tied = {s: size for s, size in general.known.items() if s.field == "shape" and free in symbols_in([size])}
        if free not in general.shaping and not general.takes_empty and set(tied.values()) <= {free}:
            yield [free, *tied]


def empty_problems(spec: CallSpec, general: General) -> Iterator[General]:
    """Those with nothing to multiply, which at most have sums to zero."""
    views = spec.operands.views
    for free in () if general.takes_empty else free_extents(general, views):
        shapes = shapes_for(general, views, {free: 0})
        if min(extent for shape in shapes.values() for extent in (0, *shape)) < 0:
            continue
        emptied = spec.with_views({label: replace(views[label], shape=shape) for label, shape in shapes.items()})
        with contextlib.suppress(Error):
            if all(isinstance(launch.kernel, Copy) for launch in emptied.schedule().launches):
                yield generalise(emptied, "An empty problem.")
