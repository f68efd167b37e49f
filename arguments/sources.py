"""Where the value of an argument field comes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.expressions import Argument, Expression, arguments_in, as_python, evaluate, mapped
from cutlass_ops.arguments.symbolic import as_expression, may_hold
from cutlass_ops.arguments.views import View

Entry = tuple[int, Any, Any]
"""A byte offset, the ctypes type that lies there, and its `Value` or `TensorMap`."""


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
