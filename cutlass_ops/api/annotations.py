"""What a `jit` function's parameters can say about their tensors and sizes, and the check of a call against that."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

from cutlass_ops.arguments.dtypes import DType, as_dtype
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.expressions import Arithmetic, Dim, Expression
from cutlass_ops.arguments.symbolic import Symbolic, dynamic_size, is_dynamic
from cutlass_ops.arguments.views import TensorSpec, View
from cutlass_ops.epilogues.recording import is_tracing, jit_recording
from cutlass_ops.epilogues.values import StandIn, number


@dataclass(frozen=True, eq=False)
class NamedSize:
    """In an annotation it may have a whole factor, as in `2 * N`. In the function's body it is the size itself."""

    name: str
    is_dynamic: bool
    factor: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise OperandError(f"A size's name is {self.name!r}, but must be an identifier, such as 'M'.")

    def in_body(self) -> Any:
        recording = jit_recording(f"The size {self.name}")
        if self.name not in (sizes := recording.named_sizes or {}):
            raise EpilogueError(f"The size {self.name} is in no annotation of this function, so it has no value.")
        size = number(recording, sizes[self.name])
        return size if self.factor == 1 else self.factor * size

    def __index__(self) -> int:
        return operator.index(self.in_body())

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        return StandIn.__torch_function__(*args, **kwargs)

    def __neg__(self) -> Any:
        return -self.in_body()

    def __float__(self) -> float:
        return float(self.in_body())

    def __bool__(self) -> bool:
        return not is_tracing() or bool(self.in_body())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by."""
        return int if is_tracing() else NamedSize

    def __mul__(self, other: Any) -> Any:
        if is_tracing():
            return self.in_body() * other
        if not isinstance(other, int) or other < 1:
            raise OperandError(f"In an annotation, {self.name} can be multiplied only by a positive integer.")
        return replace(self, factor=self.factor * other)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return bool(self.in_body() == other) if is_tracing() else self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name if self.factor == 1 else f"{self.factor} * {self.name}"


def _arithmetic(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[NamedSize, Any], Any]:
    return lambda self, other: function(other, self.in_body()) if is_reflected else function(self.in_body(), other)


for _name in ("add", "sub", "truediv", "floordiv", "mod", "pow"):
    setattr(NamedSize, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(NamedSize, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))
for _name in ("lt", "le", "gt", "ge"):
    setattr(NamedSize, f"__{_name}__", _arithmetic(getattr(operator, _name), False))


def const(name: str) -> NamedSize:
    """A size for which the function is specialised: its body may branch on it, and is traced for each value."""
    return NamedSize(name, is_dynamic=False)


def dynamic(name: str) -> NamedSize:
    """A size that may change from call to call without another trace."""
    return NamedSize(name, is_dynamic=True)


Extent = int | NamedSize | None
"""None stands for any."""


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...] | None
    dtype: DType | None

    @property
    def names(self) -> list[NamedSize]:
        return [size for size in (*self.shape, *(self.strides or ())) if isinstance(size, NamedSize)]

    def __or__(self, other: None) -> TensorType:
        """Any parameter takes None, so `ops.Tensor[...] | None` says no more."""
        return self

    def spec(self, parameter: str, values: Mapping[str, int]) -> TensorSpec:
        """For a call that gives sizes in place of this tensor."""

        def resolve(size: Extent) -> int | str:
            if isinstance(size, NamedSize) and size.name in values:
                return size.factor * values[size.name]
            if isinstance(size, NamedSize) and size.is_dynamic and size.factor == 1:
                return size.name
            if isinstance(size, int):
                return size
            remedy = "a TensorSpec" if size is None else f"a TensorSpec, or `{size.name}=...`"
            raise OperandError(f"{parameter} was not passed, and its annotation lacks a size. Pass {remedy}.")

        if self.dtype is None:
            raise OperandError(f"{parameter} was not passed, and its annotation has no dtype. Pass a TensorSpec.")
        strides = None if self.strides is None else [*map(resolve, self.strides)]
        return TensorSpec([*map(resolve, self.shape)], self.dtype, strides)


def _extents(sizes: Any, what: str) -> tuple[Extent, ...]:
    def read(size: Any) -> Extent:
        return size if size is None or isinstance(size, NamedSize) else operator.index(size)

    try:
        if not isinstance(sizes, list | tuple):
            raise TypeError
        return tuple(dynamic(size) if isinstance(size, str) else read(size) for size in sizes)
    except TypeError:
        raise OperandError(f"{what} is {sizes!r}. Give a list of integers, `ops.const` and `ops.dynamic`.") from None


def _tensor_type(shape: Any, strides: Any, dtype: Any = None, *surplus: Any) -> TensorType:
    extents, steps = _extents(shape, "The shape"), None if strides is None else _extents(strides, "The strides")
    if surplus or (steps is not None and len(steps) != len(extents)):
        raise OperandError(
            "Write `ops.Tensor[shape, dtype]`, or `ops.StridedTensor[shape, strides, dtype]` of one rank."
        )
    return TensorType(extents, steps, None if dtype is None or dtype is Any else as_dtype(dtype))


class Tensor:
    """`ops.Tensor[[M, K], "bf16"]` annotates a tensor of any strides. The dtype may be left out."""

    def __class_getitem__(cls, items: Any) -> TensorType:
        shape, *rest = items if isinstance(items, tuple) and items and isinstance(items[0], list | tuple) else (items,)
        return _tensor_type(shape, None, *rest)


class StridedTensor:
    """`ops.StridedTensor[[M, N], [S, 1], "f32"]` also names the strides, in elements."""

    def __class_getitem__(cls, items: Any) -> TensorType:
        return _tensor_type(*items if isinstance(items, tuple) and len(items) > 1 else (items, ()))


class ptr:
    """Annotates a parameter that takes an address or a tensor. `ops.make_tensor` gives it a shape in the body."""


def annotation_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Also under `from __future__ import annotations`, which leaves only the text."""
    text, function = parameter.annotation, inspect.unwrap(function)
    if not isinstance(text, str):
        return text
    captured = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    try:
        return eval(text, getattr(function, "__globals__", {}), dict(captured))
    except NameError as error:
        if re.search(r"Tensor\[|\bptr$", text):
            raise OperandError(
                f"The annotation of {parameter.name} cannot be read: {error}. Define it at the top level of the module,"
                " or remove `from __future__ import annotations`."
            ) from None
        return None


