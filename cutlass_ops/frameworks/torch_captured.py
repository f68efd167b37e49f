"""The operators that stand for a `jit` function in a graph. They take its trace as text.

For `cutlass_ops::jit` the graph allocates the results, and the operator only writes them. An exported graph has
`cutlass_ops::call` in its place, which allocates them and is differentiable.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutlass_ops.epilogues.differentiation import gradient_of
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS
from cutlass_ops.frameworks.callees import SEED_TENSOR, Backward, Restorer, Shapes
from cutlass_ops.frameworks.torch_autograd import call_with_gradients
from cutlass_ops.frameworks.torch_operators import define, define_composite, refuse_gradients
from cutlass_ops.frameworks.torch_random import seed_tensor

_TENSORS = "Tensor[] read, Tensor(a!)[] written, float[] numbers"
_parsed = functools.lru_cache(maxsize=1024)(json.loads)


def _arguments(operands: Mapping[str, Any], written: Sequence[str]) -> tuple[list[str], list[list[Any]]]:
    """The operators' last three, with the names of all that is in them."""
    read = [name for name, each in operands.items() if isinstance(each, torch.Tensor) and name not in written]
    numbers = [name for name, each in operands.items() if not isinstance(each, torch.Tensor)]
    return [*read, *written, *numbers], [[operands[name] for name in each] for each in (read, written, numbers)]


def _run(text: str, labels: str, read: list[Any], written: list[Any], numbers: list[float]) -> None:
    """`labels` has the operands' names. In a backward pass it also has those that come only as a shape."""
    (names, unread), captured = _parsed(labels), Restorer.of_text(text)
    operands: dict[str, Any] = dict(zip(names, (*read, *written, *numbers), strict=True))
    if SEED_TENSOR in operands:
        operands |= {SEED: 0, SEED_ADDRESS: operands.pop(SEED_TENSOR).data_ptr()}
    if unread is None or captured.backward is None:
        captured.run(operands)
    else:
        captured.backward.run(operands, tuple((name, operands.pop(name).shape[1:]) for name in unread), {}, False)


_JIT = define("jit", f"(str text, str labels, {_TENSORS}) -> ()", _run, lambda *args: None)


def _add(text: str, operands: Mapping[str, Any], written: Sequence[str], unread: Sequence[str] | None = None) -> None:
    names, arguments = _arguments(operands, written)
    _JIT(text, json.dumps([names, unread]), *arguments)


class _BackwardInGraph:
    """A backward pass as a call of the operator. An operand that it does not read comes as an empty tensor."""

    def __init__(self, text: str, plan: Backward, operands: Mapping[str, Any]) -> None:
        self.returned, self.results, self.differentiable = plan.returned, plan.results, plan.differentiable
        self.reads, self.wanted, self.gradients, self._text = plan.reads, plan.wanted, plan.gradients, text
        self._likes = {name: (operands[name].shape, operands[name].dtype) for name in plan.gradients}

    def run(
        self, operands: dict[str, Any], shapes: Shapes, gradients: Mapping[str, Any], donates: bool
    ) -> Mapping[str, Any]:
        first = next(iter(gradients.values()))
        found = {name: first.new_empty(shape, dtype=dtype) for name, (shape, dtype) in self._likes.items()}
        written = {gradient_of(name): each for name, each in found.items()}
        given = {gradient_of(name): each for name, each in gradients.items()}
        given |= {name: first.new_empty((0, *shape)) for name, shape in shapes}
        _add(self._text, operands | given | written, [*written], [name for name, _ in shapes])
        return found


def _forward(text: str, operands: dict[str, Any]) -> dict[str, Any]:
    """The results by name. It adds any seed to `operands`."""
    captured, device = Restorer.of_text(text), next(each.device for each in operands.values() if torch.is_tensor(each))
    found = {
        name: torch.empty_strided(shape, strides, dtype=getattr(torch, dtype.storage.name), device=device)
        for name, (shape, strides, dtype) in captured.allocations(operands).items()
    }
    if captured.draws:
        operands[SEED_TENSOR] = seed_tensor(device)
    _add(text, operands | found, (*captured.written, *found))
    return found


def _results(text: str, operands: Mapping[str, Any]) -> dict[str, Any]:
    """An exported graph may be given other tensors that need gradients than it was traced with."""
    plan = Restorer.of_text(text).backward
    known = () if plan is None else plan.wanted
    refuse_gradients({name: each for name, each in operands.items() if torch.is_tensor(each) and name not in known})
    if plan is None:
        return _forward(text, dict(operands))
    backward = _BackwardInGraph(text, plan, operands)
    return call_with_gradients(lambda given: (_forward(text, given), backward), operands, ())


def _allocated(text: str) -> list[str]:
    captured = Restorer.of_text(text)
    return [name for name in captured.results if name not in captured.written]


def _call(text: str, labels: str, read: list[Any], written: list[Any], numbers: list[float]) -> list[Any]:
    found = _results(text, dict(zip(_parsed(labels), (*read, *written, *numbers), strict=True)))
    return [found[name] for name in _allocated(text)]


_CALL = define_composite("call", f"(str text, str labels, {_TENSORS}) -> Tensor[]", _call)


def add_call(text: str, operands: Mapping[str, Any]) -> dict[str, Any]:
    """To the graph that is being traced. Returns the operands and the results, by name."""
    if not torch.compiler.is_exporting():
        return {**operands, **_results(text, operands)}
    names, arguments = _arguments(operands, Restorer.of_text(text).written)
    return {**operands, **dict(zip(_allocated(text), _CALL(text, json.dumps(names), *arguments), strict=True))}
