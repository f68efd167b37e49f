"""Applies one operation of the table: to the graph during a trace, with PyTorch's types, and at once to real data."""

from __future__ import annotations

import math
import sys
from typing import Any

import ml_dtypes
import numpy as np

from cutlass_ops.arguments.dtypes import (
    BOOL,
    F32,
    F64,
    FP8,
    I64,
    NUMBER,
    WITH_AXES,
    WITHOUT_AXES,
    DType,
    computable,
    result_type,
    rounded,
)
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import OPERATORS, arguments_in
from cutlass_ops.arguments.quantized import Quantized
from cutlass_ops.epilogues.diagnostics import current_line
from cutlass_ops.epilogues.graph import Cast, Constant, Convert, Derivative, Scalar, WithDerivative
from cutlass_ops.epilogues.operations import OPERATIONS, Operation
from cutlass_ops.epilogues.recording import Recording
from cutlass_ops.epilogues.values import Number, Traced, as_number, as_scalar, computed, is_traced, kind_of

_ON_BOOLS = {
    "add": "logical_or",
    "maximum": "logical_or",
    "mul": "logical_and",
    "minimum": "logical_and",
    "bitwise_not": "logical_not",
    "abs": "",
    "sign": "",
}
"""What the operations on numbers that PyTorch allows on bools come to. Two leave them as they are."""


def captured(tensor: Any) -> EpilogueError:
    return EpilogueError(
        f"The function uses a tensor of shape {tuple(tensor.shape)} that is not among its parameters. Make it a"
        " parameter, and pass it. For positions, use `row_index(x)` and `column_index(x)` from cutlass_ops.epilogues."
    )


def as_operand(value: Any) -> Any:
    """A traced tensor, a plain number or a `Number`, or the reason why it is none of them."""
    if is_traced(value):
        return value
    if (scalar := as_scalar(value)) is not None:
        return scalar
    if type(value) is Quantized and is_traced(value.data):
        raise EpilogueError("A `Quantized` can only be returned, transposed, or an operand of a matrix product.")
    if hasattr(value, "shape"):
        raise captured(value)
    raise EpilogueError(f"Expected a traced value or a number, but got {value!r}.")


def as_traced(value: Any) -> Traced:
    if not is_traced(operand := as_operand(value)):
        raise EpilogueError("This needs a tensor, but got a Python number. Use Python's arithmetic on numbers.")
    return operand


def recording_of(*args: Any) -> Recording | None:
    """If any argument is a traced tensor."""
    return next((arg.recording for arg in args if is_traced(arg)), None)


def common_type(recording: Recording, *args: Any) -> DType:
    def vote(operand: Any) -> tuple[int, DType]:
        if is_traced(operand):
            return WITH_AXES if operand.sizes else WITHOUT_AXES, operand.element
        return NUMBER, {"bool": BOOL, "int": I64, "float": F32}[kind_of(operand)]

    votes = [vote(as_operand(arg)) for arg in args]
    dtype = result_type(votes)
    has_floats = any(say != NUMBER and each.kind == "float" for say, each in votes)
    return recording.default_float() if dtype.kind == "float" and not has_floats else dtype


def _from_number(recording: Recording, scalar: Any, dtype: DType) -> Traced:
    if dtype.kind != "float" and kind_of(scalar) != dtype.kind:
        scalar = computed("int", scalar) if dtype.kind == "int" else computed("ne", scalar, 0)
    if type(scalar) is Number:
        passed = I64 if dtype.kind == "int" else dtype
        node = recording.add(Scalar(scalar.expression, current_line()), (), (), passed)
        return converted(recording, Traced.of(recording, node), dtype)
    if dtype.kind == "int" and not -(2**63) <= scalar < 2**63:
        raise EpilogueError(f"{scalar} does not fit in the 64 bits of integer arithmetic. Write it as a float.")
    value = np.int64(scalar).astype(dtype.numpy).item() if dtype.kind == "int" else scalar
    text = repr(float(value) if dtype.kind == "float" else value)
    return Traced.of(recording, recording.add(Constant(text), (), (), dtype))


