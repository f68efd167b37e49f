"""Holds an epilogue against the shapes of one call, and lays its operands along the accumulator's axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cutlass_ops.arguments.dtypes import I64
from cutlass_ops.arguments.errors import EpilogueError, Error, OperandError
from cutlass_ops.arguments.expressions import Shape, evaluate
from cutlass_ops.arguments.quantized import ROW_BLOCK
from cutlass_ops.arguments.symbolic import ceil_div, smallest
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.epilogue import (
    PARTS,
    Cycled,
    ElementOffsets,
    Epilogue,
    Load,
    LoadSource,
    Output,
    Reshaped,
    Stored,
)
from cutlass_ops.epilogues.graph import ACCUMULATOR, Arange, Cut, Span

INDEX_BUFFER = "<index>"
"""The name of a view whose offsets are themselves the values."""


def positions(cut: Cut, extent: int, operands: Mapping[str, Any]) -> tuple[int, int, int]:
    """The first, their number and their step. An extent of 1 may be broadcast, and so stays unless nothing is left."""
    if isinstance(cut, Span):
        start, length = evaluate(cut.start, operands), evaluate(cut.length, operands)
        return (0, smallest(length, 1), 1) if extent == 1 else (start, length, cut.step)
    if extent == 1:
        return 0, 1, 1
    return {"second": extent // 2, "odd": 1}.get(cut, 0), extent // 2, 1 + (cut in PARTS["interleaved"])


def shape_of(shape: Shape, operands: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(evaluate(size, operands) for size in shape)


def stored_view(value: Stored, views: Mapping[str, View]) -> View:
    return place(value.load, len(value.shape), views).broadcast(shape_of(value.shape, views))


def _source_view(source: LoadSource, views: Mapping[str, View]) -> View:
    if isinstance(source, str):
        return views[source]
    if isinstance(source, Arange):
        return View(INDEX_BUFFER, I64, (max(evaluate(source.length, views), 0),), (1,))
    view = stored_view(source.value, views)
    if isinstance(source, Cycled):
        return view.narrowed(-1, 0, 1).broadcast(shape_of(source.shape, views))
    if isinstance(source, ElementOffsets):  # From its lowest address
        first = view.offset - view.byte_range()[0] // view.dtype.bytes
        return View(INDEX_BUFFER, I64, view.shape, view.strides, first).arranged(source.dims)
    if (reshaped := view.reshaped(shape := shape_of(source.shape, views))) is None:
        raise OperandError(
            f"{view.buffer} is reshaped from {view.shape} to {shape}, which its strides {view.strides} do not allow"
            " without a copy. Reshape it before the call, or use `@ops.jit`."
        )
    return reshaped


def place(load: Load, rank: int, views: Mapping[str, View]) -> View:
    """The view that a load reads, with the accumulator's rank but not yet broadcast."""
    view = _source_view(load.source, views)
    for dim, axis in enumerate(load.axes):
        for part in axis.parts:
            view = view.narrowed(dim, *positions(part, view.shape[dim], views))
    dims = {axis.target: dim for dim, axis in enumerate(load.axes)}
    return view.arranged([dims.get(target) for target in range(rank)])


