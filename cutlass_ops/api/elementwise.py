"""A function of tensors as one kernel, with no matrix product."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from cutlass_ops.api.binding import bind_elementwise
from cutlass_ops.api.options import read_options
from cutlass_ops.api.plan import Plan
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.epilogue_function import refuse_unused
from cutlass_ops.epilogues.flattening import flatten
from cutlass_ops.epilogues.tracer import Invocation, Trace, Tracer
from cutlass_ops.lowering.binding import Binding
from cutlass_ops.lowering.operands import Gathered, Operands

_OUT = "out"
_NO_PRODUCT = "Elementwise cannot hold a product. Use `@ops.jit`, or a Gemm or Conv2d plan."


class Elementwise(Plan):
    """`function(*operands)` as one kernel. It is traced as an epilogue is, and takes any ranks and strides.

    The function may transpose, halve and broadcast its operands. docs/elementwise.md has the rules.
    """

    _kind = "elementwise"

    def __init__(self, function: Callable[..., Any], *, arch: str | None = None) -> None:
        super().__init__(read_options({"arch": arch}))
        if not callable(function):
            raise EpilogueError(f"{function!r} was given in place of a function.")
        self._tracer = Tracer[Epilogue](function)
        parameters = signature.parameters if (signature := self._tracer.signature) else {}
        for name in (_OUT, "stream"):
            if name in parameters and parameters[name].default is not None:
                raise self._tracer.refuse(f"A parameter is called {name!r}, which is a keyword of `run`. Rename it.")
        self._names = tuple(
            name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD and name != _OUT
        )

    def run(self, /, *operands: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Queues the kernel on the stream, and does not wait. Returns what the function does.

        `out` has buffers for the results, in the same form: a tensor, a tuple or a dict. Others are allocated.
        """
        objects, extras = self._gather(*operands, out=out, **named)
        return self._run(objects, stream, extras)

    def _positional(self, count: int) -> tuple[str, ...]:
        return (*self._names[:count], *(f"operand {index}" for index in range(len(self._names), count)))

    def _gather(self, /, *operands: Any, out: Any = None, **named: Any) -> Gathered:
        count = len(operands)
        objects = dict(
            zip(self._names if count <= len(self._names) else self._positional(count), operands, strict=False)
        )
        if named:
            if twice := objects.keys() & named.keys():
                raise OperandError(f"{twice.pop()!r} was passed twice, by position and by name. Leave one out.")
            objects.update(named)
        if isinstance(out, dict | tuple | list):
            buffers = out.items() if isinstance(out, dict) else enumerate(out)
            objects.update({f"{_OUT}[{key!r}]": buffer for key, buffer in buffers if buffer is not None})
        elif out is not None:
            objects[_OUT] = out
        return objects, count

    def _trace(self, inputs: Operands, count: int) -> tuple[Trace, Epilogue]:
        positional, tracer = self._positional(count), self._tracer

        def invoke(values: Mapping[str, Any]) -> Any:
            args, kwargs = tuple(map(values.get, positional)), {n: v for n, v in values.items() if n not in positional}
            try:
                if (signature := tracer.signature) is not None:
                    signature.bind(*args, **kwargs)
            except TypeError as error:
                raise EpilogueError(f"The operands do not fit {tracer.name}: {error}.") from None
            return tracer.function(*args, **kwargs)

        def finish(trace: Trace) -> Epilogue:
            if not trace.graph.results:
                raise tracer.refuse(f"{tracer.name} has no result. Return a value.")
            epilogue = flatten(trace.graph, invocation.values, trace.returns_dict, product_refusal=_NO_PRODUCT)
            refuse_unused(tracer, invocation.operands, trace, epilogue)
            return epilogue

        invocation = Invocation(inputs.traced(), invoke, count)
        return tracer.trace(invocation, finish, inputs.traces)

    def _bind(self, operands: Operands) -> Binding:
        operands.refuse_composites()
        given = [label for label in operands.objects if label.partition("[")[0] == _OUT]
        inputs = operands.without(given)
        if not inputs.views:
            raise OperandError("No operand is a tensor. Pass at least one.")
        trace, epilogue = self._trace(inputs, operands.extras)
        is_single = isinstance(trace.returned, str)
        names = {_OUT if is_single else o.name.replace("result", _OUT, 1): o.name for o in epilogue.outputs}
        for label in given:
            operands.tensor(label)
            if label not in names:
                raise OperandError(
                    f"{label} was passed, but {epilogue.name} has results only for {', '.join(names)}. Give `out`"
                    " the form of what the function returns."
                )
        return bind_elementwise(trace, epilogue, operands, {names[label]: label for label in given})
