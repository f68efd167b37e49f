"""Matrix products and convolutions as nodes. The plan that runs one checks its operands against each other."""

from __future__ import annotations

import operator
from typing import Any

from cutlass_ops.arguments.dtypes import BF16, F16, F32, F64, I32, DType, as_dtype, computable, promoted_type
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Expression
from cutlass_ops.arguments.geometry import read_geometry
from cutlass_ops.arguments.quantized import Quantized
from cutlass_ops.epilogues import shaping
from cutlass_ops.epilogues.applying import apply, as_traced, converted
from cutlass_ops.epilogues.graph import Cast, Dequantize, Product
from cutlass_ops.epilogues.values import Traced, as_number, expression_of, number

CHANNELS_FIRST = (0, 3, 1, 2)
"""The accumulator's axes, in the order in which PyTorch has a convolution's."""


def _product_type(a: Traced, b: Traced, may_autocast: bool = True) -> DType:
    """PyTorch's. It has no products of int8 or of fp8, whose types are those that a plan gives."""
    types = [each.element for each in (a, b) if not isinstance(each.recording.nodes[each.node].op, Dequantize)]
    dtype = computable(promoted_type(types[0], types[-1])) if types else BF16
    if dtype.kind != "float":
        return I32
    return dtype if dtype is F64 or not may_autocast else a.recording.autocast_type() or dtype


def _under_autocast(x: Traced) -> Traced:
    dtype = x.recording.autocast_type() if x.element in (F16, BF16, F32) else None
    return x if dtype in (None, x.element) else x.derived(Cast(), x.sizes, dtype or x.element)


def _factor(x: Any) -> Traced:
    if type(x) is not Quantized:
        return _under_autocast(as_traced(x))
    data, *parts = map(as_traced, x.parts)
    return data.derived(Dequantize(x.format), tuple(map(expression_of, x.shape)), data.element, parts)


def _plus(product: Traced, addend: Any) -> Traced:
    """A bias that is an argument of the product takes its type under autocast."""
    recording = product.recording
    is_autocast = product.element is recording.autocast_type()
    return apply("add", product, converted(recording, addend, product.element) if is_autocast else addend)


def matmul(a: Any, b: Any) -> Traced:
    a, b = _factor(a), _factor(b)
    if not a.sizes or not b.sizes:
        raise OperandError("A product's operands need at least one axis. For a number, write `*`.")
    is_row, is_column = len(a.sizes) == 1, len(b.sizes) == 1
    left, right = shaping.unsqueeze(a, 0) if is_row else a, shaping.unsqueeze(b, 1) if is_column else b
    shape = (*a.recording.broadcast(left.sizes[:-2], right.sizes[:-2]), left.sizes[-2], right.sizes[-1])
    result = left.derived(Product(), shape, _product_type(a, b), [right])
    result = shaping.squeeze(result, -2) if is_row else result
    return shaping.squeeze(result, -1) if is_column else result


def linear(x: Any, weight: Any, bias: Any = None) -> Traced:
    product = matmul(x, weight.T if type(weight) is Quantized else shaping.numpy_transpose(_factor(weight)))
    return product if bias is None else _plus(product, bias)


def grouped(a: Traced, b: Traced, offsets: Traced, dtype: DType) -> Traced:
    """Of a matrix with a stack of them, whose rows are cut, or with another matrix."""
    if len(b.sizes) == 3:
        return a.derived(Product(cut="m"), (a.sizes[0], b.sizes[2]), dtype, [b, offsets])
    return a.derived(Product(cut="k"), (*offsets.sizes, a.sizes[0], b.sizes[1]), dtype, [b, offsets])


def grouped_mm(mat_a: Any, mat_b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Traced:
    """Autocast leaves it alone, as in PyTorch. Rows past the last group, which that leaves unset, are zero."""
    a, b = (_factor(each) if type(each) is Quantized else as_traced(each) for each in (mat_a, mat_b))
    ranks, dtype = (len(a.sizes), len(b.sizes)), _product_type(a, b, may_autocast=False)
    if not {*ranks} <= {2, 3} or (offs is None) != (ranks == (3, 3)):
        raise OperandError("`grouped_mm` takes matrices or stacks of them, and `offs` unless both are stacks.")
    if bias is not None or (out_dtype is not None and as_dtype(out_dtype) is not dtype):
        raise OperandError("As PyTorch's, `grouped_mm` takes no `bias` and no other `out_dtype`. Add or cast after it.")
    if offs is None:
        return a.derived(Product(), (*a.sizes[:2], b.sizes[2]), dtype, [b])
    if len((offs := as_traced(offs)).sizes) != 1:
        raise OperandError("`offs` must be a vector of int32 running totals.")
    if ranks == (3, 2):
        return grouped_mm(mat_b.mT, mat_a.mT, offs).mT
    return grouped(a, b, offs, dtype)


def addmm(x: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Traced:
    product = matmul(mat1, mat2)
    product = product if as_number(alpha) == 1 else apply("mul", alpha, product)
    if as_number(beta) != 1:  # A beta of 0 hides NaN.
        x = apply("where", beta != 0, apply("mul", beta, x), 0)
    return _plus(product, x)


def _settled(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_settled, value))
    return operator.index(value) if hasattr(value, "__index__") else value


def conv2d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Traced:
    x, weight, window = as_traced(x), as_traced(weight), _settled((stride, padding, dilation, groups))
    if len(x.sizes) != 4 or len(weight.sizes) != 4:
        raise OperandError("A convolution's input and weight must have four axes. For one image, add a first one.")
    x, weight = _under_autocast(x), _under_autocast(weight)
    geometry = read_geometry(*window, None)  # type: ignore[call-arg]

    def side(axis: int) -> Expression:
        extent, taps = (number(x.recording, value.sizes[2 + axis]) for value in (x, weight))
        if geometry.padding != "same":
            padded = extent if isinstance(geometry.padding, str) else extent + 2 * geometry.padding[axis]
            extent = (padded - (taps - 1) * geometry.dilation[axis] - 1) // geometry.stride[axis] + 1
        return expression_of(extent)

    shape = (x.sizes[0], weight.sizes[0], side(0), side(1))
    product = x.derived(Product(CHANNELS_FIRST, window), shape, _product_type(x, weight), [weight])
    return product if bias is None else _plus(product, shaping.unsqueeze(shaping.unsqueeze(as_traced(bias), 1), 2))


def refuse(*args: Any, **kwargs: Any) -> None:
    raise EpilogueError("This cannot be traced. Write the product with `@`, `F.linear` or `F.conv2d`.")
