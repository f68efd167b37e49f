"""The call that a program was lowered from, without its data. Exporting and tuning plan it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.family import Description
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Choices
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.operands import Operands, stand_ins

if TYPE_CHECKING:
    from cutlass_ops.plans.plan import Plan


@dataclass(frozen=True)
class Request:
    plan: Plan
    operands: Operands
    gpu: Gpu
    choices: Choices | None = None
    """In place of the user's."""

    @staticmethod
    def of(plan: Plan, operands: Operands, gpu: Gpu) -> Request:
        """It keeps no tensor alive."""
        objects = {name: None if name in operands.tensors else item for name, item in operands.objects.items()}
        return Request(plan, replace(operands, objects=objects, tensors={}, keys=[]), gpu)

    def bind(self) -> Bound:
        return self.plan._bind(self.operands)

    def schedule(self) -> Schedule:
        return self.bind().schedule(self.gpu, self.choices)

    def tuned(self) -> Request:
        """With the winner's choices, if it has been tuned."""
        return replace(self, choices=self.plan._tuned(self.operands, self.bind(), self.gpu))

    def kernels(self, bound: Bound) -> list[Description]:
        """Those that the call launches or, with dynamic sizes, can select."""
        schedule = self.plan._schedule(self.operands, bound, self.gpu)
        return schedule.selectable() if self.operands.dynamic else [launch.kernel for launch in schedule.launches]

    def with_views(self, views: Mapping[str, View]) -> Request:
        return replace(self, operands=replace(self.operands, views=self.operands.views | dict(views)))

    def with_outputs(self, outputs: Sequence[View]) -> Request:
        """As if the caller had passed these buffers, as far as the plan can take them."""
        return replace(self, operands=self.plan._with_outputs(self.operands, outputs))

    def at(self, sizes: Mapping[str, int]) -> Request:
        """With numbers for its dynamic sizes. Those that are not given keep a stand-in's value."""
        specs = {
            name: item for name, item in self.operands.objects.items() if isinstance(item, TensorSpec) and item.names
        }
        every = {name: int(size) for name, size in stand_ins(specs, sizes).items()}
        request = self.with_views({name: spec.view(name, every) for name, spec in specs.items()})
        return replace(request, operands=replace(request.operands, dynamic=every))
