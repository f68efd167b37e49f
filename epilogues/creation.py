"""Tensors that a traced function makes itself: constants, and positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass_ops.arguments.dtypes import BOOL, I64, DType
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import Shape
from cutlass_ops.epilogues import shaping
from cutlass_ops.epilogues.applying import apply, as_operand, check_fits, converted, exactly
from cutlass_ops.epilogues.functions import counting
from cutlass_ops.epilogues.recording import RECORDING, Recording
from cutlass_ops.epilogues.results import cast, read_dtype
from cutlass_ops.epilogues.values import Traced, as_scalar, computed, expression_of, is_traced, kind_of


def _recording() -> Recording:
    if (recording := RECORDING.get()) is None:
        raise EpilogueError("This value was kept from an earlier trace. Compute it again inside the function.")
    return recording


def _type_of(*numbers: Any) -> DType:
    kinds = set(map(kind_of, numbers))
    return _recording().default_float() if "float" in kinds else I64 if "int" in kinds else BOOL


def _filled(shape: Shape, value: Any, element: DType, dtype: Any) -> Traced:
    """`dtype` is the function's own choice, if it made one."""
    element = element if dtype is None else read_dtype(dtype)
    check_fits(value, element)
    result = shaping.clone(shaping.expanded(exactly(_recording(), value, element), shape))
    return result if dtype is None else cast(result, element)


def _shape(sizes: Any) -> Shape:
    shape: list[Any] = [shaping.size_expression(size) for size in shaping.spread(sizes)]
    if None in shape:
        raise EpilogueError(f"A shape is made of ints and sizes, but got {sizes!r}.")
    return tuple(shape)


def full_like(
    x: Traced, fill_value: Any, dtype: Any = None, *, device: Any = None, memory_format: Any = None
) -> Traced:
    x.shape  # noqa: B018  It counts as used.
    return _filled(x.sizes, fill_value, x.element, dtype)


def new_full(x: Traced, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Traced:
    return _filled(_shape((size,)), fill_value, read_dtype(x), dtype)


def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Traced:
    return _filled(_shape((size,)), fill_value, _type_of(as_operand(fill_value)), dtype)


def tensor(data: Any, dtype: Any = None, device: Any = None) -> Traced:
    """Of one number."""
    if is_traced(data := as_operand(data)):
        return shaping.clone(data if dtype is None else cast(data, dtype))
    return full((), data, dtype=dtype)


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Traced:
    return tensor(data, dtype) if not is_traced(data) else data if dtype is None else cast(data, dtype)


def arange(*bounds: Any, dtype: Any = None, device: Any = None) -> Traced:
    scalars = [as_scalar(bound) for bound in bounds]
    start, stop, step = {1: (0, *scalars, 1), 2: (*scalars, 1), 3: scalars}[len(scalars)]
    if any(scalar is None or kind_of(scalar) != "int" for scalar in scalars) or type(step) is not int or step < 1:
        raise EpilogueError(
            "`arange` can be fused only over ints and sizes, as in `arange(x.shape[-1])`. Scale it after."
        )
    is_from_zero, recording = type(start) is int and start == 0, _recording()
    span = stop if is_from_zero else computed("maximum", stop - start, 0)
    positions = counting(recording, expression_of(span if step == 1 else (span + (step - 1)) // step))
    positions = positions if step == 1 else apply("mul", positions, step)
    positions = positions if is_from_zero else apply("add", positions, start)
    if dtype is not None and (element := read_dtype(dtype)).kind == "int":
        positions = converted(recording, positions, element)
    return positions if dtype is None else cast(positions, dtype)


def _uniform(word: str, value: float) -> dict[str, Callable[..., Traced]]:
    def plain(*sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Traced:
        return full(shaping.spread(sizes) if size is None else size, value, dtype=dtype)

    def like(x: Traced, dtype: Any = None, *, device: Any = None, memory_format: Any = None) -> Traced:
        return full_like(x, value, dtype)

    def new(x: Traced, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Traced:
        return new_full(x, shaping.spread(sizes) if size is None else size, value, dtype=dtype)

    return {word: plain, f"{word}_like": like, f"new_{word}": new}


CREATORS: dict[str, Callable[..., Traced]] = {
    **{function.__name__: function for function in (full, full_like, new_full, tensor, as_tensor, arange)},
    **_uniform("zeros", 0.0),
    **_uniform("ones", 1.0),
    **_uniform("empty", 0.0),
    "new_tensor": lambda x, data, *, dtype=None, device=None: new_full(x, (), data, dtype=dtype),
}
FACTORIES = frozenset(name for name in CREATORS if not name.startswith("new_") and not name.endswith("_like"))
"""Those that take no tensor."""
