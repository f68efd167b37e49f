"""The sizes that a `jit` function's annotations name."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cutlass_ops.arguments.errors import EpilogueError, OperandError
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