def _check_extents(
    name: str, what: str, wanted: tuple[Extent, ...], view: View, known: MutableMapping[str, tuple[int, str]]
) -> None:
    found = view.shape if what == "shape" else view.strides
    for axis, (size, value) in enumerate(zip(wanted, found, strict=True)):
        if size is None or (what == "strides" and view.shape[axis] <= 1):  # Such a stride means nothing.
            continue
        reason = ""
        if isinstance(size, NamedSize):
            each, source = known.setdefault(size.name, (value if size.factor == 1 else value // size.factor, name))
            reason = f", as {source} makes {size.name} {each!r}"
            size = each if size.factor == 1 else each * size.factor
        if size != value:
            raise OperandError(
                f"{name} has {what} {found}, but is annotated with {list(wanted)}. Axis {axis} has {value!r} and must"
                f" have {size!r}{reason}."
            )


def check_call(
    types: Mapping[str, TensorType], views: Mapping[str, View], given: Mapping[str, int]
) -> tuple[dict[str, View], dict[str, Expression]]:
    """The views with their dynamic sizes marked, and what each named size is in the body."""
    known = {name: (value, f"the argument {name}") for name, value in given.items()}
    marked: dict[str, View] = {}
    sizes: dict[str, Expression] = {}
    for name, view in views.items():
        if (wanted := types.get(name)) is None:
            continue
        if view.rank != len(wanted.shape):
            raise OperandError(f"{name} has shape {view.shape}, but is annotated with {list(wanted.shape)}.")
        if wanted.dtype is not None and wanted.dtype.storage is not view.dtype.storage:
            raise OperandError(f"{name} is {view.dtype}, but is annotated as {wanted.dtype}. Convert it.")
        _check_extents(name, "shape", wanted.shape, view, known)
        if wanted.strides is not None:
            _check_extents(name, "strides", wanted.strides, view, known)
        shape = list(view.shape)
        for axis, size in enumerate(wanted.shape):
            if isinstance(size, NamedSize) and size.is_dynamic:
                shape[axis] = shape[axis] if isinstance(shape[axis], Symbolic) else dynamic_size(size.name, shape[axis])
                whole = Dim(name, axis)
                sizes.setdefault(
                    size.name, whole if size.factor == 1 else Arithmetic("floor_divide", whole, size.factor)
                )
        marked[name] = replace(view, shape=tuple(shape), dtype=wanted.dtype or view.dtype)
    constants = {size.name for wanted in types.values() for size in wanted.names if not size.is_dynamic}
    for name in sorted(constants & known.keys()):
        if is_dynamic(known[name][0]):
            raise OperandError(f"{name} is `const`, but {known[name][1]} leaves it dynamic. Give it a number.")
        sizes[name] = int(known[name][0])
    return marked, sizes
