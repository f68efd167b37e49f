"""The type that PyTorch would give a traced value, for results that nothing else gives one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cutlass_ops.arguments.dtypes import BF16, BOOL, F32, I32, I64, DType
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.graph import Access, Cast, Node, reachable

_NUMBER, _SCALAR, _TENSOR = range(3)
"""Within one kind, a stronger input decides alone."""
_DEFAULTS = {"bool": BOOL, "int": I64, "float": F32}


def _widest(dtypes: set[DType]) -> DType:
    """Arithmetic never defaults to a type so narrow that it would saturate."""
    widest = max(dtypes, key=lambda dtype: dtype.bytes)
    if widest.kind == "int":
        return I64 if widest is I64 else I32
    if widest.kind == "float" and widest.bytes == 1:
        return BF16
    return F32 if sum(dtype.bytes == widest.bytes for dtype in dtypes) > 1 else widest


def promoted_type(nodes: Sequence[Node], root: int, views: Mapping[str, View]) -> DType:
    found: dict[int, tuple[int, DType]] = {}
    for index in reachable(nodes, [root]):
        op, inputs, kind = nodes[index]
        alike = [found[source] for source in inputs if nodes[source].kind == kind]
        strength = max((strength for strength, _ in alike), default=_NUMBER)
        if isinstance(op, Access):
            view = views[op.source] if isinstance(op.source, str) else None
            found[index] = (_TENSOR, I64) if view is None else (_TENSOR if view.rank else _SCALAR, view.dtype.storage)
        elif isinstance(op, Cast):
            found[index] = max(found[inputs[0]][0], _SCALAR), op.dtype
        elif strength == _NUMBER:
            found[index] = strength, _DEFAULTS[kind]
        else:
            found[index] = strength, _widest({dtype for own, dtype in alike if own == strength})
    return found[root][1]
