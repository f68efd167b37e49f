"""Binds a grouped call with `offsets`, which cut either the rows of A or the shared dimension."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import I32
from cutlass_ops.arguments.errors import OperandError, UnsupportedError
from cutlass_ops.arguments.limits import check_groups
from cutlass_ops.arguments.views import View
from cutlass_ops.planning.cut_groups import Cut, schedule_cut
from cutlass_ops.plans.binding import BindEpilogue
from cutlass_ops.plans.bound import Bound, ByLabel
from cutlass_ops.plans.grouping import marked_view
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.products import accumulator_type, as_problem, check_extents, multiply, product_shape

_OWN = ("A", "B", "offsets")


def bind_cut(operands: Operands, bind_epilogue: BindEpilogue, options: Options, *, is_default: bool) -> Bound:
    a, b, ends = map(operands.tensor, _OWN)
    if ends.rank != 1 or ends.dtype is not I32:
        raise OperandError(
            f"offsets has shape {ends.shape} and is {ends.dtype}, but must be a vector of int32 running totals, such as"
            " `sizes.cumsum(0, dtype=torch.int32)`."
        )
    check_extents(ends)
    (groups,) = ends.shape
    check_groups(groups)
    if a.rank != 2 or b.rank not in (2, 3):
        raise OperandError(
            f"A has shape {a.shape} and B has shape {b.shape}. With `offsets` they are (T, K) and (G, K, N) to cut the"
            " rows, or (M, T) and (T, N) to cut the shared dimension."
        )
    if b.rank == 3 and b.shape[0] != groups:
        raise OperandError(
            f"offsets has {groups!r} entries, but B {b.shape} has {b.shape[0]!r} groups. Give where each group ends,"
            " without a leading 0."
        )
    names = list(operands.extras.marked)
    if is_default and "bias" in operands.views and operands.views["bias"].shape[:-1] not in ((), (1,)):
        names.append("bias")
    marked = {name: marked_view(operands, name, groups, b.shape[-1]) for name in names}
    return (_bind_rows if b.rank == 3 else _bind_shared)(operands, marked, bind_epilogue, options)


def _spans(values: ByLabel, length: int) -> list[slice]:
    ends = np.maximum.accumulate(np.clip(values["offsets"], 0, length)).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _bind_rows(operands: Operands, marked: Mapping[str, View], bind_epilogue: BindEpilogue, options: Options) -> Bound:
    a, b, ends = map(operands.tensor, _OWN)
    groups, rows, columns = ends.shape[0], *product_shape(a, b)[1:]
    # The function sees what each row's group has. To the kernel, the group is the batch.
    by_row = {name: view.arranged([None, 1 if view.rank == 2 else None]) for name, view in marked.items()}
    views = operands.views | {name: view.broadcast((rows, view.shape[1])) for name, view in by_row.items()}
    binding = bind_epilogue(replace(operands, views=views), _OWN, accumulator_type(a, b, options), (rows, columns))
    for output in binding.epilogue.outputs:
        if 0 not in output.dims:
            raise UnsupportedError(
                f"The output {output.name!r} reduces over the rows, which `offsets` cut. Reduce each row in the"
                " epilogue, as in `x.amax(-1)`, and those results outside; or pass lists, for a result in each group."
            )

    def batched(view: View) -> View:
        stride = marked[view.buffer].strides[0] if view.buffer in marked else 0
        return replace(view, shape=(groups, *view.shape), strides=(stride, *view.strides))

    fusion = binding.fusion.with_views(batched)
    fusion = replace(
        fusion, outputs=tuple(output._replace(reduced=(False, *output.reduced[1:])) for output in fusion.outputs)
    )
    problem = as_problem(a, b, (groups,), fusion, options)
    row_axes = [(binding.outputs[output.name], output.dims.index(0)) for output in binding.epilogue.outputs]
    cut = Cut("m", ends, [(view, axis) for view, axis in row_axes if view.buffer not in operands.views])

    def evaluate(values: ByLabel) -> ByLabel:
        spans, product = _spans(values, rows), np.zeros((rows, columns))
        expanded: dict[str, Any] = {name: np.zeros(views[name].shape, values[name].dtype) for name in marked}
        for group, span in enumerate(spans):
            product[span] = multiply(values["A"][span], values["B"][group])
            for name, array in expanded.items():
                array[span] = values[name][group]
        arrays = binding.evaluate({**values, **expanded}, product)
        for view, axis in row_axes:
            rest = (slice(None),) * axis + (slice(spans[-1].stop if spans else 0, None),)
            arrays[view.buffer][rest] = values[view.buffer][rest] if view.buffer in values else 0
        return arrays

    bound = Bound.of(binding, partial(schedule_cut, problem, cut), options.config, evaluate)
    return replace(bound, keeps_outputs=True)


def _bind_shared(
    operands: Operands, marked: Mapping[str, View], bind_epilogue: BindEpilogue, options: Options
) -> Bound:
    a, b, ends = map(operands.tensor, _OWN)
    shape = (*ends.shape, *product_shape(a, b))
    views = {name: view.arranged([0, None, 1 if view.rank == 2 else None]) for name, view in marked.items()}
    binding = bind_epilogue(
        replace(operands, views=operands.views | views), _OWN, accumulator_type(a, b, options), shape
    )
    problem = as_problem(a, b, ends.shape, binding.fusion, options)

    def evaluate(values: ByLabel) -> ByLabel:
        products = np.zeros(shape)
        for group, span in enumerate(_spans(values, a.shape[1])):
            products[group] = multiply(values["A"][:, span], values["B"][span])
        return binding.evaluate(
            {**values, **{name: values[name].reshape(views[name].shape) for name in views}}, products
        )

    return Bound.of(binding, partial(schedule_cut, problem, Cut("k", ends)), options.config, evaluate)
