"""Plans a call on symbolic sizes, which gives its launches and their requirements for every size.

An export has one such variant for each range of a dynamic size, and for each kind of empty problem.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutlass_ops.arguments.errors import Error
from cutlass_ops.arguments.expressions import (
    Argument,
    Arithmetic,
    Dim,
    Expression,
    Symbol,
    Variable,
    as_python,
    leaves,
    mentions_strides,
    symbols_in,
)
from cutlass_ops.arguments.operands import SWITCHED
from cutlass_ops.arguments.simplifying import simplified, simplifier, substituter
from cutlass_ops.arguments.sources import Computed, Deferred, IsRead, TensorMap
from cutlass_ops.arguments.symbolic import Symbolic, as_expression, example, is_dynamic, recording, symbolic
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.kernels import BLOCKS, CLUSTER_PARTS, DirectKernel, fields_of
from cutlass_ops.epilogues.graph import SEED_ADDRESS
from cutlass_ops.export.project import Address, Assignment, Mapped, Step, Variant
from cutlass_ops.families.copy import Copy
from cutlass_ops.families.schedule import Launch
from cutlass_ops.lowering.binding import CallSpec

SM_COUNT, DEVICE = Variable("sm_count"), Variable("device")

_LADDER = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
"""The values of a dynamic size at which the choice of kernels is looked at."""


@dataclass(frozen=True)
class General:
    variant: Variant
    known: Mapping[Dim, Expression]
    """The sizes that the requirements make a function of others."""
    shaping: frozenset[Symbol]
    """Those that the results' shapes or the epilogue's numbers depend on."""
    takes_empty: bool


def values_of(views: Mapping[str, View]) -> dict[Dim, int]:
    return {
        Dim(label, axis, field): int(value)
        for label, view in views.items()
        for field in ("shape", "strides")
        for axis, value in enumerate(getattr(view, field))
    }


def _loosened(view: View, requirements: list[Expression]) -> View:
    """What is a matter of layout stays fixed: extents of 0 and 1, strides of 0 and 1, and a stride's sign."""
    shape, strides = list(view.shape), list(view.strides)
    for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        size, step = Dim(view.buffer, axis), Dim(view.buffer, axis, "strides")
        if extent <= 1:
            requirements.append(simplified("eq", size, extent))
            continue
        shape[axis] = symbolic(size, int(extent))
        if stride in (0, 1):
            requirements += [simplified("eq", step, stride)] if view.size else []
        else:
            strides[axis] = symbolic(step, int(stride))
            requirements += [simplified("ge", step, 0)] if stride > 0 else []
    return replace(view, shape=tuple(shape), strides=tuple(strides))


def switched_off(spec: CallSpec) -> list[str]:
    """The operands that a beta of 0 leaves unread."""
    has_beta = spec.plan._has_default_epilogue and "beta" in spec.operands.numbers
    return [label for label in spec.operands.views if has_beta and label.partition("[")[0] == "C"]


def _assignments(launch: Launch, spec: CallSpec, read: Callable[[Any], Expression]) -> Iterator[Assignment]:
    fields = fields_of(launch.kernel)
    switches = {at for at, _, source in fields.placed if source == IsRead(SWITCHED) and switched_off(spec)}
    fields.check_ranges(entries := fields.entries(launch.arguments))
    for at, ctype, value in entries:
        if isinstance(value, Deferred) and value.name == SEED_ADDRESS:  # An export's caller passes the seed itself.
            continue
        if isinstance(value, Deferred):
            number = spec.operands.numbers.get(value.name)
            yield Assignment(
                at, ctype, Argument(value.name, number.kind) if number else Address(value.name, read(value.offset))
            )
        elif isinstance(value, TensorMap):
            if isinstance(address := value.address, Deferred):
                each = (value.extents, value.strides, value.box, value.steps, value.lower, value.upper)
                sizes = tuple(tuple(map(read, sizes)) for sizes in each)
                yield Assignment(
                    at, ctype, Mapped(Address(address.name, read(address.offset)), value.element, value.swizzle, sizes)
                )
        elif isinstance(value, Computed):
            yield Assignment(at, ctype, read(value.expression) if isinstance(value.expression, Dim) else value)
        elif isinstance(value, float):
            yield Assignment(at, ctype, Computed(value))
        elif at in switches:
            yield Assignment(at, ctype, Argument("beta", "float"))
        elif as_expression(value) != 0:
            yield Assignment(at, ctype, read(value))


