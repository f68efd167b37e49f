"""What torch.compile and autograd need from a callable of ours. Every call asks, so torch is not imported."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.views import TensorSpec
from cutlass_ops.epilogues.checks import Check

SEED_TENSOR = "<seed tensor>"
"""The name of the tensor at a call's `SEED_ADDRESS`."""


@dataclass(frozen=True, eq=False)
class Placeholder:
    """A tensor of a graph."""

    spec: TensorSpec
    """With the sizes of the call that is being compiled."""
    tensor: Any
    """The fake one, whose sizes may be symbols."""
    type: type
    """The real one's."""


Shapes = tuple[tuple[str, tuple[Any, ...]], ...]
"""Some operands' names, each with its shape."""


class Allocation(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: DType


class Backward(Protocol):
    """The backward pass that goes with a forward one."""

    returned: Any
    """What the function returns, with names in place of tensors."""
    results: tuple[str, ...]
    differentiable: tuple[str, ...]
    reads: frozenset[str]
    """The tensors whose data it needs. Of the other operands it needs only the shapes."""
    wanted: tuple[str, ...]
    """The operands that needed gradients."""
    gradients: tuple[str, ...]
    """Those of them that a result depends on."""

    def run(
        self, operands: dict[str, Any], shapes: Shapes, gradients: Mapping[str, Any], donates: bool
    ) -> Mapping[str, Any]:
        """The operands' gradients, from the results'. If it `donates` the saved values, they are overwritten."""


class Captured(Protocol):
    """One trace of a function, as a graph holds it."""

    written: tuple[str, ...]
    results: tuple[str, ...]
    draws: bool

    @property
    def backward(self) -> Backward | None:
        """If an operand needed a gradient. The saved values are then allocated too."""

    def allocations(self, operands: Mapping[str, Any]) -> dict[str, Allocation]:
        """For torch tensors, whose sizes may be symbols."""

    def run(self, operands: dict[str, Any]) -> object:
        """Takes the real operands and the allocated results."""


class Restorer:
    """`api` is the layer above, and sets this when it is imported."""

    of_text: Callable[[str], Captured]


class Site(NamedTuple):
    """One call in a graph."""

    operands: Mapping[str, Any]
    """By name: a `Placeholder` or a float."""
    text: str
    """Of its `Captured`."""
    returned: Any
    """What the call returns, with names in place of tensors."""
    check: Check | None
    """Of what the function reads beside its arguments."""


class Callee(Protocol):
    def _site(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Site: ...


CALLEES: weakref.WeakValueDictionary[str, Callee] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(callee: Callee, name: str) -> str:
    """The key by which a graph, which holds no objects, can name it."""
    key = f"{name}#{next(_numbers)}"
    CALLEES[key] = callee
    return key


def needing_gradients(operands: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of those that autograd would follow now."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return ()
    return tuple([name for name, each in operands.items() if getattr(each, "requires_grad", False)])


def _has_torch() -> bool:
    return "torch" in sys.modules


# What `assume_constant_result` sets. Dynamo would otherwise look at every module, and fail if that imports another.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_in_graph() -> bool:
    """Whether torch.compile is reading the calling code, in place of running it."""
    if not _has_torch():
        return False
    import torch

    return torch.compiler.is_dynamo_compiling()


def is_exporting() -> bool:
    """Whether torch.export is running the calling code on tensors without data."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_exporting()
