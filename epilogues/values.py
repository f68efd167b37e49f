"""The objects that a traced function gets in place of tensors, numbers and sizes.

They only route: an operator, a method, a torch function or a NumPy function becomes a name, and
`spellings` knows what each name does.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import DType, Kind
from cutlass_ops.arguments.errors import EpilogueError
from cutlass_ops.arguments.expressions import (
    OPERATORS,
    Arithmetic,
    Expression,
    Shape,
    arguments_in,
    as_python,
)
from cutlass_ops.arguments.limits import MAX_SIZE_TERMS
from cutlass_ops.arguments.quantized import Quantized
from cutlass_ops.epilogues.graph import Arrange, Expand, Op, Reshape, Slice
from cutlass_ops.epilogues.recording import Memory, Recording, Step, Steps, dynamic_size_in, extended, jit_recording

_BINARY = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_COMPARISONS = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_UNARY = {"neg": "neg", "abs": "abs", "invert": "bitwise_not"}


def _stand_ins(values: Iterable[Any]) -> Iterator[StandIn]:
    for value in values:
        if type(value) is Quantized:
            yield from _stand_ins(value.parts)
        else:
            yield from _stand_ins(value) if type(value) in (tuple, list) else [value] * is_stand_in(value)


def holds_stand_in(values: Iterable[Any]) -> bool:
    return any(True for _ in _stand_ins(values))


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    recordings = (each._recording for each in _stand_ins((*args, *kwargs.values())))
    return (next(recordings, None) or jit_recording("A named size")).vocabulary.call(name, *args, **kwargs)


def spelling_of(function: Any) -> str:
    """The name of one of torch's functions. Another library's keeps its prefix, lest it pass for torch's."""
    module, name = getattr(function, "__module__", None) or "torch", getattr(function, "__name__", "")
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith(("torch._ops", "torch.masked"))
    return name if is_torchs or module == "torch._ops.aten" else f"{module}.{name}"


def as_number(value: Any) -> bool | int | float | None:
    """A plain Python number for any of Python's or NumPy's real scalars, and otherwise None."""
    kind = type(value)  # Not `isinstance`, which a stand-in for a number passes.
    if issubclass(kind, bool | np.bool_):
        return bool(value)
    if issubclass(kind, numbers.Integral):
        return int(value)
    if issubclass(kind, numbers.Real) or (issubclass(kind, np.generic) and value.dtype.name == "bfloat16"):
        return float(value)
    return None


def kind_of(number: Any) -> Kind:
    """Of a Python number, or a stand-in for one."""
    return "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"


def resolved(value: Any) -> Any:
    """A size from a `jit` function's annotations as an int or a `Number`, and anything else as it is."""
    return value.in_body() if hasattr(type(value), "in_body") else value