def value_shape(output: Output, product: tuple[int, ...]) -> tuple[int, ...]:
    """An output's shape in the accumulator's axis order, before any reduction."""
    return (*product[:-1], product[-1] // 2) if output.is_paired else product


def buffer_shape(output: Output, product: tuple[int, ...]) -> tuple[int, ...]:
    shape = value_shape(output, product)
    found = [1 if dim is None else shape[dim] for dim in output.dims]
    if (window := output.window) is not None:
        for dim, extent in ((window.head_dim, window.columns.heads), (window.column_dim, window.columns.width)):
            if dim is not None:
                found[dim] = extent
    if output.quantized == "scale":
        found[-1] = ceil_div(found[-1], ROW_BLOCK[1])
    return tuple(found)


def check_requirements(epilogue: Epilogue, views: Mapping[str, View], error: type[Error] = Error) -> None:
    """Those whose failure is this kind of error."""
    for each in epilogue.requirements:
        if issubclass(each.error, error) and (left := evaluate(each.left, views)) != (
            right := evaluate(each.right, views)
        ):
            raise each.error(located(each.message.format(left=left, right=right), each.line))


def check_shapes(epilogue: Epilogue, views: Mapping[str, View]) -> None:
    """An operand that does not fit comes before the broadcasts that fail because of it, as it explains more."""
    product = views[ACCUMULATOR].shape
    check_requirements(epilogue, views, EpilogueError)
    if any(isinstance(load.source, Reshaped | Cycled | ElementOffsets) for loads in epilogue.loads for load in loads):
        check_requirements(epilogue, views, OperandError)  # Only sizes that agree can be reshaped.
    for output, loads in zip(epilogue.outputs, epilogue.loads, strict=True):
        shape = value_shape(output, product)
        for load in loads:
            if any(
                have not in (1, want) for have, want in zip(place(load, epilogue.rank, views).shape, shape, strict=True)
            ):
                raise _misfit(load, epilogue, views, shape)
        found = tuple(evaluate(size, views) for size in output.extents)
        if found != shape:
            raise OperandError(
                f"The output {output.name!r} has shape {found}, but a fused output must have the shape {shape} of the"
                " accumulator. Compute it outside the epilogue."
            )
        if output.reduction not in (None, "sum") and 0 in [e for dim, e in enumerate(shape) if dim not in output.dims]:
            word = f"{output.reduction}imum" if output.reduction in ("max", "min") else output.reduction
            raise OperandError(
                f"The output {output.name!r} is the {word} over an empty axis of {shape}, which has"
                " no value. Skip the call when the problem is empty."
            )
    check_requirements(epilogue, views, OperandError)


def _misfit(load: Load, epilogue: Epilogue, views: Mapping[str, View], shape: tuple[int, ...]) -> OperandError:
    used = place(load, epilogue.rank, views).shape
    if isinstance(load.source, Reshaped | Cycled | ElementOffsets):
        return OperandError(f"{load.origin} is used with the shape {used}, which does not broadcast against {shape}.")
    if not isinstance(load.source, str):
        return OperandError(
            f"An index of shape {used} does not broadcast against {shape}. Take it from the value it masks."
        )
    given = views[load.source].shape
    for extent, (target, parts) in zip(given, load.axes, strict=True):
        is_halved = parts and not any(isinstance(part, Span) for part in parts)
        if is_halved and target is not None and used[target] not in (1, shape[target]):
            whole = shape[target] * 2 ** len(parts)
            return OperandError(
                f"{load.source} has an extent of {extent} along an axis of {whole}. Give it that, or 1."
            )
    against = "the accumulator's" if shape == views[ACCUMULATOR].shape else "the gated value's"
    as_used = "" if used[len(used) - len(given) :] == given else f" and is used as {used}"
    if not epilogue.parameters[0]:
        return OperandError(f"{load.source} has shape {given}{as_used}, which does not broadcast against {shape}.")
    if epilogue.axes is not None:
        seen, channel = (tuple(sizes[dim] for dim in epilogue.axes) for sizes in (shape, (1, 1, 1, shape[-1])))
        return OperandError(
            f"{load.source} has shape {given}, which does not broadcast to {against} {seen}. Use a shape such as"
            f" (), {channel[1:]} or {seen}."
        )
    is_column = len(given) == 1 and given[0] == shape[-2]
    advice = (
        f"For one value in each row, pass {load.source}[:, None]."
        if is_column
        else f"Use a shape such as (), {shape[-1:]}, {(shape[-2], 1)} or {shape}."
    )
    return OperandError(
        f"{load.source} has shape {given}{as_used}, which does not broadcast to {against} {shape}. {advice}"
    )
