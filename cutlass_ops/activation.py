"""Activations as kernels of their own. Each writes `out` and returns it.

`activation.ops.<name>` is the same as a `torch.library` operator, which returns None.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cutlass_ops import epilogues
from cutlass_ops.api.elementwise import Elementwise
from cutlass_ops.arguments.errors import OperandError

__all__ = [
    "fatrelu_and_mul",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "silu_and_mul",
]


def _floats(x: Any) -> Any:
    if not x.is_floating_point():
        raise OperandError(f"An activation takes floats, but got {x.dtype}. Convert the tensor.")
    return x


def _gated(x: Any, activation: Callable[[Any], Any]) -> Any:
    """Eager PyTorch rounds between its two kernels."""
    gate, up = _floats(x).chunk(2, dim=-1)
    return activation(gate).to(x.dtype) * up


# These three are bracketed as in eager PyTorch, and avoid the operations that have fast forms, to give its bits.
def _silu(x: Any) -> Any:
    return x / (1 + (-x).exp())


def _gelu(x: Any) -> Any:
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


def _gelu_tanh(x: Any) -> Any:
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).tanh())


# The functions below skip `run`, whose sorting of arguments would show in their time on the host.
_SILU_AND_MUL = Elementwise(lambda x: _gated(x, _silu))
_GELU_AND_MUL = Elementwise(lambda x: _gated(x, _gelu))
_GELU_TANH_AND_MUL = Elementwise(lambda x: _gated(x, _gelu_tanh))
_FATRELU_AND_MUL = Elementwise(lambda x, threshold: _gated(x, lambda g: epilogues.threshold(g, threshold)))
_GELU_TANH = Elementwise(lambda x: epilogues.gelu_tanh(_floats(x)))
_GELU_QUICK = Elementwise(lambda x: epilogues.gelu_quick(_floats(x)))
_SWIGLU = Elementwise(lambda up, gate: _floats(up) * epilogues.silu(_floats(gate)))


def silu_and_mul(out: Any, x: Any, *, stream: Any = None) -> Any:
    """`F.silu(x[..., :d]) * x[..., d:]`, bit for bit, where d is half of the last axis."""
    return _SILU_AND_MUL._run({"x": x, "out": out}, stream, 0)


def gelu_and_mul(out: Any, x: Any, *, stream: Any = None) -> Any:
    """`F.gelu(x[..., :d]) * x[..., d:]`, bit for bit."""
    return _GELU_AND_MUL._run({"x": x, "out": out}, stream, 0)


def gelu_tanh_and_mul(out: Any, x: Any, *, stream: Any = None) -> Any:
    """`F.gelu(x[..., :d], approximate="tanh") * x[..., d:]`, bit for bit."""
    return _GELU_TANH_AND_MUL._run({"x": x, "out": out}, stream, 0)


def fatrelu_and_mul(out: Any, x: Any, threshold: float, *, stream: Any = None) -> Any:
    """`F.threshold(x[..., :d], threshold, 0) * x[..., d:]`, bit for bit."""
    return _FATRELU_AND_MUL._run({"x": x, "threshold": threshold, "out": out}, stream, 0)


def gelu_fast(out: Any, x: Any, *, stream: Any = None) -> Any:
    """GELU's tanh form."""
    return _GELU_TANH._run({"x": x, "out": out}, stream, 0)


def gelu_new(out: Any, x: Any, *, stream: Any = None) -> Any:
    """GELU's tanh form, by its other name."""
    return _GELU_TANH._run({"x": x, "out": out}, stream, 0)


def gelu_quick(out: Any, x: Any, *, stream: Any = None) -> Any:
    """`x * sigmoid(1.702 * x)`"""
    return _GELU_QUICK._run({"x": x, "out": out}, stream, 0)


def swiglu(up: Any, gate: Any, out: Any = None, *, stream: Any = None) -> Any:
    """`up * silu(gate)`. `out` may be either of them, and is allocated if it is left out."""
    return _SWIGLU.run(up, gate, out=out, stream=stream)


def __getattr__(name: str) -> Any:
    """Only the operators need PyTorch, so they are registered at their first use."""
    if name != "ops":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cutlass_ops.frameworks.torch_operators import writing_operators

    scalars = {"fatrelu_and_mul": ", float threshold"}
    functions = [(globals()[each], f"Tensor x{scalars.get(each, '')}") for each in __all__]
    return globals().setdefault(name, writing_operators(functions))
