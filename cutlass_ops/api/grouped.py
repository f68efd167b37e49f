"""Many matrix products of different sizes in one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cutlass_ops.api.binding import BindEpilogue
from cutlass_ops.api.factors import Factor, as_problem, check_factors, multiply
from cutlass_ops.api.offsets import check_offsets, grouped_product, spans, with_groups
from cutlass_ops.api.options import Options
from cutlass_ops.api.plan import EpiloguePlan
from cutlass_ops.api.program import Program
from cutlass_ops.arguments.composites import labels_with_parts
from cutlass_ops.arguments.errors import EpilogueError, OperandError, UnsupportedError
from cutlass_ops.arguments.limits import check_groups
from cutlass_ops.arguments.sources import Computed, Deferred
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.graph import ACCUMULATOR
from cutlass_ops.families.groups import Offsets
from cutlass_ops.families.problem import GemmProblem
from cutlass_ops.lowering.binding import Binding, ByLabel
from cutlass_ops.lowering.grouped import schedule_listed, schedule_with_offsets
from cutlass_ops.lowering.operands import Gathered, Operands, PerGroup, gather, is_output

_OWN = ("A", "B", "offsets")


class GroupedGemm(EpiloguePlan):
    """`epilogue(A[g] @ B[g], ...)` for every group g, as one GEMM kernel.

    The epilogue and the keywords are those of `Gemm`. docs/grouped.md has the three forms of a call.
    """

    _kind = "grouped"
    _KEYWORDS = ("offsets",)

    def run(
        self,
        /,
        A: Any,
        B: Any,
        C: Any = None,
        D: Any = None,
        *,
        offsets: Any = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        **operands: Any,
    ) -> Any:
        """Queues the products on the stream, and does not wait.

        A and B are lists of matrices, and so is each result. Or `offsets` holds int32 running totals on the
        device, which cut the rows of A (T, K) for B (G, K, N), or the shared dimension of A (M, T) and B (T, N).
        """
        objects, extras = self._gather(A, B, C, D, offsets=offsets, out=out, **operands)
        return [] if offsets is None and not A else self._run(objects, stream, extras)

    def _check_options(self) -> None:
        if self._options.config.splits_k or self._options.config.slices > 1:
            raise UnsupportedError(
                "A grouped kernel deals out whole tiles, and cannot split K. Leave out `scheduler` and `split_k`, or"
                " call a Gemm with them for each group."
            )

    def _gather(
        self, /, A: Any, B: Any, C: Any = None, D: Any = None, *, offsets: Any = None, out: Any = None, **operands: Any
    ) -> Gathered:
        own = {"A": A, "B": B} if offsets is None else {"A": A, "B": B, "offsets": offsets}
        return _gather_groups(gather(own, C, D, out, operands))

    def _bind(self, operands: Operands) -> Binding:
        if operands.extras.groups is None:
            return _bind_with_offsets(
                operands, self._bind_epilogue, self._options, is_default=self._has_default_epilogue
            )
        return _bind_listed(operands, self._bind_epilogue, self._options)

    def _with_outputs(self, operands: Operands, outputs: Sequence[View]) -> Operands:
        """Only an output that the plan takes for its own is zeroed past the last group."""
        return operands

    def _lower(self, operands: Operands) -> Program:
        return Program([], None) if operands.extras.groups == 0 else super()._lower(operands)

    def _reference(self, operands: Operands) -> Any:
        return [] if operands.extras.groups == 0 else super()._reference(operands)


def per_group(tensor: Any) -> PerGroup:
    """Marks an operand of a `GroupedGemm`'s epilogue as having a scalar (G,) or a row (G, N) for each group."""
    return tensor if isinstance(tensor, PerGroup) else PerGroup(tensor)


class GroupedExtras(NamedTuple):
    marked: tuple[str, ...]
    """The operands that came through `per_group`."""
    groups: int | None = None
    """How many there are, if A and B are lists."""
    listed: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()


def _label_of(name: str, index: int) -> str:
    return f"{name}[{index}]"


