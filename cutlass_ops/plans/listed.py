"""Binds a grouped call whose A and B are lists. Each group is a product with an epilogue, as in a `Gemm`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.sources import Computed, Deferred
from cutlass_ops.arguments.views import View
from cutlass_ops.planning.listed_groups import schedule_listed
from cutlass_ops.planning.problem import GemmProblem
from cutlass_ops.plans.binding import BindEpilogue, Binding
from cutlass_ops.plans.bound import Bound, ByLabel
from cutlass_ops.plans.grouping import GroupedExtras, label_of, marked_view
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.products import accumulator_type, as_problem, multiply, product_shape


@dataclass(frozen=True)
class _Group:
    binding: Binding
    """In it, every operand has its plain name."""
    labels: Mapping[str, str]
    """For each of those names, the call's."""
    problem: GemmProblem


def _relabelled(origin: Any, labels: Mapping[str, str]) -> Any:
    if isinstance(origin, Deferred):
        return Deferred(labels[origin.name])
    return origin.renamed(labels) if isinstance(origin, Computed) else origin


def _bind_group(operands: Operands, index: int, bind_epilogue: BindEpilogue, options: Options) -> _Group:
    extras: GroupedExtras = operands.extras
    labels = {name: label_of(name, index) for name in extras.listed} | {name: name for name in extras.shared}
    own = operands.renamed(labels)
    a, b = own.tensor("A"), own.tensor("B")
    if a.rank != 2 or b.rank != 2:
        raise OperandError(f"A has shape {a.shape} and B has shape {b.shape}, but each entry must be one matrix.")
    for name in extras.marked:
        view = marked_view(operands, name, extras.groups or 0, b.shape[1])
        own.views[name] = view.narrowed(0, index, 1).arranged(range(1, view.rank))
    binding = bind_epilogue(own, ("A", "B"), accumulator_type(a, b, options), product_shape(a, b))
    labels |= {view.buffer: label_of(view.buffer, index) for view in binding.outputs.values()}

    def placed(view: View) -> View:
        return replace(view, buffer=labels.get(view.buffer, view.buffer))

    fusion = binding.fusion.with_views(lambda view: placed(view).arranged([None, 0, 1]))
    inputs = (source._replace(origin=_relabelled(source.origin, labels)) for source in fusion.inputs)
    return _Group(
        binding, labels, as_problem(placed(a), placed(b), (1,), replace(fusion, inputs=tuple(inputs)), options)
    )


def _results(groups: list[_Group]) -> Callable[[ByLabel], Any]:
    first = groups[0].binding
    for index, group in enumerate(groups):
        if group.binding.outputs.keys() != first.outputs.keys():
            raise EpilogueError(
                f"The epilogue returns {list(group.binding.outputs)} for group {index}, but {list(first.outputs)} for"
                " group 0. Return the same outputs for all."
            )
    labels = {name: [group.labels[view.buffer] for group in groups] for name, view in first.outputs.items()}
    returns_dict = first.epilogue.returns_dict

    def results(outputs: ByLabel) -> Any:
        lists = {name: [outputs[label] for label in each] for name, each in labels.items()}
        return lists if returns_dict else lists["D"]

    return results


def bind_listed(operands: Operands, bind_epilogue: BindEpilogue, options: Options) -> Bound:
    groups = []
    for index in range(operands.extras.groups):
        try:
            groups.append(_bind_group(operands, index, bind_epilogue, options))
        except OperandError as error:
            raise OperandError(f"In group {index}: {error}") from None

    def evaluate(values: ByLabel) -> ByLabel:
        arrays: dict[str, Any] = {}
        for index, group in enumerate(groups):
            own = {name: values[label] for name, label in group.labels.items() if label in values}
            own |= {name: values[name][index, ...] for name in operands.extras.marked}
            results = group.binding.evaluate(own, multiply(own["A"], own["B"]))
            arrays |= {group.labels[name]: array for name, array in results.items()}
        return arrays

    problems = [group.problem for group in groups]
    return Bound(
        groups[0].binding.epilogue,
        [*dict.fromkeys(group.binding.trace for group in groups)],
        [(each.renamed(group.labels), value) for group in groups for each, value in group.binding.guards],
        [problem.fusion for problem in problems],
        [replace(view, buffer=g.labels[view.buffer]) for g in groups for view in g.binding.outputs.values()],
        partial(schedule_listed, problems),
        options.config,
        evaluate,
        _results(groups),
    )
