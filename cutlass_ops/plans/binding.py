"""Ties an epilogue to a call's operands: traces it, checks shapes, and settles each output's buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import BF16, BOOL, F32, F64, I32, I64, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.sources import Late
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.epilogues.fitting import buffer_shape, check_shapes
from cutlass_ops.epilogues.graph import Cast, Graph, Output
from cutlass_ops.epilogues.sizes import ACCUMULATOR
from cutlass_ops.epilogues.tracer import Epilogue, Operand, RuntimeNumber
from cutlass_ops.frameworks.reading import NumberKey
from cutlass_ops.planning.fusion import Fusion, fuse
from cutlass_ops.plans.operands import Operands, is_output, output_label
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.overlap import refuse_self_overlap

_STOCK_DEFAULTS = {"alpha": (1, NumberKey("float", False, True)), "beta": (0, NumberKey("float", True, True))}


@dataclass(frozen=True)
class Binding:
    graph: Graph
    numbers: Mapping[str, Late | float]
    outputs: Mapping[str, View]
    """By the outputs' names. A buffer that is not among the operands has to be allocated."""
    unread: frozenset[str]
    fusion: Fusion


def _stock_numbers(
    operands: Operands, accumulator: DType, options: Options
) -> tuple[dict[str, Operand], dict[str, Late | float], bool]:
    """alpha and beta for the trace and for the launch, and whether C is to be left unread."""
    for name in _STOCK_DEFAULTS.keys() & operands.fixed.keys():
        raise OperandError(f"{name} is {operands.objects[name]!r}, but must be a number or a tensor.")
    keys = {
        name: operands.numbers.get(name, key)
        for name, (_, key) in _STOCK_DEFAULTS.items()
        if name not in operands.views
    }
    is_unread = "beta" in keys and keys["beta"].is_zero
    if "C" not in operands.objects:
        if not is_unread:
            raise OperandError("beta is not 0, but there is no C for it to scale. Pass C, or leave beta out.")
        del keys["beta"]
    # With whole factors an integer product stays exact, although `alpha=1.0` is spelt as a float.
    types = [view.dtype for name, view in operands.views.items() if name not in ("A", "B")] + [
        options.elements.get("D", I32)
    ]
    is_exact = all(dtype.kind != "float" for dtype in (accumulator, *types)) and all(
        key.is_whole for key in keys.values()
    )
    traced: dict[str, Operand] = {name: RuntimeNumber("int" if is_exact else "float") for name in keys}
    return (
        traced,
        {name: Late(name) if name in operands.numbers else _STOCK_DEFAULTS[name][0] for name in keys},
        is_unread,
    )


def _default_type(output: Output, graph: Graph, views: Mapping[str, View]) -> DType:
    kind = graph.nodes[output.node].kind
    if output.reduction is not None and kind == "float":
        is_double = any(view.dtype is F64 for view in views.values()) or any(
            node.op == Cast(F64) for node in graph.nodes
        )
        return F64 if is_double else F32
    if kind != "float":
        return I64 if output.reduction == "sum" else BOOL if kind == "bool" else I32
    if "C" in views and views["C"].dtype is not BOOL:
        return views["C"].dtype.storage
    return views["A"].dtype.storage if views["A"].dtype.kind == "float" and views["A"].dtype.bytes >= 2 else BF16


def _buffer(output: Output, graph: Graph, operands: Operands, product: tuple[int, ...], options: Options) -> View:
    label, shape = output_label(output.name), buffer_shape(output, product)
    given = operands.views.get(label)
    claims = {
        "the epilogue converts it to": output.dtype,
        f"the buffer {label} is": given.dtype.storage if given else None,
        "the plan declares element_D as": options.elements["D"].storage
        if label == "D" and "D" in options.elements
        else None,
    }
    types = {claim: dtype for claim, dtype in claims.items() if dtype is not None}
    if len(set(types.values())) > 1:
        listed = ", but ".join(f"{claim} {dtype}" for claim, dtype in types.items())
        raise OperandError(
            f"The output {output.name!r} has conflicting types: {listed}. Make them agree, or give only one."
        )
    if given is None:
        dtype = next(iter(types.values()), None) or _default_type(output, graph, operands.views)
        return packed(label, dtype, shape, options.layouts.get(label, "row"))
    if given.shape != shape:
        raise OperandError(
            f"{label} has shape {given.shape}, but the result has shape {shape}. Pass such a buffer, or leave it out."
        )
    refuse_self_overlap(given)
    return given


def bind_epilogue(
    epilogue: Epilogue, is_stock: bool, operands: Operands, accumulator: View, options: Options
) -> Binding:
    inputs = {name: view for name, view in operands.views.items() if name not in ("A", "B") and not is_output(name)}
    views = {ACCUMULATOR: accumulator, **inputs}
    traced: dict[str, Operand] = {name: RuntimeNumber(key.kind) for name, key in operands.numbers.items()}
    numbers: dict[str, Late | float] = {name: Late(name) for name in operands.numbers}
    unread: frozenset[str] = frozenset()
    if is_stock:
        factors, values, skips_c = _stock_numbers(operands, accumulator.dtype, options)
        traced = {name: number for name, number in traced.items() if name != "beta"} | factors
        numbers, unread = numbers | values, frozenset({"C"} if skips_c else ())

    graph = epilogue.trace({**views, **traced, **operands.fixed})
    check_shapes(graph, views)
    labels = [output_label(output.name) for output in graph.outputs]
    for label in filter(is_output, operands.views):
        if label not in labels:
            names = ", ".join(repr(output.name) for output in graph.outputs)
            raise OperandError(
                f"{label} was passed, but the epilogue returns only {names}. Pass buffers as `out={{name: tensor}}`."
            )
    outputs = {output.name: _buffer(output, graph, operands, accumulator.shape, options) for output in graph.outputs}
    return Binding(graph, numbers, outputs, unread, fuse(graph, views, numbers, outputs, unread))
