"""The passes as `torch.library` operators on matrices, which is all that torch.compile sees of them.

A result that was not asked for is an empty tensor, since an operator cannot return None.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from cutlass_ops.frameworks.torch_operators import define
from cutlass_ops.pytorch import passes
from cutlass_ops.pytorch.activations import Activation
from cutlass_ops.pytorch.passes import Runner

_ACTIVATION = "str activation, float[] settings, bool gated"

COLLECTOR: ContextVar[Runner | None] = ContextVar("collector", default=None)
_PROJECTIONS = ", ".join(f"Tensor {name}_weight, Tensor? {name}_bias" for name in ("gate", "up", "down"))


def pretend(plan: Any, *args: Any, **kwargs: Any) -> None:
    """The launch for tensors without data."""
    if (collect := COLLECTOR.get()) is not None:
        collect(plan, *args, **kwargs)


def _operator(step: Any, tensors: str, flags: Sequence[str], results: int) -> Any:
    """`step` takes a launch, the tensors, an `Activation` and the flags."""
    start = len(tensors.split(","))

    def call(launch: passes.Runner, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
        name, settings, gated, *values = args[start:]
        activation = Activation(name, tuple(map(float, settings)), gated)
        found = step(launch, *args[:start], activation, *values)
        return tuple(args[0].new_empty(0) if result is None else result for result in found)

    schema = f"({tensors}, {_ACTIVATION}, bool {', bool '.join(flags)}) -> ({', '.join(['Tensor'] * results)})"
    return define(step.__name__, schema, lambda *args: call(passes.run, args), lambda *args: call(pretend, args))


linear = _operator(passes.linear, "Tensor x, Tensor weight, Tensor? bias", ["saves"], 2)
activate = _operator(passes.activate, "Tensor x, Tensor? bias", ["saves"], 2)
gated_mlp = _operator(passes.gated_mlp, f"Tensor x, {_PROJECTIONS}", ["saves"], 2)
through_two_weights = define(
    "through_two_weights",
    "(Tensor gradient, Tensor gate_weight, Tensor up_weight) -> Tensor",
    partial(passes.through_two_weights, passes.run),
    partial(passes.through_two_weights, pretend),
)
activation_backward = _operator(
    passes.activation_backward, "Tensor gradient, Tensor? weight, Tensor? saved", ["sums", "recomputes"], 3
)
