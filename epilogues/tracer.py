"""Traces a function by calling it on stand-ins, and keeps each graph for as long as what it assumes still holds."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from cutlass_ops.arguments.composites import part_of, spread
from cutlass_ops.arguments.dtypes import Kind
from cutlass_ops.arguments.errors import EpilogueError, Error, OperandError
from cutlass_ops.arguments.expressions import Argument, Dim, Expression, arguments_in, evaluate, leaves
from cutlass_ops.arguments.limits import MAX_OPERANDS, MAX_VARIANTS, check_limit, check_outputs
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.arguments.quantized import Quantized
from cutlass_ops.arguments.views import TensorSpec, View
from cutlass_ops.epilogues import spellings
from cutlass_ops.epilogues.applying import as_operand, common_type, converted
from cutlass_ops.epilogues.checks import Check
from cutlass_ops.epilogues.diagnostics import definition_of, line_of, located
from cutlass_ops.epilogues.graph import ACCUMULATOR, Arange, Constant, Graph, Input, Product, Scalar, pruned
from cutlass_ops.epilogues.recording import RECORDING, Memory, Recording, dynamic_size_in, packed_stride_sizes
from cutlass_ops.epilogues.values import Number, Traced, is_traced
from cutlass_ops.epilogues.watching import Watch

_MAX_TRACES = 256
_SETTINGS = {"get_default_dtype": (), "is_autocast_enabled": (), "get_autocast_dtype": ("cuda",)}
"""PyTorch's functions whose answers decide dtypes, with their arguments."""

Result = TypeVar("Result")


class TensorOperand(NamedTuple):
    view: View
    type: type | None = None
    """The class of the real tensor, if it is an array library's."""
    device: int = 0
    identity: int = 0
    """The same for two operands that are one object."""


class NumberOperand(NamedTuple):
    kind: Kind
    value: Any


@dataclass(frozen=True)
class Fixed:
    """An operand that the function gets as it is, such as None or a string."""

    value: Any


Operand = TensorOperand | NumberOperand | Fixed


@dataclass(frozen=True)
class Invocation:
    """One call of the function."""

    operands: Mapping[str, Operand]
    """An epilogue's accumulator is among them, as `ACCUMULATOR`."""
    invoke: Callable[[dict[str, Any]], Any]
    """Calls the function with the stand-ins, which come by name."""
    key: Hashable = None
    """Whatever else the trace depends on."""
    objects: Mapping[str, Any] = field(default_factory=dict)
    """Other arguments, whose attributes the function may read."""
    named_sizes: Mapping[str, Expression] | None = None
    """Makes it the call of a `jit` function, which may write its parameters."""
    axes: tuple[int, ...] | None = None
    """The order in which the function sees the accumulator's axes, if not as they are."""
    is_differentiated: bool = False
    """If so, the function runs with PyTorch's gradients on, and is watched for switching them off."""

    @property
    def values(self) -> dict[str, Any]:
        """The views and the numbers, as expressions are evaluated on them."""
        return {n: o.view if isinstance(o, TensorOperand) else o.value for n, o in self.operands.items()}

    @property
    def aliases(self) -> dict[str, str]:
        return aliases_among(
            {n: o.identity for n, o in self.operands.items() if isinstance(o, TensorOperand) and o.identity}
        )


