"""`trace`, which reads a visitor's function, and the visitor that it returns."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import textwrap
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import F32, I64, DType, as_dtype
from cutlass_ops.arguments.expressions import arguments_in
from cutlass_ops.arguments.views import packed
from cutlass_ops.compat.backend.evt import Tensor
from cutlass_ops.compat.epilogue.evt_ops import VOCABULARY
from cutlass_ops.compat.epilogue.fusing import FusedVisitor
from cutlass_ops.compat.tensors import Layout, Shape, is_number, layout_of
from cutlass_ops.epilogues.epilogue_function import operand_like
from cutlass_ops.epilogues.graph import ACCUMULATOR, Graph, Input, Scalar
from cutlass_ops.epilogues.tracer import Fixed, Invocation, Operand, TensorOperand, Trace, Tracer

_ACCUM = "accum"


def _returns(node: ast.AST) -> Iterator[ast.expr | None]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child.value
        elif not isinstance(child, ast.FunctionDef):
            yield from _returns(child)


def _returned_names(definition: ast.FunctionDef) -> tuple[str, ...]:
    """One value that is not a variable is D."""
    found = set()
    for value in _returns(definition):
        items = value.elts if isinstance(value, ast.Tuple) else [value]
        names = tuple(item.id for item in items if isinstance(item, ast.Name))
        if len(items) > 1 and len(set(names)) < len(items):
            raise ops.EpilogueError(
                f"{definition.name} must return distinct variables, because they name its outputs. Assign each value"
                " to one first."
            )
        found.add(names or ("D",))
    if len(found) != 1:
        raise ops.EpilogueError(f"{definition.name} must end by returning its outputs, as in `return D, F`.")
    return found.pop()


def _definition(source: str) -> ast.FunctionDef:
    # An indented block under `if` parses even where a comment or a string starts further left than the `def`.
    is_indented = source.lstrip("\n")[:1].isspace()
    tree = ast.parse(f"if True:\n{source}" if is_indented else source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            return node
    raise SyntaxError("there is no `def`")


def with_vocabulary(function: types.FunctionType) -> types.FunctionType:
    """A copy for one call, in which the vocabulary hides functions such as the built-in `max` or `torch.sum`."""

    def cell_for(name: str, cell: types.CellType) -> types.CellType:
        return types.CellType(VOCABULARY[name]) if name in VOCABULARY and callable(cell.cell_contents) else cell

    scope = function.__globals__
    scope = scope | {name: word for name, word in VOCABULARY.items() if callable(scope.get(name, word))}
    cells = tuple(map(cell_for, function.__code__.co_freevars, function.__closure__ or ()))
    result = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _from_text(source: str) -> tuple[types.FunctionType, tuple[str, ...]]:
    scope: dict[str, Any] = {}
    try:
        definition = _definition(source)
        exec(compile(textwrap.dedent(source), "<epilogue>", "exec"), scope)
        function = scope[definition.name]
    except Exception as error:
        raise ops.EpilogueError(f"The epilogue's text does not define a function: {error}.") from error
    return function, _returned_names(definition)


def read_function(given: Any) -> tuple[types.FunctionType, tuple[str, ...]]:
    """From a function or its text: the function, and its outputs' names."""
    if isinstance(given, str):
        return _from_text(given)
    function = inspect.unwrap(given)
    if not isinstance(function, types.FunctionType):
        raise ops.EpilogueError(f"The epilogue is {given!r}, but must be a Python function or the text of one.")
    try:
        names = ("D",) if function.__name__ == "<lambda>" else _returned_names(_definition(inspect.getsource(function)))
    except (OSError, SyntaxError):  # Typed at a prompt.
        names = ("D",)
    return function, names


def _arithmetic(dtype: DType) -> DType:
    """In this interface integers never wrap, and nothing goes by a narrow float's type."""
    return I64 if dtype.kind != "float" else dtype if dtype.bytes == 8 else F32


def _operands_of(trace: Trace) -> set[str]:
    ops = [node.op for node in trace.graph.nodes]
    expressions = [*trace.guards, *(op.expression for op in ops if isinstance(op, Scalar))]
    return {op.name for op in ops if isinstance(op, Input)} | {a.name for e in expressions for a in arguments_in(e)}


@functools.lru_cache(maxsize=256)
def _fusion(
    graph: Graph, accumulator: Shape, layouts: tuple[tuple[str, Layout | None], ...], integers: tuple[str, ...]
) -> FusedVisitor:
    return FusedVisitor(graph, accumulator, dict(layouts), integers)


def _as_in_example(layout: Layout, example: Shape) -> Layout:
    """The example says how a tensor broadcasts, so that an (M,) vector may stand for its (M, 1)."""
    extents = [extent for extent in example if extent != 1]
    if len(layout.shape) == 1 and len(extents) == 1:
        example = tuple(1 if extent == 1 else layout.shape[0] for extent in example)
    elif [extent for extent, _ in layout.squeezed()] != extents and layout.shape != (math.prod(example),):
        return layout
    return layout.reshaped(example) or layout