def _gather_groups(objects: dict[str, Any]) -> Gathered:
    """Spreads lists out into labelled operands, and unwraps `per_group`."""
    marked = tuple(name for name, item in objects.items() if type(item) is PerGroup)
    for name in marked:
        if name in ("A", "B", "offsets") or is_output(name):
            raise OperandError(f"{name} is marked `per_group`, which is only for the epilogue's inputs. Pass it bare.")
        objects[name] = objects[name].tensor
    lists = {name: item for name, item in objects.items() if isinstance(item, list | tuple)}
    if "offsets" in objects:
        for name in lists:
            raise OperandError(
                f"{name} is a list, but with `offsets` every operand is one tensor. Stack it, and mark an epilogue's"
                " operand with `per_group`."
            )
        return objects, GroupedExtras(marked)

    for name, item in objects.items():
        if name not in lists and (name in ("A", "B") or is_output(name)):
            raise OperandError(
                f"{name} is a {type(item).__name__}, but without `offsets` it must be a list with one entry for each"
                " group. Pass `list(tensor)` for a stack, or use Gemm if all sizes are equal."
            )
    count, spread = len(lists["A"]), {}
    check_groups(count)
    for name, item in objects.items():
        if name not in lists:
            spread[name] = item
        elif len(item) != count:
            raise OperandError(f"{name} has {len(item)} entries, but A has {count}. Pass one for each group.")
        else:
            may_lack = name == "C" or is_output(name)
            spread |= {_label_of(name, i): entry for i, entry in enumerate(item) if not (may_lack and entry is None)}
    shared = tuple(name for name in objects if name not in lists)
    return spread, GroupedExtras(tuple(name for name in marked if name in shared), count, tuple(lists), shared)


