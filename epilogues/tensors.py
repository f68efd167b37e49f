"""The functions of whole traced tensors: casts, reductions, assignments, constants and positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass_ops.arguments.dtypes import BOOL, I64, KINDS, DType, as_dtype, computable
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Arithmetic, Expression, Shape
from cutlass_ops.arguments.operands import Reduction
from cutlass_ops.epilogues import shaping
from cutlass_ops.epilogues.applying import (
    apply,
    as_operand,
    as_traced,
    check_fits,
    converted,
    exactly,
    filler,
    promoted,
)
from cutlass_ops.epilogues.functions import counting
from cutlass_ops.epilogues.graph import ACCUMULATOR, Cast, Input, Reduce, WithDerivative
from cutlass_ops.epilogues.recording import RECORDING, Recording, product_of
from cutlass_ops.epilogues.shaping import expanded, normal_dim
from cutlass_ops.epilogues.values import Traced, as_scalar, computed, expression_of, is_traced, kind_of, number


def read_dtype(value: Any) -> DType:
    """From a dtype, or from a traced value that has it."""
    return as_dtype(value.dtype if is_traced(value) else value).storage


def cast(x: Traced, dtype: Any) -> Traced:
    element, recording = read_dtype(dtype), x.recording
    if element is not x.element:
        return x.derived(Cast(), x.sizes, element)
    # PyTorch returns the tensor itself. Here a computed float is also rounded, and an epilogue's output gets a type.
    op = recording.nodes[x.node].op
    is_plain = op == Cast() or (isinstance(op, Input) and ACCUMULATOR not in recording.operands)
    return x if is_plain else x.alias(recording.add(Cast(), (x.node,), x.sizes, element))


def detach(x: Traced) -> Traced:
    if not x.recording.is_differentiated:
        return x.alias(x.node)
    for memory in (x._memory, *x._memory.doubles):
        memory.is_detached = True
    return x.alias(x.recording.add(WithDerivative(), (x.node,), x.sizes, x.element))


def _store(target: Traced, value: Traced) -> Traced:
    if len(value.sizes) > len(target.sizes):
        raise OperandError(
            f"A value of {len(value.sizes)} axes does not fit the shape of one with {len(target.sizes)}, in place."
        )
    target.write(expanded(value, target.sizes).node)
    return target


def update(target: Traced, result: Any) -> Traced:
    """Takes the result of an in-place operation."""
    result = as_traced(result)
    if KINDS.index(result.element.kind) > KINDS.index(target.element.kind):
        raise EpilogueError(
            f"The result is {result.element}, which PyTorch does not store in place in a tensor of {target.element}."
            " Write `x = x + y` in place of `x += y`."
        )
    return _store(target, converted(target.recording, result, target.element))


def assign(target: Traced, source: Any, non_blocking: Any = None) -> Traced:
    """`target.copy_(source)`"""
    source = as_operand(source)
    return _store(target, cast(source, target.element) if is_traced(source) else filler(target, source))


def reduced_axes(x: Traced, dim: Any) -> frozenset[int]:
    dims = dim if isinstance(dim, tuple | list) else () if dim is None else (dim,)
    axes = frozenset(normal_dim(d, len(x.sizes)) for d in dims)
    if len(axes) < len(dims):
        raise EpilogueError(f"dim is {tuple(dims)}, which names an axis twice.")
    return axes or frozenset(range(len(x.sizes)))


def reduced_count(x: Traced, dim: Any) -> Expression:
    """How many elements go into each result."""
    axes = reduced_axes(x, dim)
    return product_of(size for axis, size in enumerate(x.sizes) if axis in axes)


def reduce(reduction: Reduction, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    over, value = reduced_axes(x, dim), x if dtype is None else cast(x, dtype)
    shape = tuple(1 if axis in over else size for axis, size in enumerate(x.sizes) if keepdim or axis not in over)
    element = (
        value.element if reduction != "sum" else computable(value.element) if value.element.kind == "float" else I64
    )
    result = value.derived(Reduce(reduction, over, bool(keepdim)), shape, element)
    return result if dtype is None else cast(result, dtype)


def mean(x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    (value,) = promoted(x if dtype is None else cast(x, dtype), to_float=True)
    count = reduced_count(x, dim)
    least = Arithmetic("maximum", count, 1)
    x.recording.require(least, count, "This is the mean of no elements, which has no value.")
    result = reduce("sum", apply("mul", value, 1.0 / number(x.recording, least)), dim, keepdim)
    return result if dtype is None else cast(result, dtype)


def extremum(reduction: Reduction, x: Any, other: Any = None, **options: Any) -> Any:
    """PyTorch's `max` and `min`: of all elements, or of two values."""
    if options or isinstance(other, int):
        raise EpilogueError(
            f"`{reduction}` along an axis also returns indices, which cannot be fused. Write"
            f" `x.a{reduction}(dim)`, or `{reduction}imum(x, y)` for two values."
        )
    return reduce(reduction, as_traced(x)) if other is None else apply(f"{reduction}imum", x, other)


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
    value = detach(value) if is_traced(value) else value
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
        return shaping.clone(detach(data) if dtype is None else cast(detach(data), dtype))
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
