"""Turns what a traced function returned into outputs in the accumulator's axis order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.limits import check_outputs
from cutlass_ops.epilogues.applying import as_traced
from cutlass_ops.epilogues.diagnostics import located
from cutlass_ops.epilogues.graph import PARTS, Cast, Output, Pairing
from cutlass_ops.epilogues.recorder import Recorder
from cutlass_ops.epilogues.sizes import ACCUMULATOR
from cutlass_ops.epilogues.values import Reduced, Traced


def read_outputs(recorder: Recorder, returned: Any, where: str) -> tuple[list[Output], Pairing | None]:
    """The outputs, and how they pair the accumulator's columns if any does."""
    named = returned if isinstance(returned, Mapping) else {"D": returned}
    if returned is None or isinstance(returned, tuple | list) or not named:
        what = "None" if returned is None else f"a {type(returned).__name__} of {len(returned)} values"
        advice = 'Return one value, or a dict of named outputs such as `{"D": y, "pre": x}`.'
        raise EpilogueError(located(f"The epilogue returned {what}. {advice}", where))
    check_outputs(len(named))
    outputs, pairings = [], set()
    for name, value in named.items():
        try:
            if not isinstance(name, str):
                raise EpilogueError(f"An output's name must be a string, but got {name!r}.")
            output, pairing = _read_output(recorder, name, value)
        except EpilogueError as error:
            raise EpilogueError(located(str(error), value.line if isinstance(value, Reduced) else where)) from None
        outputs.append(output)
        pairings |= pairing
    if len(pairings) > 1:
        message = "The epilogue pairs the accumulator both by halves and by adjacent columns. Use one of the two."
        raise EpilogueError(located(message, where))
    if not pairings:
        return outputs, None
    # An output that does not read the accumulator has no width of its own, and takes the pairs'.
    reads = [bool(recorder.accumulator_accesses(output.node)) for output in outputs]
    return [o if read else replace(o, is_paired=True) for o, read in zip(outputs, reads, strict=True)], pairings.pop()


def _accumulator_dims(recorder: Recorder, name: str, value: Traced) -> tuple[list[int | None], set[Pairing]]:
    """The accumulator's axis along each of the value's axes, and the ways in which it is paired."""
    rank = len(recorder.shapes[ACCUMULATOR])
    accesses = [access.padded(value.ndim) for access in recorder.accumulator_accesses(value.node)]
    if not accesses:
        if value.ndim != rank:
            raise EpilogueError(
                f"The output {name!r} has {value.ndim} axes and does not depend on the accumulator, which has"
                f" {rank}. Compute it outside the epilogue."
            )
        return list(recorder.axes or range(rank)), set()
    orders = {tuple(None if axis is None else axis.dim for axis in axes) for axes in accesses}
    if len(orders) > 1:
        raise EpilogueError(
            f"The output {name!r} combines the accumulator with a transposed copy of itself, but a kernel sees one"
            " element at a time. Return the accumulator and combine the two outside."
        )
    parts = {tuple(part for axis in axes if axis for part in axis.parts) for axes in accesses}
    if () in parts and len(parts) > 1:
        raise EpilogueError(
            f"The output {name!r} combines the whole accumulator with half of it, and they differ in width."
        )
    return list(orders.pop()), {pairing for pairing, pair in PARTS.items() if parts & {pair[:1], pair[1:]}}


def _refuse_enlarging(recorder: Recorder, value: Traced, dims: list[int | None]) -> None:
    added = [position for position, dim in enumerate(dims) if dim is None]
    for access in recorder.accesses(value.node):
        if any(access.padded(value.ndim)[position] for position in added):
            name = access.source if isinstance(access.source, str) else None
            what = (
                "An index is used so" if name is None else f"{name} has shape {recorder.shapes[name]}, and is used so"
            )
            raise OperandError(
                f"{what} that it adds an axis to the accumulator's {recorder.shapes[ACCUMULATOR]}. An operand may"
                " broadcast against the accumulator but never enlarge it; give A or B the batch axes instead."
            )
    for position in added:
        recorder.require(value.sizes[position], 1, "An output repeats the accumulator {left} times. Expand it outside.")


def _read_output(recorder: Recorder, name: str, returned: Any) -> tuple[Output, set[Pairing]]:
    value = returned.source if isinstance(returned, Reduced) else as_traced(returned, recorder)
    rank = len(recorder.shapes[ACCUMULATOR])
    dims, pairing = _accumulator_dims(recorder, name, value)
    _refuse_enlarging(recorder, value, dims)
    order = [dims.index(dim) if dim in dims else None for dim in range(rank)]
    node = recorder.arrange(value.node, value.ndim, order)
    extents = tuple(1 if position is None else value.sizes[position] for position in order)
    if not isinstance(returned, Reduced):
        op = recorder.nodes[node].op
        return Output(
            name, node, tuple(dims), extents, bool(pairing), op.dtype if isinstance(op, Cast) else None
        ), pairing

    reduced = {dims[position] for position in returned.over}
    batch = {dim for dim in dims if dim is not None and dim < rank - 2}
    if not reduced & {rank - 2, rank - 1} or (reduced & batch and not batch <= reduced):
        rule = (
            "rows, columns or both, and over either all batch axes or none"
            if recorder.axes is None
            else "the width, the channels or both, and over either both images and height or neither"
        )
        raise EpilogueError(
            f"The output {name!r} reduces over axes {tuple(sorted(returned.over))}. A fused reduction runs over {rule}."
            " Keep the other axes, and reduce them outside."
        )
    kept = [
        None if i in returned.over else dim for i, dim in enumerate(dims) if returned.keepdim or i not in returned.over
    ]
    return Output(name, node, tuple(kept), extents, bool(pairing), returned.cast, returned.reduction), pairing
