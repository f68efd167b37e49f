"""How a plan calls its epilogue: with the accumulator first, and the keywords of `run`."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Argument, Dim, leaves
from cutlass_ops.epilogues.epilogue import Epilogue, Load
from cutlass_ops.epilogues.flattening import flatten
from cutlass_ops.epilogues.graph import ACCUMULATOR, Arange, Scalar
from cutlass_ops.epilogues.tracer import Fixed, Invocation, Operand, Trace, Tracer

RESERVED = ("A", "B", "D", "out", "stream", "workspace", "options")
"""Keywords of `run`, now or later."""

_SECOND_PRODUCT = "An epilogue works element by element, so it cannot hold a second product. Use a second plan."


def refuse_unused(tracer: Tracer[Any], operands: Mapping[str, Operand], trace: Trace, epilogue: Epilogue) -> None:
    ops = [node.op for node in epilogue.nodes]
    sources = [op.source for op in ops if isinstance(op, Load)]
    sizes = [op.expression for op in ops if isinstance(op, Scalar)] + [s.length for s in sources if type(s) is Arange]
    found = [leaf for size in (*sizes, *(e for o in epilogue.outputs for e in o.extents)) for leaf in leaves(size)]
    used = {ACCUMULATOR, *trace.inspected, *sources, *(trace.aliases or ())}
    used |= {leaf.operand if isinstance(leaf, Dim) else leaf.name for leaf in found if isinstance(leaf, Dim | Argument)}
    for name, operand in operands.items():
        if name not in used and not isinstance(operand, Fixed):
            raise tracer.refuse(
                f"{name!r} was passed, but no output of {tracer.name} depends on it. Use it, or remove the parameter."
            )


class EpilogueFunction:
    def __init__(
        self, function: Callable[..., Any], keywords: tuple[str, ...] = (), axes: tuple[int, ...] | None = None
    ) -> None:
        """`keywords` are those of the plan's `run` that are not `RESERVED` in every plan.

        A convolution's accumulator has its channels last, and the function sees it with its `axes` in this order.
        """
        if not callable(function):
            raise EpilogueError(f"epilogue is {function!r}, but must be a function of the accumulator.")
        self._axes, self._tracer = axes, Tracer[Epilogue](function)
        reserved = RESERVED + keywords
        for parameter in self._parameters()[1:]:
            if parameter.name in reserved and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise self._tracer.refuse(
                    f"The epilogue {self._tracer.name} has a parameter called {parameter.name!r}, which is a keyword of"
                    f" `run`. Rename it to something other than {', '.join(reserved)}."
                )

    def _parameters(self) -> list[inspect.Parameter]:
        kinds, tracer = inspect.Parameter, self._tracer
        signature = tracer.signature
        parameters = [*signature.parameters.values()] if signature else [kinds("accum", kinds.POSITIONAL_ONLY)]
        if not parameters or parameters[0].kind in (kinds.KEYWORD_ONLY, kinds.VAR_KEYWORD):
            raise tracer.refuse(
                f"The epilogue {tracer.name} must take the accumulator as its first positional parameter."
            )
        return parameters

    def _invoke(self, values: dict[str, Any]) -> Any:
        name, every = self._tracer.name, self._parameters()
        parameters = {p.name: p for p in every[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        positional = [values.pop(ACCUMULATOR)]
        for given in values:
            if given in RESERVED or (given not in parameters and every[-1].kind is not every[-1].VAR_KEYWORD):
                close = difflib.get_close_matches(given, parameters, n=1)
                advice = f"Did you mean {close[0]!r}?" if close else "Leave it out, or add it to the function."
                takes = ", ".join(parameters) or "no operands"
                raise EpilogueError(f"{given!r} was passed, but the epilogue {name} takes {takes}. {advice}")
        for wanted, parameter in parameters.items():
            if wanted not in values and parameter.default is parameter.empty:
                raise EpilogueError(f"The epilogue {name} needs the operand {wanted!r}. Pass `{wanted}=...`.")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(values.pop(wanted, parameter.default))
        returned = self._tracer.function(*positional, **dict(sorted(values.items(), key=lambda item: item[0])))

        if returned is None or isinstance(returned, tuple | list) or (isinstance(returned, Mapping) and not returned):
            what = "None" if returned is None else f"a {type(returned).__name__} of {len(returned)} values"
            advice = 'Return one value, or a dict of named outputs such as `{"D": y, "pre": x}`.'
            raise EpilogueError(f"The epilogue returned {what}. {advice}")
        for key in returned if isinstance(returned, Mapping) else ():
            if not isinstance(key, str):
                raise EpilogueError(f"An output's name must be a string, but got {key!r}.")
        return returned

    def trace(self, operands: Mapping[str, Operand], accepted: list[Any] | None = None) -> tuple[Trace, Epilogue]:
        """The accumulator is among the operands, as `ACCUMULATOR`."""
        invocation = Invocation(operands, self._invoke, axes=self._axes)

        def finish(trace: Trace) -> Epilogue:
            graph, returns_dict = trace.graph, trace.returns_dict
            labels = trace.returned if returns_dict else {"D": trace.returned}
            graph = replace(graph, results={name: graph.results[label] for name, label in labels.items()})
            epilogue = flatten(graph, invocation.values, returns_dict, axes=self._axes, product_refusal=_SECOND_PRODUCT)
            refuse_unused(self._tracer, operands, trace, epilogue)
            first, *others = (parameter.name for parameter in self._parameters())
            given = (name for name in dict.fromkeys((*others, *sorted(graph.parameters))) if name in operands)
            return replace(epilogue, parameters=(first, *given))

        return self._tracer.trace(invocation, finish, accepted)
