"""Calls a user's function on stand-ins, and remembers what it made of each call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cutlass_ops.arguments.dtypes import F32, F64, DType, Kind
from cutlass_ops.arguments.errors import EpilogueError, Error
from cutlass_ops.arguments.limits import MOST_PORTS, check_limit
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.arguments.views import Dynamic, View
from cutlass_ops.epilogues.diagnostics import definition_of, line_of, located
from cutlass_ops.epilogues.freezing import frozen
from cutlass_ops.epilogues.graph import Access, Axis, Graph, Node, Number
from cutlass_ops.epilogues.recorder import Recorder
from cutlass_ops.epilogues.sizes import Dim, Shapes, dims_in, evaluate_size
from cutlass_ops.epilogues.values import Traced, TracedDType

_MOST_TRACES = 256

Result = TypeVar("Result")


@dataclass(frozen=True)
class RuntimeNumber:
    """A Python number among the operands. Only its kind affects the trace."""

    kind: Kind


@dataclass(frozen=True)
class Fixed:
    """An operand that the function gets as it is, such as None or a string."""

    value: Any


Operand = View | RuntimeNumber | Fixed


class Traces(Generic[Result]):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._snapshot: Callable[..., Any] | None = None
        self._results: list[tuple[object, Result]] = []
        self._lock = Lock()
        self.name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self.described = getattr(function, "forward", function)  # A torch.nn.Module's own signature says nothing.
        self.where = definition_of(self.described)

    def refuse(self, message: str) -> EpilogueError:
        return EpilogueError(located(message, self.where))

    def find(
        self, key: object, holds: Callable[[Result], bool], record: Callable[[Callable[..., Any], Any], Result]
    ) -> Result:
        """An earlier result that still holds, or a new one. `record` takes the function and `Recorder`'s `torch`."""
        with self._lock:
            for known, result in reversed(self._results):
                if known == key and holds(result):
                    return result
            # The first trace calls the function itself; later ones call a copy of how it was then.
            function, snapshot = self._snapshot or self._function, self._snapshot or frozen(self._function)
            try:
                result = record(function, None)
            except EpilogueError as error:
                # A value's dtype equals every library's, but `torch.finfo` and the like take only their own.
                if TracedDType.__name__ not in str(error.__cause__) or "torch" not in sys.modules:
                    raise
                result = record(function, sys.modules["torch"])
            self._snapshot = snapshot
            self._results = [*self._results[1 - _MOST_TRACES :], (key, result)]
            return result

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Whatever it raises shows the user's line."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            cause = "" if isinstance(error, Error) else f"Tracing {self.name} failed with {type(error).__name__}: "
            raise EpilogueError(located(f"{cause}{error}", line_of(error) or self.where)) from error

    def refuse_unused(self, given: Mapping[str, Operand], used: set[str], nodes: Sequence[Node]) -> None:
        used = used | {n.op.name for n in nodes if isinstance(n.op, Number)}
        used |= {n.op.source for n in nodes if isinstance(n.op, Access) and isinstance(n.op.source, str)}
        for name, operand in given.items():
            if name not in used and not isinstance(operand, Fixed):
                raise self.refuse(
                    f"{name!r} was passed, but no output of {self.name} depends on it. Use it, or remove the parameter."
                )


def key_of(operands: Mapping[str, Operand]) -> frozenset[Any]:
    """All about the operands that a trace always depends on. Too many are refused here, before any is traced."""
    count = sum(not isinstance(operand, Fixed) for operand in operands.values())
    check_limit(count, MOST_PORTS, "tensors and numbers in one function", "Cut the function.")
    return frozenset((n, (o.rank, o.dtype) if isinstance(o, View) else o) for n, o in operands.items())


def real_of(operands: Mapping[str, Operand]) -> DType:
    return F64 if any(isinstance(operand, View) and operand.dtype is F64 for operand in operands.values()) else F32


def guards_hold(graph: Graph, shapes: Shapes) -> bool:
    return all(
        evaluate_size(size, shapes) == value
        and not any(isinstance(shapes[dim.operand][dim.index], Dynamic) for dim in dims_in(size))
        for size, value in graph.guards
    )


def stand_in(recorder: Recorder, name: str, operand: Operand, axes: Sequence[int] | None = None) -> Any:
    """A tensor's is seen with its `axes` in this order."""
    if isinstance(operand, Fixed):
        return operand.value
    if isinstance(operand, RuntimeNumber):
        return Traced(recorder, recorder.number(Number(name), operand.kind), ())
    dims = range(operand.rank) if axes is None else axes
    node = recorder.add(Access(name, tuple(Axis(dim) for dim in dims)), (), operand.dtype.kind)
    return Traced(recorder, node, tuple(Dim(name, dim) for dim in dims), operand.dtype.storage)