def aliases_among(identities: Mapping[str, int]) -> dict[str, str]:
    """For each tensor that was passed before under another name, that name."""
    first: dict[int, str] = {}
    return {name: first[identity] for name, identity in identities.items() if first.setdefault(identity, name) != name}


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    returned: Any
    """What the function returned, with the name of each of the graph's results in place of its value."""
    written: tuple[str, ...]
    """The parameters that a `jit` function changed. Each is a result of that name."""
    apart: frozenset[tuple[str, str]]
    """Each parameter that was written, with those used after that, which must not share its memory."""
    inspected: frozenset[str]
    made: Mapping[str, TensorSpec]
    """The shape that each pointer was given."""
    tile: Any
    guards: Mapping[Expression, Any]
    """The values of sizes and numbers that it holds for."""
    aliases: Mapping[str, str] | None
    """Which tensors were one object, if the function can tell."""
    check: Check | None
    """Of all else that the function read."""
    gradient_objection: str

    @property
    def returns_dict(self) -> bool:
        """Whether its results are told apart by name."""
        return isinstance(self.returned, Mapping) or len(self.graph.results) > 1

    @property
    def returns_quantized(self) -> bool:
        values = list[Any]()
        filled(self.returned, values.append, by_parts=False)
        return Quantized in map(type, values)

    def outputs(self, label: Callable[[str], str] = str) -> dict[str, str]:
        """For an epilogue: each output's result, by the `label` of the user's name for it, and then any part."""
        named = self.returned if isinstance(self.returned, Mapping) else {"D": self.returned}
        parts = spread({label(name): value for name, value in named.items()})
        return {name: result for name, result in parts.items() if isinstance(result, str)}

    def fits(self, invocation: Invocation, *, sizes_only: bool = False) -> bool:
        values = invocation.values | {name: spec.view(name, {}) for name, spec in self.made.items()}
        try:
            return (sizes_only or self.aliases in (None, invocation.aliases)) and all(
                dynamic_size_in(guard, values) is None and is_same(evaluate(guard, values), value)
                for guard, value in self.guards.items()
                if not (sizes_only and arguments_in(guard))
            )
        except (ArithmeticError, ValueError):  # A new trace shows the line.
            return False


def is_same(found: Any, value: Any) -> bool:
    """For a guard. Floats go by their text, which tells -0.0 from 0.0 and makes NaN equal itself."""
    return repr(found) == repr(value) if type(value) is float else found == value


def filled(returned: Any, value_of: Callable[[Any], Any], *, by_parts: bool = True) -> Any:
    """Maps nothing, one value, or those of a tuple, a list or a dict. A `Quantized` is mapped `by_parts`, or whole."""

    def mapped(value: Any) -> Any:
        if by_parts and type(value) is Quantized:
            return Quantized.of_parts([*map(value_of, value.parts)], value.format)
        return value_of(value)

    if isinstance(returned, Mapping):
        return {key: mapped(value) for key, value in returned.items()}
    if isinstance(returned, tuple | list):
        values = [*map(mapped, returned)]
        return type(returned)(*values) if hasattr(returned, "_fields") else type(returned)(values)
    return None if returned is None else mapped(returned)


def tensor_stand_in(recording: Recording, view: View, axes: tuple[int, ...] | None = None) -> Traced:
    name, dims = view.buffer, range(view.rank) if axes is None else axes
    shape, recording.operands[name] = tuple(Dim(name, dim) for dim in dims), view
    node = recording.add(Product(axes) if name == ACCUMULATOR else Input(name), (), shape, view.dtype.storage)
    if name == ACCUMULATOR:
        memory = Memory(recording, node, packed_stride_sizes(shape) if axes is None else None)
    else:
        memory = Memory(recording, node, tuple(Dim(name, dim, "strides") for dim in dims), name)
    recording.tensors[name] = Traced.of(recording, node, memory)
    return recording.tensors[name]


def _structure(graph: Graph) -> list[Any]:
    """All that a kernel depends on, but for the values of constants."""
    nodes = (
        (type(n.op) if isinstance(n.op, Constant | Scalar | Arange) else n.op, n.inputs, n.dtype) for n in graph.nodes
    )
    return [*nodes, *graph.results.values()]


