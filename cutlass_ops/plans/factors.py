"""alpha and beta of the stock formula, which follow BLAS's rules rather than a user's scalars'."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import I32, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.sources import Late
from cutlass_ops.epilogues.traces import RuntimeNumber
from cutlass_ops.frameworks.reading import read
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import Options

_DEFAULTS = {"alpha": 1, "beta": 0}


@dataclass(frozen=True)
class Factors:
    values: dict[str, Late | float]
    """Those that are numbers. Defaults are run-time values too, so passing one later compiles nothing."""
    traced_as: RuntimeNumber
    skips_c: bool


def stock_factors(operands: Operands, accumulator: DType, options: Options) -> Factors:
    for name in _DEFAULTS.keys() & operands.fixed.keys():
        raise OperandError(f"{name} is {operands.objects[name]!r}, but must be a number or a tensor.")
    names = [name for name in _DEFAULTS if name not in operands.views]
    keys = {name: operands.numbers.get(name) or read(name, _DEFAULTS[name])[1] for name in names}
    skips_c = "beta" in keys and keys["beta"].is_zero
    if "C" not in operands.objects:
        if not skips_c:
            raise OperandError("beta is not 0, but there is no C for it to scale. Pass C, or leave beta out.")
        del keys["beta"]

    # With whole factors an integer product stays exact, although `alpha=1.0` is spelt as a float.
    others = [view.dtype for view in operands.views.values()]
    has_floats = any(dtype.kind == "float" for dtype in (accumulator, options.elements.get("D", I32), *others))
    is_exact = not has_floats and all(key.is_whole for key in keys.values())
    values = {name: Late(name) if name in operands.numbers else _DEFAULTS[name] for name in keys}
    return Factors(dict(values), RuntimeNumber("int" if is_exact else "float"), skips_c)
