"""What a plan makes of one call's operands, once they have been checked against each other."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.epilogue import Epilogue
from cutlass_ops.epilogues.tracer import Trace
from cutlass_ops.planning.fusion import Fusion
from cutlass_ops.planning.hardware import Gpu
from cutlass_ops.planning.problem import Config
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.plans.binding import Binding, Guard
from cutlass_ops.plans.overlap import in_place_pairs

ByLabel = Mapping[str, Any]
Planner = Callable[[Config, Gpu], Schedule]


@dataclass(frozen=True)
class Bound:
    epilogue: Epilogue
    traces: Sequence[Trace]
    guards: Sequence[Guard]
    fusions: Sequence[Fusion]
    outputs: Sequence[View]
    """A buffer that is not among the operands has to be allocated."""
    planner: Planner
    config: Config
    """The user's."""
    evaluate: Callable[[ByLabel], ByLabel]
    """The outputs with NumPy, from the operands as arrays and numbers."""
    results: Callable[[ByLabel], Any]
    """Puts the outputs together as the caller gets them."""
    keeps_outputs: bool = False
    """Whether a part of the caller's buffers may be left as it is."""
    apart: frozenset[tuple[str, str]] = frozenset()
    """Outputs, each with an operand that it may not be even if that is read only where the output is written."""

    @property
    def in_place(self) -> set[tuple[str, str]]:
        """Each output and input that may be one tensor."""
        return in_place_pairs(self.fusions) - self.apart

    def schedule(self, gpu: Gpu, config: Config | None = None) -> Schedule:
        """Chooses the kernels."""
        return self.planner(config or self.config, gpu)

    @staticmethod
    def of(binding: Binding, planner: Planner, config: Config, evaluate: Callable[[ByLabel], ByLabel]) -> Bound:
        """For a call with one accumulator."""
        labels = {name: view.buffer for name, view in binding.outputs.items()}

        def named(outputs: ByLabel) -> dict[str, Any]:
            return {name: outputs[label] for name, label in labels.items()}

        results: Callable[[ByLabel], Any] = named if binding.epilogue.returns_dict else operator.itemgetter("D")
        traced, outputs = (binding.epilogue, [binding.trace], binding.guards), [*binding.outputs.values()]
        return Bound(*traced, [binding.fusion], outputs, planner, config, evaluate, results)
