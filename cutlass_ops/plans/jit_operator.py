"""A `jit` function's call as a node of a torch.compile graph, where sizes may be symbols.

The body is traced with the sizes of one example. Its shapes and its conditions are expressions over sizes, so they
can then be evaluated on the symbols; comparing a symbol makes torch.compile guard on the answer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.bodies import Trace
from cutlass_ops.epilogues.body_recorder import Product
from cutlass_ops.epilogues.fitting import buffer_shape
from cutlass_ops.epilogues.graph import Access
from cutlass_ops.epilogues.sizes import ACCUMULATOR, evaluate_size
from cutlass_ops.frameworks.callees import Allocation, Placeholder
from cutlass_ops.plans.annotations import TensorType
from cutlass_ops.plans.conv_checks import CHANNELS_LAST
from cutlass_ops.plans.geometry import read_geometry

Shape = tuple[Any, ...]


def _factor_shape(access: Access, rank: int, shapes: Mapping[str, Shape]) -> Shape:
    assert isinstance(access.source, str)
    source = shapes[access.source]
    return tuple(1 if axis is None else source[axis.dim] // 2 ** len(axis.parts) for axis in access.padded(rank))


def _product_shape(product: Product, shapes: Mapping[str, Shape]) -> Shape:
    a, b = _factor_shape(*product.a, shapes), _factor_shape(*product.b, shapes)
    if product.window is None:
        pairs = itertools.zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1)
        return (*reversed([right if left == 1 else left for left, right in pairs]), a[-2], b[-1])
    (images, *sides, _), (filters, *taps, _) = ([shape[dim] for dim in CHANNELS_LAST] for shape in (a, b))
    stride, padding, dilation, *_ = read_geometry(*product.window, None)  # type: ignore[call-arg]
    if padding != "same":
        axes = zip(sides, taps, stride, (0, 0) if isinstance(padding, str) else padding, dilation, strict=True)
        sides = [(side + 2 * pad - (count - 1) * gap - 1) // step + 1 for side, count, step, pad, gap in axes]
    return (images, *sides, filters)


def _guard(trace: Trace, shapes: Mapping[str, Shape], constants: Iterable[Any]) -> None:
    """Ties the graph to the sizes for which the body would be traced again."""
    for size in (*constants, *(evaluate_size(size, shapes) for size, _ in trace.graph.guards)):
        int(size)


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
    trace: Trace, objects: Mapping[str, Any], types: Mapping[str, TensorType], outputs: Sequence[View]
) -> dict[str, Allocation]:
    """The results that are not among the arguments. `outputs` has their buffers for the example's sizes."""
    tensors = {name: item.tensor for name, item in objects.items() if isinstance(item, Placeholder)}
    shapes: dict[str, Shape] = {name: tuple(each.shape) for name, each in {**tensors, **trace.made}.items()}
    graph = trace.graph
    if trace.product is None:
        shapes[ACCUMULATOR] = tuple(evaluate_size(size, shapes) for size in graph.outputs[0].extents)
    else:
        shapes[ACCUMULATOR] = _product_shape(trace.product, shapes)
    _guard(trace, shapes, _constant_sizes(types, tensors))

    dtypes, found = {view.buffer: view.dtype for view in outputs}, {}
    for output in graph.outputs:
        if output.name not in trace.written:
            shape, order = buffer_shape(output, shapes[ACCUMULATOR]), list(range(len(output.dims)))
            if graph.axes is not None:  # Channels-last, as in an eager call.
                order.sort(key=[-1 if dim is None else dim for dim in output.dims].__getitem__)
            found[output.name] = Allocation(shape, _strides(shape, order), dtypes[output.name])
    return found
