"""Programs for this interface pass parameters and expect no gradient. A backward pass through a result is refused."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.tensors import is_torch


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return [
            each for item in (value.values() if isinstance(value, Mapping) else value) for each in _tensors_in(item)
        ]
    return [value] if is_torch(value) else []


def detached(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: detached(item) for name, item in value.items()}
    if isinstance(value, list):
        return [detached(item) for item in value]
    return value.detach() if is_torch(value) and value.requires_grad else value


@functools.cache
def _no_derivative() -> Any:
    base: Any = sys.modules["torch"].autograd.Function

    class NoDerivative(base):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, output: Any, *operands: Any) -> Any:
            context.mark_dirty(output)
            return output

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            raise ops.UnsupportedError(
                "This backward pass leads through a result of `cutlass_ops.compat`, which has no derivative. Use"
                " `cutlass_ops.nn`, or detach the result."
            )

    return NoDerivative


def refusing_backward(run: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
    """Calls `run`, and tells autograd that its outputs come from the arguments that require a gradient."""
    operands = [tensor for tensor in _tensors_in(arguments) if tensor.requires_grad]
    if not operands or not sys.modules["torch"].is_grad_enabled():
        return run()

    def mark(outputs: list[Any]) -> None:
        for output in outputs:
            try:
                if output.is_floating_point():
                    _no_derivative().apply(output, *(each for each in operands if each is not output))
            except RuntimeError as error:
                raise ops.OperandError(
                    f"Autograd does not allow an output to be written: {error} Call `run` under `torch.no_grad()`."
                ) from None

    mark(given := _tensors_in([arguments.get("D"), arguments.get("out")]))
    results = run()
    mark([] if given else _tensors_in(results))
    return results
