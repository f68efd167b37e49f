"""Plans a call on symbolic sizes, which gives its launches and requirements for every size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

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
from cutlass_ops.arguments.ports import SWITCHED
from cutlass_ops.arguments.simplifying import simplified, simplifier, substituter
from cutlass_ops.arguments.sources import Computed, Deferred, IsRead
from cutlass_ops.arguments.symbolic import Symbolic, as_expression, recording, symbolic
from cutlass_ops.arguments.tensor_maps import TensorMap
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.export.project import Address, Assignment, Mapped, Step, Variant
from cutlass_ops.emitter.family import BLOCKS, DirectKernel, fields_of
from cutlass_ops.planning.schedule import Launch
from cutlass_ops.plans.request import CallSpec

SM_COUNT, DEVICE = Variable("sm_count"), Variable("device")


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
    return Step(launch.kernel, tuple(_assignments(launch, spec, read)), read(blocks), read(launch.is_needed))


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
        bound = spec.with_views(views).bind()
        schedule = bound.schedule(gpu, spec.config)
    every = views | outputs
    takes_empty = schedule.takes_empty_groups or not schedule.launches
    extents = (as_expression(extent) for view in every.values() for extent in view.shape)
    least = {extent: 0 if takes_empty else 1 for extent in extents if isinstance(extent, Dim)}
    simplify = simplifier(least)
    with recording(requirements):
        steps = tuple(_step(launch, spec, lambda size: simplify(as_expression(size))) for launch in schedule.launches)
    for view in bound.outputs:
        if given := outputs.get(view.buffer):
            pairs = [*zip(given.shape, view.shape, strict=True)]
            pairs += [pair for pair in zip(given.strides, view.strides, strict=True) if isinstance(pair[0], Symbolic)]
            requirements += [simplified("eq", as_expression(a), as_expression(b)) for a, b in pairs]
    for label in getattr(spec.operands.extras, "pointers", ()):  # The function's own constants gave them their shapes.
        sizes = values_of({label: spec.operands.views[label]})
        requirements += [simplified("eq", symbol, size) for symbol, size in sizes.items() if symbol.field == "shape"]

    requirements = [simplify(each) for each in requirements if steps or not mentions_strides(each)]
    requirements += [] if takes_empty else [simplified("ge", extent, 1) for extent in least]
    written = {view.buffer for view in bound.outputs}
    kept, known = _simplified([limit, *requirements], sorted(every, key=written.__contains__))

    shaping: list[Any] = [size for fusion in bound.fusions for output in fusion.outputs for size in output.view.shape]
    origins = [source.origin for fusion in bound.fusions for source in fusion.inputs]
    equalities = [Arithmetic("eq", guard.expression, value) for guard, value in bound.guards]
    numbers = (*(origin.expression for origin in origins if isinstance(origin, Computed)), *equalities)
    shaping += [leaf for number in numbers for leaf in leaves(number) if isinstance(leaf, Dim)]
    conditions = tuple((Computed(each), as_python(each)) for each in equalities)
    workspace = {part: simplify(as_expression(size)) for part, size in schedule.workspace.items()}
    used = symbols_in(map(substituter(known), map(as_expression, shaping)))
    return General(Variant(purpose, kept, steps, workspace, conditions), known, frozenset(used), takes_empty)
