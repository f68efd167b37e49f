"""`@ops.jit`: a plain function of tensors, traced to one plan."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError, OperandError, UnsupportedError
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.emitter.tile import Tile
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.flattening import flatten
from cutlass_ops.epilogues.recording import is_tracing, jit_recording
from cutlass_ops.epilogues.tracer import Fixed, Invocation, Trace, Tracer, tensor_stand_in
from cutlass_ops.frameworks.callees import Placeholder, Site, is_in_graph, register
from cutlass_ops.plans.annotations import check_call
from cutlass_ops.plans.body_binding import bind_elementwise
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.conv_checks import ConversionWarning
from cutlass_ops.plans.jit_arguments import JitExtras, Parameters, Pointer, objects_in, pointed_at, weakly
from cutlass_ops.plans.jit_operator import allocations
from cutlass_ops.plans.jit_products import bind_product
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
    recording = jit_recording("`make_tensor`")
    if not isinstance(pointer, Pointer):
        raise OperandError(f"`make_tensor` takes a parameter that is annotated `ops.ptr`, but got {pointer!r}.")
    spec = TensorSpec(shape, dtype, strides)  # type: ignore[arg-type]
    if spec.names:
        raise OperandError(f"`make_tensor` needs numbers for its sizes, but got the name {spec.names[0]!r}.")
    if recording.made.setdefault(pointer.name, spec) != spec:
        raise EpilogueError(f"{pointer.name} was already made a tensor of another shape. Pass the address twice.")
    if pointer.name not in recording.tensors:
        tensor_stand_in(recording, spec.view(pointer.name, {}))
    return recording.tensors[pointer.name]


def use_tile(tile: Tile) -> None:
    """In a `jit` function: the tile of its product, in place of the decorator's or the library's."""
    recording = jit_recording("`use_tile`")
    if not isinstance(tile, Tile):
        raise OperandError(f"tile is {tile!r}, but must be a Tile, such as `Tile(128, 128, 64)`.")
    recording.tile = tile


class Jit(Plan):
    """A function under `@ops.jit`. Call it as you would have, and with `stream=` if you like."""

    _kind = "jit"

    def __init__(self, function: Callable[..., Any], options: Options, verbose: bool) -> None:
        super().__init__(options)
        if not callable(function):
            raise EpilogueError(f"{function!r} was given in place of a function.")
        self._tracer = Tracer[Epilogue](function)
        self._parameters = Parameters(self._tracer)
        self._verbose, self._warning = verbose, ConversionWarning()
        self._key = register(self, self._tracer.name)
        functools.update_wrapper(self, function, updated=())

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a function is, by its name, if it has taken its function's."""
        module: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name
        return object.__new__, (Jit,), (self._tracer.function, self._options, self._verbose)

    def __setstate__(self, state: Any) -> None:
        Jit.__init__(self, *state)

    def __call__(self, /, *args: Any, stream: Any = None, **kwargs: Any) -> Any:
        """Queues the kernel on the stream, and does not wait."""
        if is_in_graph():
            from cutlass_ops.frameworks.torch_graphs import call_in_graph

            return call_in_graph(self._key, args, kwargs, stream)
        if is_tracing():  # As a helper of another one
            return self._tracer.function(*args, **kwargs)
        objects, extras = self._parameters.gather(args, kwargs)
        return self._run(objects, stream, extras.key, extras)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        # torch.compile cannot make a bound method.
        return functools.partial(self.__call__, instance) if is_in_graph() else types.MethodType(self, instance)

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
        objects, extras = self._parameters.gather_in_graph(args, kwargs)
        specs = {name: item.spec if isinstance(item, Placeholder) else item for name, item in objects.items()}
        operands = self._read(specs, extras)
        (trace, epilogue), _ = self._trace(operands), self._bind(operands)
        allocated = allocations(trace, epilogue, objects, self._parameters.types)
        key, restored = (
            extras.key,
            weakly(extras._replace(results={name: each.dtype for name, each in allocated.items()})),
        )

        def run(real: dict[str, Any]) -> object:
            return self._run(real, None, key, restored())

        return Site(objects, trace.written, allocated, trace.returned, key, run, trace.check)

    def _trace(self, operands: Operands) -> tuple[Trace, Epilogue]:
        extras: JitExtras = operands.extras
        given = {name: value for name, value in extras.constants.items() if type(value) is int} | dict(extras.sizes)
        marked, sizes = check_call(self._parameters.types, operands.views, given)
        results = [name for name in operands.objects if not name.isidentifier()]  # A compiled graph allocates them.
        inputs = operands.without([*extras.pointers, *results])
        traced = replace(inputs, views=inputs.views | marked).traced() | {n: Fixed(Pointer(n)) for n in extras.pointers}
        key = (extras.key, *((name, size) for name, size in sizes.items() if isinstance(size, int)))

        def invoke(values: Mapping[str, Any]) -> Any:
            args, kwargs = self._parameters.arrange(extras, values)
            return self._tracer.function(*args, **kwargs)

        def finish(trace: Trace) -> Epilogue:
            if not trace.graph.results:
                raise self._tracer.refuse(
                    f"{trace.graph.name} has no result. Return a value, or write `out[...] = value`."
                )
            epilogue = flatten(trace.graph, invocation.values, trace.returns_dict)
            if self._verbose:
                print(f"Specialised {epilogue.name} as {_plan_name(epilogue)} with\n{epilogue}")
            return epilogue

        invocation = Invocation(traced, invoke, key, objects_in(extras.constants), sizes)
        return self._tracer.trace(invocation, finish, operands.traces)

    def _read(self, objects: dict[str, Any], extras: Any) -> Operands:
        """A pointer has a shape only once the body has run."""
        operands = read_operands(objects, extras)
        trace, _ = self._trace(operands)
        for name in extras.pointers:
            operands.views[name] = pointed_at(operands, name, trace.made.get(name))
        return operands

    def _bind(self, operands: Operands) -> Bound:
        (trace, epilogue), declared = self._trace(operands), self._parameters.types
        results = {output.name: output.dtype for output in epilogue.outputs if output.name not in trace.written}
        if operands.extras.results not in (None, results):
            raise OperandError(
                f"A value that {epilogue.name} reads has changed its results since its caller was compiled. Pass that"
                " value as an argument, or compile the caller again."
            )
        if epilogue.factors is None:
            if trace.tile or self._options.config.tile:
                raise UnsupportedError(f"{epilogue.name} has no product, and so no tile. Leave it out.")
            bound = bind_elementwise(trace, epilogue, operands, {name: name for name in trace.written})
        else:
            for load, _ in (epilogue.factors.a, epilogue.factors.b):
                if load.source in trace.written:
                    raise OperandError(
                        f"{epilogue.name} writes {load.source}, which its product reads. Write another buffer."
                    )
            views = {
                n: replace(v, dtype=(n in declared and declared[n].dtype) or v.dtype) for n, v in operands.views.items()
            }
            bound = bind_product(trace, epilogue, replace(operands, views=views), self._options, self._warning)
        return replace(bound, keeps_outputs=True, apart=bound.apart | trace.apart)


def _plan_name(epilogue: Epilogue) -> str:
    return "Elementwise" if epilogue.factors is None else "Gemm" if epilogue.factors.window is None else "Conv2d"


def jit(function: Callable[..., Any] | None = None, /, *, verbose: bool = False, **options: Any) -> Any:
    """Makes a function of tensors one kernel: a `Gemm`, a `Conv2d` or an `Elementwise`, by what its body holds.

    `verbose` prints each new specialisation. The other keywords are a plan's. docs/jit.md has the rules.
    """
    for name in options.keys() - _OPTIONS:
        raise OperandError(f"`jit` has no option {name!r}. It takes verbose, {', '.join(_OPTIONS)}.")
    decorate = functools.partial(Jit, options=read_options(options), verbose=verbose)
    return decorate if function is None else decorate(function)
