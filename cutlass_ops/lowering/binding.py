"""A call between its checks and its launches: bound to its operands, or kept without its data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from cutlass_ops.arguments.sources import Computed
from cutlass_ops.arguments.views import TensorSpec, View
from cutlass_ops.emitter.kernels import Kernel
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.families.fusion import Fusion
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.lowering.operands import Operands, stand_ins
from cutlass_ops.runtime.driver import Device

Guard = tuple[Computed, Any]
"""Something of a call's numbers that the function turned into a Python value, and that value."""
ByLabel = Mapping[str, Any]
Planner = Callable[[Config, Gpu], Schedule]

Launcher = Callable[[dict[str, Any], list[Any], Any], Any]
"""Takes a call's operands by label, their addresses and numbers in that order, and a stream."""


def _footprint(view: View) -> tuple[Any, ...]:
    strides = tuple(stride if extent > 1 else 0 for stride, extent in zip(view.strides, view.shape, strict=True))
    return view.dtype.bytes, view.offset, strides


def in_place_pairs(fusions: Sequence[Fusion]) -> set[tuple[str, str]]:
    """Each output and input such that, at equal addresses, every element is read just where it is written."""
    written: dict[str, set[Any]] = {}
    read: dict[str, set[Any]] = {}
    readers: dict[str, list[Fusion]] = {}
    for fusion in fusions:
        for output in fusion.outputs:
            if output.reduction is None and output.columns is None and output.quantized != "scale":
                written.setdefault(output.view.buffer, set()).add(_footprint(output.view))
        views = [source.origin for source in fusion.inputs if isinstance(source.origin, View)]
        for view in views:
            read.setdefault(view.buffer, set()).add(_footprint(view))
        for name in fusion.fetched:
            read.setdefault(name, set()).add(None)
        for name in {view.buffer for view in views}:
            readers.setdefault(name, []).append(fusion)
    # What several groups read, none of them may overwrite.
    return {
        (output.view.buffer, name)
        for name, (fusion, *others) in readers.items()
        for output in fusion.outputs
        if not others and read[name] <= written.get(output.view.buffer, set())
    }


@dataclass(frozen=True)
class Binding:
    """What a plan makes of one call's operands, once they have been checked against each other."""

    epilogue: Epilogue
    traces: Sequence[Trace]
    guards: Sequence[Guard]
    fusions: Sequence[Fusion]
    outputs: Sequence[View]
    """A buffer that is not among the operands has to be allocated."""
    evaluate: Callable[[ByLabel], ByLabel]
    """The outputs with NumPy, from the operands as arrays and numbers."""
    results: Callable[[ByLabel], Any]
    """Puts the outputs together as the caller gets them."""
    planner: Planner | None = None
    """An epilogue on its own has none, and its `evaluate` is also given the accumulator."""
    config: Config = field(default_factory=Config)
    """The user's."""
    keeps_outputs: bool = False
    """Whether a part of the caller's buffers may be left as it is."""
    apart: frozenset[tuple[str, str]] = frozenset()
    """Outputs, each with an operand that it may not be even if that is read only where the output is written."""
    steps: Sequence[Binding] = ()
    """Of a `jit` function, in order. If there are several, `epilogue` is the last one's."""
    is_joined: bool = False
    """Whether it places its steps' buffers. No config of its own then reaches their kernels."""
    lines: Sequence[int] = ()
    """Of a step: the numbers of the lines of the function that it computes."""

    @property
    def epilogues(self) -> list[Epilogue]:
        return [step.epilogue for step in self.steps] or [self.epilogue]

    @property
    def draws(self) -> bool:
        """Whether a call needs a seed."""
        return any(epilogue.draws for epilogue in self.epilogues)

    @property
    def fusion(self) -> Fusion:
        """Of a call with one accumulator."""
        return self.fusions[0]

    @property
    def in_place(self) -> set[tuple[str, str]]:
        """Each output and input that may be one tensor."""
        return in_place_pairs(self.fusions) - self.apart

    def schedule(self, gpu: Gpu, config: Config | None = None) -> Schedule:
        """Chooses the kernels."""
        assert self.planner is not None
        return self.planner(config or self.config, gpu)

    def after(self, planner: Planner, config: Config, accumulator: Callable[[ByLabel], Any]) -> Binding:
        """With what makes the accumulator: on a GPU, and with NumPy."""

        def evaluate(values: ByLabel) -> ByLabel:
            return self.evaluate({**values, ACCUMULATOR: accumulator(values)})

        return replace(self, planner=planner, config=config, evaluate=evaluate)


class Lowerer(Protocol):
    """What tuning and exporting ask of the plan that lowered a call."""

    _has_default_epilogue: bool

    def _bind(self, operands: Operands) -> Binding: ...

    def _with_outputs(self, operands: Operands, outputs: Sequence[View]) -> Operands: ...

    def _tuned(self, operands: Operands, binding: Binding, gpu: Gpu) -> Config | None: ...

    def _keep_tuned(self, operands: Operands, binding: Binding, gpu: Gpu, winner: Config, time: float) -> None: ...

    def _gpu_for(self, device: Device) -> Gpu: ...

    def _launcher(self, operands: Operands, binding: Binding, schedule: Schedule, device: Device) -> Launcher: ...


@dataclass(frozen=True)
class CallSpec:
    """The call that a program was lowered from, without its data. Exporting and tuning plan it again."""

    plan: Lowerer
    operands: Operands
    gpu: Gpu
    config: Config | None = None
    """In place of the user's."""

    @staticmethod
    def of(plan: Lowerer, operands: Operands, gpu: Gpu) -> CallSpec:
        """It keeps no tensor alive."""
        objects = {name: None if name in operands.tensors else item for name, item in operands.objects.items()}
        return CallSpec(plan, replace(operands, objects=objects, tensors={}, keys=[]), gpu)

    def bind(self) -> Binding:
        return self.plan._bind(self.operands)

    def schedule(self) -> Schedule:
        return self.bind().schedule(self.gpu, self.config)

    def tuned(self) -> CallSpec:
        """With the winner's config, if it has been tuned."""
        return replace(self, config=self.plan._tuned(self.operands, self.bind(), self.gpu))

    def kernels(self, binding: Binding) -> list[Kernel]:
        """Those that the call launches or, with dynamic sizes, can select."""
        schedule = binding.schedule(self.gpu, self.plan._tuned(self.operands, binding, self.gpu))
        return schedule.kernels + (schedule.alternatives if self.operands.dynamic else [])

    def with_views(self, views: Mapping[str, View]) -> CallSpec:
        return replace(self, operands=replace(self.operands, views=self.operands.views | dict(views)))

    def with_outputs(self, outputs: Sequence[View]) -> CallSpec:
        """As if the caller had passed these buffers, as far as the plan can take them."""
        return replace(self, operands=self.plan._with_outputs(self.operands, outputs))

    def at(self, sizes: Mapping[str, int]) -> CallSpec:
        """With numbers for its dynamic sizes. Those that are not given keep a stand-in's value."""
        specs = {
            name: item for name, item in self.operands.objects.items() if isinstance(item, TensorSpec) and item.names
        }
        every = {name: int(size) for name, size in stand_ins(specs, sizes).items()}
        spec = self.with_views({name: each.view(name, every) for name, each in specs.items()})
        return replace(spec, operands=replace(spec.operands, dynamic=every))
