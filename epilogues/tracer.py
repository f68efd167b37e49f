"""Traces an epilogue by calling it, once for each combination of operand ranks and types."""

from __future__ import annotations

import difflib
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.dtypes import F32, F64, Kind
from cutlass_ops.arguments.errors import EpilogueError, Error
from cutlass_ops.arguments.views import Dynamic, View
from cutlass_ops.epilogues.diagnostics import definition_of, line_of, located
from cutlass_ops.epilogues.freezing import frozen
from cutlass_ops.epilogues.graph import Access, Axis, Graph, Number
from cutlass_ops.epilogues.outputs import read_outputs
from cutlass_ops.epilogues.recorder import Recorder
from cutlass_ops.epilogues.sizes import ACCUMULATOR, Dim, Shapes, dims_in, evaluate_size, shapes_of
from cutlass_ops.epilogues.values import Traced, TracedDType

RESERVED = ("A", "B", "D", "out", "stream", "workspace", "options")
"""Keywords of `run`, now or later."""

_MOST_TRACES = 256


@dataclass(frozen=True)
class RuntimeNumber:
    """A Python number among the operands. Only its kind affects the trace."""

    kind: Kind


@dataclass(frozen=True)
class Fixed:
    """None or a string among the operands. The function gets it as it is."""

    value: str | None


Operand = View | RuntimeNumber | Fixed


