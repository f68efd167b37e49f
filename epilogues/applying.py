"""Applies one operation of the table: to the graph during a trace, and at once to real tensors."""

from __future__ import annotations

import numbers
import sys
from typing import Any

import numpy as np

from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.recorder import Recorder
from cutlass_ops.epilogues.sizes import broadcast_shapes
from cutlass_ops.epilogues.values import Reduced, Size, Symbolic, Traced, resolved


def as_number(value: Any) -> bool | int | float | None:
    """A plain Python number for any of Python's or NumPy's real scalars, and otherwise None."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype.name == "bfloat16"):
        return float(value)
    return None


def as_traced(value: Any, recorder: Recorder | None = None) -> Traced:
    """`value` as a node, or the reason why it cannot be one."""
    value = resolved(value)
    if isinstance(value, Traced):
        return value
    if isinstance(value, Size):
        return value.as_value()
    if isinstance(value, Reduced):
        raise EpilogueError(
            "A reduction is only complete when the kernel ends, so its result cannot be used inside the"
            ' epilogue. Return it, as in `{"D": y, "total": y.sum(-1)}`, and go on from there outside.'
        )
    # NumPy hands its scalars to an override as arrays without axes.
    number = as_number(value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value)
    if number is not None and recorder is not None:
        return Traced(recorder, recorder.constant(number), ())
    if hasattr(value, "shape"):
        raise EpilogueError(
            f"The epilogue uses a tensor of shape {tuple(value.shape)} that it captured or made itself. Make it a"
            " parameter of the function and pass it to `run`. For positions, use `row_index(x)` and"
            " `column_index(x)` from cutlass_ops.epilogues."
        )
    raise EpilogueError(f"Expected a traced value or a number, but got {value!r}.")


def apply(operation: Operation | str, *args: Any) -> Any:
    if isinstance(operation, str):
        operation = OPERATIONS[operation]
    recorder = next((arg.recorder for arg in args if isinstance(arg, Symbolic)), None)
    if recorder is not None:
        values = [as_traced(arg, recorder) for arg in args]
        node = recorder.operate(operation, [value.node for value in values])
        return Traced(recorder, node, broadcast_shapes(*(value.sizes for value in values)))
    if (torch := torch_of(*args)) is not None:
        return _apply_to_torch(torch, operation, args)
    with np.errstate(all="ignore"):
        return operation.numpy(*args)


def torch_of(*args: Any) -> Any:
    """The torch module if an argument is one of its tensors, which means that it is imported already."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and any(isinstance(arg, torch.Tensor) for arg in args) else None


def _apply_to_torch(torch: Any, operation: Operation, args: tuple[Any, ...]) -> Any:
    like = next(arg for arg in reversed(args) if isinstance(arg, torch.Tensor))
    tensors = [
        arg
        if isinstance(arg, torch.Tensor)
        else torch.tensor(arg, dtype=torch.result_type(like, as_number(arg)), device=like.device)
        for arg in args
    ]
    if OPERATIONS.get(operation.name) is not operation:  # A user's own operation has only its NumPy form.
        result = operation.numpy(*(tensor.detach().cpu().double().numpy() for tensor in tensors))
        return torch.as_tensor(result, device=like.device).to(torch.result_type(like, 1.0))
    if operation.name == "gelu_tanh":
        return torch.nn.functional.gelu(*tensors, approximate="tanh")
    return getattr(torch if hasattr(torch, operation.name) else torch.nn.functional, operation.name)(*tensors)
