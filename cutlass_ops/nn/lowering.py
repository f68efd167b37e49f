"""Finds the kernels of a model without running it, so that they can be compiled side by side."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.frameworks.pointers import from_pointer
from cutlass_ops.nn.meta import MetaRun
from cutlass_ops.nn.passes import Launch
from cutlass_ops.plans.program import Program

_ALIGNED_ADDRESS = 512

_collector: ContextVar[Launch | None] = ContextVar("collector", default=None)


def pretend(plan: Any, *args: Any, **kwargs: Any) -> None:
    """The launch for tensors without data."""
    if (collect := _collector.get()) is not None:
        collect(plan, *args, **kwargs)


def lower(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Program]:
    """The programs that `ops.nn` would launch in `model(*args, **kwargs)` and in its backward pass.

    `model` is a module or a function. It is called on the meta device, under the current grad mode and autocast.
    Pass the result to `ops.par_compile`.
    """
    if not callable(model):
        raise OperandError(f"model is a {type(model).__name__}. Pass a module or a function, and then its arguments.")
    is_module = isinstance(model, torch.nn.Module)
    state = dict((*model.named_parameters(), *model.named_buffers())) if is_module else {}  # type: ignore[attr-defined]
    placed = (leaf for leaf in tree_leaves((args, kwargs, state)) if isinstance(leaf, Tensor) and leaf.is_cuda)
    device = next((tensor.get_device() for tensor in placed), 0)
    programs: dict[tuple[str, ...], Program] = {}

    def stand_in(tensor: Tensor) -> Any:
        """Unlike a TensorSpec it has a device, for which the kernels are then chosen."""
        address = _ALIGNED_ADDRESS + tensor.storage_offset() * tensor.itemsize
        return from_pointer(address, tensor.shape, tensor.dtype, tensor.stride(), device)

    def collect(plan: Any, *operands: Any, **named: Any) -> None:
        operands, named = tree_map_only(Tensor, stand_in, (operands, named))
        program = plan.lower(*operands, **named)
        programs.setdefault(tuple(kernel.source for kernel in program.kernels), program)

    meta = MetaRun()
    args, kwargs, state = tree_map_only(Tensor, meta.stand_in, (args, kwargs, state))
    token = _collector.set(collect)
    try:
        # The collector belongs to this thread.
        with torch.autograd.set_multithreading_enabled(False), meta:
            result = torch.func.functional_call(model, state, args, kwargs) if is_module else model(*args, **kwargs)
            ends = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad]
            torch.autograd.backward(ends, [torch.empty_like(end) for end in ends])
    finally:
        _collector.reset(token)
    return list(programs.values())