class Visitor:
    """A traced epilogue, for a `Gemm`'s `epilogue_visitor`. It serves other sizes and types than its examples'."""

    def __init__(self, fn: Any, example_tensors: Mapping[str, Any]) -> None:
        function, self.return_names = read_function(fn)
        self._tracer, name = Tracer[Graph](function), function.__name__
        self._examples = {name: Tensor(example) for name, example in example_tensors.items() if example is not None}
        parameters = inspect.signature(function).parameters
        if _ACCUM not in parameters:
            raise ops.EpilogueError(f"{name} has no parameter called `accum`. That name marks the product of A and B.")
        for parameter in parameters.values():
            if parameter.name not in self._examples and (
                parameter.default is parameter.empty or parameter.name == _ACCUM
            ):
                raise ops.EpilogueError(f"{name} takes {parameter.name!r}. Add an example of it to `example_tensors`.")
        self._parameters = [each for each in parameters if each in self._examples and each != _ACCUM]
        self.accumulator: Shape = self._examples[_ACCUM].shape
        if len(self.accumulator) < 2:
            raise ops.OperandError(f"The example of accum has shape {self.accumulator}. Use (M, N) or (batch, M, N).")
        trace, _ = self._trace(self.accumulator, F32, self.examples(), {})
        for output in self.return_names:
            if output not in self._examples or output == _ACCUM:
                raise ops.EpilogueError(
                    f"{name} returns {output!r}. An output needs a variable of its own, such as D, and an example"
                    " in `example_tensors`."
                )
        self.names = sorted(_operands_of(trace) | set(self.return_names))
        """What a call must provide."""
        str(self)  # It refuses what cannot be fused.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function itself on real tensors, with the vocabulary, as a reference for the kernel."""
        return with_vocabulary(cast(Any, self._tracer.function))(*args, **kwargs)

    def examples(self) -> dict[str, Any]:
        """As numbers and `TensorSpec`s."""
        return {name: tensor.spec if tensor.value is None else tensor.value for name, tensor in self._examples.items()}

    def _invoke(self, values: dict[str, Any]) -> tuple[Any, ...]:
        accum, function = values.pop(ACCUMULATOR), self._tracer.function
        accum.recording.rebinds = True
        try:
            returned = with_vocabulary(cast(Any, function))(accum=accum, **values)
        except NameError as error:
            error.args = (f"{error}. A visitor may use arithmetic and {', '.join(VOCABULARY)}.",)
            raise
        returned = returned if isinstance(returned, tuple) else (returned,)
        if len(returned) != len(self.return_names):
            raise ops.EpilogueError(
                f"{self._tracer.name} returns {len(returned)} values, but its source does not name them. Write"
                " `return D, F`; if it is not in a file, pass its text to `trace`."
            )
        return returned

    def _trace(
        self, accumulator: Shape, dtype: DType, given: Mapping[str, Any], layouts: Mapping[str, Layout | None]
    ) -> tuple[Trace, Graph]:
        def operand(name: str) -> Operand:
            example, item = self._examples[name], given[name]
            if example.is_constant and example.value is not None:
                return Fixed(example.value)
            if is_number(item):
                return operand_like(name, item)
            shape = (layouts.get(name) or example).shape
            return TensorOperand(packed(name, _arithmetic(as_dtype(item.dtype, f"{name}'s dtype")), shape))

        def named(trace: Trace) -> Graph:
            results = (trace.graph.results[label] for label in trace.returned)
            return replace(trace.graph, results=dict(zip(self.return_names, results, strict=True)))

        operands = {name: operand(name) for name in self._parameters}
        operands[ACCUMULATOR] = TensorOperand(packed(ACCUMULATOR, _arithmetic(dtype), accumulator))
        return self._tracer.trace(Invocation(operands, self._invoke), named)

    def bind(
        self, accumulator: Shape, given: Mapping[str, Any], dtype: DType = F32
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        """An epilogue for `ops.Gemm`, and the arguments of its `run` beside A and B. `dtype` is the accumulator's."""
        given = {name: given[name] for name in self.names}
        layouts = {
            name: None if is_number(item) else _as_in_example(layout_of(item), self._examples[name].shape)
            for name, item in given.items()
        }
        trace, graph = self._trace(accumulator, dtype, self.examples() | given, layouts)
        for name in _operands_of(trace) - given.keys():
            raise ops.EpilogueError(
                f"{graph.name} now reads {name!r}, which it did not when it was traced. Trace it again."
            )
        buffers = [name for name in self.return_names if not is_number(given[name])]
        integers = tuple(name for name in buffers if as_dtype(given[name].dtype, f"{name}'s dtype").kind == "int")
        fusion = _fusion(graph, accumulator, tuple(layouts.items()), integers)
        return fusion.epilogue, fusion.arguments(given)

    def __str__(self) -> str:
        epilogue, arguments = self.bind(self.accumulator, self.examples())
        del arguments["out"]
        return str(ops.epilogues.trace(epilogue, ops.TensorSpec(self.accumulator, "f32"), **arguments))


def trace(
    fn: Callable[..., Any] | str,
    example_tensors: Mapping[str, Any],
    *,
    cc: int | None = None,
    element_compute: Any = "f32",
) -> Visitor:
    """Records a function of `accum` and other operands, which returns variables that name its outputs.

    `example_tensors` has a tensor, a `Tensor` or a number for each parameter and each output. A visitor serves
    every `cc`, and computes in f32 unless an operand is f64.
    """
    as_dtype(element_compute, "element_compute")
    if not isinstance(example_tensors, Mapping):
        raise ops.OperandError(f"example_tensors is a {type(example_tensors).__name__}, but must be a dict by name.")
    return Visitor(fn, example_tensors)
