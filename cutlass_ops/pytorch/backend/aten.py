"""What the backend needs to know of the nodes of a functional ATen graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_ops.frameworks.torch_compile import example_size

PRODUCTS = ("mm", "addmm", "convolution")
RESHAPES = ("view", "reshape", "_unsafe_view")
CAST = "convert_element_type"
CONSTANTS = ("full", "scalar_tensor")
NARROW_FLOATS = (torch.float16, torch.bfloat16)

_TYPES = (*NARROW_FLOATS, torch.float32, torch.bool)
_ELEMENT_WISE = frozenset(
    """add sub mul div neg abs pow reciprocal sqrt rsqrt exp exp2 expm1 log log1p erf tanh sin cos sigmoid silu relu
    maximum minimum clamp_min clamp_max where lt le gt ge eq ne logical_and logical_or logical_not isnan isinf
    clone alias convert_element_type""".split()  # noqa: SIM905
)
"""The tracer has these with ATen's own arguments."""


def name_of(node: Node) -> str:
    """Without the overload. Operators other than PyTorch's own keep their namespace."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return getattr(node.target, "__name__", node.op)
    if node.target is torch.ops.aten.view.dtype:  # It is no reshape.
        return "bitcast"
    return node.target._schema.name.removeprefix("aten::").removeprefix("prims::")


def value_of(node: Node) -> Any:
    """A tensor without data, if the node is one."""
    return node.meta.get("val")


def on_meta(node: Node) -> torch.Tensor:
    """Its value with plain numbers for sizes: those of the call that is being compiled."""
    tensor = value_of(node)
    shape, strides = ([*map(example_size, each)] for each in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def is_equal(a: Any, b: Any) -> bool:
    """For all the sizes that the graph serves."""
    return statically_known_true(a == b)


def is_same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_equal, a, b))


def fixed(size: Any) -> int | None:
    """None if it is dynamic."""
    return size if isinstance(size, int) else int(size) if size.node.expr.is_number else None


def has_even_rows(tensor: Any) -> bool:
    """Whether its leading axes merge without a copy."""
    axes = [pair for pair in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True) if not is_equal(pair[0], 1)]
    return all(is_equal(outer, size * inner) for (_, outer), (size, inner) in itertools.pairwise(axes))


def is_channels_last(node: Node) -> bool:
    tensor, step = value_of(node), 1
    for dim in (1, 3, 2, 0):
        if not (is_equal(tensor.shape[dim], 1) or is_equal(tensor.stride(dim), step)):
            return False
        step = step * tensor.shape[dim]
    return True


def is_element_wise(node: Node) -> bool:
    """And within what an epilogue computes as Inductor would."""
    if name_of(node) not in _ELEMENT_WISE or node.kwargs.keys() - {"alpha", "memory_format"}:
        return False
    values = [*map(value_of, (node, *node.all_input_nodes))]
    return all(torch.is_tensor(each) and each.dtype in _TYPES and each.device == values[0].device for each in values)


def is_widening(node: Node) -> bool:
    """Or a copy. Neither is worth storing."""
    if name_of(node) not in (CAST, "clone", "alias") or not is_element_wise(node):
        return False
    before, after = value_of(node.args[0]).dtype, value_of(node).dtype
    return after in (before, torch.float32)


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or name_of(node) in (*RESHAPES, "getitem")


def is_stored(node: Node) -> bool:
    """Whether Inductor would write it to memory in any case, for a library's kernel or as a result."""
    for user in node.users:
        name = name_of(user)
        if user.op == "output" or name in (*PRODUCTS, "bmm", "convolution_backward") or "attention" in name:
            return True
        if "::" in name or ((is_view(user) or name == "clone") and is_stored(user)):
            return True
    return False


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
