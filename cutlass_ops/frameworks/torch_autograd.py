"""Puts a forward and a backward pass of ours into PyTorch's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Protocol

import torch

from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.epilogues.tracer import filled


class Backward(Protocol):
    returned: Any
    """What the function returns, with names in place of tensors."""
    results: tuple[str, ...]
    differentiable: tuple[str, ...]
    reads: frozenset[str]
    """The tensors whose data it needs. Of the others it needs only the shapes."""

    def run(self, operands: dict[str, Any], gradients: Mapping[str, Any]) -> dict[str, Any]: ...


Forward = Callable[[dict[str, Any]], tuple[Mapping[str, Any], Backward]]
"""From the operands to the results and the saved values, all by name."""


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, forward: Forward, names: Sequence[str], made: list[Backward], *values: Any) -> Any:
        operands = dict(zip(names, values, strict=True))
        found, backward = forward(dict(operands))
        made.append(backward)
        tensors = {name: each for name, each in operands.items() if isinstance(each, torch.Tensor)}
        kept = {name: each for name, each in {**tensors, **found}.items() if name in backward.reads}
        ctx.plan, ctx.names, ctx.kept = backward, names, tuple(kept)
        ctx.numbers = {name: each for name, each in operands.items() if name not in tensors}
        ctx.unread = {name: (each.shape, each.dtype) for name, each in tensors.items() if name not in kept}
        ctx.save_for_backward(*kept.values())
        ctx.mark_non_differentiable(*(found[name] for name in backward.results if name not in backward.differentiable))
        return tuple(found[name] for name in backward.results)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError("An `@ops.jit` function has no second derivative. Leave `create_graph` out.")
        plan, operands = ctx.plan, dict(zip(ctx.kept, ctx.saved_tensors, strict=True)) | ctx.numbers
        for name, (shape, dtype) in ctx.unread.items():
            operands[name] = incoming[0].new_empty((), dtype=dtype).expand(shape)
        gradients = {name: each.resolve_neg() for name, each in zip(plan.results, incoming, strict=True)}
        found = plan.run(operands, {name: gradients[name] for name in plan.differentiable})
        return None, None, None, *(found.get(name) for name in ctx.names)


def call_with_gradients(forward: Forward, operands: Mapping[str, Any], refused: Collection[str]) -> Any:
    """`refused` names what else the call has that autograd cannot follow."""
    others = [name for name, each in operands.items() if not isinstance(each, torch.Tensor | Real)]
    for name in (*refused, *others):
        raise OperandError(
            f"An argument requires a gradient, but autograd cannot follow `{name}`. Pass only torch tensors and"
            " numbers, on the current stream, or call it under `torch.no_grad()`."
        )
    made: list[Backward] = []
    results = _Fused.apply(forward, tuple(operands), made, *operands.values())
    return filled(made[0].returned, dict(zip(made[0].results, results, strict=True)).__getitem__)
