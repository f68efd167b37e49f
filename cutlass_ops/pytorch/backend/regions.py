"""Finds, for each product of an ATen graph, the nodes that its epilogue could compute.

Such a node has the product's rows and columns, whatever reshapes lie between. It joins the latest product that it
depends on, and only if all else that it reads comes from earlier ones. So no two regions wait for each other.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.fx import Graph, Node

from cutlass_ops.pytorch.backend.aten import (
    CAST,
    NARROW_FLOATS,
    PRODUCTS,
    RESHAPES,
    fixed,
    has_even_rows,
    is_channels_last,
    is_element_wise,
    is_equal,
    is_mutation,
    is_same_shape,
    name_of,
    value_of,
)

Spread = Literal["scalar", "columns", "rows", "all"]
"""What an operand has a value for each of."""

_CHANNELS = 64
"""Our convolutions take that many at a step."""
_AS_STRIDED = torch.ops.aten.as_strided.default


@dataclass(eq=False)
class Region:
    products: list[Node]
    """One, or the two of a gated layer."""
    time: int
    members: dict[Node, list[Any]] = field(default_factory=dict)
    """In the graph's order, each with its leading sizes as `reshape` takes them."""

    @property
    def is_convolution(self) -> bool:
        return name_of(self.products[0]) == "convolution"


def factors_of(product: Node) -> tuple[Node, Node, Node | None]:
    """With any bias."""
    name, args = name_of(product), product.args
    return (*args[1:3], args[0]) if name == "addmm" else (*args[:2], args[2] if name == "convolution" else None)  # type: ignore[return-value]


def spread_of(operand: Node, user: Node, is_convolution: bool) -> Spread | None:
    """None if it is no matrix, vector or number beside a product."""
    tensor, shape = value_of(operand), value_of(user).shape
    padded, axis = (*[1] * (len(shape) - tensor.ndim), *tensor.shape), 1 if is_convolution else len(shape) - 1
    if all(is_equal(size, 1) for dim, size in enumerate(padded) if dim != axis):
        return "scalar" if not padded or is_equal(padded[axis], 1) else "columns"
    if is_convolution:
        return "all" if is_same_shape(tensor.shape, shape) else None
    if not is_same_shape(padded[:-1], shape[:-1]) or not has_even_rows(tensor):
        return None
    return "rows" if is_equal(padded[-1], 1) else "all"


def half_of(node: Node) -> tuple[Node, int] | None:
    """The value whose columns it is one half of, and which half."""
    name, is_item = name_of(node), name_of(node) == "getitem"
    cut = node.args[0] if is_item else node
    if name not in ("getitem", "slice") or (is_item and name_of(cut) not in ("split", "split_with_sizes")):
        return None
    whole, part = value_of(cut.args[0]), value_of(node)
    if not is_same_shape(whole.shape, (*part.shape[:-1], 2 * part.shape[-1])) or not is_same_shape(
        part.stride(), whole.stride()
    ):
        return None
    start = part.storage_offset() - whole.storage_offset()
    return next(((cut.args[0], number) for number in (0, 1) if is_equal(start, number * part.shape[-1])), None)


def is_column_sum(node: Node) -> bool:
    if node.target is not torch.ops.aten.sum.dim_IntList or not node.args[1]:
        return False
    summed = value_of(node.args[0])
    is_plain = summed.is_floating_point() and value_of(node).dtype in (*NARROW_FLOATS, torch.float32)
    return is_plain and {dim % summed.ndim for dim in node.args[1]} == {*range(summed.ndim - 1)}


def _convolution_objection(product: Node) -> str | None:
    x, weight, _, _, _, _, is_transposed, _, groups = product.args
    if value_of(x).ndim != 4 or is_transposed or groups != 1:
        return "it is not a plain convolution of images"
    if any(fixed(size) is None or size % _CHANNELS for size in value_of(weight).shape[:2]):
        return f"its channels are no multiple of {_CHANNELS}"
    is_dynamic = any(isinstance(each, Node) for sizes in product.args[3:6] for each in sizes)
    if is_dynamic or (
        not is_channels_last(product) and product.graph.find_nodes(op="call_function", target=_AS_STRIDED)
    ):
        return "the graph depends on its geometry or its strides"
    return None


def objection_to(product: Node) -> str | None:
    """Why it stays with PyTorch's libraries, whatever follows it."""
    a, b, bias = factors_of(product)
    sizes = *value_of(a).shape, *value_of(b).shape
    if {value_of(each).dtype for each in (product, a, b)} not in ({each} for each in NARROW_FLOATS):
        return "it is not in bf16 or f16"
    if any(is_equal(size, 0) or (fixed(size) is None and size.node.hint is None) for size in sizes):
        return "it is empty, or its size depends on data"
    if name_of(product) == "convolution":
        return _convolution_objection(product)
    if not is_equal(value_of(a).stride(1), 1):
        return "cuBLAS is as fast where A is column-major, as in a weight's gradient"
    if None in map(fixed, value_of(b).shape):
        return "N or K is dynamic"
    if product.kwargs or (bias is not None and spread_of(bias, product, False) is None):
        return "it has an alpha or a beta"
    return None