def converted(recording: Recording, value: Any, dtype: DType) -> Traced:
    """A tensor or a number as a tensor of this type, as promotion makes it: integers wrap, and floats stay exact."""
    if not is_traced(value := as_operand(value)):
        return _from_number(recording, value, dtype)
    return value if value.element is dtype else value.derived(Convert(), value.sizes, dtype)


def exactly(recording: Recording, value: Any, dtype: DType) -> Traced:
    """As `converted`, but a float is also rounded to the type, as it would be in memory."""
    value = as_operand(value)
    if dtype.kind != "float" or dtype is F64:
        return converted(recording, value, dtype)
    if type(value) is Number and dtype in FP8:
        value = value.forced()
    if (number := as_number(value)) is None:
        value = converted(recording, value, dtype)
        return value.derived(Cast(is_explicit=False), value.sizes, dtype)
    saturates = dtype in FP8 and abs(number) > float(ml_dtypes.finfo(dtype.numpy).max)
    return converted(recording, number if saturates else float(rounded(float(number), dtype)), dtype)


def check_fits(value: Any, dtype: DType) -> None:
    """PyTorch refuses to fill a tensor with a number that its type cannot hold."""
    scalar = as_scalar(value)
    if type(scalar) is Number:  # Every call would have to check it, so only for the types that real numbers exceed.
        is_narrow = dtype.bytes < 8 if dtype.kind == "int" else dtype.name == "float16"
        scalar = scalar if is_narrow and arguments_in(scalar.expression) else None
    if scalar is None or dtype is BOOL or dtype in FP8:
        return
    if dtype.kind == "float":
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        fits = (abs(scalar) <= largest) | (abs(scalar) == math.inf) | (scalar != scalar)
    else:
        limits = np.iinfo(dtype.numpy)  # PyTorch lets a negative integer wrap into an unsigned type.
        lowest = -limits.max if limits.min == 0 and kind_of(scalar) != "float" else limits.min
        fits = (scalar >= lowest) & (scalar <= limits.max)
    if not fits:
        raise EpilogueError(
            f"{scalar!r} does not fit in {dtype}, and PyTorch refuses it too. Use the type's own limit from"
            " `torch.finfo` or `torch.iinfo`, or convert the tensor to a wider type first."
        )


def filler(x: Any, value: Any) -> Any:
    """`value` as it would be if it were put into `x`."""
    if not is_traced(x):
        return value
    check_fits(value, x.element)
    return exactly(x.recording, value, x.element)


def promoted(*args: Any, to_float: bool = False) -> list[Any]:
    """All in the type of their result, for an operation that takes several steps. Real data stays as it is."""
    if (recording := recording_of(*args)) is None:
        return list(args)
    dtype = computable(common_type(recording, *args))
    dtype = recording.default_float() if to_float and dtype.kind != "float" else dtype
    return [converted(recording, arg, dtype) for arg in args]


def _operands(recording: Recording, operation: Operation, args: tuple[Any, ...], rounds: bool) -> list[Traced]:
    if operation.typing == "logic":
        # A tensor of shape () takes the other's type, in which it may be zero.
        dtype = computable(common_type(recording, *args))
        fitted = ((exactly if is_traced(arg) and not arg.sizes else converted)(recording, arg, dtype) for arg in args)
        return [converted(recording, arg, BOOL) for arg in fitted]
    if operation.typing == "select":
        dtype = common_type(recording, *args[1:])
        for arg in args[1:] if dtype.kind == "int" else ():
            check_fits(arg, dtype)
        fills = any(map(is_traced, args[1:]))
        choices = ((exactly if fills and not is_traced(arg) else converted)(recording, arg, dtype) for arg in args[1:])
        return [converted(recording, args[0], BOOL), *choices]
    if operation.typing == "compare":
        dtype = common_type(recording, *args)
        # Rounding keeps a float's sign, so the usual test against zero can do without it.
        is_exact = rounds and not any(as_number(arg) == 0 for arg in args)
        return [(exactly if is_exact else converted)(recording, arg, dtype) for arg in args]
    return promoted(*args, to_float=operation.typing == "float")