class Tracer(Generic[Result]):
    """A user's function and its traces so far. A copy starts with none."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._entries: list[tuple[Hashable, Trace, Result]] = []
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracer, (None,), {"function": self.function}  # As state, since the function may lead back here.

    @property
    def name(self) -> str:
        return getattr(getattr(self.function, "func", self.function), "__name__", type(self.function).__name__)

    @property
    def described(self) -> Any:
        """What has the signature, since a `torch.nn.Module`'s own says nothing."""
        return getattr(self.function, "forward", self.function)

    @property
    def signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.described)
        except (TypeError, ValueError):  # Built-ins, such as torch.relu, have none.
            return None

    def refuse(self, message: str) -> EpilogueError:
        return EpilogueError(located(message, definition_of(self.described)))

    def trace(
        self, invocation: Invocation, finish: Callable[[Trace], Result], accepted: list[Any] | None = None
    ) -> tuple[Trace, Result]:
        """An earlier trace that still holds or a new one, with what `finish` made of it.

        `accepted` collects the traces of one call. They serve it again whatever has changed since, so that the function
        runs at most once for a call, and a program stays as it was lowered.
        """
        key, accepted = (_key_of(invocation.operands), invocation.key), [] if accepted is None else accepted
        for known, trace, result in accepted:
            if known == key and trace.fits(invocation):
                return trace, result
        with self._lock:
            alike = [entry for entry in reversed(self._entries) if entry[0] == key]
            entry = next((e for e in alike if not (e[1].check and e[1].check()) and e[1].fits(invocation)), None)
            if entry is None:
                earlier = [trace for _, trace, _ in alike if trace.fits(invocation, sizes_only=True)]
                trace = self._generalised(_hidden_from_dynamo(self._record)(invocation), earlier)
                entry = key, trace, finish(trace)
                self._entries = [*self._entries[1 - _MAX_TRACES :], entry]
        accepted.append(entry)
        return entry[1:]

    def _generalised(self, trace: Trace, earlier: Sequence[Trace]) -> Trace:
        """Keeps a value that changes from making a new kernel each time. `earlier` has the latest first."""
        structure, structures = _structure(trace.graph), [_structure(each.graph) for each in earlier]
        if structure in structures:
            pairs = zip(trace.graph.nodes, earlier[structures.index(structure)].graph.nodes, strict=True)
            nodes = (
                new._replace(op=Constant(new.op.text, True))
                if isinstance(new.op, Constant) and new.op != old.op
                else new
                for new, old in pairs
            )
            return replace(trace, graph=replace(trace.graph, nodes=tuple(nodes)))
        changes = [each.check and each.check() for each in earlier]
        if len({tuple(each) for each, change in zip(structures, changes, strict=True) if change}) >= MAX_VARIANTS:
            raise self.refuse(
                f"{self.name} reads {next(filter(None, changes))}, which keeps changing its operations, and has needed"
                f" {MAX_VARIANTS} kernels. Pass the value as an argument, or make a plan for each."
            )
        return trace

    def _record(self, invocation: Invocation) -> Trace:
        operands = invocation.operands
        watch = Watch(self.function, invocation.objects, operands)
        torch = _torch_for(operands, watch)
        for line, names in watch.type_tests.items():
            if names & {"Tensor", "Parameter", "ndarray"}:
                raise EpilogueError(located("A traced value has a class of its own. Test it with `isinstance`.", line))
        recording = Recording(invocation.values, spellings, torch, invocation.named_sizes)
        recording.device = max((o.device for o in operands.values() if isinstance(o, TensorOperand)), default=0)
        # Asked before the function runs, which may itself switch autocast off for a while.
        asked = {name: functools.partial(getattr(torch, name), *args) for name, args in _SETTINGS.items() if torch}
        answers = {name: function() for name, function in asked.items()}
        aliases = invocation.aliases if watch.compares_variables else None
        recording.is_differentiated = invocation.is_differentiated
        with (
            self._running(recording),
            torch.enable_grad() if invocation.is_differentiated else contextlib.nullcontext(),
        ):
            values = {name: _stand_in(recording, name, o, invocation.axes, watch) for name, o in operands.items()}
            returned = invocation.invoke(values | {name: values[first] for name, first in (aliases or {}).items()})
            written = tuple(recording.written) if invocation.named_sizes is not None else ()
            results, returned = self._results(recording, written, returned)
        check_outputs(len(results))
        nodes, number = pruned(recording.nodes, results.values())
        graph = Graph(
            self.name,
            tuple(name for name in (*operands, *recording.made) if name != ACCUMULATOR),
            nodes,
            tuple(recording.lines[index] for index in number),
            {name: number[index] for name, index in results.items()},
            tuple(recording.requirements),
            definition_of(self.described),
        )
        guards = recording.guards | (recording.layouts if recording.has_mutation else {})
        sizes = (leaf for each in guards for leaf in leaves(each) if isinstance(leaf, Dim | Argument))
        return Trace(
            graph,
            returned,
            written,
            frozenset((n, other) for other, used in recording.uses.items() for n in written[:used] if n != other),
            frozenset(
                recording.inspected | {leaf.name if isinstance(leaf, Argument) else leaf.operand for leaf in sizes}
            ),
            recording.made,
            recording.tile,
            guards,
            aliases,
            watch.check({f"torch.{name}()": (asked[name], answers[name]) for name in sorted(recording.settings)}),
            recording.gradient_objection,
        )

    @contextlib.contextmanager
    def _running(self, recording: Recording) -> Iterator[None]:
        """Whatever the function raises shows the user's line."""
        token, torch = RECORDING.set(recording), sys.modules.get("torch")
        try:
            if torch is None:
                yield
            else:
                with spellings.interception(torch)():
                    yield
        except Exception as error:
            cause = "" if isinstance(error, Error) else f"Tracing {self.name} failed with {type(error).__name__}: "
            is_of_operands = isinstance(error, OperandError) and ACCUMULATOR not in recording.operands
            message = located(f"{cause}{error}", line_of(error) or definition_of(self.described))
            raise (OperandError if is_of_operands else EpilogueError)(message) from error
        finally:
            recording.is_finished = True
            RECORDING.reset(token)

    def _results(self, recording: Recording, written: Sequence[str], returned: Any) -> tuple[dict[str, int], Any]:
        results = {name: self._contents(name, recording.tensors[name]) for name in written}
        labels = iter(returned if isinstance(returned, Mapping) else range(2**31))

        def names_of(value: Any) -> Any:
            label = f"result[{next(labels)!r}]"
            if type(value) is not Quantized:
                return name_of(value, label)
            own = (label, *(part_of(label, part) for part in value.format.parts))
            return Quantized.of_parts([*map(name_of, value.parts, own)], value.format)

        def name_of(value: Any, label: str) -> str:
            name = next((name for name in written if _is_whole_of(recording.tensors[name], value)), label)
            if name not in written:
                if not is_traced(value) and (ACCUMULATOR not in recording.operands or isinstance(value, tuple | list)):
                    raise EpilogueError(
                        f"{self.name} returned {value!r}. Return a tensor, or a tuple or a dict of them."
                    )
                results[name] = converted(recording, value, common_type(recording, as_operand(value))).node
            return name

        return results, filled(returned, names_of, by_parts=False)

    def _contents(self, name: str, tensor: Traced) -> int:
        try:
            return tensor.node
        except EpilogueError:
            raise EpilogueError(
                f"{self.name} changes {name} through a reshape or a copy that may or may not be {name} itself."
                f" Use `view`, or assign to it directly, as in `{name}[...] = value`."
            ) from None