def _origin(node: Node) -> tuple[Any, ...]:
    """Equal for two reshapes or casts of one value, which a graph has once for each layer that reads it."""
    if name_of(node) in RESHAPES:
        return _origin(node.args[0])
    return (*_origin(node.args[0]), node.args[1]) if name_of(node) == CAST else (node,)


def _are_twins(first: Node, second: Node) -> bool:
    (a, b, _), (other_a, other_b, _) = factors_of(first), factors_of(second)
    weights = [(value_of(each).shape, value_of(each).stride()) for each in (b, other_b)]
    is_alike = all(map(is_same_shape, *weights))
    return name_of(first) != "convolution" and _origin(a) == _origin(other_a) and is_alike


def _gated_pairs(nodes: list[Node], products: dict[Node, int]) -> dict[Node, Node]:
    """From the second product of each to the first. They share their A, and meet element by element."""
    latest: dict[Node, int] = {}
    reached: dict[Node, set[Node]] = {}
    pairs: dict[Node, Node] = {}
    for node in nodes:
        latest[node] = max([products.get(node, -1), *(latest[each] for each in node.all_input_nodes)])
        is_followed = name_of(node) in RESHAPES or is_element_wise(node)
        found = {product for each in node.all_input_nodes if is_followed for product in reached[each]}
        reached[node] = {node} if node in products else found if len(found) == 1 else set()
        if len(found) == 2 and found.isdisjoint((*pairs, *pairs.values())):
            first, second = sorted(found, key=products.__getitem__)
            if _are_twins(first, second) and all(latest[each] < products[first] for each in second.all_input_nodes):
                pairs[second] = first
    return pairs


def _is_mask(node: Node) -> bool:
    """Dropout's. Inductor draws it in the kernel that uses it, which saves a pass."""
    is_derived = name_of(node) in (CAST, "gt", "lt")
    return "rand" in name_of(node) or (is_derived and any(map(_is_mask, node.all_input_nodes)))


def _leading_sizes(node: Node, region: Region, times: dict[Node, int]) -> list[Any] | None:
    """None if it cannot join the region."""
    own, result = [each for each in node.all_input_nodes if each in region.members], value_of(node)
    if not own or any(map(is_column_sum, own)):
        return None
    if is_element_wise(node):
        others = [each for each in node.all_input_nodes if each not in own]
        is_ready = all(times[each] < region.time and not _is_mask(each) for each in others)
        is_aligned = all(is_same_shape(value_of(each).shape, result.shape) for each in own)
        is_packed = region.is_convolution or (has_even_rows(result) and is_equal(result.stride(-1), 1))
        fits = is_ready and is_aligned and is_packed and all(spread_of(o, node, region.is_convolution) for o in others)
        return region.members[own[0]] if fits else None
    if region.is_convolution:
        return None
    if name_of(node) in RESHAPES:
        return [*node.args[1][:-1]] if is_same_shape(result.shape[-1:], value_of(own[0]).shape[-1:]) else None
    if is_column_sum(node):
        return [1] * (result.ndim - 1)
    return region.members[own[0]] if name_of(node) in ("split", "split_with_sizes") or half_of(node) else None


def find_regions(graph: Graph) -> tuple[list[Region], dict[Node, str]]:
    """With the reason for each product that has none. Only what comes before the graph's writes may be reordered."""
    nodes = [*graph.nodes]
    end = next((time for time, node in enumerate(nodes) if is_mutation(node)), len(nodes))
    reasons = {
        node: objection_to(node) if time < end else "it follows a change in place"
        for time, node in enumerate(nodes)
        if name_of(node) in PRODUCTS
    }
    products = {node: time for time, node in enumerate(nodes) if reasons.get(node, "") is None}
    pairs, owners, times = _gated_pairs(nodes[:end], products), dict[Node, Region](), dict[Node, int]()
    for node in nodes[:end]:
        times[node] = max((times[each] for each in node.all_input_nodes), default=-1)
        if node in products:
            owners[node] = region = owners[pairs[node]] if node in pairs else Region([], products[node])
            region.products.append(node)
            region.members[node], times[node] = [-1], region.time
        elif regions := [owners[each] for each in node.all_input_nodes if each in owners]:
            region = max(regions, key=lambda each: each.time)
            if times[node] == region.time and (sizes := _leading_sizes(node, region, times)) is not None:
                owners[node], region.members[node] = region, sizes
    return [*dict.fromkeys(owners.values())], {node: reason for node, reason in reasons.items() if reason}
