"""The entry point, and the pass that puts our operator into the graphs that Inductor is about to lower.

By then autograd has made the backward graph and autocast's casts are written out. So gradients, random numbers and what
is saved are PyTorch's own, and each graph only has to give the values that it would have given.
"""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, GraphModule, Node

from cutlass_ops.api.program import Program, par_compile
from cutlass_ops.arguments.errors import Error
from cutlass_ops.pytorch.backend.aten import PRODUCTS, is_channels_last, name_of, value_of
from cutlass_ops.pytorch.backend.fusing import Call, Operand, choose_calls
from cutlass_ops.pytorch.backend.inductor import register_lowering
from cutlass_ops.pytorch.backend.losses import example_of, find_losses, programs_of, replace_loss
from cutlass_ops.pytorch.backend.masks import find_masked, lift_mask
from cutlass_ops.pytorch.backend.operator import FUSED

aten = torch.ops.aten
_HOOK = "post_grad_custom_pre_pass"


def is_on_hopper(tensor: Any) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) == (9, 0)


def _added(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    values = torch.fx.map_arg(args, value_of)
    with detect_fake_mode(values):
        node.meta["val"] = target(*values, **kwargs)
    node.meta["eager_input_vals"] = values, kwargs  # Without it, Inductor would lay the operands out as it likes.
    return node


def _passed(graph: Graph, operand: Operand) -> Node:
    if operand.shape is not None:
        return _added(graph, aten.reshape.default, operand.node, [*operand.shape])
    if value_of(operand.node).ndim == 4 and not is_channels_last(operand.node):
        return _added(graph, aten.clone.default, operand.node, memory_format=torch.channels_last)
    return operand.node


def _insert(graph: Graph, call: Call) -> dict[Node, Node]:
    """Returns what stands for each of its results."""
    found = {}
    with graph.inserting_before(call.region.products[0]):
        results = _added(graph, FUSED, call.text, [_passed(graph, operand) for operand in call.operands])
        for number, node in enumerate(call.results):
            found[node] = _added(graph, operator.getitem, results, number)
            if not call.region.is_convolution:
                shape = [*call.region.members[node], value_of(found[node]).shape[-1]]
                found[node] = _added(graph, aten.reshape.default, found[node], shape)
    return found


def _build(programs: Sequence[Program]) -> None:
    with contextlib.suppress(Error):  # The first launch reports it.
        par_compile(programs)


class Fusing(CustomGraphPass):  # type: ignore[misc]
    def __init__(self, earlier: Sequence[Any] = ()) -> None:
        self._earlier = earlier
        """The user's own passes."""

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        products = (node for node in graph.nodes if name_of(node) in PRODUCTS)
        calls = choose_calls(graph)[0] if all(is_on_hopper(value_of(node)) for node in products) else []
        for old, new in [pair for call in calls for pair in _insert(graph, call).items()]:
            old.replace_all_uses_with(new)
        programs = [*dict.fromkeys(call.program for call in calls)]
        for node in graph.nodes:
            if name_of(node) == "cutlass_ops::linear_cross_entropy" and is_on_hopper(value_of(node.args[0])):
                programs += programs_of(node)
            if name_of(node) == "cutlass_ops::scaled":  # Inductor can do it in place, which saves a weight's size.
                node.target = aten.mul.Tensor
        if calls:
            stable_topological_sort(graph)
            graph.eliminate_dead_code()
        if programs:
            # Side by side, and beside Inductor's own. A launch that comes too early waits on the cache's lock.
            threading.Thread(target=_build, args=(programs,)).start()

    def uuid(self) -> Any:
        """What PyTorch's caches tell it apart by. None turns them off."""
        others = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        files = tuple(map(str, sorted(Path(__file__).parent.glob("*.py"))))
        return None if None in others else (get_hash_for_files(files), *others)


def rewrite(module: GraphModule) -> None:
    """What has to change before autograd sees it."""
    for loss in find_losses(module.graph):
        if is_on_hopper(example_of(loss.nodes[0])):
            replace_loss(loss)
    for attention in find_masked(module.graph):
        if is_on_hopper(example_of(attention)):
            lift_mask(attention)
    module.recompile()


class _Backend:
    __name__ = "cutlass_ops"

    def __call__(
        self, module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] = {}
    ) -> Callable[..., Any]:
        patches = list_mode_options(mode or "default") | {name.replace("-", "_"): v for name, v in options.items()}
        earlier = patches.get(_HOOK, getattr(config, _HOOK)) or []
        patches[_HOOK] = Fusing(earlier if isinstance(earlier, list | tuple) else [earlier])
        rewrite(module)
        return compile_fx(module, inputs, config_patches=patches)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        if torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


register_lowering()
backend = _Backend()
