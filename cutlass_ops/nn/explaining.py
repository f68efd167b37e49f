"""Says what the `torch.compile` backend makes of a model."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.frameworks.torch_compile import example_size


class Verdict(NamedTuple):
    """On one product, the two of a gated layer, or an attention."""

    direction: str
    """ "forward" or "backward"."""
    module: str
    """Its path in the model."""
    work: str
    kernels: tuple[str, ...]
    """Ours. There are none if it is left to Inductor."""
    fused: tuple[str, ...] = ()
    """The operations of its epilogue."""
    reason: str = ""
    """Why it is left."""


class Explanation(list[Verdict]):
    """It prints as a table, in which layers that differ only in their number share a line."""

    def __str__(self) -> str:
        counts = Counter(each._replace(module=re.sub(r"(?<![^.])\d+(?![^.,])", "*", each.module)) for each in self)
        rows = [("Pass", "Count", "Module", "Work", "Becomes")]
        for each, count in counts.items():
            ours = " + ".join(each.kernels) + f", with {' '.join(each.fused)}" * bool(each.fused)
            rows.append((each.direction, str(count), each.module, each.work, ours or f"Left, since {each.reason}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join((*lines, "Inductor compiles all else."))


def _module_of(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": [""]}
    path = re.sub(r"\._modules|^L\['args'\]\[0\]|^[LG]\['\w+'\]", "", [*stack.values()][-1][0])
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".")


def _work_of(product: Node) -> str:
    from cutlass_ops.pytorch.backend.regions import factors_of

    a, b = ([*map(example_size, each.meta["val"].shape)] for each in factors_of(product)[:2])
    return f"{a[0]} x {b[1]} x {a[1]}" if len(a) == 2 else f"{tuple(a)} by the filters {tuple(b)}"


def _verdicts(direction: str, module: GraphModule) -> list[Verdict]:
    from cutlass_ops.pytorch.backend.aten import name_of
    from cutlass_ops.pytorch.backend.fusing import choose_calls

    calls, reasons = choose_calls(module.graph)
    found = {node: Verdict(direction, _module_of(node), _work_of(node), (), (), why) for node, why in reasons.items()}
    for call in calls:
        products, kernels = call.region.products, tuple(kernel.name for kernel in call.program.kernels)
        modules = ", ".join(dict.fromkeys(map(_module_of, products)))
        work = _work_of(products[0]) + ", twice" * (len(products) - 1)
        found[products[0]] = Verdict(direction, modules, work, kernels, tuple(call.fused))
    for node in module.graph.nodes:
        if "attention" in (name := name_of(node)) or name in ("bmm", "convolution_backward"):
            found[node] = Verdict(direction, _module_of(node), name.strip("_"), (), (), "PyTorch has a kernel for it")
    return [found[node] for node in module.graph.nodes if node in found]


def _analyse(found: Explanation, original: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A backend. It takes a copy of the graph as far as the real one's pass, and runs the graph itself eagerly."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    from cutlass_ops.pytorch.backend.losses import example_of, find_losses, replace_loss
    from cutlass_ops.pytorch.backend.masks import find_masked, lift_mask

    module = GraphModule(original, copy.deepcopy(original.graph))
    for loss in find_losses(module.graph):
        logits, weight = (example_of(node) for node in (loss.nodes[-1], loss.nodes[-1].args[1]))
        work = " x ".join(str(example_size(size)) for size in (logits.numel() // len(weight), *weight.shape))
        found.append(Verdict("forward", _module_of(loss.nodes[-1]), work, ("linear_cross_entropy",)))
        replace_loss(loss)
    for attention in find_masked(module.graph):
        lift_mask(attention)
    module.recompile()

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        found.extend(_verdicts("forward", forward) + _verdicts("backward", backward))
        return forward, backward

    def inference(graph: GraphModule, _: Any) -> Any:
        found.extend(_verdicts("forward", graph))
        return graph

    compilers = {"fw_compiler": lambda graph, _: graph, "inference_compiler": inference, "partition_fn": partition}
    aot_autograd(**compilers, decompositions=select_decomp_table(), keep_inference_input_mutations=True)(module, inputs)
    return original.forward


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `torch.compile(model, backend="cutlass_ops")` fuses in this call on a Hopper GPU, what it leaves, and why.

    It calls the model once, eagerly, on any device, and then restores its buffers. It compiles nothing, but it clears
    what `torch.compile` holds in memory.
    """
    if not callable(model):
        raise OperandError(f"model is a {type(model).__name__}. Pass a module or a function, and then its arguments.")
    model, found = getattr(model, "_orig_mod", model), Explanation()
    buffers = {each: each.clone() for each in model.buffers()} if isinstance(model, torch.nn.Module) else {}
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    torch.compiler.reset()
    try:
        with torch.random.fork_rng(devices), torch._functorch.config.patch(enable_autograd_cache=False):
            torch.compile(model, backend=partial(_analyse, found), dynamic=False)(*args, **kwargs)
    finally:
        torch.compiler.reset()
        for buffer, before in buffers.items():
            buffer.data.copy_(before)
    return found
