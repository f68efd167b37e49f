"""The call that a program was lowered from, without its data. Exporting and tuning plan it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.views import View
from cutlass_ops.emitter.family import Kernel
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.plans.bound import Bound
from cutlass_ops.plans.operands import Operands, stand_ins

if TYPE_CHECKING:
    from cutlass_ops.plans.plan import Plan


@dataclass(frozen=True)
class CallSpec:
    plan: Plan
    operands: Operands
    gpu: Gpu
    config: Config | None = None
    """In place of the user's."""

    @staticmethod
    def of(plan: Plan, operands: Operands, gpu: Gpu) -> CallSpec:
        """It keeps no tensor alive."""
        objects = {name: None if name in operands.tensors else item for name, item in operands.objects.items()}
        return CallSpec(plan, replace(operands, objects=objects, tensors={}, keys=[]), gpu)

    def bind(self) -> Bound:
        return self.plan._bind(self.operands)

    def schedule(self) -> Schedule:
        return self.bind().schedule(self.gpu, self.config)

    def tuned(self) -> CallSpec:
        """With the winner's config, if it has been tuned."""
        return replace(self, config=self.plan._tuned(self.operands, self.bind(), self.gpu))

    def kernels(self, bound: Bound) -> list[Kernel]:
        """Those that the call launches or, with dynamic sizes, can select."""
        schedule = self.plan._schedule(self.operands, bound, self.gpu)
        return schedule.selectable() if self.operands.dynamic else [launch.kernel for launch in schedule.launches]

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
