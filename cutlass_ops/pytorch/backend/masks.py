"""Takes out of an attention, in Dynamo's graph, a mask that has one value for each query.

Some releases of transformers make one under `torch.compile` for a model that was given no mask. PyTorch's fused kernels
refuse it for its stride of 0, and the attention would then hold all its scores in f32. Other masks stay as they are,
since PyTorch's kernels disagree about a row that is wholly masked.
"""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from cutlass_ops.pytorch.backend.aten import is_equal
from cutlass_ops.pytorch.backend.losses import example_of

_PLACE, _NAME = 3, "attn_mask"


def _mask_of(attention: Node) -> Node | None:
    return attention.args[_PLACE] if len(attention.args) > _PLACE else attention.kwargs.get(_NAME)


def find_masked(graph: Graph) -> list[Node]:
    """The attentions with such a mask."""
    every = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    masks = {node: example_of(mask) for node in every if (mask := _mask_of(node))}
    return [
        node
        for node, mask in masks.items()
        if type(mask) is torch._subclasses.FakeTensor and mask.dtype is torch.bool and is_equal(mask.stride(-1), 0)
    ]


def lift_mask(attention: Node) -> None:
    """A query that attends to nothing gets zeros, as it would have."""
    graph, mask, users = attention.graph, _mask_of(attention), [*attention.users]
    attention.update_arg(_PLACE, None) if len(attention.args) > _PLACE else attention.update_kwarg(_NAME, None)
    with graph.inserting_before(attention.next):
        column = graph.call_function(operator.getitem, (mask, (..., slice(1))))
        filled = graph.call_method("masked_fill", (attention, graph.call_method("logical_not", (column,)), 0))
        result = graph.call_method("contiguous", (filled,))
    result.meta.update(attention.meta)
    for user in users:
        user.replace_input_with(attention, result)
