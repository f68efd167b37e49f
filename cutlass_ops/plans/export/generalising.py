"""Plans a call on symbolic sizes, which gives its launches and requirements for every size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutlass_ops.arguments.expressions import Argument, Arithmetic, Computed, as_python, leaves
from cutlass_ops.arguments.ports import SWITCHED
from cutlass_ops.arguments.sources import Deferred, IsRead
from cutlass_ops.arguments.symbolic import Symbolic, recording, symbolic, term_of
from cutlass_ops.arguments.tensor_maps import TensorMap
from cutlass_ops.arguments.terms import (
    Applied,
    Symbol,
    Term,
    apply,
    mentions_strides,
    simplifier,
    substituter,
    symbols_in,
)
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.export.project import Address, Assignment, Given, Mapped, Step, Variant, Worked
from cutlass_ops.emitter.family import BLOCKS, DirectKernel, fields_of
from cutlass_ops.planning.schedule import Launch
from cutlass_ops.plans.request import CallSpec

SM_COUNT, DEVICE = Symbol("", "sm_count"), Symbol("", "device")


@dataclass(frozen=True)
class General:
    variant: Variant
    known: Mapping[Symbol, Term]
    """The sizes that the requirements make a function of others."""
    shaping: frozenset[Symbol]
    """Those that the results' shapes or the epilogue's numbers depend on."""
    takes_empty: bool


def values_of(views: Mapping[str, View]) -> dict[Symbol, int]:
    return {
        Symbol(label, field, axis): int(value)
        for label, view in views.items()
        for field in ("shape", "strides")
        for axis, value in enumerate(getattr(view, field))
    }


def _loosened(view: View, requirements: list[Term]) -> View:
    """What is a matter of layout stays fixed: extents of 0 and 1, strides of 0 and 1, and a stride's sign."""
    shape, strides = list(view.shape), list(view.strides)
    for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        size, step = Symbol(view.buffer, "shape", axis), Symbol(view.buffer, "strides", axis)
        if extent <= 1:
            requirements.append(apply("==", size, extent))
            continue
        shape[axis] = symbolic(size, int(extent))
        if stride in (0, 1):
            requirements += [apply("==", step, stride)] if view.size else []
        else:
            strides[axis] = symbolic(step, int(stride))
            requirements += [apply(">=", step, 0)] if stride > 0 else []
    return replace(view, shape=tuple(shape), strides=tuple(strides))


def switched_off(spec: CallSpec) -> list[str]:
    """The operands that a beta of 0 leaves unread."""
    has_beta = spec.plan._has_default_epilogue and "beta" in spec.operands.numbers
    return [label for label in spec.operands.views if has_beta and label.partition("[")[0] == "C"]


def _worked(expression: Any, read: Callable[[Any], Term]) -> Any:
    if isinstance(expression, Arithmetic):
        return Worked(expression.op, tuple(_worked(arg, read) for arg in expression.args))
    if isinstance(expression, Argument):
        return Given(expression.name)
    return expression if isinstance(expression, float) else read(expression)


def _assignments(launch: Launch, spec: CallSpec, read: Callable[[Any], Term]) -> Iterator[Assignment]:
    fields = fields_of(launch.kernel)
    switches = {at for at, _, source in fields.placed if source == IsRead(SWITCHED) and switched_off(spec)}
    fields.check_ranges(entries := fields.entries(launch.arguments))
    for at, ctype, value in entries:
        if isinstance(value, Deferred):
            is_number = value.name in spec.operands.numbers
            yield Assignment(at, ctype, Given(value.name) if is_number else Address(value.name, read(value.offset)))
        elif isinstance(value, TensorMap):
            if isinstance(address := value.address, Deferred):
                each = (value.extents, value.strides, value.box, value.steps, value.lower, value.upper)
                sizes = tuple(tuple(map(read, sizes)) for sizes in each)
                yield Assignment(
                    at, ctype, Mapped(Address(address.name, read(address.offset)), value.element, value.swizzle, sizes)
                )
        elif isinstance(value, Computed):
            yield Assignment(at, ctype, _worked(value.expression, read))
        elif isinstance(value, float):
            yield Assignment(at, ctype, Worked("mul", (value, 1)))
        elif at in switches:
            yield Assignment(at, ctype, Given("beta"))
        elif term_of(value) != 0:
            yield Assignment(at, ctype, read(value))


