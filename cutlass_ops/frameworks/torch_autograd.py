"""Puts a forward and a backward pass of ours into PyTorch's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

import torch
from torch._C import _autograd

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.quantized import Format
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS
from cutlass_ops.epilogues.tracer import filled
from cutlass_ops.frameworks.callees import SEED_TENSOR, Backward

Forward = Callable[[dict[str, Any]], tuple[Mapping[str, Any], Backward]]
"""From the operands to the results and the saved values, all by name. It adds any seed to the operands."""


def may_overwrite_saved() -> bool:
    """In a backward pass: whether it is the graph's last."""
    return not _autograd._get_current_graph_task_keep_graph()


def has_saving_hooks() -> bool:
    """They may share what they are given."""
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def refuse_second_derivative(what: str) -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"{what} has no second derivatives. Leave `create_graph` out, or use PyTorch's operations."
        )


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: list[Any], *values: Any) -> Any:
        """`call` has the forward pass and the operands' names, and gets the backward pass added."""
        forward, ctx.names = call
        operands = dict(zip(ctx.names, values, strict=True))
        found, plan = forward(after := dict(operands))
        call.append(plan)
        kept, shapes, others = (
            {},
            [],
            {name: after[name] for name in (SEED, SEED_ADDRESS, SEED_TENSOR) if name in after},
        )
        for name, each in operands.items():
            if not isinstance(each, torch.Tensor):
                others[name] = each
            elif name in plan.reads:
                kept[name] = each
            else:
                shapes.append((name, each.shape))
        kept |= {name: each for name, each in found.items() if name in plan.reads}
        ctx.rest = plan, tuple(kept), tuple(shapes), others, has_saving_hooks()
        ctx.save_for_backward(*kept.values())
        if len(plan.differentiable) < len(plan.results):
            ctx.mark_non_differentiable(*(found[name] for name in plan.results if name not in plan.differentiable))
        return tuple([found[name] for name in plan.results])

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        refuse_second_derivative("A fused layer")
        plan, kept, shapes, others, is_shared = ctx.rest
        pairs = zip(plan.results, incoming, strict=True)
        gradients = {name: each.resolve_neg() for name, each in pairs if name in plan.differentiable}
        operands = dict(zip(kept, ctx.saved_tensors, strict=True)) | others
        found = plan.run(operands, shapes, gradients, not is_shared and may_overwrite_saved())
        return None, *map(found.get, ctx.names)


def call_with_gradients(forward: Forward, operands: Mapping[str, Any], refused: Collection[str]) -> Any:
    """`refused` names what else the call has that autograd cannot follow."""
    others = [name for name, each in operands.items() if not isinstance(each, torch.Tensor | Real | Format)]
    for name in (*refused, *others):
        raise OperandError(
            f"An argument requires a gradient, but autograd cannot follow `{name}`. Pass only torch tensors and"
            " numbers, on the current stream, or call it under `torch.no_grad()`."
        )
    results = _Fused.apply(call := [forward, tuple(operands)], *operands.values())
    plan: Any = call[-1]
    if type(plan.returned) is str:
        return results[0]
    return filled(plan.returned, dict(zip(plan.results, results, strict=True)).__getitem__)