def _hidden_from_dynamo(function: Callable[[Invocation], Trace]) -> Callable[[Invocation], Trace]:
    """Around a graph break it would otherwise compile the user's function, with our stand-ins for its tensors."""
    return sys.modules["torch"].compiler.disable(function) if "torch._dynamo" in sys.modules else function


def _is_whole_of(parameter: Traced, value: Any) -> bool:
    return is_traced(value) and value._memory is parameter._memory and not value._steps


def _key_of(operands: Mapping[str, Operand]) -> frozenset[Any]:
    """All about the operands that a trace always depends on. Too many are refused here, before any is traced."""
    count = sum(not isinstance(operand, Fixed) for operand in operands.values())
    check_limit(count, MAX_OPERANDS, "tensors and numbers in one function", "Cut the function.")
    return frozenset(
        (name, (o.view.rank, o.view.dtype, o.type, o.device) if isinstance(o, TensorOperand) else getattr(o, "kind", o))
        for name, o in operands.items()
    )


def _torch_for(operands: Mapping[str, Operand], watch: Watch) -> Any:
    """The module, unless the function is to see NumPy's arrays and dtypes."""
    torch = sys.modules.get("torch")
    types = [o.type for o in operands.values() if isinstance(o, TensorOperand) and o.type]
    if torch is None or any(issubclass(each, torch.Tensor) for each in types):
        return torch
    names_torch, names_numpy = "torch" in watch.packages, "numpy" in watch.packages
    is_numpy = (names_numpy or not names_torch) if types else (names_numpy and not names_torch)
    return None if is_numpy else torch


def _stand_in(recording: Recording, name: str, operand: Operand, axes: tuple[int, ...] | None, watch: Watch) -> Any:
    if isinstance(operand, TensorOperand):
        value = tensor_stand_in(recording, operand.view, axes if name == ACCUMULATOR else None)
        if name != ACCUMULATOR and operand.type is not None and issubclass(operand.type, value._type):
            value._type = operand.type
        return value
    if isinstance(operand, Fixed):
        return operand.value
    number = Number(recording, Argument(name, operand.kind))
    recording.inspected.update([name] * watch.asks_identity)
    # No stand-in can pass `type(s) is float` or `flag is True`.
    return number.forced() if watch.type_tests or (watch.asks_identity and operand.kind == "bool") else number
