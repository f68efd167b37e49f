"""The operands of one call, read but not yet checked against each other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cutlass_ops.arguments.composites import COLUMNS, FORMAT, ROWS, spread
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.limits import check_rank
from cutlass_ops.arguments.symbolic import dynamic_size, example
from cutlass_ops.arguments.views import TensorSpec, View
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS
from cutlass_ops.epilogues.tracer import Fixed, NumberOperand, Operand, TensorOperand
from cutlass_ops.frameworks.library import HOST, Described
from cutlass_ops.frameworks.pointers import DeviceArray
from cutlass_ops.frameworks.reading import NumberKey, read

Gathered = tuple[dict[str, Any], Any]
"""A call's operands by their labels, and all else that its arguments say."""


@dataclass(frozen=True, eq=False)
class PerGroup:
    tensor: Any


def output_label(name: str) -> str:
    """What an output's buffer is called among the operands, and in errors."""
    return "D" if name == "D" else f"out[{name!r}]"


def is_output(label: str) -> bool:
    return label == "D" or label.startswith(("out[", "D[", "D."))


def gather(first: dict[str, Any], C: Any, D: Any, out: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """All of a call's operands by name, in a stable order."""
    if C is not None:
        first["C"] = C
    if D is not None:
        first["D"] = D
    if out is not None:
        if not isinstance(out, Mapping):
            raise OperandError(
                f'out is a {type(out).__name__}, but must be a dict such as {{"name": tensor}}. Pass D as `D=`.'
            )
        if D is not None and out.get("D") is not None:
            raise OperandError("D was passed twice, as `D` and in `out`. Leave one of them out.")
        first.update({output_label(name): buffer for name, buffer in out.items() if buffer is not None})
    if keywords:
        first.update(keywords)
    return first


@dataclass
class Operands:
    objects: Mapping[str, Any]
    extras: Any = None
    """What the plan gathered beside them."""
    values: dict[str, Any] = field(default_factory=dict)
    """Addresses and numbers, in the order of `objects`."""
    keys: list[Any] = field(default_factory=list)
    """All the rest about each, which makes the call's signature."""
    views: dict[str, View] = field(default_factory=dict)
    tensors: dict[str, Described] = field(default_factory=dict)
    """Those that have data, which a TensorSpec has not."""
    numbers: dict[str, NumberKey] = field(default_factory=dict)
    fixed: dict[str, Fixed] = field(default_factory=dict)
    dynamic: dict[str, int] = field(default_factory=dict)
    """The stand-in value of each dynamic size."""
    facts: dict[str, tuple[type | None, int, int]] = field(default_factory=dict)
    """What else a traced function can tell of each tensor, as in `TensorOperand`."""
    traces: list[Any] = field(default_factory=list)
    """Those that this call has been given. Its copies share the list."""

    def traced(self) -> dict[str, Operand]:
        """As the tracer takes them."""
        every: dict[str, Operand] = {
            **{name: TensorOperand(view, *self.facts.get(name, ())) for name, view in self.views.items()},
            **{name: NumberOperand(key.kind, self.values[name]) for name, key in self.numbers.items()},
            **self.fixed,
        }
        return {name: every[name] for name in self.objects}

    def tensor(self, name: str) -> View:
        if name not in self.views:
            raise OperandError(f"{name} is {self.objects[name]!r}, but must be a tensor.")
        return self.views[name]

    def renamed(self, labels: Mapping[str, str]) -> Operands:
        """Those that have these labels, each under its key. What remains is enough to bind an epilogue."""

        def picked(items: Mapping[str, Any]) -> dict[str, Any]:
            return {name: items[label] for name, label in labels.items() if label in items}

        views = {name: replace(view, buffer=name) for name, view in picked(self.views).items()}
        rest: dict[str, Any] = {name: picked(getattr(self, name)) for name in ("values", "numbers", "fixed", "facts")}
        return Operands(picked(self.objects), views=views, traces=self.traces, **rest)

    def without(self, names: Collection[str]) -> Operands:
        """And without any seed, which is not for the function to see."""
        return self.renamed(
            {name: name for name in self.objects if name not in names and name not in (SEED, SEED_ADDRESS)}
        )

    def with_seed(self, seed: int) -> Operands:
        """As if the caller had passed dropout's."""
        numbers = {SEED: seed, SEED_ADDRESS: 0}
        keys = {name: read(name, number)[1] for name, number in numbers.items()}
        return replace(
            self, objects={**self.objects, **numbers}, values=self.values | numbers, numbers=self.numbers | keys
        )

    def refuse_composites(self) -> None:
        """Once a product's own have been taken out."""
        for label in self.objects:
            name, _, part = label.rpartition(".")
            if name in self.objects and part in (FORMAT, ROWS, COLUMNS):
                what, remedy = (
                    ("a `Quantized`", "`dequantize` it") if part == FORMAT else ("gathered", "index it first")
                )
                raise OperandError(f"{name} is {what}, which only A and B of a matrix product may be. Here, {remedy}.")

    def check_data(self) -> None:
        """That the tensors' memory can be used now."""
        for library in {tensor.library for tensor in self.tensors.values()}:
            if library.refuse_recording:
                library.refuse_recording(self.objects)
        for name, size, check in self.memory_checks():
            check(name, self.objects[name], size)

    def memory_checks(self) -> list[tuple[str, int, Callable[[str, Any, int], None]]]:
        """Each tensor whose library can free it under the user, with the bytes that it spans and the check of those."""
        views = ((name, self.views[name], tensor.library.check_memory) for name, tensor in self.tensors.items())
        return [(name, view.byte_range()[1], check) for name, view, check in views if check and view.size]

    def device(self) -> int | None:
        """The one GPU that the tensors are on, if any is on one."""
        placed = {name: tensor.device for name, tensor in self.tensors.items() if tensor.device != HOST}
        first = next(iter(placed), None)
        for name, device in placed.items():
            if first is not None and device != placed[first]:
                raise OperandError(
                    f"{name} is on device {device}, but {first} is on device {placed[first]}. Move one of them."
                )
        return None if first is None else placed[first]


def stand_ins(objects: Mapping[str, Any], given: Mapping[str, int] | None = None) -> dict[str, int]:
    """Distinct multiples of 256, so that two names never agree by chance and each keeps alignment."""
    specs = {name: item for name, item in objects.items() if isinstance(item, TensorSpec)}
    sizes = dict(given or {})
    for label, spec in specs.items():
        for name in spec.names:
            wide = specs.get("B") or specs.get("partials")
            width = wide.shape[-1] if wide and wide.shape else None
            # A name that first appears as a later operand's last axis can only be the gated half of N.
            is_half = label not in ("A", "B") and spec.shape[-1:] == (name,) and width in sizes
            value = example(sizes[str(width)]) // 2 if is_half else 512 * (2 * len(sizes) + 1)
            sizes.setdefault(name, dynamic_size(name, value))
    return sizes


def read_operands(objects: dict[str, Any], extras: Any = None) -> Operands:
    operands = Operands(objects := spread(objects), extras)
    operands.dynamic = stand_ins(objects)
    for name, item in objects.items():
        if isinstance(item, PerGroup):
            raise OperandError(f"{name} is marked `per_group`, which only a GroupedGemm takes, and not in a list.")
        operands.values[name], key = read(name, item)
        operands.keys.append(key)
        if isinstance(key, NumberKey):
            operands.numbers[name] = key
        elif isinstance(key, Fixed):
            operands.fixed[name] = key
        elif isinstance(key, TensorSpec):
            operands.views[name] = key.view(name, operands.dynamic)  # One spec may stand for several tensors.
        else:
            operands.tensors[name] = Described(*key)
            operands.views[name] = operands.tensors[name].view(name)
            kind = None if type(item) is DeviceArray else type(item)
            operands.facts[name] = kind, max(operands.tensors[name].device, 0), id(item)
            check_rank(operands.views[name].rank, name)
    return operands
