"""Where the value of an argument field comes from: a launch's settings, views and numbers, or a TMA descriptor."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cutlass_ops.arguments.dtypes import TF32, DType
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import Argument, Expression, arguments_in, as_python, evaluate, mapped
from cutlass_ops.arguments.symbolic import as_expression, may_hold
from cutlass_ops.arguments.views import Layout, View

Entry = tuple[int, Any, Any]
"""A byte offset, the ctypes type that lies there, and its `Value` or `TensorMap`."""

_UNSIGNED, _ROUNDED_TO_TF32 = {1: 0, 2: 1, 4: 2}, 11
"""`CUtensorMapDataType`"""
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
"""`CUtensorMapSwizzle`, by the bytes of a box's line."""
_FAR = 2**30
"""`Ragged::kFar`"""


@dataclass(frozen=True)
class Deferred:
    """A value that each call supplies: the address or the number called `name`, plus `offset`."""

    name: str
    offset: int = 0


@dataclass(frozen=True)
class Computed:
    """A number that the host works out from those of each call. Plain sizes in it have their values."""

    expression: Expression
    where: str = field(default="", compare=False)
    """The user's line."""

    @staticmethod
    def of(expression: Expression, operands: Mapping[str, Any], where: str = "") -> Computed:
        """`operands` has the tensors, and any numbers that are the same in every call."""

        def settled(leaf: Any) -> Expression:
            return (
                leaf
                if isinstance(leaf, Argument) and leaf.name not in operands
                else as_expression(evaluate(leaf, operands))
            )

        return Computed(mapped(expression, settled), where)

    def renamed(self, labels: Mapping[str, str]) -> Computed:
        def rename(leaf: Any) -> Expression:
            return Argument(labels[leaf.name], leaf.kind) if isinstance(leaf, Argument) else leaf

        return Computed(mapped(self.expression, rename), self.where)

    def value(self, numbers: Mapping[str, Any]) -> Any:
        try:
            return evaluate(self.expression, numbers)
        except (ArithmeticError, ValueError) as error:
            given = "".join(f" {leaf.name} is {numbers[leaf.name]!r}." for leaf in set(arguments_in(self.expression)))
            message = f"{as_python(self.expression)} has no value: {error}.{given}\n{self.where}"
            raise OperandError(message.rstrip()) from None


Value = Deferred | Computed | float


@dataclass(frozen=True)
class LaunchArguments:
    """What one launch gives to the operands of its kernel."""

    settings: Mapping[str, int]
    """Extents, and run-time choices such as the raster order."""
    views: Mapping[str, View]
    scalars: Mapping[str, Value] = field(default_factory=dict)
    unread: frozenset[str] = frozenset()
    """Input operands that yield zeros without touching memory."""
    entries: Sequence[Entry] = ()


@dataclass(frozen=True)
class ConstantValue:
    value: int = 0

    def read(self, arguments: LaunchArguments) -> int:
        return self.value


@dataclass(frozen=True)
class Setting:
    name: str

    def read(self, arguments: LaunchArguments) -> int:
        return arguments.settings[self.name]


@dataclass(frozen=True)
class ScalarValue:
    operand: str

    def read(self, arguments: LaunchArguments) -> Value:
        return arguments.scalars[self.operand]


@dataclass(frozen=True)
class Pointer:
    """An operand's first element, or null if the operand is empty or not read."""

    operand: str

    def read(self, arguments: LaunchArguments) -> Deferred | int:
        view = arguments.views[self.operand]
        is_null = not may_hold(view.size) or self.operand in arguments.unread
        return 0 if is_null else Deferred(view.buffer, view.offset * view.dtype.bytes)


@dataclass(frozen=True)
class IsRead:
    operand: str

    def read(self, arguments: LaunchArguments) -> int:
        return self.operand not in arguments.unread


@dataclass(frozen=True)
class Offset:
    """An operand's offset in elements: the first value of an index."""

    operand: str

    def read(self, arguments: LaunchArguments) -> int:
        return arguments.views[self.operand].offset


@dataclass(frozen=True)
class Extent:
    operand: str
    dim: int

    def read(self, arguments: LaunchArguments) -> int:
        return arguments.views[self.operand].shape[self.dim]


@dataclass(frozen=True)
class Stride:
    """In elements. An axis of extent 1 gets 0, which suits every alignment, whatever the tensor says."""

    operand: str
    dim: int

    def read(self, arguments: LaunchArguments) -> int:
        view = arguments.views[self.operand]
        return view.strides[self.dim] if view.shape[self.dim] > 1 else 0


@dataclass(frozen=True)
class Entries:
    """Fills a block of bytes with values whose places and types differ from launch to launch."""

    def read(self, arguments: LaunchArguments) -> Sequence[Entry]:
        return arguments.entries


class Source(Protocol):
    def read(self, arguments: LaunchArguments) -> Any: ...


class Encoded(ctypes.Structure):
    """`cutlass_ops::TensorMap`"""

    _fields_ = (("bytes", ctypes.c_char * 128),)
    aligned_to = 128


class TensorMap(NamedTuple):
    """The first axis is the contiguous one. A box's lines run along it, and are swizzled in shared memory."""

    address: Deferred | int
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, of all axes but the first."""
    box: tuple[int, ...]
    """For im2col, the channels and the pixels."""
    steps: tuple[int, ...]
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()
    """Only im2col has these corners."""
    line: int = 0
    """The elements that a line has room for in shared memory, if the box may have fewer."""

    @property
    def element(self) -> int:
        return _ROUNDED_TO_TF32 if self.dtype is TF32 else _UNSIGNED[self.dtype.bytes]

    @property
    def swizzle(self) -> int:
        return _SWIZZLES[(self.line or self.box[0]) * self.dtype.bytes]

    @property
    def is_unused(self) -> bool:
        """A kernel never asks for an empty box, or for one of an empty matrix."""
        return not isinstance(self.address, Deferred) or 0 in self.box


@dataclass(frozen=True)
class Boxes:
    """The map of an operand's (batch, rows, columns), whose boxes have `lines` of `line` elements."""

    operand: str
    dtype: DType
    layout: Layout
    line: int
    lines: ConstantValue | Setting
    is_ragged: bool = False
    """`Ragged` in tile.hpp explains such a map. The batches must all be one matrix."""

    def read(self, arguments: LaunchArguments) -> TensorMap:
        shape, (along, across) = arguments.views[self.operand].shape, (2, 1) if self.layout == "row" else (1, 2)
        batch, pitch = (Stride(self.operand, dim).read(arguments) * self.dtype.bytes for dim in (0, across))
        address, lines = Pointer(self.operand).read(arguments), self.lines.read(arguments)
        if self.is_ragged:
            ragged, strides = (shape[along], _FAR, shape[across] + 1, _FAR + 1), (pitch, pitch, 2**64 // _FAR - pitch)
            return TensorMap(address, self.dtype, ragged, strides, (self.line, lines, 1, 1), (1, 1, 1, 1))
        extents = shape[along], shape[across], shape[0]
        return TensorMap(address, self.dtype, extents, (pitch, batch), (self.line, lines, 1), (1, 1, 1))
