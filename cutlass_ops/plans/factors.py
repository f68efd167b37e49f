"""alpha and beta of the default epilogue, which follow BLAS's rules rather than a user's scalars'."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_ops.arguments.dtypes import I32, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.epilogues.tracer import NumberOperand
from cutlass_ops.frameworks.reading import read
from cutlass_ops.plans.operands import Operands
from cutlass_ops.plans.options import Options

_DEFAULTS = {"alpha": 1, "beta": 0}


@dataclass(frozen=True)
class Scales:
    numbers: dict[str, NumberOperand]
    """Those that are not tensors."""
    defaults: dict[str, float]
    """Those that the call leaves out. They are run-time values too, so passing one later compiles nothing."""
    skips_c: bool


def read_scales(operands: Operands, accumulator: DType, options: Options) -> Scales:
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
    defaults: dict[str, float] = {name: _DEFAULTS[name] for name in keys if name not in operands.numbers}
    numbers = {name: NumberOperand("int", 1) if is_exact else NumberOperand("float", 1.0) for name in keys}
    return Scales(numbers, defaults, skips_c)
