"""A plan's epilogue as a function: how it is called, the default one, and tracing one without a plan."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Argument, Dim, leaves
from cutlass_ops.arguments.symbolic import dynamic_size
from cutlass_ops.arguments.views import TensorSpec, packed
from cutlass_ops.epilogues.columns import with_laid_columns
from cutlass_ops.epilogues.epilogue import Epilogue, Load
from cutlass_ops.epilogues.flattening import flatten
from cutlass_ops.epilogues.functions import FUNCTIONS, where
from cutlass_ops.epilogues.graph import ACCUMULATOR, Arange, Scalar
from cutlass_ops.epilogues.rewrites import BySizes, Extents
from cutlass_ops.epilogues.tracer import Fixed, Invocation, NumberOperand, Operand, TensorOperand, Trace, Tracer
from cutlass_ops.epilogues.values import as_number, is_traced, kind_of

RESERVED = ("A", "B", "D", "out", "stream", "workspace", "options")
"""Keywords of `run`, now or later."""

_SECOND_PRODUCT = "An epilogue works element by element, so it cannot hold a second product. Use a second plan."

ACTIVATIONS = (
    *("elu", "gelu", "gelu_fast", "gelu_new", "gelu_quick", "gelu_tanh", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "softplus", "tanh", "threshold"),
)


def refuse_unused(tracer: Tracer[Any], operands: Mapping[str, Operand], trace: Trace, epilogue: Epilogue) -> None:
    ops = [node.op for node in epilogue.nodes]
    sources = [op.origin for op in ops if isinstance(op, Load)]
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
        self,
        function: Callable[..., Any],
        keywords: tuple[str, ...] = (),
        axes: tuple[int, ...] | None = None,
        moves_columns: bool = True,
    ) -> None:
        """`keywords` are those of the plan's `run` that are not `RESERVED` in every plan.

        A convolution's accumulator has its channels last, and the function sees it with its `axes` in this order.
        Only a plain product's epilogue `moves_columns`.
        """
        if not callable(function):
            raise EpilogueError(f"epilogue is {function!r}, but must be a function of the accumulator.")
        self._axes, self._tracer = axes, Tracer[BySizes[Epilogue]](function)
        self._moves_columns = moves_columns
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

        def flattened(trace: Trace, extents: Extents) -> Epilogue:
            graph, returns_dict, outputs = trace.graph, trace.returns_dict, trace.outputs()
            if len(outputs) < len(graph.results):
                raise self._tracer.refuse("An output has the name of a quantised one's scales. Rename it.")
            graph = replace(graph, results={name: graph.results[label] for name, label in outputs.items()})
            graph = with_laid_columns(graph, extents, may_store=False) if self._moves_columns else graph
            epilogue = flatten(graph, invocation.values, returns_dict, axes=self._axes, product_refusal=_SECOND_PRODUCT)
            refuse_unused(self._tracer, operands, trace, epilogue)
            first, *others = (parameter.name for parameter in self._parameters())
            given = (name for name in dict.fromkeys((*others, *sorted(trace.graph.parameters))) if name in operands)
            return replace(epilogue, parameters=(first, *given))

        trace, epilogues = self._tracer.trace(invocation, lambda new: BySizes(partial(flattened, new)), accepted)
        return trace, epilogues.get(invocation.values)


def _read_activation(activation: Any) -> tuple[str | None, tuple[Any, ...]]:
    name, *settings = activation if isinstance(activation, tuple | list) and activation else (activation,)
    if name in (None, "identity") and not settings:
        return None, ()
    if name not in ACTIVATIONS:
        raise EpilogueError(
            f"activation is {activation!r}. Use one of {', '.join(ACTIVATIONS)}, with any settings in a tuple such"
            ' as ("leaky_relu", 0.1), or pass a function as `epilogue=`.'
        )
    numbers = tuple(as_number(setting) for setting in settings)
    try:
        if None in numbers:
            raise EpilogueError("they must be numbers")
        FUNCTIONS[name](0.5, *numbers)
    except (TypeError, EpilogueError):
        names = [p for p in inspect.signature(FUNCTIONS[name]).parameters if p not in ("x", "args", "approximate")]
        takes = f"the numbers ({', '.join(names)})" if names else "no settings"
        raise EpilogueError(f"activation is {activation!r}, but {name} takes {takes}.") from None
    return name, numbers


def _widened(x: Any) -> Any:
    """An integer product is scaled and added exactly, whatever the types of C and the bias."""
    return x.long() if is_traced(x) and not x.is_floating_point() else x


def linear_combination(
    name: str | None,
    settings: tuple[Any, ...],
    /,
    accum: Any,
    alpha: Any = 1,
    beta: Any = 0,
    C: Any = None,
    bias: Any = None,
) -> Any:
    accum, alpha, beta, C, bias = map(_widened, (accum, alpha, beta, C, bias))
    value = alpha * accum
    if C is not None:
        # A beta of 0 must hide NaN in C. For a number the plan sees to that, by not reading C.
        value = value + (where(beta == 0, 0, beta * C) if is_traced(beta) else beta * C)
    if bias is not None:
        value = value + bias
    has_whole_bounds = len(settings) == 2 and all(isinstance(setting, int) for setting in settings)
    if name in ("hardtanh", "threshold") and not (value.is_floating_point() or has_whole_bounds):
        value = value * 1.0
    return value if name is None else FUNCTIONS[name](value, *settings)


def default_epilogue(activation: Any) -> Callable[..., Any]:
    """`activation(alpha * accum + beta * C + bias)`"""
    return functools.partial(linear_combination, *_read_activation(activation))


def operand_like(name: str, example: Any) -> Operand:
    if example is None or isinstance(example, str):
        return Fixed(example)
    if (number := as_number(example)) is not None:
        return NumberOperand(kind_of(number), number)
    if not hasattr(example, "shape"):
        raise OperandError(f"{name} is a {type(example).__name__}. Pass a tensor, a TensorSpec or a number.")
    shape = [dynamic_size(extent, 2) if isinstance(extent, str) else extent for extent in example.shape]
    view = packed(name, as_dtype(example.dtype, f"{name}'s dtype"), shape)
    return TensorOperand(view, None if isinstance(example, TensorSpec) else type(example))


def trace(function: Callable[..., Any], accum: Any = None, /, **operands: Any) -> Epilogue:
    """The graph of an epilogue, which prints readably and draws itself in a notebook.

    The operands are examples: tensors, `TensorSpec`s or numbers. The accumulator is an f32 matrix unless
    an example of it is given.
    """
    examples = {ACCUMULATOR: TensorSpec(("M", "N"), "f32") if accum is None else accum, **operands}
    return EpilogueFunction(function).trace({name: operand_like(name, each) for name, each in examples.items()})[1]