class Epilogue:
    """A user's function and the graphs traced from it so far."""

    def __init__(
        self, function: Callable[..., Any], keywords: tuple[str, ...] = (), axes: tuple[int, ...] | None = None
    ) -> None:
        """`keywords` are those of the plan's `run` that are not `RESERVED` in every plan.

        A convolution's accumulator has its channels last, and the function sees it with its `axes` in this order.
        """
        if not callable(function):
            raise EpilogueError(f"epilogue is {function!r}, but must be a function of the accumulator.")
        self._function = function
        self._axes = axes
        self._reserved = RESERVED + keywords
        self._snapshot: Callable[..., Any] | None = None
        self._graphs: list[tuple[object, Graph]] = []
        self._lock = threading.RLock()
        self.name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        described = getattr(function, "forward", function)  # A torch.nn.Module's own signature says nothing.
        self._where = definition_of(described)
        self._read_signature(described)

    def _refuse(self, message: str) -> EpilogueError:
        return EpilogueError(located(message, self._where))

    def _read_signature(self, function: Callable[..., Any]) -> None:
        kinds = inspect.Parameter
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # Built-ins, such as torch.relu, have none.
            parameters = [kinds("accum", kinds.POSITIONAL_ONLY)]
        if not parameters or parameters[0].kind in (kinds.KEYWORD_ONLY, kinds.VAR_KEYWORD):
            raise self._refuse(f"The epilogue {self.name} must take the accumulator as its first positional parameter.")
        self._accumulator = parameters[0].name
        self._takes_any = any(p.kind is kinds.VAR_KEYWORD for p in parameters)
        self._parameters = {
            p.name: p for p in parameters[1:] if p.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
        }
        for name in self._parameters:
            if name in self._reserved:
                raise self._refuse(
                    f"The epilogue {self.name} has a parameter called {name!r}, which is a keyword of `run`. Rename"
                    f" it to something other than {', '.join(self._reserved)}."
                )

    def _check_names(self, given: Mapping[str, Operand]) -> None:
        for name in given:
            if name in RESERVED or (name not in self._parameters and not self._takes_any):
                close = difflib.get_close_matches(name, self._parameters, n=1)
                advice = f"Did you mean {close[0]!r}?" if close else "Leave it out, or add it to the function."
                takes = ", ".join(self._parameters) or "no operands"
                raise self._refuse(f"{name!r} was passed, but the epilogue {self.name} takes {takes}. {advice}")
        for name, parameter in self._parameters.items():
            if name not in given and parameter.default is parameter.empty:
                raise self._refuse(f"The epilogue {self.name} needs the operand {name!r}. Pass `{name}=...`.")

    def trace(self, operands: Mapping[str, Operand]) -> Graph:
        """The graph for these operands, among which the accumulator has the name `ACCUMULATOR`."""
        key = frozenset((n, (o.rank, o.dtype) if isinstance(o, View) else o) for n, o in operands.items())
        shapes = shapes_of(operands)
        with self._lock:
            for known, graph in reversed(self._graphs):
                if known == key and _guards_hold(graph, shapes):
                    return graph
            # The first trace calls the function itself; later ones call a copy of how it was then.
            function, snapshot = self._snapshot or self._function, self._snapshot or frozen(self._function)
            try:
                graph = self._record(function, operands, shapes)
            except EpilogueError as error:
                # A value's dtype equals every library's, but `torch.finfo` and the like take only their own.
                if TracedDType.__name__ not in str(error.__cause__) or "torch" not in sys.modules:
                    raise
                graph = self._record(function, operands, shapes, sys.modules["torch"])
            self._snapshot = snapshot
            self._graphs = [*self._graphs[1 - _MOST_TRACES :], (key, graph)]
            return graph

    def _record(
        self, function: Callable[..., Any], operands: Mapping[str, Operand], shapes: Shapes, torch: Any = None
    ) -> Graph:
        given = {name: operand for name, operand in operands.items() if name != ACCUMULATOR}
        self._check_names(given)
        # In the function's order, so that the order of `run`'s keywords makes no other kernel.
        given = {name: given[name] for name in dict.fromkeys((*self._parameters, *sorted(given))) if name in given}
        is_double = any(isinstance(operand, View) and operand.dtype is F64 for operand in operands.values())
        recorder = Recorder(shapes, F64 if is_double else F32, torch, self._axes)
        accumulator = _stand_in(recorder, ACCUMULATOR, operands[ACCUMULATOR])
        positional = [accumulator if self._axes is None else _stand_in_order(accumulator, self._axes)]
        keywords = {name: _stand_in(recorder, name, operand) for name, operand in given.items()}
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(name, parameter.default))
        try:
            try:
                returned = function(*positional, **keywords)
            except Exception as error:
                cause = "" if isinstance(error, Error) else f"Tracing {self.name} failed with {type(error).__name__}: "
                raise EpilogueError(located(f"{cause}{error}", line_of(error) or self._where)) from error
            outputs, pairing = read_outputs(recorder, returned, self._where)
        finally:
            recorder.finished = True

        nodes, kept = recorder.pruned(outputs)
        used = recorder.inspected | {n.op.name for n in nodes if isinstance(n.op, Number)}
        used |= {n.op.source for n in nodes if isinstance(n.op, Access) and isinstance(n.op.source, str)}
        for name, operand in given.items():
            if name not in used and not isinstance(operand, Fixed):
                raise self._refuse(
                    f"{name!r} was passed, but no output of {self.name} depends on it. Use it, or remove the parameter."
                )
        return Graph(
            self.name,
            (self._accumulator, *given),
            len(shapes[ACCUMULATOR]),
            nodes,
            kept,
            isinstance(returned, Mapping),
            pairing,
            tuple(dict.fromkeys(recorder.requirements)),
            tuple(recorder.guards.items()),
            self._axes,
        )


def _guards_hold(graph: Graph, shapes: Shapes) -> bool:
    return all(
        evaluate_size(size, shapes) == value
        and not any(isinstance(shapes[dim.operand][dim.index], Dynamic) for dim in dims_in(size))
        for size, value in graph.guards
    )


def _stand_in(recorder: Recorder, name: str, operand: Operand) -> Any:
    if isinstance(operand, Fixed):
        return operand.value
    if isinstance(operand, RuntimeNumber):
        return Traced(recorder, recorder.number(Number(name), operand.kind), ())
    dims = range(operand.rank)
    node = recorder.add(Access(name, tuple(Axis(dim) for dim in dims)), (), operand.dtype.kind)
    return Traced(recorder, node, tuple(Dim(name, dim) for dim in dims), operand.dtype.storage)


def _stand_in_order(value: Traced, axes: tuple[int, ...]) -> Traced:
    """Not a view of `value`, but a tensor of its own."""
    node = value.recorder.arrange(value.node, value.ndim, axes)
    return Traced(value.recorder, node, tuple(value.sizes[dim] for dim in axes), value.stored)