def _step(launch: Launch, spec: CallSpec, read: Callable[[Any], Term]) -> Step:
    blocks = launch.arguments.settings[BLOCKS] if isinstance(launch.kernel, DirectKernel) else 0
    return Step(launch.kernel, tuple(_assignments(launch, spec, read)), read(blocks), read(launch.is_needed))


def _solved(term: Term, labels: list[str]) -> tuple[Symbol, Term] | None:
    """If it equates a size with something else. Of two sizes, the later operand's gives way."""
    if not isinstance(term, Applied) or term.op != "==":
        return None
    sides = [
        (one, other)
        for one, other in (term.args, term.args[::-1])
        if isinstance(one, Symbol) and one.owner and one not in symbols_in([other])
    ]
    return max(sides, key=lambda side: labels.index(side[0].owner), default=None)


def _simplified(requirements: list[Term], labels: list[str]) -> tuple[tuple[Term, ...], dict[Symbol, Term]]:
    """Without those that earlier ones imply, and with those on shapes first, whose faults explain more."""
    known: dict[Symbol, Term] = {}
    kept: dict[Term, Term] = {}
    resolve = substituter(known)
    for term in sorted(dict.fromkeys(requirements), key=mentions_strides):
        if (resolved := resolve(term)) != 1:
            kept.setdefault(resolved, term)
            if solved := _solved(resolved, labels):
                known[solved[0]] = solved[1]
                resolve = substituter(known)
    return tuple(kept.values()), {symbol: resolve(symbol) for symbol in known}


def generalise(spec: CallSpec, purpose: str, limit: Term = 1) -> General:
    """`limit` is one more requirement."""
    concrete = spec.bind()  # This also traces the function, which must not see symbolic sizes.
    allocated = {view.buffer: view for view in concrete.outputs if view.buffer not in spec.operands.views}
    requirements: list[Term] = []
    views = {label: _loosened(view, requirements) for label, view in spec.operands.views.items()}
    outputs = {label: _loosened(view, requirements) for label, view in allocated.items()}
    gpu = replace(spec.gpu, sm_count=symbolic(SM_COUNT, spec.gpu.sm_count), index=symbolic(DEVICE, 0))
    with recording(requirements):
        bound = spec.with_views(views).bind()
        schedule = bound.schedule(gpu, spec.config)
    every = views | outputs
    takes_empty = schedule.takes_empty_groups or not schedule.launches
    extents = (term_of(extent) for view in every.values() for extent in view.shape)
    least = {extent: 0 if takes_empty else 1 for extent in extents if isinstance(extent, Symbol)}
    simplify = simplifier(least)
    with recording(requirements):
        steps = tuple(_step(launch, spec, lambda size: simplify(term_of(size))) for launch in schedule.launches)
    for view in bound.outputs:
        if given := outputs.get(view.buffer):
            pairs = [*zip(given.shape, view.shape, strict=True)]
            pairs += [pair for pair in zip(given.strides, view.strides, strict=True) if isinstance(pair[0], Symbolic)]
            requirements += [apply("==", term_of(a), term_of(b)) for a, b in pairs]
    for label in getattr(spec.operands.extras, "pointers", ()):  # The function's own constants gave them their shapes.
        sizes = values_of({label: spec.operands.views[label]})
        requirements += [apply("==", symbol, size) for symbol, size in sizes.items() if symbol.field == "shape"]

    requirements = [simplify(term) for term in requirements if steps or not mentions_strides(term)]
    requirements += [] if takes_empty else [apply(">=", extent, 1) for extent in least]
    written = {view.buffer for view in bound.outputs}
    kept, known = _simplified([limit, *requirements], sorted(every, key=written.__contains__))

    shaping: list[Any] = [size for fusion in bound.fusions for output in fusion.outputs for size in output.view.shape]
    origins = [source.origin for fusion in bound.fusions for source in fusion.inputs]
    equalities = [Arithmetic("eq", guard.expression, value) for guard, value in bound.guards]
    numbers = (*(origin.expression if isinstance(origin, Computed) else origin for origin in origins), *equalities)
    shaping += [leaf for number in numbers for leaf in leaves(number) if isinstance(leaf, Symbolic)]  # type: ignore[arg-type]
    conditions = tuple((_worked(each, lambda size: simplify(term_of(size))), as_python(each)) for each in equalities)
    workspace = {part: simplify(term_of(size)) for part, size in schedule.workspace.items()}
    used = symbols_in(map(substituter(known), map(term_of, shaping)))
    return General(Variant(purpose, kept, steps, workspace, conditions), known, frozenset(used), takes_empty)
