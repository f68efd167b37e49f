"""The layers' two passes as `torch.library` operators on matrices, which is all that torch.compile sees of them.

Their arguments say all that there is to say of a layer, so a graph that holds them means the same in every process.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.api.jit import Jit, with_gradients
from cutlass_ops.api.jit_arguments import JitExtras
from cutlass_ops.api.jit_gradients import BackwardPlan
from cutlass_ops.api.program import Program
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import OPERATORS, evaluate, folding
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.frameworks.callees import needing_gradients
from cutlass_ops.frameworks.torch_autograd import refuse_second_derivative
from cutlass_ops.frameworks.torch_compile import call_in_graph, example_size
from cutlass_ops.frameworks.torch_operators import define
from cutlass_ops.pytorch.activations import read_activation
from cutlass_ops.pytorch.layers import Layer, allows_tf32, layer

COLLECTOR: ContextVar[Callable[[Callable[..., Iterable[Program]], Any], None] | None] = ContextVar(
    "collector", default=None
)
"""It gets what lowers a call on tensors without data, and those."""

_LAYER = "str kind, str activation, float[] settings, bool[] given, bool[] wanted"
"""Which of the layer's tensors are not None, and which of those need gradients."""
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


class _Call(NamedTuple):
    """The operators' first arguments."""

    kind: str
    activation: str
    settings: Sequence[float]
    given: Sequence[bool]
    wanted: Sequence[bool]

    def bound(self, tensors: Sequence[Any], like: Tensor) -> tuple[Layer, dict[str, Any], JitExtras]:
        function, each = (
            layer(self.kind, self.activation, tuple(map(float, self.settings)), allows_tf32(like)),
            iter(tensors),
        )
        return function, *function.named([next(each) if is_given else None for is_given in self.given], self.wanted)

    def backward(self, shapes: Iterable[Sequence[Any]], like: Tensor) -> tuple[BackwardPlan, list[str]]:
        """With the tensors' names. What it reads depends on no size."""
        specs = [TensorSpec([*map(example_size, shape)], like.dtype) for shape in shapes]
        function, objects, extras = self.bound(specs, like)
        return function._passes(objects, extras)[1], [*objects]


def _layer(*args: Any) -> list[Tensor]:
    """The result, and then the saved values."""
    function, objects, extras = _Call(*args[:-1]).bound(args[-1], args[-1][0])
    found = function._run(objects, None, extras.key, extras)
    return [*found[0].values()] if extras.differentiated else [found]


def _lowered(function: Jit, extras: JitExtras, given: dict[str, Any]) -> list[Program]:
    if extras.differentiated:
        return function._lower_passes(given, extras)
    return [function._lower(function._read(given, extras))]


def _layer_without_data(*args: Any) -> list[Tensor]:
    call, tensors = _Call(*args[:-1]), args[-1]
    function, objects, extras = call.bound(tensors, tensors[0])
    specs = {name: TensorSpec([*map(example_size, each.shape)], each.dtype) for name, each in objects.items()}
    trace, _ = function._trace(function._read(specs, extras))
    graph = function._passes(specs, extras)[1].forward_graph if extras.differentiated else trace.graph

    if (collect := COLLECTOR.get()) is not None:
        collect(partial(_lowered, function, extras), objects)
    # All of a layer's extents that could broadcast are equal, and comparing a symbol would tie the graph to the answer.
    size = folding(
        partial(evaluate, operands=objects),
        lambda node, *sizes: sizes[0] if node.op == "broadcast" else OPERATORS[node.op](*sizes),
    )
    nodes = (graph.nodes[index] for index in graph.results.values())
    return [tensors[0].new_empty([*map(size, node.shape)], dtype=getattr(torch, node.dtype.name)) for node in nodes]


