"""Which calls an export plans for, beside the example: other ranges of a dynamic size, and empty problems."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cutlass_ops.arguments.errors import Error
from cutlass_ops.arguments.terms import Symbol, apply, substituter, symbols_in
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
    named = ((Symbol(label, "shape", axis), size) for label in views for axis, size in enumerate(views[label].shape))
    first = next((item for item in named if hasattr(item[1], "name") and objects.get(item[0].owner)), None)
    base = spec.at({})
    if first is None:
        yield (buffered := with_buffers(base)), generalise(buffered, "Any size.")
        return
    symbol, name, most = first[0], first[1].name, len(base.schedule().launches) + 2  # type: ignore[attr-defined]
    chosen = {}
    for size in _LADDER:
        with contextlib.suppress(Error):
            launches = spec.at({name: size}).schedule().launches
            kernels = [(launch.kernel, launch.arguments.settings.get("width")) for launch in launches]
            if len(kernels) <= most:  # Otherwise it is cut in pieces, whose number suits few other sizes.
                chosen[size] = tuple(dict.fromkeys(kernels))
    limits = [[*sizes][-1] for _, sizes in itertools.groupby(chosen, chosen.get)] or [
        views[symbol.owner].shape[symbol.axis]
    ]
    for size in limits:
        buffered, is_last = with_buffers(spec.at({name: size})), size == limits[-1]
        purpose = "Any size." if is_last else f"Sizes up to {size}."
        yield buffered, generalise(buffered, purpose, 1 if is_last else apply("<=", symbol, size))


def free_extents(general: General, views: Mapping[str, View]) -> list[Symbol]:
    return [symbol for symbol in values_of(views) if symbol.field == "shape" and symbol not in general.known]


def shapes_for(general: General, views: Mapping[str, View], free: Mapping[Symbol, int]) -> dict[str, tuple[int, ...]]:
    """With these values for some free extents, and the example's for the others."""
    value = substituter({**values_of(views), **general.known, **free})
    return {
        label: tuple(value(Symbol(label, "shape", axis)) for axis in range(view.rank))  # type: ignore[misc]
        for label, view in views.items()
    }


def summed_axes(general: General, views: Mapping[str, View]) -> Iterator[list[Symbol]]:
    """Each set of equal extents, such as those of K, on which nothing but the length of the sums depends."""
    for free in free_extents(general, views):
        tied = {s: term for s, term in general.known.items() if s.field == "shape" and free in symbols_in([term])}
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