def _step(launch: Launch, spec: CallSpec, read: Callable[[Any], Expression]) -> Step:
    blocks = launch.arguments.settings[BLOCKS] if isinstance(launch.kernel, DirectKernel) else 0
    parts = launch.arguments.settings.get(CLUSTER_PARTS, 1)
    return Step(launch.kernel, tuple(_assignments(launch, spec, read)), read(blocks), parts, read(launch.is_needed))


def _solved(size: Expression, labels: list[str]) -> tuple[Dim, Expression] | None:
    """If it equates a size with something else. Of two sizes, the later operand's gives way."""
    if not isinstance(size, Arithmetic) or size.op != "eq":
        return None
    sides = [
        (one, other)
        for one, other in (size.args, size.args[::-1])
        if isinstance(one, Dim) and one not in symbols_in([other])
    ]
    return max(sides, key=lambda side: labels.index(side[0].operand), default=None)


def _simplified(
    requirements: list[Expression], labels: list[str]
) -> tuple[tuple[Expression, ...], dict[Dim, Expression]]:
    """Without those that earlier ones imply, and with those on shapes first, whose faults explain more."""
    known: dict[Dim, Expression] = {}
    kept: dict[Expression, Expression] = {}
    resolve = substituter(known)
    for size in sorted(dict.fromkeys(requirements), key=mentions_strides):
        if (resolved := resolve(size)) != 1:
            kept.setdefault(resolved, size)
            if solved := _solved(resolved, labels):
                known[solved[0]] = solved[1]
                resolve = substituter(known)
    return tuple(kept.values()), {symbol: resolve(symbol) for symbol in known}


def generalise(spec: CallSpec, purpose: str, limit: Expression = 1) -> General:
    """`limit` is one more requirement."""
    concrete = spec.bind()  # This also traces the function, which must not see symbolic sizes.
    allocated = {view.buffer: view for view in concrete.outputs if view.buffer not in spec.operands.views}
    requirements: list[Expression] = []
    views = {label: _loosened(view, requirements) for label, view in spec.operands.views.items()}
    outputs = {label: _loosened(view, requirements) for label, view in allocated.items()}
    gpu = replace(spec.gpu, sm_count=symbolic(SM_COUNT, spec.gpu.sm_count), index=symbolic(DEVICE, 0))
    with recording(requirements):
        binding = spec.with_views(views).bind()
        schedule = binding.schedule(gpu, spec.config)
    every = views | outputs
    takes_empty = schedule.takes_empty_groups or not schedule.launches
    extents = (as_expression(extent) for view in every.values() for extent in view.shape)
    least = {extent: 0 if takes_empty else 1 for extent in extents if isinstance(extent, Dim)}
    simplify = simplifier(least)
    with recording(requirements):
        steps = tuple(_step(launch, spec, lambda size: simplify(as_expression(size))) for launch in schedule.launches)
    for view in binding.outputs:
        if given := outputs.get(view.buffer):
            pairs = [*zip(given.shape, view.shape, strict=True)]
            pairs += [pair for pair in zip(given.strides, view.strides, strict=True) if isinstance(pair[0], Symbolic)]
            requirements += [simplified("eq", as_expression(a), as_expression(b)) for a, b in pairs]
    for label in getattr(spec.operands.extras, "pointers", ()):  # The function's own constants gave them their shapes.
        sizes = values_of({label: spec.operands.views[label]})
        requirements += [simplified("eq", symbol, size) for symbol, size in sizes.items() if symbol.field == "shape"]

    requirements = [simplify(each) for each in requirements if steps or not mentions_strides(each)]
    requirements += [] if takes_empty else [simplified("ge", extent, 1) for extent in least]
    written = {view.buffer for view in binding.outputs}
    kept, known = _simplified([limit, *requirements], sorted(every, key=written.__contains__))

    shaping: list[Any] = [size for fusion in binding.fusions for output in fusion.outputs for size in output.view.shape]
    origins = [source.origin for fusion in binding.fusions for source in fusion.inputs]
    equalities = [Arithmetic("eq", guard.expression, value) for guard, value in binding.guards]
    numbers = (*(origin.expression for origin in origins if isinstance(origin, Computed)), *equalities)
    shaping += [leaf for number in numbers for leaf in leaves(number) if isinstance(leaf, Dim)]
    conditions = tuple((Computed(each), as_python(each)) for each in equalities)
    workspace = {part: simplify(as_expression(size)) for part, size in schedule.workspace.items()}
    used = symbols_in(map(substituter(known), map(as_expression, shaping)))
    return General(Variant(purpose, kept, steps, workspace, conditions), known, frozenset(used), takes_empty)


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
            kernels = [(each.kernel, *map(each.arguments.settings.get, ("width", CLUSTER_PARTS))) for each in launches]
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
