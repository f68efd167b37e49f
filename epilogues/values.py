"""The objects that an epilogue function gets in place of tensors and sizes.

They only route: an operator, a method, a torch function or a NumPy function becomes a name, and
`spellings` knows what each name does.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cutlass_ops.arguments.dtypes import DType, Kind, arithmetic_type, as_dtype
from cutlass_ops.arguments.errors import EpilogueError, OperandError
from cutlass_ops.arguments.ports import Reduction
from cutlass_ops.arguments.views import Part
from cutlass_ops.epilogues.graph import PARTS, Access, Cast, Measure
from cutlass_ops.epilogues.recorder import Recorder
from cutlass_ops.epilogues.sizes import Arithmetic, SizeExpression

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
    "matmul": "matmul",
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not", "round": "round"}
_COMPLEMENTS = {a: b for pair in PARTS.values() for a, b in (pair, pair[::-1])}


class UnknownName(EpilogueError, AttributeError):
    """Also an AttributeError, because torch and NumPy probe their arguments with `hasattr`."""


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    from cutlass_ops.epilogues.spellings import call

    return call(name, *args, **kwargs)


class Symbolic:
    """Whatever stands for a run-time value during a trace."""

    recorder: Recorder

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function.__name__, *args, **(kwargs or {}))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        suffix = "" if method == "__call__" else f".{method}"
        return _call(f"numpy.{ufunc.__name__}{suffix}", *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(f"numpy.{function.__name__}", *args, **kwargs)

    __hash__ = object.__hash__


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *others: _call(name, self, *others)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: _call(name, other, self)


for _special, _name in (_BINARY | _UNARY | {name: name for name in _COMPARISONS}).items():
    setattr(Symbolic, f"__{_special}__", _forward(_name))
for _special, _name in _BINARY.items():
    setattr(Symbolic, f"__r{_special}__", _reflected(_name))


class TracedDType:
    """A value's `.dtype`. It equals every spelling of its type, torch's as well as NumPy's."""

    def __init__(self, element: DType) -> None:
        self.element = element
        self.dtype = element.numpy  # NumPy reads this attribute wherever it expects a dtype.
        self.itemsize = element.bytes
        self.is_floating_point = element.kind == "float"

    def __eq__(self, other: object) -> bool:
        try:
            return self.element is read_dtype(other)
        except OperandError:
            return False

    def __hash__(self) -> int:
        return hash(self.element)

    def __repr__(self) -> str:
        return self.element.name


def read_dtype(value: Any) -> DType:
    return value.element if isinstance(value, TracedDType) else as_dtype(value).storage