class StandIn:
    """Whatever stands for a run-time value during a trace."""

    _recording: Recording

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(spelling_of(function), *args, **(kwargs or {}))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        suffix = "" if method == "__call__" else f".{method}"
        return _call(f"numpy.{ufunc.__name__}{suffix}", *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(f"numpy.{function.__name__}", *args, **kwargs)

    def _check_current(self) -> None:
        if self._recording.is_finished:
            raise EpilogueError("This value was kept from an earlier trace. Compute it again inside the function.")

    @property
    def recording(self) -> Recording:
        self._check_current()
        return self._recording


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def is_traced(value: Any) -> bool:
    return issubclass(type(value), Traced)


class Number(StandIn):
    """A Python number that depends on the call's numbers or sizes. The host works it out for each call.

    Branching on it, or handing it to code that needs a real number, ties the trace to the outcome.
    """

    def __init__(self, recording: Recording, expression: Expression) -> None:
        if isinstance(expression, Arithmetic) and expression.terms > MAX_SIZE_TERMS:
            raise EpilogueError(
                f"This number has over {MAX_SIZE_TERMS} terms, which is the limit. Compute it outside the function,"
                " and pass it."
            )
        self._recording, self.expression = recording, expression
        example = recording.example(expression)
        self._type: type = bool if type(example) is bool else float if type(example) is float else int

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by."""
        self._recording.inspected.update(argument.name for argument in arguments_in(self.expression))
        return self._type

    def forced(self) -> Any:
        return self.recording.force(self.expression)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._type, name):
            raise AttributeError(f"{self._type.__name__!r} object has no attribute {name!r}")
        return getattr(self.forced(), name)

    def __bool__(self) -> bool:
        return self.forced() if self._type is bool else bool(computed("ne", self, 0))

    def __index__(self) -> int:
        return operator.index(0.0 if self._type is float else self.forced())  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int(computed("int", self).forced())

    def __float__(self) -> float:
        return float(self.forced())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.forced(), dtype)

    def __pos__(self) -> Any:
        return computed("mul", self, 1)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.forced(), digits)

    def __floor__(self) -> int:
        return math.floor(self.forced())

    def __ceil__(self) -> int:
        return math.ceil(self.forced())

    __trunc__ = __int__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return computed("floor_divide", self, other), computed("remainder", self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return computed("floor_divide", other, self), computed("remainder", other, self)

    def __hash__(self) -> int:
        return hash(self.forced())

    def __format__(self, spec: str) -> str:
        recording = self._recording
        has_value = not recording.is_finished and dynamic_size_in(self.expression, recording.operands) is None
        return format(self.forced(), spec) if has_value else as_python(self.expression)

    def __repr__(self) -> str:
        return format(self)

    def __deepcopy__(self, memo: Any = None) -> Number:
        return self

    __copy__ = __deepcopy__


def as_scalar(value: Any) -> Any:
    """A plain number or a `Number`, and None for anything else."""
    value = resolved(value)
    if type(value) is Number:
        return value
    # NumPy hands its scalars to an override as arrays without axes.
    return as_number(value[()] if type(value) is np.ndarray and value.ndim == 0 else value)


def expression_of(scalar: Any) -> Expression:
    return scalar.expression if type(scalar) is Number else scalar


def number(recording: Recording, expression: Expression) -> Any:
    return expression if isinstance(expression, int | float) else Number(recording, expression)


def computed(op: str, *args: Any) -> Any:
    """One of Python's operators on numbers, any of which may be a `Number`."""
    scalars = [as_scalar(arg) for arg in args]
    if any(scalar is None for scalar in scalars):
        return NotImplemented
    recording = next((scalar.recording for scalar in scalars if type(scalar) is Number), None)
    if recording is None:
        return OPERATORS[op](*scalars)
    expressions = [*map(expression_of, scalars)]
    if op in _COMPARISONS and expressions[0] == expressions[1] and kind_of(scalars[0]) != "float":
        return OPERATORS[op](0, 0)
    is_whole_power = op == "pow" and all(isinstance(scalar, int) for scalar in scalars)
    if is_whole_power and type(scalars[1]) is Number and dynamic_size_in(expressions[1], recording.operands) is None:
        recording.force(Arithmetic("lt", expressions[1], 0))  # That decides whether the power is a float.
    return Number(recording, Arithmetic(op, *expressions))


class Sizes(tuple[Any, ...]):
    """A traced value's `shape` where PyTorch would give a `torch.Size`, which can hold only real ints."""

    torch: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.torch.Size

    def numel(self) -> Any:
        return math.prod(self)


class Traced(StandIn):
    """A tensor: a view of some memory, whose contents are a node."""

    _memory: Memory
    _steps: Steps
    _node: int
    _seen: int
    """The version of the memory that `_node` was read from."""
    _type: type

    @staticmethod
    def of(recording: Recording, node: int, memory: Memory | None = None, steps: Steps = ()) -> Traced:
        """In new memory, unless one is given."""
        if recording.torch is None:
            value = object.__new__(Traced)
            value._type = np.ndarray
        else:
            value = _new_tensor(recording.torch)
            value._type = recording.torch.Tensor
        value._recording, value._memory, value._steps = recording, memory or Memory(recording, node), steps
        value._node, value._seen = node, value._memory.version
        return value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by."""
        self._note_inspection()
        return self._type

    @property
    def node(self) -> int:
        self._check_current()
        memory = self._memory
        memory.note_use()
        if self._seen != memory.version:
            self._node, self._seen = memory.read(self._steps), memory.version
        return self._node

    @property
    def sizes(self) -> Shape:
        return self._steps[-1].shape if self._steps else self._memory.shape

    @property
    def element(self) -> DType:
        return self._recording.nodes[self._node].dtype

    @property
    def ndim(self) -> int:
        self._note_inspection()
        return len(self.sizes)

    @property
    def shape(self) -> tuple[Any, ...]:
        self._note_inspection()
        sizes = tuple(number(self._recording, size) for size in self.sizes)
        if self._recording.torch is not None:
            sizes = Sizes(sizes)
            sizes.torch = self._recording.torch
        return sizes

    @property
    def dtype(self) -> Any:
        self._note_inspection()
        torch = self._recording.torch
        return self.element.numpy if torch is None else getattr(torch, self.element.name)

    def _note_inspection(self) -> None:
        self._recording.inspected.add(self._memory.parameter)

    def derived(self, op: Op, shape: Shape, dtype: DType, others: Sequence[Traced] = ()) -> Traced:
        """A new tensor that is computed from this one."""
        recording = self.recording
        return Traced.of(recording, recording.add(op, [value.node for value in (self, *others)], shape, dtype))

    def viewed(self, op: Arrange | Slice | Expand | Reshape, shape: Shape) -> Traced:
        """A tensor that shares this one's memory."""
        steps = extended(self._steps, Step(op, shape), len(self._memory.shape))
        is_same = isinstance(op, Arrange) and op.dims == tuple(range(len(self.sizes)))
        node = self.node if is_same else self.recording.add(op, (self.node,), shape, self.element)
        return Traced.of(self.recording, node, self._memory, steps)

    def alias(self, node: int) -> Traced:
        """The same view, which reads as `node` until its memory is changed."""
        return Traced.of(self.recording, node, self._memory, self._steps)

    def write(self, node: int) -> None:
        """Replaces every element, for every view of the memory."""
        self._memory.write(self._steps, node)
        self._node, self._seen = node, self._memory.version

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._recording.vocabulary.attribute(self, name)

    def __bool__(self) -> bool:
        advice = (
            "A function is traced once for all elements, so a traced value cannot decide an `if`, `while`, `and`,"
            " `or`, `not`, `min` or `max`. Write `where(condition, a, b)`, `a & b`, `a | b`, `~a`, `minimum(a, b)` or"
            " `maximum(a, b)`."
        )
        return bool(_call("item", self, advice))

    def __float__(self) -> float:
        return float(_call("item", self))

    def __int__(self) -> int:
        return int(_call("item", self))

    def __index__(self) -> int:
        return operator.index(_call("item", self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(_call("item", self), dtype or self.element.numpy)

    def __iter__(self) -> Iterator[Any]:
        raise EpilogueError(
            "A traced value cannot be iterated. To split it, write `x.chunk(2, dim=-1)` or `x.unbind()`."
        )

    def __len__(self) -> int:
        if not self.sizes:
            raise TypeError("len() of a value without axes")
        return int(self.recording.force(self.sizes[0]))

    def __pos__(self) -> Traced:
        return self

    def __rmatmul__(self, other: Any) -> Any:
        return _call("matmul", other, self)

    def __rtruediv__(self, other: Any) -> Any:
        return _call("rdiv", self, other)

    def __deepcopy__(self, memo: Any) -> Any:
        return _call("clone", self)

    __hash__ = object.__hash__

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"<traced {self.element} value with {len(self.sizes)} axes>"


def _on_tensors(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        if name in ("eq", "ne") and (others[0] is None or type(others[0]) is str):
            return NotImplemented
        return _call(name, *others, self) if is_reflected else _call(name, self, *others)

    return method


def _in_place(name: str) -> Callable[..., Any]:
    return lambda self, other: _call(name if self.recording.rebinds else f"{name}_", self, other)


def _on_numbers(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: computed(name, *others, self) if is_reflected else computed(name, self, *others)


for _special, _name in (_BINARY | _UNARY | _COMPARISONS).items():
    setattr(Traced, f"__{_special}__", _on_tensors(_name))
    setattr(Number, f"__{_special}__", _on_numbers(_name))
for _special, _name in _BINARY.items():
    setattr(Traced, f"__i{_special}__", _in_place(_name))
    setattr(Number, f"__r{_special}__", _on_numbers(_name, is_reflected=True))
    if _special != "truediv":
        setattr(Traced, f"__r{_special}__", _on_tensors(_name, is_reflected=True))
for _special in ("getitem", "setitem", "matmul", "round"):
    setattr(Traced, f"__{_special}__", _on_tensors(_special))


@functools.cache
def _tensor_class(torch: Any) -> Any:
    """PyTorch's C++ reads the memory of whatever passes `isinstance`, so a stand-in has to be a real tensor."""

    def dispatch(cls: type, function: Any, *_: Any, **__: Any) -> Any:
        raise EpilogueError(f"`{function}` needs a real tensor. Write it with the operations in docs/epilogues.md.")

    def rerouted(name: str) -> property:
        return property(lambda self: self._recording.vocabulary.attribute(self, name))

    public = [name for name in dir(torch.Tensor) if not name.startswith("_") and not hasattr(Traced, name)]
    members = {"__torch_dispatch__": classmethod(dispatch), **{name: rerouted(name) for name in public}}
    return type(torch.Tensor)("Tensor", (Traced, torch.Tensor), members)


def _new_tensor(torch: Any) -> Traced:
    with torch._C.DisableTorchFunction():
        return torch.Tensor._make_wrapper_subclass(_tensor_class(torch), (), device="meta")