def _record(recording: Recording, operation: Operation, args: tuple[Any, ...], rounds: bool) -> Traced:
    first, *others = values = _operands(recording, operation, args, rounds)
    dtype = values[-1].element
    if operation.typing == "bits" and dtype.kind == "float":
        raise EpilogueError(
            f"`{operation.symbol}` needs bools or integers, but got a float. Put each comparison in"
            " parentheses, as in `(x > 0) & (x < 1)`."
        )
    if dtype is BOOL and operation.name in _ON_BOOLS:
        name = _ON_BOOLS[operation.name]
        return _record(recording, OPERATIONS[name], tuple(values), rounds) if name else Traced.of(recording, first.node)
    if dtype is BOOL and (operation.typing == "number" or operation.symbol in ("<<", ">>")):
        raise EpilogueError(
            f"PyTorch has no `{operation.symbol or operation.name}` for bools. Use `~`, `^`, `&` and `|`, or convert"
            " them with `.int()`."
        )
    shape = recording.broadcast(*(value.sizes for value in values))
    return first.derived(operation, shape, BOOL if operation.typing == "compare" else dtype, others)


def apply(operation: Operation | str, *args: Any, rounds: bool = True) -> Any:
    """Without `rounds`, a comparison takes floats as they were computed, and not as their type would hold them."""
    if isinstance(operation, str):
        operation = OPERATIONS[operation]
    if (recording := recording_of(*args)) is not None:
        return _record(recording, operation, args, rounds)
    if any(type(as_scalar(arg)) is Number for arg in args):
        args = tuple(map(as_operand, args))
        if operation.name in OPERATORS and OPERATIONS.get(operation.name) is operation:
            return computed(operation.name, *args)
        return apply(operation, *(arg.forced() if type(arg) is Number else arg for arg in args))
    if (torch := torch_of(*args)) is not None:
        return _apply_to_torch(torch, operation, args)
    with np.errstate(all="ignore"):
        return operation.numpy(*args)


def with_derivative(value: Any, derivative: Derivative, *args: Any) -> Any:
    """For a function of `args` whose own operations would not give PyTorch's gradient, as at a corner."""
    if not is_traced(value) or not value.recording.is_differentiated or value.element.kind != "float":
        return value
    others = [converted(value.recording, arg, value.element) for arg in args]
    return value.derived(WithDerivative(derivative), value.sizes, value.element, others)


def torch_of(*args: Any) -> Any:
    """The torch module if an argument is one of its tensors, which means that it is imported already."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and any(isinstance(arg, torch.Tensor) for arg in args) else None


def _apply_to_torch(torch: Any, operation: Operation, args: tuple[Any, ...]) -> Any:
    like = next(arg for arg in reversed(args) if isinstance(arg, torch.Tensor))
    tensors = [
        arg
        if isinstance(arg, torch.Tensor)
        else torch.tensor(arg, dtype=torch.result_type(like, as_number(arg)), device=like.device)
        for arg in args
    ]
    if OPERATIONS.get(operation.name) is not operation:  # A user's own operation has only its NumPy form.
        result = operation.numpy(*(tensor.detach().cpu().double().numpy() for tensor in tensors))
        return torch.as_tensor(result, device=like.device).to(torch.result_type(like, 1.0))
    if operation.name == "gelu_tanh":
        return torch.nn.functional.gelu(*tensors, approximate="tanh")
    return getattr(torch if hasattr(torch, operation.name) else torch.nn.functional, operation.name)(*tensors)
