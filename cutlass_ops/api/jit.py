"""`@ops.jit`: a plain function of tensors, traced to as few kernels as it can be."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.api.annotations import TensorType, check_call
from cutlass_ops.api.conv import ConversionWarning
from cutlass_ops.api.jit_arguments import JitExtras, Parameters, Pointer, objects_in, pointed_at
from cutlass_ops.api.jit_binding import Body
from cutlass_ops.api.jit_captured import captured_text
from cutlass_ops.api.jit_gradients import BackwardPlan, Differentiable
from cutlass_ops.api.options import Options, read_options
from cutlass_ops.api.plan import Plan
from cutlass_ops.api.program import Program, par_compile
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.emitter.kernels import Tile
from cutlass_ops.epilogues.recording import is_tracing, jit_recording
from cutlass_ops.epilogues.tracer import Fixed, Invocation, Trace, Tracer, tensor_stand_in
from cutlass_ops.frameworks.callees import Placeholder, Site, is_exporting, is_in_graph, needing_gradients, register
from cutlass_ops.lowering.binding import Binding
from cutlass_ops.lowering.operands import Gathered, Operands, read_operands

_OPTIONS = (
    *("element_accumulator", "allow_tf32", "fast_accum", "arch", "api", "tile"),
    *("scheduler", "split_k", "deterministic"),
)

Shape = tuple[Any, ...]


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
    _packs_gradients = False
    """Whether PyTorch is to copy an incoming gradient that is not contiguous, which would need kernels of its own."""

    def __init__(self, function: Callable[..., Any], options: Options, verbose: bool) -> None:
        super().__init__(options)
        if not callable(function):
            raise EpilogueError(f"{function!r} was given in place of a function.")
        self._tracer = Tracer[Body | Differentiable](function)
        self._parameters = Parameters(self._tracer)
        self._declared = {name: each.dtype for name, each in self._parameters.types.items() if each.dtype}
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
        """Queues the kernels on the stream, and does not wait."""
        if not (is_read := is_in_graph()) and is_tracing():  # As a helper of another one
            return self._tracer.function(*args, **kwargs)
        if is_read or is_exporting():
            from cutlass_ops.frameworks.torch_compile import call_in_graph

            return call_in_graph(self._key, args, kwargs, stream)
        objects, extras = self._parameters.gather(args, kwargs)
        if wanted := needing_gradients(objects):
            return self._call_with_gradients(objects, with_gradients(extras, wanted), stream)
        return self._run(objects, stream, extras.key, extras)

    def _call_with_gradients(self, objects: dict[str, Any], extras: JitExtras, stream: Any) -> Any:
        refused = extras.pointers if stream is None else ("stream",)
        return _autograd().call_with_gradients(
            lambda given: self._run(given, None, extras.key, extras), objects, refused
        )

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """`lower(...).compile()`. If an argument requires a gradient, it also builds the two passes of such a call."""
        program, (objects, extras) = self.lower(*args, **kwargs), self._gather(*args, **kwargs)
        wanted = needing_gradients(objects)
        return par_compile([program, *(self._lower_passes(objects, with_gradients(extras, wanted)) if wanted else ())])[
            0
        ]

    def _passes(self, objects: dict[str, Any], extras: JitExtras) -> tuple[Operands, BackwardPlan]:
        operands = self._read(objects, extras)
        _, body = self._trace(operands)
        assert isinstance(body, Differentiable)
        return operands, body.backward.get(operands.views)

    def _lower_passes(self, objects: dict[str, Any], extras: JitExtras) -> list[Program]:
        """With contiguous incoming gradients."""
        operands, backward = self._passes(objects, extras)
        found = {v.buffer: TensorSpec(v.shape, v.dtype, v.strides) for v in self._bind(operands).outputs}
        kept = {
            name: each for name, each in (objects | found).items() if name in backward.reads or name in operands.numbers
        }
        shapes = tuple((name, view.shape) for name, view in operands.views.items() if name not in kept)
        gradients = {name: found[name] for name in backward.differentiable}
        return [self._lower(operands), *([backward.lower(kept, shapes, gradients, False)] if gradients else [])]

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
        tensors = {name: item.tensor for name, item in objects.items() if isinstance(item, Placeholder)}
        if wanted := needing_gradients(tensors):
            extras = with_gradients(extras, wanted)
        facts = {name: (objects[name].type, each.device.index or 0, id(each)) for name, each in tensors.items()}
        operands = self._read(specs, extras._replace(facts=facts))
        (trace, body), binding = self._trace(operands), self._bind(operands)
        answers, backward = (
            body.backward.with_answers(operands.views) if isinstance(body, Differentiable) else ({}, None)
        )
        for size in _constant_sizes(self._parameters.types, tensors):
            int(size)  # Of a symbol, this ties the graph to its value.
        orders = {
            view.buffer: sorted(range(view.rank), key=[-stride for stride in view.strides].__getitem__)
            for view in binding.outputs
            if view.buffer not in trace.written
        }
        passes = None if backward is None else backward.passes
        text = captured_text(trace, answers, passes, self._options, self._declared, extras.pointers, orders)
        objects = {name: item for name, item in objects.items() if name not in operands.fixed}
        return Site(objects, text, trace.returned, trace.check)

    def _trace(self, operands: Operands) -> tuple[Trace, Body | Differentiable]:
        extras: JitExtras = operands.extras
        given = {name: value for name, value in extras.constants.items() if type(value) is int} | dict(extras.sizes)
        marked, sizes = check_call(self._parameters.types, operands.views, given)
        inputs = operands.without(extras.pointers)
        traced = replace(inputs, views=inputs.views | marked).traced() | {n: Fixed(Pointer(n)) for n in extras.pointers}
        key = (extras.key, *((name, size) for name, size in sizes.items() if isinstance(size, int)))

        def invoke(values: Mapping[str, Any]) -> Any:
            args, kwargs = self._parameters.arrange(extras, values)
            return self._tracer.function(*args, **kwargs)

        def finish(trace: Trace) -> Body | Differentiable:
            if not trace.graph.results:
                raise self._tracer.refuse(
                    f"{trace.graph.name} has no result. Return a value, or write `out[...] = value`."
                )
            if extras.differentiated:
                return Differentiable(trace, extras.differentiated, self._options, self._packs_gradients)
            return Body(trace, self._verbose)

        invocation = Invocation(
            traced, invoke, key, objects_in(extras.constants), sizes, None, bool(extras.differentiated)
        )
        return self._tracer.trace(invocation, finish, operands.traces)

    def _read(self, objects: dict[str, Any], extras: Any) -> Operands:
        """A pointer has a shape only once the body has run."""
        operands = read_operands(objects, extras)
        operands.facts.update(extras.facts)
        trace, _ = self._trace(operands)
        for name in extras.pointers:
            operands.views[name] = pointed_at(operands, name, trace.made.get(name))
        return operands

    def _bind(self, operands: Operands) -> Binding:
        _, body = self._trace(operands)
        views = {name: replace(v, dtype=self._declared.get(name, v.dtype)) for name, v in operands.views.items()}
        return body.bind(replace(operands, views=views), self._options, self._warning)


def jit(function: Callable[..., Any] | None = None, /, *, verbose: bool = False, **options: Any) -> Any:
    """Fuses a function of tensors: each product with all that its epilogue can hold, and the rest in other kernels.

    `verbose` prints each new specialisation. The other keywords are a plan's. docs/jit.md has the rules.
    """
    for name in options.keys() - _OPTIONS:
        raise OperandError(f"`jit` has no option {name!r}. It takes verbose, {', '.join(_OPTIONS)}.")
    decorate = functools.partial(Jit, options=read_options(options), verbose=verbose)
    return decorate if function is None else decorate(function)


def with_gradients(extras: JitExtras, wanted: tuple[str, ...]) -> JitExtras:
    return JitExtras(extras.constants, extras.pointers, (extras.key, wanted), extras.sizes, wanted)


@functools.cache
def _autograd() -> Any:
    """It imports torch, and an import statement would take a microsecond of every call."""
    from cutlass_ops.frameworks import torch_autograd

    return torch_autograd


def _constant_sizes(types: Mapping[str, TensorType], tensors: Mapping[str, Any]) -> Iterable[Any]:
    for name in types.keys() & tensors.keys():
        wanted, tensor = types[name], tensors[name]
        for size, value in zip(
            (*wanted.shape, *(wanted.strides or ())), (*tensor.shape, *tensor.stride()), strict=False
        ):
            if not getattr(size, "is_dynamic", True):
                yield value
