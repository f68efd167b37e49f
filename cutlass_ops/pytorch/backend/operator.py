"""The operator `cutlass_ops::fused`: a product with its epilogue, which it gets as text.

The text is JSON, and holds no size. It has a list of steps, each a name with arguments and keywords. Among the
arguments `[n]` is the value of step n. Then come the results, each with its step, its dtype and its form. Since the
text is all that the operator goes by, a graph that holds it means the same in every process.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.api.jit import Jit
from cutlass_ops.api.options import read_options
from cutlass_ops.arguments.dtypes import as_dtype
from cutlass_ops.epilogues import spellings
from cutlass_ops.epilogues.applying import converted
from cutlass_ops.epilogues.operations import slope_of_gelu
from cutlass_ops.epilogues.slicing import halves
from cutlass_ops.frameworks.torch_operators import define

Step = tuple[str, list[Any], dict[str, Any]]


def _convolution(x: Any, weight: Any, bias: Any, **geometry: Any) -> Any:
    return spellings.call("conv2d", x, weight, bias, **geometry)


_OWN_STEPS: dict[str, Callable[..., Any]] = {
    "half": lambda x, number: halves(x, -1)[number],
    "gelu_slope": slope_of_gelu,
    "convolution": _convolution,
    "to": lambda x, dtype: spellings.call("to", x, as_dtype(dtype)),
}


def as_text(steps: Sequence[Step], results: Sequence[tuple[int, str, str]]) -> str:
    """A result's form is "whole" for the product's shape, "half" for half as wide, and either with " sums"."""
    return json.dumps([steps, results], separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def function_of(text: str) -> Jit:
    steps, results = json.loads(text)

    def fused(*tensors: Any) -> tuple[Any, ...]:
        recording, values = tensors[0].recording, list[Any]()
        recording.ignores_autocast = True  # The graph has its casts.
        own: dict[str, Callable[..., Any]] = {
            **_OWN_STEPS,
            "input": tensors.__getitem__,
            "constant": lambda number, dtype: converted(recording, number, as_dtype(dtype)),
        }
        for name, encoded, keywords in steps:
            args = [values[arg[0]] if isinstance(arg, list) else arg for arg in encoded]
            values.append(own.get(name, functools.partial(spellings.call, name))(*args, **keywords))
        return tuple(converted(recording, values[step], as_dtype(dtype)) for step, dtype, _ in results)

    names = [f"x{args[0]}" for name, args, _ in steps if name == "input"]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    fused.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Jit(fused, read_options({}), verbose=False)


def run_fused(text: str, tensors: list[Tensor]) -> list[Tensor]:
    """Bools are read as bytes. TMA moves only those, and a short product takes three times as long without it."""
    return [*function_of(text)(*[each.view(torch.uint8) if each.dtype is torch.bool else each for each in tensors])]


def _without_data(text: str, tensors: list[Tensor]) -> list[Tensor]:
    """The first two tensors are the product's."""
    (steps, results), (a, b) = json.loads(text), tensors[:2]
    if geometry := next((keywords for name, _, keywords in steps if name == "convolution"), None):
        like = torch.conv2d(a, b, **geometry)
        return [
            torch.empty_like(like, dtype=getattr(torch, dtype), memory_format=torch.channels_last)
            for _, dtype, _ in results
        ]
    shapes = {"whole": (a.shape[0], b.shape[1]), "half": (a.shape[0], b.shape[1] // 2)}
    shapes |= {f"{form} sums": shape[1:] for form, shape in shapes.items()}  # type: ignore[misc]
    return [a.new_empty(shapes[form], dtype=getattr(torch, dtype)) for _, dtype, form in results]


FUSED = define("fused", "(str text, Tensor[] tensors) -> Tensor[]", run_fused, _without_data)