def _marked_view(operands: Operands, name: str, groups: int, columns: int) -> View:
    view = operands.tensor(name)
    if (
        view.rank not in (1, 2)
        or view.shape[0] != groups
        or view.shape[1:] not in ((), (1,), (columns,), (columns // 2,))
    ):
        raise OperandError(
            f"{name} has shape {view.shape}, but one scalar or one row for each of {groups!r} groups has the shape"
            f" ({groups!r},) or ({groups!r}, {columns!r})."
        )
    return view


def _bind_with_offsets(
    operands: Operands, bind_epilogue: BindEpilogue, options: Options, *, is_default: bool
) -> Binding:
    a, b, ends = Factor.of(operands, "A"), Factor.of(operands, "B"), operands.tensor("offsets")
    groups = check_offsets(a, b, ends)
    names = list(operands.extras.marked)
    if is_default and "bias" in operands.views and operands.views["bias"].shape[:-1] not in ((), (1,)):
        names.append("bias")
    marked = {name: _marked_view(operands, name, groups, b.view.shape[-1]) for name in names}
    return (_bind_rows if b.data.rank == 3 else _bind_shared)(operands, a, b, marked, bind_epilogue, options)


def _bind_rows(
    operands: Operands, a: Factor, b: Factor, marked: Mapping[str, View], bind_epilogue: BindEpilogue, options: Options
) -> Binding:
    ends = operands.tensor("offsets")
    (groups, rows, columns), accumulator = check_factors(a, b, options)
    # The function sees what each row's group has. To the kernel, the group is the batch.
    by_row = {name: view.arranged([None, 1 if view.rank == 2 else None]) for name, view in marked.items()}
    views = operands.views | {name: view.broadcast((rows, view.shape[1])) for name, view in by_row.items()}
    binding = bind_epilogue(replace(operands, views=views), _OWN, accumulator, (rows, columns))
    for output in binding.epilogue.outputs:
        if 0 not in output.dims:
            raise UnsupportedError(
                f"The output {output.name!r} reduces over the rows, which `offsets` cut. Reduce each row in the"
                " epilogue, as in `x.amax(-1)`, and those results outside; or pass lists, for a result in each group."
            )

    fusion = with_groups(binding.fusion, groups, {name: view.strides[0] for name, view in marked.items()})
    problem = as_problem(a, b, (groups,), fusion, options)
    row_axes = [
        (view, output.dims.index(0)) for view, output in zip(binding.outputs, binding.epilogue.outputs, strict=True)
    ]
    offsets = Offsets("m", ends, [(view, axis) for view, axis in row_axes if view.buffer not in operands.views])

    def evaluate(values: ByLabel) -> ByLabel:
        product = grouped_product(a.read(values, "A"), b.read(values, "B"), values["offsets"])
        expanded: dict[str, Any] = {name: np.zeros(views[name].shape, values[name].dtype) for name in marked}
        cuts = spans(values["offsets"], rows)
        for name, array in expanded.items():
            for group, span in enumerate(cuts):
                array[span] = values[name][group]
        arrays = binding.evaluate({**values, **expanded, ACCUMULATOR: product})
        for view, axis in row_axes:
            rest = (slice(None),) * axis + (slice(cuts[-1].stop if cuts else 0, None),)
            arrays[view.buffer][rest] = values[view.buffer][rest] if view.buffer in values else 0
        return arrays

    planner = partial(schedule_with_offsets, problem, offsets)
    return replace(binding, planner=planner, config=options.config, evaluate=evaluate, keeps_outputs=True)


def _bind_shared(
    operands: Operands, a: Factor, b: Factor, marked: Mapping[str, View], bind_epilogue: BindEpilogue, options: Options
) -> Binding:
    ends, (shape, accumulator) = operands.tensor("offsets"), check_factors(a, b, options)
    views = {name: view.arranged([0, None, 1 if view.rank == 2 else None]) for name, view in marked.items()}
    binding = bind_epilogue(replace(operands, views=operands.views | views), _OWN, accumulator, (*ends.shape, *shape))
    problem = as_problem(a, b, ends.shape, binding.fusion, options)

    def evaluate(values: ByLabel) -> ByLabel:
        products = grouped_product(a.read(values, "A"), b.read(values, "B"), values["offsets"])
        shaped = {name: values[name].reshape(view.shape) for name, view in views.items()}
        return binding.evaluate({**values, **shaped, ACCUMULATOR: products})

    planner = partial(schedule_with_offsets, problem, Offsets("k", ends))
    return replace(binding, planner=planner, config=options.config, evaluate=evaluate)


@dataclass(frozen=True)
class _Group:
    binding: Binding
    """In it, every operand has its plain name."""
    labels: Mapping[str, str]
    """For each of those names, the call's."""
    problem: GemmProblem
    factors: tuple[Factor, Factor]


def _relabelled(origin: Any, labels: Mapping[str, str]) -> Any:
    if isinstance(origin, Deferred):
        return Deferred(labels[origin.name])
    return origin.renamed(labels) if isinstance(origin, Computed) else origin


def _bind_group(operands: Operands, index: int, bind_epilogue: BindEpilogue, options: Options) -> _Group:
    extras: GroupedExtras = operands.extras
    labels = {name: _label_of(name, index) for name in extras.listed} | {name: name for name in extras.shared}
    labels = dict(zip(labels_with_parts(labels), labels_with_parts(labels.values()), strict=True))
    labels = {name: label for name, label in labels.items() if label in operands.objects}
    own = operands.renamed(labels)
    a, b = Factor.of(own, "A"), Factor.of(own, "B")
    if a.data.rank != 2 or b.data.rank != 2:
        raise OperandError(
            f"A has shape {a.view.shape} and B has shape {b.view.shape}, but each entry must be one matrix."
        )
    shape, accumulator = check_factors(a, b, options)
    for name in extras.marked:
        view = _marked_view(operands, name, extras.groups or 0, shape[1])
        own.views[name] = view.narrowed(0, index, 1).arranged(range(1, view.rank))
    binding = bind_epilogue(own, ("A", "B"), accumulator, shape)
    labels = {view.buffer: _label_of(view.buffer, index) for view in binding.outputs} | labels

    def placed(view: View) -> View:
        return replace(view, buffer=labels.get(view.buffer, view.buffer))

    fusion = binding.fusion.with_views(lambda view: placed(view).arranged([None, 0, 1]))
    inputs = (source._replace(origin=_relabelled(source.origin, labels)) for source in fusion.inputs)
    fusion = replace(fusion, inputs=tuple(inputs))
    return _Group(
        binding, labels, as_problem(a.with_views(placed), b.with_views(placed), (1,), fusion, options), (a, b)
    )


def _results(groups: list[_Group]) -> Callable[[ByLabel], Any]:
    first, names = groups[0].binding, [[output.name for output in group.binding.epilogue.outputs] for group in groups]
    labels: dict[str, list[str]] = {name: [] for name in names[0]}
    for index, (group, own) in enumerate(zip(groups, names, strict=True)):
        if set(own) != set(labels):
            raise EpilogueError(
                f"The epilogue returns {own} for group {index}, but {names[0]} for group 0. Return the same outputs"
                " for all."
            )
        for name, view in zip(own, group.binding.outputs, strict=True):
            labels[name].append(group.labels[view.buffer])
    returns_dict = first.epilogue.returns_dict

    def results(outputs: ByLabel) -> Any:
        lists = {name: [outputs[label] for label in each] for name, each in labels.items()}
        return lists if returns_dict else lists["D"]

    def quantized_results(outputs: ByLabel) -> Any:
        each = [g.binding.results({v.buffer: outputs[g.labels[v.buffer]] for v in g.binding.outputs}) for g in groups]
        return {name: [own[name] for own in each] for name in each[0]} if isinstance(each[0], dict) else each

    return quantized_results if any(group.binding.traces[0].returns_quantized for group in groups) else results


def _bind_listed(operands: Operands, bind_epilogue: BindEpilogue, options: Options) -> Binding:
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
            product = multiply(*(factor.read(own, name) for factor, name in zip(group.factors, "AB", strict=True)))
            results = group.binding.evaluate({**own, ACCUMULATOR: product})
            arrays |= {group.labels[name]: array for name, array in results.items()}
        return arrays

    problems = [group.problem for group in groups]
    return Binding(
        groups[0].binding.epilogue,
        [*dict.fromkeys(trace for group in groups for trace in group.binding.traces)],
        [(each.renamed(group.labels), value) for group in groups for each, value in group.binding.guards],
        [problem.fusion for problem in problems],
        [replace(view, buffer=g.labels[view.buffer]) for g in groups for view in g.binding.outputs],
        evaluate,
        _results(groups),
        partial(schedule_listed, problems),
        options.config,
    )
