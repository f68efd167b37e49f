"""`@ops.jit`: a plain function of tensors, traced to one plan."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.epilogues.bodies import Body, Specialisation, Trace
from cutlass_ops.epilogues.body_recorder import Pointer, current_recorder, is_tracing
from cutlass_ops.epilogues.traces import Operand
from cutlass_ops.epilogues.values import TracedDType
from cutlass_ops.frameworks.callees import Placeholder, Site, is_in_graph, register
from cutlass_ops.plans.annotations import check_call
from cutlass_ops.plans.body_binding import bind_elementwise, traced_operands
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.conv_checks import ConversionWarning
from cutlass_ops.plans.jit_arguments import Form, Parameters, pointed_at
from cutlass_ops.plans.jit_operator import allocations
from cutlass_ops.plans.jit_products import bind_product, measure
from cutlass_ops.plans.operands import Gathered, Operands, read_operands
from cutlass_ops.plans.options import Options, read_options
from cutlass_ops.plans.plan import Plan
from cutlass_ops.plans.program import Program, par_compile

_OPTIONS = (
    *("element_accumulator", "allow_tf32", "fast_accum", "arch", "api", "tile"),
    *("scheduler", "split_k", "deterministic"),
)


def make_tensor(pointer: Any, shape: Iterable[Any], dtype: Any, strides: Iterable[Any] | None = None) -> Any:
    """In a `jit` function: the tensor at a parameter that is annotated `ops.ptr`. Strides count elements."""
    recorder = current_recorder("`make_tensor`")
    if not isinstance(pointer, Pointer):
        raise OperandError(f"`make_tensor` takes a parameter that is annotated `ops.ptr`, but got {pointer!r}.")
    spec = TensorSpec(shape, dtype.element if isinstance(dtype, TracedDType) else dtype, strides)  # type: ignore[arg-type]
    if spec.names:
        raise OperandError(f"`make_tensor` needs numbers for its sizes, but got the name {spec.names[0]!r}.")
    return recorder.make_tensor(pointer, spec)


def use_tile(tile: Tile) -> None:
    """In a `jit` function: the tile of its product, in place of the decorator's or the library's."""
    recorder = current_recorder("`use_tile`")
    if not isinstance(tile, Tile):
        raise OperandError(f"tile is {tile!r}, but must be a Tile, such as `Tile(128, 128, 64)`.")
    recorder.tile = tile


class Jit(Plan):
    """A function under `@ops.jit`. Call it as you would have, and with `stream=` if you like."""

    _kind = "jit"

    def __init__(self, function: Callable[..., Any], options: Options, verbose: bool) -> None:
        super().__init__(options)
        self._body = Body(function, functools.partial(measure, options))
        self._parameters = Parameters(self._body.traces)
        self._verbose, self._warning = verbose, ConversionWarning()
        self._shown: weakref.WeakSet[Trace] = weakref.WeakSet()
        self._key = register(self, self._body.traces.name)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, stream: Any = None, **kwargs: Any) -> Any:
        """Queues the kernel on the stream, and does not wait."""
        if is_in_graph():
            from cutlass_ops.frameworks.torch_graphs import call_in_graph

            return call_in_graph(self._key, args, kwargs, stream)
        if is_tracing():  # As a helper of another one
            return self._body.traces.described(*args, **kwargs)
        objects, form = self._parameters.gather(args, kwargs)
        return self._run(objects, stream, form)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def par_compile(self, calls: Iterable[Mapping[str, Any]], workers: int | None = None) -> list[Program]:
        """Builds many specialisations at once. Each dict has keywords for `lower`."""
        listed = list(calls)
        if not all(isinstance(call, Mapping) for call in listed):
            raise OperandError(f"calls is {calls!r}, but must be a list of dicts, each with the keywords of `lower`.")
        return par_compile([self.lower(**call) for call in listed], workers)

    def _gather(self, /, *args: Any, **kwargs: Any) -> Gathered:
        return self._parameters.gather_with_sizes(args, kwargs)

    def _site(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Site:
        """This call in a torch.compile graph, with placeholders for its tensors."""
        objects, form = self._parameters.gather_in_graph(args, kwargs)
        specs = {name: item.spec if isinstance(item, Placeholder) else item for name, item in objects.items()}
        operands = self._read(specs, form)
        trace = self._trace(operands)
        allocated = allocations(trace, objects, self._parameters.types, self._bind(operands).outputs)
        return Site(objects, trace.written, allocated, trace.returned, form, lambda real: self._run(real, None, form))

    def _trace(self, operands: Operands) -> Trace:
        form: Form = operands.form
        given = {name: value for name, kind, value in (*form.constants, *form.sizes) if kind is int}
        marked, sizes = check_call(self._parameters.types, operands.views, given)
        results = [name for name in operands.objects if not name.isidentifier()]  # A compiled graph allocates them.
        traced: dict[str, Operand] = {**traced_operands(operands.without([*form.pointers, *results])), **marked}
        key = (form.constants, form.pointers, *((name, size) for name, size in sizes.items() if isinstance(size, int)))
        arrange = functools.partial(self._parameters.arrange, form)
        return self._body.trace(traced, Specialisation(key, arrange, form.pointers, sizes))

    def _read(self, objects: dict[str, Any], form: Hashable) -> Operands:
        """A pointer has a shape only once the body has run."""
        operands = read_operands(objects, form)
        trace = self._trace(operands)
        if self._verbose and trace not in self._shown:
            self._shown.add(trace)
            print(f"Specialised {trace.graph.name} as {_plan_name(trace)} with\n{trace.graph}")
        for name in operands.form.pointers:
            operands.views[name] = pointed_at(operands, name, trace.made.get(name))
        return operands

    def _bind(self, operands: Operands) -> Bound:
        trace, declared = self._trace(operands), self._parameters.types
        views = {
            n: replace(v, dtype=(n in declared and declared[n].dtype) or v.dtype) for n, v in operands.views.items()
        }
        if trace.product is None:
            if trace.tile or self._options.choices.tile:
                raise UnsupportedError(f"{trace.graph.name} has no product, and so no tile. Leave it out.")
            bound = bind_elementwise(trace, operands, {name: name for name in trace.written})
        else:
            for access, _ in (trace.product.a, trace.product.b):
                if access.source in trace.written:
                    raise OperandError(
                        f"{trace.graph.name} writes {access.source}, which its product reads. Write another buffer."
                    )
            bound = bind_product(trace, replace(operands, views=views), self._options, self._warning)
        return replace(bound, keeps_outputs=True)


def _plan_name(trace: Trace) -> str:
    return "Elementwise" if trace.product is None else "Gemm" if trace.product.window is None else "Conv2d"


def jit(function: Callable[..., Any] | None = None, /, *, verbose: bool = False, **options: Any) -> Any:
    """Makes a function of tensors one kernel: a `Gemm`, a `Conv2d` or an `Elementwise`, by what its body holds.

    `verbose` prints each new specialisation. The other keywords are a plan's. docs/jit.md has the rules.
    """
    for name in options.keys() - _OPTIONS:
        raise OperandError(f"`jit` has no option {name!r}. It takes verbose, {', '.join(_OPTIONS)}.")
    decorate = functools.partial(Jit, options=read_options(options), verbose=verbose)
    return decorate if function is None else decorate(function)
