"""Traces an epilogue by calling it, once for each combination of operand ranks and types."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.graph import Graph
from cutlass_ops.epilogues.outputs import read_outputs
from cutlass_ops.epilogues.recorder import Recorder
from cutlass_ops.epilogues.sizes import ACCUMULATOR, Shapes, shapes_of
from cutlass_ops.epilogues.traces import Operand, Traces, guards_hold, key_of, real_of, stand_in

RESERVED = ("A", "B", "D", "out", "stream", "workspace", "options")
"""Keywords of `run`, now or later."""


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
        self._axes = axes
        self._reserved = RESERVED + keywords
        self._traces: Traces[Graph] = Traces(function)
        self.name, self._refuse = self._traces.name, self._traces.refuse
        self._read_signature(self._traces.described)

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
        shapes = shapes_of(operands)
        return self._traces.find(
            key_of(operands),
            lambda graph: guards_hold(graph, shapes),
            lambda function, torch: self._record(function, operands, shapes, torch),
        )

    def _record(
        self, function: Callable[..., Any], operands: Mapping[str, Operand], shapes: Shapes, torch: Any
    ) -> Graph:
        given = {name: operand for name, operand in operands.items() if name != ACCUMULATOR}
        self._check_names(given)
        # In the function's order, so that the order of `run`'s keywords makes no other kernel.
        given = {name: given[name] for name in dict.fromkeys((*self._parameters, *sorted(given))) if name in given}
        recorder = Recorder(shapes, real_of(operands), torch, self._axes)
        positional = [stand_in(recorder, ACCUMULATOR, operands[ACCUMULATOR], self._axes)]
        keywords = {name: stand_in(recorder, name, operand) for name, operand in given.items()}
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(name, parameter.default))
        try:
            returned = self._traces.call(function, positional, keywords)
            outputs, pairing = read_outputs(recorder, returned, self._traces.where)
        finally:
            recorder.finished = True

        nodes, kept = recorder.pruned(outputs)
        self._traces.refuse_unused(given, recorder.inspected, nodes)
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