class _Tensor(Symbolic):
    def __getattr__(self, name: str) -> Any:
        from cutlass_ops.epilogues.spellings import method

        if name.startswith("_"):
            raise AttributeError(name)
        return method(self, name)

    def _known_value(self) -> bool | int | float | None:
        return None

    def __bool__(self) -> bool:
        if (known := self._known_value()) is not None:
            return bool(known)
        raise EpilogueError(
            "An epilogue is traced once for all elements, so a traced value cannot decide an `if`, `while`,"
            " `and`, `or`, `not`, `min` or `max`. Write `where(condition, a, b)`, `a & b`, `a | b`, `~a`,"
            " `minimum(a, b)` or `maximum(a, b)`."
        )

    def _as_number(self) -> Any:
        if (known := self._known_value()) is not None:
            return known
        raise EpilogueError(
            "A traced value has no data to turn into a Python number or an array. Use the functions of"
            " torch, NumPy or cutlass_ops.epilogues in place of `math`'s, and `x.to(dtype)` to convert."
        )

    def __float__(self) -> float:
        return float(self._as_number())

    def __int__(self) -> int:
        return int(self._as_number())

    def __index__(self) -> int:
        return operator.index(self._as_number())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self._as_number())

    def __iter__(self) -> Iterator[Any]:
        raise EpilogueError("A traced value cannot be iterated or unpacked. To split it, write `x.chunk(2, dim=-1)`.")

    def __getitem__(self, index: Any) -> Any:
        return _call("getitem", self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        items = index if isinstance(index, tuple) else (index,)
        is_whole = all(item is Ellipsis or (isinstance(item, slice) and item == slice(None)) for item in items)
        self.recorder.assign(self if is_whole else None, value)


class Traced(_Tensor):
    """A tensor or a run-time number."""

    def __init__(self, recorder: Recorder, node: int, sizes: tuple[SizeExpression, ...], stored: DType | None = None):
        self.recorder = recorder
        self.sizes = sizes
        self.stored = stored
        """An operand's type in memory, until it is computed with."""
        self._node = node
        self._relatives = [self]
        self._region: frozenset[tuple[Traced, int, Part]] = frozenset()
        self._is_stale = False

    @property
    def node(self) -> int:
        if self.recorder.finished:
            raise EpilogueError("This value was kept from an earlier trace. Compute it again inside the function.")
        if self._is_stale:
            raise EpilogueError(
                "This value was changed in place through another view of it, which cannot be fused. Write that"
                " step as `y = y + z` in place of `y += z`."
            )
        return self._node

    @property
    def kind(self) -> Kind:
        return self.recorder.nodes[self._node].kind

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def shape(self) -> tuple[Any, ...]:
        self._note_inspection()
        return tuple(size if isinstance(size, int) else Size(self.recorder, size) for size in self.sizes)

    @property
    def element(self) -> DType:
        op = self.recorder.nodes[self._node].op
        computed = arithmetic_type(self.kind, self.recorder.real)
        return op.dtype if isinstance(op, Cast) else self.stored or computed

    @property
    def dtype(self) -> Any:
        self._note_inspection()
        return getattr(self.recorder.torch, self.element.name) if self.recorder.torch else TracedDType(self.element)

    @property
    def device(self) -> str:
        """So that `device=x.device` can be passed along; it is never used."""
        return "cuda"

    def _known_value(self) -> bool | int | float | None:
        return None if self.sizes else self.recorder.known_value(self.node)

    def _note_inspection(self) -> None:
        op = self.recorder.nodes[self._node].op
        if isinstance(op, Access) and isinstance(op.source, str):
            self.recorder.inspected.add(op.source)

    def view_of(self, node: int, sizes: tuple[SizeExpression, ...], part: tuple[int, Part] | None = None) -> Traced:
        """A value that, on real tensors, would share this one's memory."""
        view = Traced(self.recorder, node, sizes, self.stored)
        view._relatives, view._region = self._relatives, self._region
        if part is not None:
            view._region |= {(self, *part)}
        self._relatives.append(view)
        return view

    def become(self, result: Traced) -> Traced:
        """Takes the result of an in-place operation, so that every name for this value sees it."""
        if not self.sizes and self._node in self.recorder.python_numbers:
            return result  # Those are immutable.
        opposite = {(id(parent), dim, _COMPLEMENTS[part]) for parent, dim, part in self._region}
        for other in self._relatives:
            if other is not self and not any((id(p), dim, part) in opposite for p, dim, part in other._region):
                other._is_stale = True
        self._node, self.sizes, self.stored = result.node, result.sizes, None
        return self

    def overwrite(self, result: Traced) -> None:
        """As `become`, for a result that replaces every element, whatever other views did to them."""
        self.become(result)._is_stale = False

    def invalidate(self) -> None:
        """Its memory now holds something that the function cannot see."""
        for relative in self._relatives:
            relative._is_stale = True

    def __len__(self) -> int:
        if not self.sizes:
            raise TypeError("len() of a value without axes")
        return self.recorder.force(self.sizes[0])

    def __repr__(self) -> str:
        return f"<traced {self.kind} value with {self.ndim} axes>"


def _in_place(name: str) -> Callable[..., Any]:
    return lambda self, other: self.become(_call(name, self, other))


for _special, _name in _BINARY.items():
    setattr(Traced, f"__i{_special}__", _in_place(_name))


class Reduced(_Tensor):
    """A reduction. All that can be done with it is to give it a type and to return it."""

    def __init__(self, value: Traced, reduction: Reduction, over: frozenset[int], keepdim: bool, where: str) -> None:
        self.recorder = value.recorder
        self.source = Traced(value.recorder, value.node, value.sizes)  # Later in-place changes must not reach it.
        self.reduction = reduction
        self.over = over
        self.keepdim = keepdim
        self.line = where
        self.cast: DType | None = None


class Size(Symbolic):
    """An extent. Integer arithmetic keeps it symbolic; anything else makes it a run-time number."""

    def __init__(self, recorder: Recorder, expression: SizeExpression) -> None:
        self.recorder = recorder
        self.expression = expression

    def as_value(self) -> Traced:
        return Traced(self.recorder, self.recorder.number(Measure(self.expression), "int"), ())

    def __index__(self) -> int:
        return self.recorder.force(self.expression)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(int(self))

    def __neg__(self) -> Size:
        return Size(self.recorder, Arithmetic("-", 0, self.expression))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return "<symbolic size>"


def resolved(value: Any) -> Any:
    """A size from a `jit` function's annotations as an int or a `Size`, and anything else as it is."""
    return value.in_body() if hasattr(type(value), "in_body") else value


def size_expression(value: Any) -> SizeExpression | None:
    value = resolved(value)
    if isinstance(value, Size):
        return value.expression
    return None if isinstance(value, Symbolic) or not hasattr(value, "__index__") else operator.index(value)


def _size_arithmetic(symbol: str, name: str, reflected: bool) -> Callable[..., Any]:
    def compute(self: Size, other: Any) -> Any:
        other = resolved(other)
        expression = size_expression(other) if isinstance(other, int | Size) else None
        if expression is None:
            return _call(name, other, self) if reflected else _call(name, self, other)
        pair = (expression, self.expression) if reflected else (self.expression, expression)
        return Size(self.recorder, Arithmetic(symbol, *pair))

    return compute


def _size_comparison(name: str) -> Callable[..., Any]:
    def compare(self: Size, other: Any) -> Any:
        if isinstance(other, _Tensor):
            return _call(name, self, other)
        if isinstance(other, Size) and other.expression == self.expression:
            return getattr(operator, name)(0, 0)
        return getattr(operator, name)(int(self), int(other) if isinstance(other, Size) else other)

    return compare


for _special, _symbol in (("add", "+"), ("sub", "-"), ("mul", "*"), ("floordiv", "//"), ("mod", "%")):
    setattr(Size, f"__{_special}__", _size_arithmetic(_symbol, _BINARY[_special], False))
    setattr(Size, f"__r{_special}__", _size_arithmetic(_symbol, _BINARY[_special], True))
for _name in _COMPARISONS:
    setattr(Size, f"__{_name}__", _size_comparison(_name))
