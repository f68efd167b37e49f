"""Finds a last layer whose logits only a cross entropy reads, in Dynamo's graph, before autograd has saved them."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.utils._pytree import tree_map_only

from cutlass_ops.api.program import Program
from cutlass_ops.arguments.errors import Error
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.frameworks.torch_compile import example_size
from cutlass_ops.pytorch.backend.aten import is_same_shape, on_meta
from cutlass_ops.pytorch.cross_entropy import LOSS, MIN_ROWS
from cutlass_ops.pytorch.operators import COLLECTOR

_MIN_LOGITS = 2**24
"""Fewer take too little memory to be worth the further launches."""
_KEEPING_ROWS = ("float", "to", "view", "reshape", "flatten", "contiguous")


class Loss(NamedTuple):
    nodes: list[Node]
    """From the cross entropy back to the linear layer."""
    settings: dict[str, Any]
    softcap: float | None


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def _softcap(node: Node) -> tuple[float, list[Node]] | None:
    """Of `tanh(x / c) * c`, with its nodes."""
    if node.target is not operator.mul or len(node.all_input_nodes) != 1:
        return None
    (tanh,), cap = node.all_input_nodes, next((arg for arg in node.args if not isinstance(arg, Node)), 0)
    if tanh.target not in (torch.tanh, "tanh") or not tanh.args or not 0 < cap < float("inf"):
        return None
    quotient = tanh.args[0]
    return (
        (float(cap), [node, tanh, quotient])
        if (quotient.target, quotient.args[1:]) == (operator.truediv, (cap,))
        else None
    )


def _found(node: Node) -> Loss | None:
    bound = inspect.signature(F.cross_entropy).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    settings, nodes, softcap = bound.arguments, [node], None
    source = logits = settings["input"]
    while source.target is not F.linear:
        if softcap is None and (capped := _softcap(source)):
            softcap, nodes = capped[0], [*nodes, *capped[1]]
        elif source.op == "call_method" and source.target in _KEEPING_ROWS:
            nodes.append(source)
        else:
            return None
        source = nodes[-1].all_input_nodes[0]
    values, product = [*map(example_of, (*nodes[1:], source))], example_of(source)
    is_private = all(len(each.users) == 1 for each in (*nodes[1:], source)) and not source.kwargs
    is_kept = all(
        is_same_shape(each.shape[-1:], product.shape[-1:])
        and each.dtype in (torch.bfloat16, torch.float32)
        and (each.device, each.requires_grad) == (product.device, example_of(node).requires_grad)
        for each in values
    )
    # It reads them later than the layer did.
    is_steady = all(example_of(each)._version == 0 for each in source.all_input_nodes)
    numbers = (settings[name] for name in ("ignore_index", "label_smoothing", "reduction"))
    is_plain = (
        (example_of(logits).ndim, example_of(source.args[1]).ndim) == (2, 2)
        and example_of(settings["target"]).dtype is torch.int64
        and settings["reduction"] != "none"
        and not any(isinstance(each, Node) for each in numbers)
        and settings["weight"] is settings["size_average"] is settings["reduce"] is None
    )
    tokens, classes = map(example_size, example_of(logits).shape) if is_plain else (0, 0)
    is_worth_it = product.dtype is torch.bfloat16 and tokens > MIN_ROWS and tokens * classes >= _MIN_LOGITS
    return (
        Loss([*nodes, source], settings, softcap)
        if is_private and is_kept and is_steady and is_plain and is_worth_it
        else None
    )


def find_losses(graph: Graph) -> list[Loss]:
    return [loss for node in graph.nodes if node.target is F.cross_entropy and (loss := _found(node))]


def replace_loss(loss: Loss) -> None:
    last, linear, settings = loss.nodes[0], loss.nodes[-1], loss.settings
    graph, given = last.graph, (*linear.args, None)[:3]
    wanted = [each is not None and example_of(each).requires_grad and example_of(last).requires_grad for each in given]
    with graph.inserting_before(last):
        # Under autocast they have not been converted yet.
        x, weight, bias = (each and graph.call_method("to", (each, torch.bfloat16)) for each in given)
        rows = graph.call_method("reshape", (x, -1, example_size(example_of(given[1]).shape[1])))
        options = settings["reduction"], settings["ignore_index"], float(settings["label_smoothing"]), loss.softcap
        results = graph.call_function(LOSS, (rows, weight, bias, settings["target"], None, *options, wanted))
        value = graph.call_method("to", (graph.call_function(operator.getitem, (results, 0)), example_of(last).dtype))
    last.replace_all_uses_with(value, propagate_meta=True)
    for node in loss.nodes:
        graph.erase_node(node)


def programs_of(node: Node) -> list[Program]:
    """Those that the loss's operator, in an ATen graph, launches at the sizes of the call that is being compiled."""
    programs: list[Program] = []

    def collect(lowered: Callable[[Any], Iterable[Program]], operands: Any) -> None:
        programs.extend(lowered(tree_map_only(Tensor, lambda t: TensorSpec(t.shape, t.dtype, t.stride()), operands)))

    token = COLLECTOR.set(collect)
    try:
        with unset_fake_temporarily(), contextlib.suppress(Error):  # The first launch reports it.
            LOSS(*torch.fx.map_arg(node.args, on_meta))
    finally:
        COLLECTOR.reset(token)
    return programs