def _shapes(ranks: Sequence[int], sizes: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [tuple(sizes[end - rank : end]) for rank, end in zip(ranks, itertools.accumulate(ranks), strict=True)]


def _layer_backward(*args: Any) -> list[Tensor]:
    call, (ranks, sizes, kept, gradient) = _Call(*args[:-4]), args[-4:]
    plan, names = call.backward(shapes := _shapes(ranks, sizes), gradient)
    unread = tuple((name, shape) for name, shape in zip(names, shapes, strict=True) if name not in plan.reads)
    found = plan.run(dict(zip(sorted(plan.reads), kept, strict=True)), unread, {plan.results[0]: gradient}, False)
    pairs = itertools.compress(zip(names, shapes, strict=True), call.wanted)
    return [found[name] if name in found else gradient.new_zeros(shape) for name, shape in pairs]


def _layer_backward_without_data(*args: Any) -> list[Tensor]:
    ranks, sizes, _, gradient = args[-4:]
    return [gradient.new_empty(shape) for shape in itertools.compress(_shapes(ranks, sizes), _Call(*args[:-4]).wanted)]


_FORWARD = define("layer", f"({_LAYER}, Tensor[] tensors) -> Tensor[]", _layer, _layer_without_data)
_BACKWARD = define(
    "layer_backward",
    f"({_LAYER}, int[] ranks, SymInt[] sizes, Tensor[] kept, Tensor gradient) -> Tensor[]",
    _layer_backward,
    _layer_backward_without_data,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call, tensors = _Call(*inputs[:-1]), inputs[-1]
    if any(each.requires_grad and not is_wanted for each, is_wanted in zip(tensors, call.wanted, strict=True)):
        raise OperandError("The operator `layer` got a tensor that requires a gradient, and is not among the `wanted`.")
    ctx.call, ctx.shapes = call, [each.shape for each in tensors]
    plan, names = call.backward(ctx.shapes, tensors[0])
    every = dict(zip((*names, *plan.forward_graph.results), (*tensors, *output), strict=True))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(every[name] for name in sorted(plan.reads)))


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivative("A fused layer")
    call, ranks, sizes = ctx.call, [*map(len, ctx.shapes)], [size for shape in ctx.shapes for size in shape]
    found = iter(() if gradients[0] is None else _BACKWARD(*call, ranks, sizes, [*ctx.saved_tensors], gradients[0]))
    # PyTorch takes an empty list for one of tensors.
    return (
        None,
        None,
        None if call.settings else [],
        None,
        None,
        [next(found, None) if each else None for each in call.wanted],
    )


torch.library.register_autograd(_FORWARD, _backward, setup_context=_setup_context)


def is_watched(tensors: Sequence[Any]) -> bool:
    """By a compiler, a tensor subclass or a dispatch mode."""
    if torch.compiler.is_compiling() or tensors[0].is_meta or torch._C._len_torch_dispatch_stack():
        return True
    return any(type(tensor) not in _PLAIN_TYPES for tensor in tensors)


def run_jit(function: Jit, *args: Any) -> Any:
    """For a layer that needs no operator of its own. Tensors without data go through that of every `jit` function."""
    if torch.compiler.is_compiling() or not is_watched([each for each in args if isinstance(each, Tensor)]):
        return function(*args)
    if (collect := COLLECTOR.get()) is not None:
        objects, extras = function._gather(*args)
        wanted = needing_gradients(objects)
        collect(partial(_lowered, function, with_gradients(extras, wanted) if wanted else extras), objects)
    return call_in_graph(function._key, args, {}, None)


def run_layer(kind: str, activation: Any, x: Tensor, *parameters: Tensor | None) -> Tensor:
    """On tensors of any rank: directly where nothing has to see it, and else through the operator."""
    (name, settings), rank = read_activation(activation, x.dtype), x.ndim
    tensors = (x if rank == 2 else x.flatten(0, -2) if rank > 2 else x[None], *parameters)
    try:
        if is_watched(tensors):
            given = [each for each in tensors if each is not None]
            wanted = [each.requires_grad and torch.is_grad_enabled() for each in given]
            result = _FORWARD(kind, name, settings, [each is not None for each in tensors], wanted, given)[0]
        else:
            result = layer(kind, name, tuple(settings), allows_tf32(x))(*tensors)
    except OperandError:
        if x.is_cpu:  # The plan offers NumPy.
            raise OperandError("x is not on a GPU. Move the model and its input there, with `.cuda()`.") from None
        raise
    return result if rank == 2 else result.view(*x.shape[:-1], result.shape[1])
