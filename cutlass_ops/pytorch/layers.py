"""The layers of `ops.nn`, each written once as a `jit` function of matrices."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from cutlass_ops.api.jit import Jit, with_gradients
from cutlass_ops.api.jit_arguments import JitExtras
from cutlass_ops.api.options import read_options
from cutlass_ops.epilogues.applying import converted
from cutlass_ops.epilogues.products import linear as affine
from cutlass_ops.epilogues.slicing import halves
from cutlass_ops.pytorch.activations import Activation


def _linear(activation: Callable[[Any], Any], x: Any, weight: Any, bias: Any) -> Any:
    return activation(affine(x, weight, bias))


def _gated_linear(activation: Callable[[Any], Any], x: Any, weight: Any, bias: Any) -> Any:
    gate, up = halves(affine(x, weight, bias), -1)
    return activation(gate) * up


def _activate(activation: Callable[[Any], Any], x: Any, bias: Any) -> Any:
    return activation(x if bias is None else x + bias)


def _gated_mlp(
    activation: Callable[[Any], Any],
    x: Any,
    gate: Any,
    gate_bias: Any,
    up: Any,
    up_bias: Any,
    down: Any,
    down_bias: Any,
) -> Any:
    return affine(activation(affine(x, gate, gate_bias)) * affine(x, up, up_bias), down, down_bias)


_LAYERS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "gated_linear": _gated_linear,
    "activate": _activate,
    "gated_mlp": _gated_mlp,
}


class Layer(Jit):
    _packs_gradients = True

    def __init__(self, kind: str, activation: Activation, allow_tf32: bool) -> None:
        activation.check()

        def applied(x: Any) -> Any:
            return converted(x.recording, activation.apply(x), x.element)

        def body(x: Any, *parameters: Any) -> Any:
            x.recording.ignores_autocast = True  # Its tensors have been converted.
            return _LAYERS[kind](applied, x, *parameters)

        body.__name__, body.__signature__ = kind, inspect.signature(partial(_LAYERS[kind], None))  # type: ignore[attr-defined]
        super().__init__(body, read_options({"allow_tf32": allow_tf32}), verbose=False)

    def named(self, tensors: Sequence[Any], wanted: Sequence[bool]) -> tuple[dict[str, Any], JitExtras]:
        """For the forward pass that goes with a backward one. `tensors` may be None, and `wanted` counts the others."""
        objects, extras = self._parameters.gather(tuple(tensors), {})
        names = tuple(itertools.compress(objects, wanted))
        return objects, with_gradients(extras, names) if names else extras


@functools.lru_cache(maxsize=256)
def layer(kind: str, activation: str, settings: tuple[float, ...], allow_tf32: bool) -> Layer:
    return Layer(kind, Activation(activation, settings), allow_tf32)


def allows_tf32(x: torch.Tensor) -> bool:
    return x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
