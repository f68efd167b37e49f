"""The state of one trace: the nodes so far, and what they assume about the call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from cutlass_ops.arguments.dtypes import F32, DType, as_dtype
from cutlass_ops.arguments.errors import EpilogueError, Error, OperandError
from cutlass_ops.arguments.expressions import Arithmetic, Dim, Expression, Shape, evaluate, leaves
from cutlass_ops.arguments.limits import MAX_NODES, MAX_OPERATIONS
from cutlass_ops.arguments.specs import TensorSpec
from cutlass_ops.arguments.symbolic import is_dynamic
from cutlass_ops.arguments.views import View
from cutlass_ops.epilogues.diagnostics import Line, current_line
from cutlass_ops.epilogues.graph import ACCUMULATOR, Builder, Op, Requirement
from cutlass_ops.epilogues.operations import Operation

RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def is_tracing() -> bool:
    return RECORDING.get() is not None


def jit_recording(what: str) -> Recording:
    recording = RECORDING.get()
    if recording is None or recording.named_sizes is None:
        raise EpilogueError(f"{what} has a meaning only in the body of an `@ops.jit` function.")
    return recording


def dynamic_size_in(expression: Expression, operands: Mapping[str, Any]) -> Any:
    """One that the expression depends on, if there is any."""
    extents = (evaluate(leaf, operands) for leaf in leaves(expression) if isinstance(leaf, Dim))
    return next((extent for extent in extents if is_dynamic(extent)), None)


def _mentions_accumulator(size: Expression) -> bool:
    return any(isinstance(leaf, Dim) and leaf.operand == ACCUMULATOR for leaf in leaves(size))


def _extents_in(size: Expression) -> Shape:
    return size.args if isinstance(size, Arithmetic) and size.op == "broadcast" else (size,)


class Recording(Builder):
    def __init__(
        self, operands: Mapping[str, Any], torch: Any = None, named_sizes: Mapping[str, Expression] | None = None
    ) -> None:
        super().__init__()
        self.operands = dict(operands)
        """This call's views and numbers."""
        self.torch = torch
        """The module, if the function is to see its tensors and dtypes in place of NumPy's."""
        self.named_sizes = named_sizes
        """Those of a `jit` function's annotations. Other functions have None."""
        self.lines: list[Line | None] = []
        self.requirements: dict[Requirement, None] = {}
        self.guards: dict[Expression, Any] = {}
        """What the function turned into Python values. The trace holds only while they keep them."""
        self.layouts: dict[Expression, bool] = {}
        """Whether values were contiguous. That matters only to a function that changes something in place."""
        self.settings: set[str] = set()
        """The names of the functions of torch whose answers the graph depends on."""
        self.inspected: set[str] = set()
        """Operands whose shape or type the function looked at."""
        self.tensors: dict[str, Any] = {}
        """Each tensor parameter's stand-in."""
        self.written: list[str] = []
        """The parameters that have been changed in place so far."""
        self.uses: dict[str, int] = {}
        """For each parameter, how many of those had been changed when it was last read or written."""
        self.made: dict[str, TensorSpec] = {}
        """The shape that each pointer was given."""
        self.tile: Any = None
        self.device = 0
        self.has_mutation = self.is_finished = False
        self.rebinds = False
        """Whether `x += y` means `x = x + y`."""
        self._operations = 0

    def add(self, op: Op, inputs: Sequence[int], shape: Shape, dtype: DType) -> int:
        index = super().add(op, inputs, shape, dtype)
        if index == len(self.lines):
            self.lines.append(current_line())
            self._operations += isinstance(op, Operation)
            if self._operations > MAX_OPERATIONS:
                raise EpilogueError(
                    f"The function has over {MAX_OPERATIONS} operations, which is the limit. Cut it in parts."
                )
            if index >= MAX_NODES:
                raise EpilogueError(f"The function has over {MAX_NODES} values, which is the limit. Cut it in parts.")
        return index

    def require(self, left: Expression, right: Expression, message: str, error: type[Error] = EpilogueError) -> None:
        if left != right:
            self.requirements.setdefault(Requirement(left, right, message, current_line(), error))

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Expression] = [1] * max(map(len, shapes))
        for shape in shapes:
            for index in range(-len(shape), 0):
                result[index] = self._broadcast(result[index], shape[index])
        return tuple(result)

    def _broadcast(self, a: Expression, b: Expression) -> Expression:
        if a == 1 or a == b:
            return b
        if b == 1:
            return a
        for size, other in ((a, b), (b, a)):  # Nothing may enlarge the accumulator, so its extent is the answer.
            if _mentions_accumulator(size):
                self.require_fit(other, size)
                return size
        extents = dict.fromkeys((*_extents_in(a), *_extents_in(b)))
        message = "The extents {left} and {right} do not broadcast. They must be equal, or one of them 1."
        if len(extents) > max(len(_extents_in(a)), len(_extents_in(b))):
            self.require(Arithmetic("broadcast", a, b), Arithmetic("broadcast", b, a), message, OperandError)
        return Arithmetic("broadcast", *extents)

    def require_fit(self, size: Expression, target: Expression) -> None:
        """That `size` broadcasts to `target`."""
        if size not in (1, target):
            message = "An extent of {left} does not broadcast to a shape with {right} there. It must be that, or 1."
            self.require(Arithmetic("broadcast", size, target), target, message, OperandError)

    def example(self, expression: Expression) -> Any:
        """Its value in this call, which ties the trace to nothing."""
        plain = {name: each.example() if isinstance(each, View) else each for name, each in self.operands.items()}
        return evaluate(expression, plain)

    def force(self, expression: Expression) -> Any:
        """An expression's present value. The trace is then valid for that value alone."""
        if (size := dynamic_size_in(expression, self.operands)) is not None:
            raise EpilogueError(
                f"The size {size!r} is dynamic, so it has no value to branch on or to turn into a Python number."
                " Keep it symbolic (`x.shape[-1] // 2`, `x / x.shape[-1] ** 0.5`), or give it a fixed value in the"
                " TensorSpec."
            )
        value = evaluate(expression, self.operands)
        return value if isinstance(expression, int | float) else self.guards.setdefault(expression, value)

    def is_packed(self, condition: Expression, is_seen: bool = False) -> bool:
        """`is_seen` says that the function gets the answer itself."""
        return (self.guards if is_seen else self.layouts).setdefault(condition, self.example(condition))

    def default_float(self) -> DType:
        """The type of a float that is made of integers, or of Python's numbers."""
        if self.torch is None:
            return F32
        self.settings.add("get_default_dtype")
        return as_dtype(self.torch.get_default_dtype())

    def autocast_type(self) -> DType | None:
        if self.torch is None:
            return None
        self.settings.add("is_autocast_enabled")
        if not self.torch.is_autocast_enabled():
            return None
        self.settings.add("get_autocast_dtype")
        return as_dtype(self.torch.get_autocast_dtype("cuda"))
