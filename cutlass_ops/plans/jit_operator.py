"""A `jit` function's call as a node of a torch.compile graph, where sizes may be symbols.

The body is traced with the sizes of one example. Its shapes and its conditions are expressions over sizes, so they
can then be evaluated on the symbols; comparing a symbol makes torch.compile guard on the answer.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from cutlass_ops.arguments.expressions import evaluate
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.fitting import buffer_shape
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.frameworks.callees import Allocation, Placeholder
from cutlass_ops.plans.annotations import TensorType

Shape = tuple[Any, ...]


def _constant_sizes(types: Mapping[str, TensorType], tensors: Mapping[str, Any]) -> Iterable[Any]:
    for name in types.keys() & tensors.keys():
        wanted, tensor = types[name], tensors[name]
        for size, value in zip(
            (*wanted.shape, *(wanted.strides or ())), (*tensor.shape, *tensor.stride()), strict=False
        ):
            if not getattr(size, "is_dynamic", True):
                yield value


def _strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Packed, with the axes in `order` from the outermost."""
    strides, step = {}, 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides[dim] for dim in range(len(shape)))


def allocations(
    trace: Trace, epilogue: Epilogue, objects: Mapping[str, Any], types: Mapping[str, TensorType]
) -> dict[str, Allocation]:
    """The results that are not among the arguments. It ties the graph to the sizes that the trace holds for."""
    tensors = {name: item.tensor for name, item in objects.items() if isinstance(item, Placeholder)}
    known = {**objects, **{name: SimpleNamespace(shape=t.shape, strides=t.stride()) for name, t in tensors.items()}}
    known |= {name: spec.view(name, {}) for name, spec in trace.made.items()}
    for size in _constant_sizes(types, tensors):
        int(size)
    for guard, value in trace.guards.items():
        type(value)(evaluate(guard, known))

    sizes = epilogue.factors.shape if epilogue.factors else epilogue.outputs[0].extents
    product, found = tuple(evaluate(size, known) for size in sizes), {}
    for output in epilogue.outputs:
        if output.name not in trace.written:
            shape, order = buffer_shape(output, product), list(range(len(output.dims)))
            if epilogue.axes is not None:  # Channels-last, as in an eager call.
                order.sort(key=[-1 if dim is None else dim for dim in output.dims].__getitem__)
            found[output.name] = Allocation(shape, _strides(shape, order), output.dtype)
    return found
