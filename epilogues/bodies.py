"""Traces a whole function: that of an `Elementwise`, or of `jit`, which may hold one product and assign to buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.limits import check_outputs
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.applying import as_traced
from cutlass_ops.epilogues.body_recorder import RECORDER, BodyRecorder, Measuring, Pointer, Product
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.graph import Cast, Graph, Output, Pairing
from cutlass_ops.epilogues.outputs import read_outputs
from cutlass_ops.epilogues.sizes import ACCUMULATOR, SizeExpression, dims_in, shapes_of
from cutlass_ops.epilogues.traces import Operand, Traces, guards_hold, key_of, real_of, stand_in
from cutlass_ops.epilogues.values import Reduced, Symbolic, Traced

Arrange = Callable[[Mapping[str, Any]], tuple[tuple[Any, ...], dict[str, Any]]]
"""Makes the function's positional and keyword arguments from the stand-ins."""


@dataclass(frozen=True)
class Specialisation:
    """What a trace is for, beside the ranks and the types of its operands."""

    key: Hashable
    arrange: Arrange
    pointers: tuple[str, ...] = ()
    sizes: Mapping[str, SizeExpression] = field(default_factory=dict)
    """Those that annotations name."""


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    returned: Any
    """What the function returned, with each output's name in place of its value."""
    written: tuple[str, ...]
    """The parameters that it assigned to. Each is an output of that name."""
    product: Product | None
    made: Mapping[str, TensorSpec]
    tile: Any


def filled(returned: Any, value_of: Callable[[Any], Any]) -> Any:
    """Maps nothing, one value, or those of a tuple, a list or a dict."""
    if isinstance(returned, Mapping):
        return {key: value_of(value) for key, value in returned.items()}
    if isinstance(returned, tuple | list):
        return [*map(value_of, returned)] if isinstance(returned, list) else tuple(map(value_of, returned))
    return None if returned is None else value_of(returned)


class Body:
    """A user's function and its traces so far."""

    def __init__(self, function: Callable[..., Any], measure: Measuring | None = None) -> None:
        """With `measure` it is a `jit` function."""
        if not callable(function):
            raise EpilogueError(f"{function!r} was given in place of a function.")
        self.traces: Traces[Trace] = Traces(function)
        self._measure = measure

    def trace(self, operands: Mapping[str, Operand], specialisation: Specialisation) -> Trace:
        views = {name: operand for name, operand in operands.items() if isinstance(operand, View)}

        def holds(trace: Trace) -> bool:
            known = views | {name: spec.view(name, {}) for name, spec in trace.made.items()}
            if trace.product is not None and self._measure is not None:
                try:
                    known[ACCUMULATOR] = self._measure(trace.product, known)
                except OperandError:  # A new trace takes another branch, or shows the line.
                    return False
            return guards_hold(trace.graph, shapes_of(known))

        def record(function: Callable[..., Any], torch: Any) -> Trace:
            recorder = BodyRecorder(views, real_of(operands), torch, self._measure, specialisation.sizes)
            token = RECORDER.set(None if self._measure is None else recorder)
            try:
                return self._record(function, recorder, operands, specialisation)
            finally:
                recorder.finished = True
                RECORDER.reset(token)

        return self.traces.find((key_of(operands), specialisation.key), holds, record)

    def _record(
        self,
        function: Callable[..., Any],
        recorder: BodyRecorder,
        operands: Mapping[str, Operand],
        specialisation: Specialisation,
    ) -> Trace:
        values = {name: stand_in(recorder, name, operand) for name, operand in operands.items()}
        recorder.tensors |= {name: values[name] for name in recorder.views}
        args, kwargs = specialisation.arrange(values | {name: Pointer(name) for name in specialisation.pointers})
        try:
            returned = self.traces.call(function, args, kwargs)
        except EpilogueError as error:
            raise OperandError(str(error)) if isinstance(error.__cause__, OperandError) else error from error.__cause__
        written = {} if self._measure is None else self._written(recorder)
        named, returned = self._named(recorder, written, returned)
        outputs, pairing = self._outputs(recorder, named)
        outputs = [replace(output, dtype=None) if output.name in written else output for output in outputs]
        nodes, kept = recorder.pruned(outputs)
        if self._measure is None:
            shaping = {dim.operand for output in outputs for size in output.extents for dim in dims_in(size)}
            self.traces.refuse_unused(operands, recorder.inspected | shaping, nodes)
        graph = Graph(
            self.traces.name,
            ("accum" if recorder.product else "", *operands, *recorder.made),
            len(outputs[0].extents),
            nodes,
            kept,
            isinstance(returned, Mapping) or len(outputs) > 1,
            pairing,
            tuple(dict.fromkeys(recorder.requirements)),
            tuple(recorder.guards.items()),
            recorder.axes,
        )
        return Trace(graph, returned, tuple(written), recorder.product, recorder.made, recorder.tile)

    def _written(self, recorder: BodyRecorder) -> dict[str, Any]:
        """As on real tensors, `+=` on a parameter writes it too."""
        written: dict[str, Any] = dict(recorder.reductions)
        for name, tensor in recorder.tensors.items():
            if name in written:
                continue
            with contextlib.suppress(EpilogueError):
                if tensor.node != stand_in(recorder, name, recorder.views[name]).node:
                    written[name] = tensor
                continue
            raise self.traces.refuse(
                f"{self.traces.name} changes {name} through a view of it. Assign to the whole of it, as in"
                f" `{name}[...] = value`, and pass the view as the argument."
            )
        return written

    def _named(self, recorder: BodyRecorder, written: Mapping[str, Any], returned: Any) -> tuple[dict[str, Any], Any]:
        named, labels = dict(written), iter(returned if isinstance(returned, Mapping) else range(2**31))

        def name_of(value: Any) -> str:
            label = next(labels)
            if not isinstance(value, Symbolic):
                raise self.traces.refuse(
                    f"{self.traces.name} returned {value!r}. Return a tensor, or a tuple or a dict of tensors."
                )
            name = next((name for name in written if recorder.tensors[name] is value), f"result[{label!r}]")
            named.setdefault(name, value)
            return name

        returned = filled(returned, name_of)
        if not named:
            advice = "Return a value" + ("." if self._measure is None else ", or write `out[...] = value`.")
            raise self.traces.refuse(f"{self.traces.name} has no result. {advice}")
        return named, returned

    def _outputs(self, recorder: BodyRecorder, named: Mapping[str, Any]) -> tuple[list[Output], Pairing | None]:
        if recorder.product is not None:
            return read_outputs(recorder, named, self.traces.where)
        check_outputs(len(named))
        outputs = []
        for name, value in named.items():
            if isinstance(value, Reduced):
                message = "Only the epilogue of a product can reduce. Cut the function before this line."
                raise EpilogueError(located(message, value.line))
            traced: Traced = as_traced(value, recorder)
            op = recorder.nodes[traced.node].op
            dtype = op.dtype if isinstance(op, Cast) else None
            outputs.append(Output(name, traced.node, tuple(range(traced.ndim)), traced.sizes, dtype=dtype))
        if len({len(output.dims) for output in outputs}) > 1:
            ranks = ", ".join(f"{output.name} has {len(output.dims)}" for output in outputs)
            raise self.traces.refuse(f"One kernel's results have one shape, but of axes {ranks}. Cut the function.")
        return outputs, None
