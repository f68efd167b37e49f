"""`trace`, and the visitor that it returns."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.compat.backend.evt import Tensor
from cutlass_ops.compat.epilogue.evt_ops import VOCABULARY
from cutlass_ops.compat.epilogue.fusing import Fusion
from cutlass_ops.compat.epilogue.source import read_function
from cutlass_ops.compat.epilogue.values import ACCUMULATOR, Applied, Operand, Value
from cutlass_ops.compat.layouts import Layout, Shape
from cutlass_ops.compat.tensors import is_number, layout_of


def _record(function: Callable[..., Any], examples: Mapping[str, Tensor]) -> tuple[Any, ...]:
    parameters, name = inspect.signature(function).parameters, function.__name__
    if ACCUMULATOR not in parameters:
        raise ops.EpilogueError(f"{name} has no parameter called `accum`. That name marks the product of A and B.")
    for parameter in parameters.values():
        if parameter.name not in examples and (parameter.default is parameter.empty or parameter.name == ACCUMULATOR):
            raise ops.EpilogueError(f"{name} takes {parameter.name!r}. Add an example of it to `example_tensors`.")
    operands = {
        key: example.value if example.is_constant and example.value is not None else Operand(key)
        for key, example in examples.items()
        if key in parameters
    }
    try:
        returned = function(**operands)
    except Exception as error:
        advice = f". A visitor may use arithmetic and {', '.join(VOCABULARY)}." * (not isinstance(error, ops.Error))
        raise ops.EpilogueError(f"Tracing {name} failed: {error}{advice}") from error
    return returned if isinstance(returned, tuple) else (returned,)


def _operands_in(values: list[Any]) -> set[str]:
    seen: set[Value] = set()
    while values:
        if isinstance(value := values.pop(), Value) and value not in seen:
            seen.add(value)
            values += value.inputs if isinstance(value, Applied) else [getattr(value, "source", None)]
    return {value.name for value in seen if isinstance(value, Operand)}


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
        self._name = function.__name__
        self._examples = {name: Tensor(example) for name, example in example_tensors.items() if example is not None}
        returned = _record(function, self._examples)
        if len(returned) != len(self.return_names):
            raise ops.EpilogueError(
                f"{self._name} returns {len(returned)} values, but its source does not name them. Write"
                " `return D, F`; if it is not in a file, pass its text to `trace`."
            )
        self._outputs = dict(zip(self.return_names, returned, strict=True))
        for name in self.return_names:
            if name not in self._examples or name == ACCUMULATOR:
                raise ops.EpilogueError(
                    f"{self._name} returns {name!r}. An output needs a variable of its own, such as D, and an example"
                    " in `example_tensors`."
                )
        self.names = sorted(_operands_in(list(returned)) - {ACCUMULATOR} | set(self.return_names))
        """What a call must provide."""
        self.accumulator: Shape = self._examples[ACCUMULATOR].shape
        if len(self.accumulator) < 2:
            raise ops.OperandError(f"The example of accum has shape {self.accumulator}. Use (M, N) or (batch, M, N).")
        self._fusion = functools.lru_cache(maxsize=256)(self._fuse)

        epilogue, arguments = self.bind(self.accumulator, self.examples())
        del arguments["out"]
        self._graph = ops.epilogues.trace(epilogue, ops.TensorSpec(self.accumulator, "f32"), **arguments)

    def examples(self) -> dict[str, Any]:
        """As numbers and `TensorSpec`s."""
        return {name: tensor.spec if tensor.value is None else tensor.value for name, tensor in self._examples.items()}

    def bind(self, accumulator: Shape, given: Mapping[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
        """An epilogue for `ops.Gemm`, and the arguments of its `run` beside A and B."""
        layouts = tuple(None if is_number(given[name]) else layout_of(given[name]) for name in self.names)
        buffers = [name for name in self.return_names if not is_number(given[name])]
        integers = tuple(name for name in buffers if as_dtype(given[name].dtype, f"{name}'s dtype").kind == "int")
        fusion = self._fusion(accumulator, layouts, integers)
        return fusion.epilogue, fusion.arguments(given)

    def _fuse(self, accumulator: Shape, layouts: tuple[Layout | None, ...], integers: tuple[str, ...]) -> Fusion:
        fitted = {
            name: layout and _as_in_example(layout, self._examples[name].shape)
            for name, layout in zip(self.names, layouts, strict=True)
        }
        return Fusion(self._name, self._outputs, accumulator, fitted, integers)

    def __str__(self) -> str:
        return str(self._graph)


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
